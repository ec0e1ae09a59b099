"""The search with hypergradients beside Ax, Optuna and random search, on four training runs.

    tox -e peers -- python benchmarks/hypergradient_search.py --plot docs/images/trials.png
    tox -e peers -- python benchmarks/hypergradient_search.py --fresh --tasks w3
    tox -e peers -- python benchmarks/hypergradient_search.py --peers optuna ax random

Runs are kept in benchmarks/results/, and only missing ones are made. Delete a file to repeat it.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from search_peers import PEERS

from keras_revopt import benchmarks
from keras_revopt.benchmarks.comparison import curves, group, markdown, median_interval

RESULTS = Path(__file__).parent / "results"
OUR_FILE = RESULTS / "hypergradient-search.jsonl"
PEERS_FILE = RESULTS / "hypergradient-search-peers.jsonl"
OURS, VALUES_ONLY = "hypergradients", "values only"
BUDGET = 100
OUR_BUDGETS = {"autoencoder": 30}
TITLES = {
    "w3": "Tanh net, momentum",
    "convnet": "ReLU convolutions, Adam",
    "mixed": "Architecture and training",
    "autoencoder": "Autoencoder, AdamW",
}
LOOKS = {
    OURS: ("keras-revopt, hypergradients", "#d55e00"),
    VALUES_ONLY: ("keras-revopt, values only", "#e69f00"),
    "ax": ("Ax", "#0072b2"),
    "optuna": ("Optuna GPSampler", "#009e73"),
    "optuna with fit": ("Optuna GPSampler, trials by fit", "#7fcdb0"),
    "random": ("random", "#999999"),
}


def run_missing(args):
    """Makes the runs that the files lack, and returns those that `--fresh` keeps out of them."""
    path = PEERS_FILE if args.peers else None if args.fresh else OUR_FILE
    saved = {run.key for run in benchmarks.load(path)} if path and path.exists() else set()
    runs = []
    for name in args.tasks:
        for method in args.peers or args.methods:
            trials = (args.trials or OUR_BUDGETS.get(name, 40)) if method == OURS else BUDGET
            seeds = [s for s in range(args.seeds) if (name, method, s, trials, 1) not in saved]
            if seeds:
                runs += search(name, args.data, method, trials, seeds, path)
    return runs


def search(task, data, method, trials, seeds, path):
    import training_problems  # TensorFlow and the data load only if a run is missing
    import training_tasks

    problem = training_problems.Trials(training_tasks.load(task, data)).problem(trials)
    searcher = training_problems.WithHypergradients if method == OURS else PEERS.get(method)
    if method != OURS:
        problem = replace(problem, with_gradients=None)
    return benchmarks.run([problem], {method: searcher}, seeds, path, timed=False)


def in_order(runs):
    order = [*TITLES, *LOOKS, *PEERS]
    return sorted(
        runs, key=lambda run: (order.index(run.problem), order.index(run.method), run.seed)
    )


def best_peer(methods):
    """The name and the median final loss of the peer for which that is lowest."""
    finals = {name: np.median(curves(runs)[:, -1]) for name, runs in methods.items()}
    return min(((name, finals[name]) for name in finals if name in PEERS), key=lambda p: p[1])


def loss_table(runs):
    rows, marks = [], (10, 20, 30, BUDGET)
    for task, methods in group(runs).items():
        for method, seeds in methods.items():
            losses = np.median(curves(seeds), axis=0)
            tests = np.median([run.test_losses[: len(losses)] for run in seeds], axis=0)
            cells = [
                f"{losses[n - 1]:.4f} ({tests[n - 1]:.4f})" if n <= len(losses) else ""
                for n in marks
            ]
            rows.append([task, method, len(seeds), *cells])
    return markdown(["Task", "Method", "Seeds", *(f"{n} trials" for n in marks)], rows)


def target_table(runs):
    rows = []
    for task, methods in group(runs).items():
        peer, loss = best_peer(methods)
        ours = methods.get(OURS, [])
        by_seed = ", ".join(str(benchmarks.trials_to_reach([run], loss) or "-") for run in ours)
        medians = [
            benchmarks.trials_to_reach(methods[name], loss) or f"over {methods[name][0].trials}"
            if name in methods
            else ""
            for name in (OURS, VALUES_ONLY)
        ]
        rows.append([task, f"{loss:.4f} ({peer})", medians[0], by_seed, medians[1]])
    header = ["Task", "Best peer after 100", "Trials to reach it", "By seed", "Values only"]
    return markdown(header, rows)


def draw(runs, path, clocks=None):
    """Loss against trials or, for the methods in `clocks[task]`, against their seconds."""
    from matplotlib import pyplot

    tasks = {task: methods for task, methods in group(runs).items() if OURS in methods}
    size = max(3.3 * len(tasks), 10), 4
    figure, panels = pyplot.subplots(1, len(tasks), figsize=size, squeeze=False, dpi=110)
    lines = {}
    for panel, (task, methods) in zip(panels[0], tasks.items(), strict=True):
        target, lowest = best_peer(methods)[1], np.inf
        for method, seeds in methods.items():
            if clocks and method not in clocks[task]:
                continue
            x = clocks[task][method] if clocks else np.arange(1, BUDGET + 1)
            median, low, high = median_interval(curves(seeds)[:, : len(x)])
            (label, colour), x = LOOKS[method], x[: len(median)]
            width = 2.6 if method == OURS else 1.4
            (lines[label],) = panel.plot(x, median, color=colour, linewidth=width)
            panel.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
            lowest = min(lowest, low[-1])
        lines["best peer after 100"] = panel.axhline(target, color="k", linestyle=":", linewidth=1)
        panel.set(title=TITLES[task], xlabel="seconds" if clocks else "trials", xlim=(0, None))
        panel.set_ylim(lowest - 0.02 * target, 1.6 * target)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("best validation loss (median, 90% interval)")
    figure.legend(lines.values(), lines, loc="lower center", ncols=len(lines), frameon=False)
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="an .npz file of MNIST's test images, as x and y")
    parser.add_argument("--tasks", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--methods", nargs="*", choices=[OURS, VALUES_ONLY], default=[OURS])
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="run these instead")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--trials", type=int, help="with hypergradients; by default 40 or 30")
    parser.add_argument("--fresh", action="store_true", help="neither read nor save our runs")
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()

    made = run_missing(args)
    runs = made if args.fresh and not args.peers else benchmarks.load(OUR_FILE)
    runs = in_order(run for run in runs + benchmarks.load(PEERS_FILE) if run.problem in args.tasks)
    print("Median validation loss (test loss)", loss_table(runs), target_table(runs), sep="\n\n")
    if args.plot:
        draw(runs, args.plot)


if __name__ == "__main__":
    main()
