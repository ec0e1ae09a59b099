"""The time of a whole search, and of one suggestion as trials pile up, beside the peers'.

    tox -e peers -- python benchmarks/search_speed.py searches
    tox -e peers -- python benchmarks/search_speed.py suggestions

Each search has a fresh process, so tracing and other first-call costs count.
"""

import argparse
import importlib
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
from search_peers import PEERS, Optuna

from keras_revopt import benchmarks
from keras_revopt.benchmarks.comparison import markdown
from keras_revopt.benchmarks.searcher import StudySearcher

OURS = "keras-revopt"
IMPORTS = {
    OURS: ["keras_revopt.strategies.bayesian", "scipy.stats", "scipy.optimize"],
    "optuna": ["optuna", "torch", "scipy.stats", "scipy.optimize"],
    "ax": ["ax.api.client"],
    "keras-tuner": ["keras_tuner"],
}
SEARCHES = [
    ("branin", 30, list(IMPORTS)),
    ("hartmann6", 60, list(IMPORTS)),
    ("conditional6", 27, list(IMPORTS)),
    ("hartmann6", 100, [OURS, "optuna"]),
    ("ackley20", 100, [OURS, "optuna"]),
]


def timed_search(method, name, trials):
    began = time.perf_counter()
    for module in IMPORTS[method]:
        importlib.import_module(module)
    importing = time.perf_counter() - began
    problem = replace(benchmarks.PROBLEMS[name], trials=trials)
    (run,) = benchmarks.run([problem], {method: PEERS.get(method)}, seeds=1, verbose=0)
    return importing, run.seconds[-1]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def searches(methods):
    rows, imports = [], {method: [] for method in methods}
    for name, trials, entrants in SEARCHES:
        seconds = {}
        for method in (method for method in methods if method in entrants):
            importing, seconds[method] = in_fresh_process(timed_search, method, name, trials)
            imports[method].append(importing)
        cells = {m: f"{s:.2f} s ({s / seconds[OURS]:.1f}x)" for m, s in seconds.items()}
        rows.append([f"{name}, {trials} trials", *(cells.get(method, "") for method in methods)])
    rows.append(
        ["Imports, not counted above", *(f"{np.median(imports[m]):.1f} s" for m in methods)]
    )
    print(markdown(["Search", *methods], rows))


def suggestions(name, trials):
    """Ours runs the whole search. Optuna is given our trials and timed for five more."""
    problem = benchmarks.PROBLEMS[name]
    ours = StudySearcher(problem, 0)
    seconds = [timed_trial(ours, problem) for _ in range(trials)]
    optuna_seconds(problem, ours.study.trials[:10])  # its first call
    ends = [end for end in (10, 25, 50, 100, 200, 300, 400, 500) if end <= trials]
    rows = []
    for start, end in itertools.pairwise(ends):
        peer = optuna_seconds(problem, ours.study.trials[: (start + end) // 2])
        figures = np.median(seconds[start:end]), np.max(seconds[start:end]), peer
        rows.append([f"{start + 1} to {end}", *(f"{1000 * figure:.0f} ms" for figure in figures)])
    print(markdown([f"Trials of {name}", "Median", "Slowest", "Optuna's median, mid-range"], rows))


def timed_trial(searcher, problem):
    began = time.perf_counter()
    (parameters,) = searcher.ask(1)
    searcher.tell(problem.evaluate(parameters), None)
    return time.perf_counter() - began


def optuna_seconds(problem, trials):
    import optuna

    peer = Optuna(problem, 0)
    space = {
        p["name"]: optuna.distributions.FloatDistribution(*p["bounds"]) for p in problem.parameters
    }
    peer.study.add_trials(
        optuna.trial.create_trial(params=t.parameters, distributions=space, value=t.metrics["loss"])
        for t in trials
    )
    return np.median([timed_trial(peer, problem) for _ in range(5)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["searches", "suggestions"])
    parser.add_argument("--peers", nargs="*", default=["optuna", "ax", "keras-tuner"])
    parser.add_argument("--problem", default="hartmann6", help="a continuous one")
    parser.add_argument("--trials", type=int, default=500)
    args = parser.parse_args()
    if args.table == "searches":
        searches([OURS, *args.peers])
    else:
        suggestions(args.problem, args.trials)
