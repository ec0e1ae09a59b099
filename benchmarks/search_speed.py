"""The time of a whole search, and of one suggestion as trials pile up, beside the peers'.

    tox -e peers -- python benchmarks/search_speed.py searches
    tox -e peers -- python benchmarks/search_speed.py interfaces
    tox -e peers -- python benchmarks/search_speed.py suggestions
    python benchmarks/search_speed.py gradients

Each search has a fresh process, so tracing and other first-call costs count. Imports do not.
The last two tables are in CPU time, with the peer on one thread.
"""

import argparse
import importlib
import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
from search_peers import PEERS, Optuna
from threadpoolctl import threadpool_limits

import keras_revopt as kr
from keras_revopt import benchmarks
from keras_revopt.benchmarks.comparison import markdown
from keras_revopt.benchmarks.problem import floats
from keras_revopt.benchmarks.searcher import StudySearcher
from keras_revopt.benchmarks.synthetic import off_centre

OURS = "keras-revopt"
IMPORTS = {
    OURS: ["keras_revopt.strategies.bayesian", "scipy.stats", "scipy.optimize"],
    "optuna": ["optuna", "torch", "scipy.stats", "scipy.optimize"],
    "ax": ["ax.api.client"],
    "keras-tuner": ["keras_tuner"],
}
SLOW = {"ax", "keras-tuner"}
# A problem, the lengths at which its search is timed, and how long the slow peers run.
SEARCHES = [("branin", [30], 30), ("hartmann6", [60, 100], 60)]
LENGTHS = 10, 20, 200


