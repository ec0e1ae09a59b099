"""The time of whole searches, and of one suggestion among many results. Imports do not count."""

import importlib
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from search_peers import PEERS

from keras_revopt.benchmarks import PROBLEMS
from keras_revopt.benchmarks.searcher import StudySearcher

IMPORTS = {
    None: ["keras_revopt.strategies.bayesian", "scipy.stats"],
    "ax": ["ax.api.client"],
    "optuna": ["optuna", "torch", "scipy.stats", "scipy.optimize"],
}


def in_fresh_process(function, method, *arguments):
    """So that tracing and other first-call costs count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, method, *arguments).result()


def start(method, problem):
    for module in IMPORTS[method]:
        importlib.import_module(module)
    return PEERS.get(method, StudySearcher)(problem, 0)


def step(searcher, problem, noise):
    metrics = problem.evaluate(searcher.ask(1)[0])
    searcher.tell(
        {k: v + noise.normal(0, problem.noise.get(k, 0)) for k, v in metrics.items()}, None
    )


def search_seconds(method, name, patience=np.inf):
    """The seconds and the trials run, which are fewer than all if `patience` seconds ran out."""
    problem, noise = PROBLEMS[name], np.random.default_rng(0)
    searcher, began, trials = start(method, problem), time.perf_counter(), 0
    while trials < problem.trials and time.perf_counter() - began < patience:
        step(searcher, problem, noise)
        trials += 1
    return time.perf_counter() - began, trials


def suggestion_seconds(method, count, suggestions):
    """The seconds of each suggestion after `count` random results, and the peak MB added."""
    problem, rng = PROBLEMS["hartmann6"], np.random.default_rng(0)
    searcher, names = start(method, problem), [p["name"] for p in problem.parameters]
    places = [
        dict(zip(names, x, strict=True)) for x in rng.random((count - suggestions, 6)).tolist()
    ]
    rows = [(p, problem.evaluate(p)["loss"] + rng.normal(0, 0.01)) for p in places]
    if method is None:
        searcher.study.attach([p | {"loss": loss} for p, loss in rows])
    else:
        import optuna

        space = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
        make = optuna.trial.create_trial
        searcher.study.add_trials(make(params=p, distributions=space, value=v) for p, v in rows)
    before, seconds = _peak_megabytes(), []
    for _ in range(suggestions):
        began = time.perf_counter()
        step(searcher, problem, rng)
        seconds.append(time.perf_counter() - began)
    return seconds, _peak_megabytes() - before


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
