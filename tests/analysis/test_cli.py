import json
import subprocess
import sys

import pytest

import keras_revopt as kr
from keras_revopt.benchmarks.problem import floats, one_of
from keras_revopt.cli import main
from tests.analysis import studies


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, status=0):
        assert main(line.split()) == status
        output = capsys.readouterr()
        return (output.err if status else output.out).splitlines()

    return call


def test_trials_and_best_of_a_running_study(command):
    study = studies.training(12, directory="runs")
    study.ask()
    lines = command("trials runs")
    assert lines[0].startswith("13 trials (") and lines[0].endswith("with latency <= 10.")
    assert lines[1].split()[:5] == ["trial", "status", "loss", "latency", "rate"]
    assert [line.split()[1] for line in lines[2:]] == [trial.status for trial in study.trials]
    best = study.best()
    assert command("best runs")[0].startswith(f"Trial {best.number}: loss = ")
    assert json.loads(command("best runs --json")[0])["parameters"] == best.parameters
    assert [line.split()[0] for line in command("trials runs --top 1")[2:]] == [str(best.number)]


def test_a_study_is_read_while_it_is_making_a_suggestion(command):
    seen = []

    def strategy(request):
        seen.extend(command("trials runs"))
        return [{"x1": 0.5}]

    study = kr.Study(floats([(0, 1)]), {"loss": "min"}, directory="runs", strategy=strategy)
    study.attach({"x1": 0.25}, {"loss": 2.0})
    study.ask()
    assert seen[2].split() == ["0", "completed", "2", "0.25"]


def test_a_tuners_project_is_taken_as_it_is(command, tmp_path):
    class Tuner(kr.BayesianTuner):
        def run_trial(self, trial):
            return {"val_loss": trial.hyperparameters.Float("rate", 0.0, 1.0) ** 2}

    tuner = Tuner(objective="val_loss", max_trials=3, directory="runs", project_name="a", seed=0)
    tuner.search()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    (best,) = command("best runs/a --json")[-1:]
    assert json.loads(best)["parameters"] == tuner.get_best_hyperparameters()[0].values
    assert command("report runs/a -q") == ["Wrote report.html"]
    assert before == {path: path.read_bytes() for path in before}


def test_best_lists_the_front_of_several_objectives(command):
    study = kr.Study(floats([(0, 1)]), {"a": "min", "b": "min"}, directory="runs", metrics=["c"])
    for x, a, b in [(0.0, 1, 2), (0.5, 3, 3), (1.0, 2, 1)]:
        study.attach({"x1": x}, {"a": a, "b": b, "c": float("nan")})
    found = [json.loads(line, parse_constant=pytest.fail) for line in command("best runs --json")]
    assert [trial["number"] for trial in found] == [0, 2]


def test_control_characters_do_not_reach_the_terminal(command):
    study = kr.Study([one_of("kind", ["\x1b[2J\n", "é"])], {"loss": "min"}, directory="runs")
    study.ask(2)
    assert sorted(line.split()[-1] for line in command("trials runs")[2:]) == [r"\x1b[2J\n", "é"]


def test_listing_loads_nothing_heavy(tmp_path):
    studies.plane(3, directory=tmp_path)
    script = f"""
import sys
from keras_revopt.cli import main
for line in (["trials", {str(tmp_path)!r}], ["best", {str(tmp_path)!r}], ["problems"]):
    assert main(line) == 0
assert not {{"tensorflow", "keras", "scipy", "plotly", "sklearn", "pandas"}} & set(sys.modules)
assert main(["report", {str(tmp_path)!r}, "--no-model", "-o", {str(tmp_path / "a.html")!r}]) == 0
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    helped = subprocess.run([sys.executable, "-m", "keras_revopt", "--help"], capture_output=True)
    assert b"usage: keras-revopt" in helped.stdout


def test_report(command, tmp_path):
    studies.plane(2, directory="runs")
    assert command("report runs -q") == ["Wrote report.html"]
    assert "Best configuration" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_benchmark_with_a_users_method_then_compare(command, tmp_path):
    (tmp_path / "my_methods.py").write_text(
        "def lucky(request):\n    return [{'x1': 3.14159265, 'x2': 2.275}]\n"
    )
    table = command(
        "benchmark branin --methods random my_methods:lucky --seeds 2 --trials 3 "
        "--results out/r.jsonl --plot r.html"
    )
    assert table[-1].replace(" ", "") == "|Meanrankattheend|||2.00|1.00|"
    assert command("compare out/r.jsonl") == table
    assert "my_methods:lucky" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("trials nowhere", "Give the directory that holds"),
        ("report .", "Give the directory that holds"),
        ("best runs", "No trial has completed"),
        ("report runs -o file/report.html", "Choose a path that you can write to"),
        ("report runs -o runs/study.db", "ends in .html"),
        ("benchmark brannin", "Choose from: branin"),
        ("benchmark branin --methods ax", "Choose default, sobol, random"),
        ("benchmark branin --methods json:nothing", "MODULE:NAME"),
        ("benchmark branin --results file/r.jsonl", "Choose a file that you can write to"),
        ("benchmark branin --results file", "Name another file"),
        ("benchmark branin --plot file/r.html", "Choose a path that you can write to"),
    ],
)
def test_errors_take_one_line_and_name_the_fix(command, tmp_path, line, fix):
    studies.plane(0, directory="runs")
    (tmp_path / "file").write_text("notes")
    (message,) = command(line, status=1)
    assert fix in message
    assert (tmp_path / "file").read_text() == "notes"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "runs"]