def in_fresh_process(method, function, *arguments):
    """What `function` returns, the imports' seconds, and the peak MB before and after it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(after_imports, method, function, *arguments).result()


def after_imports(method, function, *arguments):
    began = time.perf_counter()
    for module in IMPORTS[method]:
        importlib.import_module(module)
    importing, before = time.perf_counter() - began, peak_megabytes()
    return function(*arguments), importing, before, peak_megabytes()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timed_search(method, name, trials):
    problem = replace(benchmarks.PROBLEMS[name], trials=trials)
    return benchmarks.run([problem], {method: PEERS.get(method)}, seeds=1, verbose=0)[0].seconds


def searches(args):
    methods = [OURS, *args.peers]
    rows, imports = [], {method: [] for method in methods}
    for name, lengths, slow_length in SEARCHES:
        seconds = {}
        for method in methods:
            if trials := slow_length if method in SLOW else lengths[-1]:
                found = in_fresh_process(method, timed_search, method, name, trials)
                seconds[method] = found[0]
                imports[method].append(found[1])
        for length in lengths:
            ends = {m: s[length - 1] for m, s in seconds.items() if len(s) >= length}
            cells = {m: f"{s:.2f} s ({s / ends[OURS]:.1f}x)" for m, s in ends.items()}
            rows.append([f"{name}, {length} trials", *(cells.get(m, "") for m in methods)])
    rows.append(["Imports, not counted", *(f"{np.median(imports[m]):.1f} s" for m in methods)])
    print(markdown(["Search", *methods], rows))


def timed_interface(interface, name):
    """Seconds from the start to the end of each trial."""
    problem, began, seconds = benchmarks.PROBLEMS[name], time.perf_counter(), []

    def evaluate(parameters):
        seconds.append(time.perf_counter() - began)
        return problem.evaluate(parameters)["loss"]

    if interface == "optimize":
        settings = {"minimize": True, "total_trials": LENGTHS[-1], "seed": 0, "verbose": 0}
        kr.optimize(problem.parameters, evaluate, **settings)
        return seconds
    with tempfile.TemporaryDirectory() as directory:
        directory = directory if interface == "Study on disk" else None
        study = kr.Study(problem.parameters, {"loss": "min"}, directory=directory, seed=0)
        for _ in range(LENGTHS[-1]):
            (trial,) = study.ask()
            study.tell(trial, {"loss": evaluate(trial.parameters)})
    return seconds


def interfaces(args):
    name = args.problem or "rosenbrock4"
    found = {
        interface: in_fresh_process(OURS, timed_interface, interface, name)
        for interface in ("Study", "Study on disk", "optimize")
    }
    found["Optuna"] = in_fresh_process("optuna", timed_search, "optuna", name, LENGTHS[-1])
    rows = []
    for interface, (seconds, _, before, after) in found.items():
        times = (f"{seconds[length - 1]:.2f} s" for length in LENGTHS)
        rows.append([interface, *times, f"{before:.0f} + {after - before:.0f} MB"])
    print(markdown([name, *(f"{n} trials" for n in LENGTHS), "Memory: imports + search"], rows))


def suggestions(args):
    """Ours runs the whole search. Optuna is given our trials and timed for five more."""
    problem = benchmarks.PROBLEMS[args.problem or "hartmann6"]
    ours = StudySearcher(problem, 0)
    seconds = [timed_trial(ours, problem) for _ in range(500)]
    beside = "optuna" in args.peers
    if beside:
        optuna_seconds(problem, ours.study.trials[:10])  # its first call
    rows = []
    for start, end in itertools.pairwise([10, 50, 100, 200, 300, 400, 500]):
        figures = [summary(seconds[start:end]) for summary in (np.median, np.mean, np.max)]
        if beside:
            figures.append(optuna_seconds(problem, ours.study.trials[: (start + end) // 2]))
        rows.append([f"{start + 1} to {end}", *(f"{1000 * s:.0f} ms" for s in figures)])
    header = [f"Trials of {problem.name}", "Median", "Mean", "Slowest", *["Optuna"] * beside]
    print(markdown(header, rows))


def timed_trial(searcher, problem):
    began = time.process_time()
    (parameters,) = searcher.ask(1)
    searcher.tell(problem.evaluate(parameters), None)
    return time.process_time() - began


def optuna_seconds(problem, trials):
    import optuna
    import torch

    torch.set_num_threads(1)
    peer = Optuna(problem, 0)
    space = {
        p["name"]: optuna.distributions.FloatDistribution(*p["bounds"]) for p in problem.parameters
    }
    peer.study.add_trials(
        optuna.trial.create_trial(params=t.parameters, distributions=space, value=t.metrics["loss"])
        for t in trials
    )
    with threadpool_limits(1):
        return np.median([timed_trial(peer, problem) for _ in range(5)])


def rippled_bowl(parameters):
    """The metrics and every derivative."""
    x = np.array(list(parameters.values())) - off_centre(len(parameters))
    slopes = dict(zip(parameters, 2 * x + np.sin(6 * x), strict=True))
    return {"loss": np.sum(x**2 + (1 - np.cos(6 * x)) / 6)}, {"loss": slopes}


def gradients(args):
    """Six suggestions after random results. The first fits from nothing, and may trace."""
    importlib.import_module(IMPORTS[OURS][0])
    rows, before = [], peak_megabytes()
    for settings, trials in (20, 50), (50, 200):
        study, seconds = kr.Study(floats([(-1, 1)] * settings), {"loss": "min"}, seed=0), []
        for parameters in study.space.decode(study.space.sample(trials, 0)):
            study.attach(parameters, *rippled_bowl(parameters))
        for _ in range(6):
            began = time.process_time()
            (trial,) = study.ask()
            seconds.append(time.process_time() - began)
            study.tell(trial, *rippled_bowl(trial.parameters))
        times = (f"{s:.2f} s" for s in (seconds[0], np.median(seconds[1:]), max(seconds[1:])))
        memory = f"{peak_megabytes() - before:.0f} MB"
        rows.append([f"{trials} trials of {settings} settings", *times, memory])
    header = ["With gradients", "First", "Median of the next five", "Slowest", "Added memory"]
    print(markdown(header, rows))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (searches, interfaces, suggestions, gradients)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--peers", nargs="*", default=["optuna", "ax", "keras-tuner"])
    parser.add_argument("--problem", help="a continuous one, for interfaces and suggestions")
    args = parser.parse_args()
    tables[args.table](args)
