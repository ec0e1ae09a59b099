"""The time of the command line and of a report, for 1,000 trials of 20 parameters.

    python benchmarks/report_speed.py [--trials N]

With Chromium on PATH, it also times the page in the browser.
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras_revopt as kr
from keras_revopt.benchmarks.comparison import markdown
from keras_revopt.benchmarks.problem import between, floats, one_of

SPACE = [
    between("rate", 1e-5, 1.0, log=True),
    between("units", 8, 512, log=True),
    one_of("optimizer", {"adam": [], "sgd": ["momentum"], "rmsprop": []}),
    between("momentum", 0.0, 0.99),
    *floats([(0, 1)] * 16),
]


def loss(p):
    bowl = sum((p[f"x{i}"] - 0.3) ** 2 / i for i in range(1, 17))
    rate = 0.2 * (math.log10(p["rate"]) + 3) ** 2
    return bowl + rate + 4 / p["units"] + (p["optimizer"] != "adam") - 0.5 * p.get("momentum", 0)


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return f"{time.perf_counter() - began:.2f} s"


def command(*words):
    subprocess.run([sys.executable, "-m", "keras_revopt", *words], check=True, capture_output=True)


def browser_rows(path, chromium):
    from playwright.sync_api import sync_playwright

    def draw(plots):
        for plot in plots:
            plot.scroll_into_view_if_needed()
            plot.and_(page.locator(".drawn")).wait_for()

    def load():
        page.goto(path.as_uri())
        draw([page.locator(".plot").first])

    def switch():
        page.locator("select").first.select_option("loss: x1")
        page.locator(".gtitle", has_text="along x1,").wait_for()

    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-swiftshader"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        return [
            ["Open the page, to its first plot", timed(load)],
            ["Scroll through all the other plots", timed(draw, page.locator(".plot").all())],
            ["Choose another slice", timed(switch)],
            ["Sort the table", timed(page.click, "th:has-text('loss')")],
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--output", type=Path, help="keep the page here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        study = kr.Study(
            SPACE, {"loss": "min"}, directory=directory, seed=0, strategy=kr.strategies.Random()
        )
        for trial in study.ask(args.trials):
            study.tell(trial, {"loss": loss(trial.parameters) if trial.number % 50 else math.nan})
        page = (args.output or Path(directory, "report.html")).resolve()
        rows = [
            ["`keras-revopt --help`", timed(command, "--help")],
            ["`keras-revopt trials`", timed(command, "trials", directory)],
            ["`keras-revopt best`", timed(command, "best", directory)],
            ["`keras-revopt report`", timed(command, "report", directory, "-o", page)],
            ["Size of the page", f"{page.stat().st_size / 1e6:.1f} MB"],
        ]
        if chromium := shutil.which("chromium"):
            rows += browser_rows(page, chromium)
    print(markdown([f"{args.trials:,} trials", ""], rows))


if __name__ == "__main__":
    main()
