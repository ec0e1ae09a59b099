"""The wall time in which `HypergradientTuner` reaches the loss that the best peer ends with.

    tox -e peers -- python benchmarks/hypergradient_search_time.py --tasks w3 convnet
    tox -e peers -- python benchmarks/hypergradient_search_time.py --plot docs/images/time.png

Each side's clock, the seconds at the end of each trial, comes from one search with seed 0. The
number of trials that each needs comes from the six seeds of hypergradient_search.py.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace

import hypergradient_search as search
import numpy as np
from search_peers import PEERS

import keras_revopt as kr
from keras_revopt.benchmarks.comparison import group, markdown

CLOCKS = search.RESULTS / "hypergradient-search-clocks.json"
LOOP, FIT = "optuna", "optuna with fit"
LONG = 0.5  # seconds a trial, from which the peer's 100 trials are not all trained in full


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def tuner_clock(task, trials):
    """A whole search on disk: compiling, hypergradients, suggestions and saved weights."""
    from training_problems import trainer_arguments

    def declare(hp, kind):
        return {
            p["name"]: hp.Choice(p["name"], p["values"], p["is_ordered"])
            if kind == "choice"
            else hp.Float(p["name"], *p["bounds"], sampling="log" if p["log_scale"] else "linear")
            for p in task.parameters
            if p["type"] == kind
        }

    tuner_class = kr.HypergradientTuner  # imports are left out on both sides
    with tempfile.TemporaryDirectory() as directory:
        began = time.time()
        tuner = tuner_class(
            lambda hp: task.build(**declare(hp, "choice")),
            lambda hp, weights: task.training(
                declare(hp, "range"), [tuple(weight.shape) for weight in weights]
            ),
            max_trials=trials,
            seed=0,
            directory=directory,
            **trainer_arguments(task),
        )
        tuner.search(*task.splits[0], validation_data=task.splits[1], verbose=0)
        return [trial.finished - began for trial in tuner.study.trials]


def fit_trial(task, choices):
    """A trial as Keras users write it: a new model, `fit` and `evaluate`."""
    model, (x, y) = task.build(**choices), task.splits[0]
    model.fit(x, y, task.batch_size, task.steps * task.batch_size // len(x), verbose=0)
    model.evaluate(*task.splits[1], task.batch_size, verbose=0)


def peer_clocks(task):
    """Optuna's search, with its trials as a compiled loop and as calls of `fit`."""
    from training_problems import Trials

    trials = Trials(task)
    (settings,) = PEERS["random"](trials.problem(1), 0).ask(1)
    first, *warm = (seconds(trials.plain, settings) for _ in range(4))
    is_long = np.median(warm) > LONG
    trials = Trials(replace(task, steps=20) if is_long else task)
    peer, suggesting, training = PEERS["optuna"](trials.problem(search.BUDGET), 0), [], []
    for _ in range(search.BUDGET):
        began = time.perf_counter()
        (asked,) = peer.ask(1)
        suggested = time.perf_counter()
        peer.tell({"loss": trials.plain(asked)["loss"]}, None)
        suggesting.append(suggested - began)
        training.append(time.perf_counter() - suggested)
    if is_long:
        training = [first, *[np.median(warm)] * (search.BUDGET - 1)]
    fitting = min(seconds(fit_trial, task, task.choices(settings)) for _ in range(2))
    clocks = {LOOP: np.add(suggesting, training), FIT: np.add(suggesting, fitting)}
    return {name: np.cumsum(clock) for name, clock in clocks.items()}, np.median(warm), fitting


def measure(name, data, trials):
    import torch  # noqa: F401  Optuna would import it during a suggestion.
    import training_tasks

    kr.strategies.Bayesian()
    task = training_tasks.load(name, data)
    clocks, loop, fit = peer_clocks(task)
    clocks[search.OURS] = tuner_clock(task, trials)
    rounded = {side: np.round(clock, 2).tolist() for side, clock in clocks.items()}
    return {"clocks": rounded, "loop": round(loop, 3), "fit": round(fit, 3)}


def table(measured, needed):
    rows = []
    for name, record in measured.items():
        clocks, count = record["clocks"], needed[name]
        own = clocks[search.OURS]
        ours = own[count - 1] if count and count <= len(own) else None
        costs = record["loop"], record["fit"], np.median(np.diff(own)), own[0]
        row = [name, *(f"{cost:.2g} s" for cost in costs)]
        row.append(f"{ours:.0f} s ({count} trials)" if ours else "not reached")
        for total in (clocks[LOOP][-1], clocks[FIT][-1]):
            row.append(f"{total:.0f} s" + (f" ({ours / total:.2f})" if ours else ""))
        rows.append(row)
    header = ["Loop trial", "`fit` trial", "Our trial", "Our first", "Ours to the target"]
    return markdown(["Task", *header, "Optuna, loop", "Optuna, `fit`"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="an .npz file of MNIST's test images, as x and y")
    parser.add_argument("--tasks", nargs="+", choices=search.TITLES, default=[], help="to time")
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()

    runs = search.in_order(kr.benchmarks.load(search.OUR_FILE, search.PEERS_FILE))
    needed = {
        name: kr.benchmarks.trials_to_reach(methods[search.OURS], search.best_peer(methods)[1])
        for name, methods in group(runs).items()
        if search.OURS in methods
    }
    measured = json.loads(CLOCKS.read_text()) if CLOCKS.exists() else {}
    for name in args.tasks:
        measured[name] = measure(name, args.data, max(needed.get(name) or 0, 20))
        CLOCKS.write_text(json.dumps(measured) + "\n")
    print(table(measured, needed))
    if args.plot:
        clocks = {name: record["clocks"] for name, record in measured.items()}
        runs += [replace(run, method=FIT) for run in runs if run.method == LOOP]
        search.draw([run for run in runs if run.problem in clocks], args.plot, clocks)


if __name__ == "__main__":
    main()
