import re
import shutil
import sys

import pytest

import keras_revopt as kr
from keras_revopt.analysis import observed
from keras_revopt.benchmarks.problem import one_of
from tests.analysis import studies
from tests.analysis.studies import MARKUP


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("No Chromium on PATH. On Debian: apt-get install chromium")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        # Software WebGL, for parallel coordinates on a machine without a GPU.
        yield playwright.chromium.launch(executable_path=path, args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a study's report with the network off and draws all its plots."""
    context = browser.new_context(offline=True)
    faults = []

    def open_report(study):
        address = kr.report(study, tmp_path / "report.html", verbose=0).as_uri()
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.goto(address)
        for plot in page.locator(".plot").all():
            plot.scroll_into_view_if_needed()
            plot.and_(page.locator(".drawn")).wait_for()
        return page

    yield open_report
    context.close()
    assert faults == []


def test_the_report_leads_with_the_best_and_responds(visit):
    study = studies.training()
    page, best = visit(study), study.best()
    assert page.locator("section").first.get_attribute("id") == "best"
    assert f"Trial {best.number}." in page.inner_text("#best")
    assert f"{best.parameters['rate']:.5g}" in page.inner_text("#best")
    assert "The model predicts loss well." in page.inner_text("#findings")
    assert "OutOfMemory: too wide" in page.inner_text("#findings")
    assert page.locator(".drawn").count() == 7
    assert not page.locator(".no-webgl").is_visible()

    assert page.evaluate("document.querySelector('.plot').data[1].text[0]").startswith("<b>Trial ")
    page.locator("select", has_text="loss: momentum").first.select_option("loss: momentum")
    page.locator(".gtitle", has_text="loss along momentum").wait_for()

    page.click("th:has-text('loss')")
    lowest = min((t for t in study.trials if t.metrics), key=lambda t: t.metrics["loss"])
    assert page.locator("td").first.inner_text() == str(lowest.number)
    page.click("text=Next")
    assert page.inner_text("nav span") == "26 to 40 of 40"


def test_markup_from_users_stays_text(visit, tmp_path):
    page = visit(studies.marked_up(directory=tmp_path / "<i>runs"))
    assert page.evaluate("window.ran") is None
    assert page.locator("img, i, dl b").count() == 0
    assert page.inner_text("h1") == "<i>runs"
    assert page.locator("dd").all_inner_texts()[1] == MARKUP
    assert MARKUP in page.locator("td").all_text_contents()
    assert page.locator(".gtitle").first.text_content() == f"Best loss {MARKUP} so far"
    assert f"x {MARKUP}" in page.locator(".parcoords .axis-title").all_text_contents()
    assert MARKUP in page.locator(".parcoords .tick text").all_text_contents()


@pytest.mark.parametrize(("count", "heading"), [(0, "No best trial"), (1, "Best configuration")])
def test_no_trial_or_one(visit, count, heading):
    page = visit(studies.plane(count))
    assert page.inner_text("#best h2") == heading
    assert "cannot be judged" in page.inner_text("#findings")


def test_the_best_trials_learned_schedule_and_the_best_arm_are_shown(tmp_path):
    def page(study):
        return kr.report(study, tmp_path / "report.html", verbose=0).read_text(encoding="utf-8")

    study = studies.plane(0)
    refined = {"learning_rate": [[0.1, 0.2]] * 5, "scalar": 0.5, "ragged": [[1], []]}
    study.tell(study.ask()[0], {"loss": 1.0}, extras={"refined": refined})
    assert re.findall(r"Schedule of (\w+)", page(study)) == ["learning_rate"]

    study = kr.Study([one_of("arm", ["steady", "lucky"]) | {"control": "steady"}], {"gain": "max"})
    study.attach([{"arm": "steady", "gain": 5.0 + i % 2} for i in range(20)])
    study.attach([{"arm": "lucky", "gain": 0.0 if i else 9.0} for i in range(20)])
    assert study.best().parameters == {"arm": "lucky"}
    assert re.findall(r"<dd[^>]*>(\w+)</dd>", page(study)) == ["steady"]
    assert "The control is the best arm so far." in page(study)
    study.attach([{"arm": "lucky", "gain": 9.0 + i % 2} for i in range(100)])
    assert "The best arm very likely beats the control." in page(study)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(ImportError, match=r"^[^\n]*pip install 'keras-revopt\[plots\]'$"):
        kr.report(studies.plane(0), tmp_path / "report.html")


def test_a_failure_keeps_the_earlier_report(monkeypatch, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("earlier")
    monkeypatch.setattr(observed, "plot_progress", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kr.report(studies.plane(0), path, verbose=0)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_verbose_zero_is_silent(capfd, tmp_path):
    kr.report(studies.plane(1), tmp_path / "new" / "report.html", verbose=0)
    assert capfd.readouterr() == ("", "")
