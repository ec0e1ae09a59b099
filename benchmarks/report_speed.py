"""Time and peak memory of the command line and the report, beside Optuna's, at 20 parameters.

    tox -e peers -- python benchmarks/report_speed.py [--trials 100 1000]

Every command is a new process, so imports count. With Chromium on PATH and Playwright installed,
the largest page is also timed in the browser.
"""

import argparse
import importlib.util
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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


OURS = ["-m", "keras_revopt"]
OPTUNA = ["-c", "import sys; from optuna.cli import main; sys.exit(main())"]
# Optuna's nearest page. Its slices and contours show the trials, and no model.
OPTUNA_PAGE = """
import sys, optuna
from optuna import visualization as v
study = optuna.load_study(study_name="a", storage=sys.argv[1])
top = list(optuna.importance.get_param_importances(study))[:3]
figures = [v.plot_optimization_history(study), v.plot_param_importances(study), v.plot_slice(study),
           v.plot_contour(study, top), v.plot_parallel_coordinate(study)]
with open(sys.argv[2], "w") as page:
    for place, figure in enumerate(figures):
        page.write(figure.to_html(full_html=False, include_plotlyjs=not place))
"""


def fill(directory, count):
    """A study of random trials, of which one in fifty fails."""
    strategy = kr.strategies.Random()
    study = kr.Study(SPACE, {"loss": "min"}, directory=directory, seed=0, strategy=strategy)
    for trial in study.ask(count):
        study.tell(trial, {"loss": loss(trial.parameters) if trial.number % 50 else math.nan})
    return study


def copy_to_optuna(study, storage):
    import optuna
    from optuna import distributions as d

    def distribution(p):
        if p["type"] == "choice":
            return d.CategoricalDistribution(p["values"])
        kind = d.IntDistribution if isinstance(p["bounds"][0], int) else d.FloatDistribution
        return kind(*p["bounds"], log=p["log_scale"])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {p["name"]: distribution(p) for p in SPACE}
    optuna.create_study(study_name="a", storage=storage).add_trials(
        optuna.create_trial(
            params=trial.parameters,
            distributions={name: space[name] for name in trial.parameters},
            value=trial.metrics["loss"],
        )
        for trial in study.trials
        if trial.status == "completed"
    )


def prepare(root, count):
    if (root / str(count)).exists():
        return
    study = fill(root / str(count), count)
    if importlib.util.find_spec("optuna"):
        copy_to_optuna(study, f"sqlite:///{root}/{count}.db")


def command(*words):
    """The seconds and the peak megabytes of a Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, words)
    return time.perf_counter() - began, usage.ru_maxrss / 1e3


def peer(*words):
    return command(*words) if importlib.util.find_spec("optuna") else None


def row(name, count, ours, theirs):
    cells = ["{:.2f} s, {:.0f} MB".format(*side) if side else "" for side in (ours, theirs)]
    return [f"`{name}`", count, *cells, f"{theirs[0] / ours[0]:.1f}" if theirs else ""]


def command_rows(root, count):
    directory, storage = root / str(count), f"sqlite:///{root}/{count}.db"
    study = ["--study-name", "a", "--storage", storage]
    page = peer("-c", OPTUNA_PAGE, storage, root / "optuna.html")
    output = ["-qo", root / f"{count}.html"]
    pairs = {
        "trials": ([], peer(*OPTUNA, "trials", *study)),
        "best": ([], peer(*OPTUNA, "best-trial", *study)),
        "report --no-model": (output, page),
        "report": (output, page),
    }
    return [
        row(name, f"{count:,}", command(*OURS, *name.split(), directory, *options), theirs)
        for name, (options, theirs) in pairs.items()
    ]


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return f"{time.perf_counter() - began:.2f} s"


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
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--keep", type=Path, help="a directory for the studies, to reuse them")
    args = parser.parse_args()
    os.environ["PYTHONWARNINGS"] = "ignore"  # Optuna's commands are marked as experimental
    with tempfile.TemporaryDirectory() as directory:
        root, largest = (args.keep or Path(directory)).resolve(), max(args.trials)
        # A child's peak memory starts from its parent's, so this process has to stay small.
        with ProcessPoolExecutor(1) as pool:
            list(pool.map(partial(prepare, root), args.trials))
        rows = [row("--help", "", command(*OURS, "--help"), peer(*OPTUNA, "--help"))]
        rows += [line for count in args.trials for line in command_rows(root, count)]
        print(markdown(["Command", "Trials", "keras-revopt", "Optuna", "Times as fast"], rows))
        page = root / f"{largest}.html"
        rows = [["Size", f"{page.stat().st_size / 1e6:.1f} MB"]]
        if (chromium := shutil.which("chromium")) and importlib.util.find_spec("playwright"):
            rows += browser_rows(page, chromium)
        print("", markdown([f"The page of {largest:,} trials", ""], rows), sep="\n")


if __name__ == "__main__":
    main()
