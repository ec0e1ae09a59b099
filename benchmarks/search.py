"""Regret of the default search beside Ax, Optuna, keras-tuner and random search.

    python benchmarks/search.py held-out            # tables, after running what is missing
    python benchmarks/search.py tuning --fresh      # run our method anew, and keep nothing
    python benchmarks/search.py held-out --workers 4
    python benchmarks/search.py tuning --problems branin hartmann6 --float32
    tox -e peers -- python benchmarks/search.py held-out --peers ax optuna

Runs are kept in benchmarks/results/; delete a file to repeat its runs.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from search_peers import PEERS

import keras_revopt as kr
from keras_revopt import benchmarks
from keras_revopt.benchmarks.comparison import curves, group, markdown

RESULTS = Path(__file__).parent / "results"
OURS = "keras-revopt"
# The halves were fixed before the search was written. Defaults are chosen on "tuning" alone.
SETS = {
    "tuning": ["branin", "hartmann6", "noisy-hartmann3", "mixed5", "svm-digits"],
    "held-out": [
        "rosenbrock4",
        "ackley20",
        "noisy-styblinski3",
        "conditional6",
        "boosting-diabetes",
    ],
}


def median_curve(runs):
    return np.median(curves(runs), axis=0)


def best_peer(methods):
    """The name and the median final regret of the peer for which that is lowest."""
    finals = {name: median_curve(runs)[-1] for name, runs in methods.items() if name in PEERS}
    return min(finals.items(), key=lambda item: item[1])


def progress_table(runs):
    rows = []
    for problem, methods in group(runs).items():
        peer, regret = best_peer(methods)
        trials = methods[OURS][0].trials
        early = {name: median_curve(seeds)[trials // 3 - 1] for name, seeds in methods.items()}
        early_peer = min(early.keys() - {OURS}, key=early.get)
        reached = benchmarks.trials_to_reach(methods[OURS], regret) or "not reached"
        thirds = f"{early[OURS]:.3g}", f"{early[early_peer]:.3g} ({early_peer})"
        rows.append([problem, *thirds, f"{regret:.3g} ({peer})", f"{reached} of {trials}"])
    header = [
        "Ours at a third",
        "Best peer at a third",
        "Best peer at the end",
        "Our trials to that",
    ]
    return markdown(["Problem", *header], rows)


def workers_table(alone, together):
    """Rounds to the median regret that one worker has half way through, and at the end."""
    rows = []
    for problem, methods in group(together).items():
        (batches,), single = methods.values(), group(alone)[problem][OURS]
        size, curve, row = batches[0].batch_size, median_curve(single), [problem]
        for regret in curve[[len(curve) // 2 - 1, -1]]:
            one = benchmarks.trials_to_reach(single, regret)
            trials = benchmarks.trials_to_reach(batches, regret)
            rounds = trials and -(-trials // size)
            row.append(f"{rounds} of {one} ({rounds / one:.0%})" if trials else "not reached")
        rows.append(row)
    return markdown(["Problem", "Rounds to the half-way regret", "To the final regret"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--problems", nargs="+", help="a part of the set")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="run these peers, and stop")
    parser.add_argument("--fresh", action="store_true", help="neither read nor save our runs")
    parser.add_argument("--workers", type=int, help="also search in batches of this size")
    parser.add_argument("--float32", action="store_true", help="also search as a TPU would")
    args = parser.parse_args()

    names = args.problems or SETS[args.set]
    peers_file = RESULTS / "search-peers.jsonl"
    if args.peers:
        peers = {name: PEERS[name] for name in args.peers}
        benchmarks.run(names, peers, args.seeds, peers_file, timed=False)
        return
    our_file = None if args.fresh else RESULTS / "search-ours.jsonl"
    ours = benchmarks.run(names, {OURS: None}, args.seeds, our_file, timed=False)
    runs = ours + [
        run for run in benchmarks.load(peers_file) if run.problem in names and run.seed < args.seeds
    ]
    print(benchmarks.table(runs), progress_table(runs), sep="\n\n")
    if args.workers:
        # Half of one worker's rounds.
        problems = [benchmarks.PROBLEMS[name] for name in names]
        problems = [replace(p, trials=-(-p.trials // 2) * args.workers) for p in problems]
        batches = benchmarks.run(problems, {OURS: None}, args.seeds, our_file, args.workers, False)
        print("", workers_table(ours, batches), sep="\n")
    if args.float32:
        single = {"float32": kr.strategies.Bayesian(jit_compile=True, dtype="float32")}
        rounded = benchmarks.run(names, single, args.seeds, our_file, timed=False)
        print("", benchmarks.table(ours + rounded), sep="\n")


if __name__ == "__main__":
    main()
