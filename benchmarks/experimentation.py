"""Constraints, trade-offs, fidelities, related tasks, scale, deep surrogates and bandits.

    python benchmarks/experimentation.py TABLE
    tox -e peers -- python benchmarks/experimentation.py TABLE --peers

The tables are regret, speed, cost, related, scale, deep and bandit. Searches are kept in
benchmarks/results/ and not repeated; delete a file to run them again.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import experimentation_cost as costs
import experimentation_models as models
import experimentation_speed as timing
import numpy as np
from search_peers import PEERS

import keras_revopt as kr
from keras_revopt import benchmarks
from keras_revopt.benchmarks import results
from keras_revopt.benchmarks.comparison import curves, group, markdown, median_interval

RESULTS = Path(__file__).parent / "results"
OURS = "keras-revopt"
PROBLEMS = ["constrained-hartmann6", "branin-currin", "dtlz2", "hidden-hartmann6"]
# The images trained on, the hidden units and the batch size.
NETWORKS = {"digits-8000": (slice(8000), 32, 250), "digits-1000": (slice(1000), 64, 100)}
RELATED_NETWORK = slice(5000, 9000), 20, 200


def saved(file, problems, seeds):
    runs = benchmarks.load(RESULTS / file) if (RESULTS / file).exists() else []
    return [run for run in runs if run.problem in problems and run.seed < seeds]


def spread(values):
    return "{:.3g} ({:.3g} to {:.3g})".format(*median_interval(np.array(values)))


def regret(args):
    names = args.problems or PROBLEMS
    if args.peers:
        peers = {name: PEERS[name] for name in ("random", "optuna", "ax")}
        benchmarks.run(names, peers, args.seeds, RESULTS / "features-peers.jsonl", timed=False)
    ours = benchmarks.run(names, {OURS: None}, args.seeds, RESULTS / "features.jsonl", timed=False)
    print(benchmarks.table(ours + saved("features-peers.jsonl", names, args.seeds)))


def speed(args):
    """The median over our seeds. Ax runs one seed, and is stopped at five times that."""
    names, rows = args.problems or PROBLEMS, []
    for name, methods in group(benchmarks.run(names, {OURS: None}, args.seeds)).items():
        seconds = [run.seconds[-1] for run in methods[OURS]]
        rows.append([name, methods[OURS][0].trials, f"{np.median(seconds):.1f} s"])
        rows[-1].append(f"{max(seconds):.1f} s")
        if args.peers:
            taken, trials = timing.search_seconds("ax", name, 5 * np.median(seconds))
            rows[-1].append(f"{trials} trials in {taken:.1f} s")
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
    print(markdown(["Search", "Trials", "Median", "Slowest", *["Ax"] * args.peers], rows))


def scale(args):
    rows = []
    sizes = [(None, count, 4) for count in (1000, 2500, 5000, 10_000, 20_000)]
    for method, count, repeats in sizes + [("optuna", 1000, 2)] * args.peers:
        seconds, memory = timing.in_fresh_process(timing.suggestion_seconds, method, count, repeats)
        later = f"{np.median(seconds[1:]):.2f} s" if repeats > 1 else ""
        rows.append([method or OURS, count, f"{seconds[0]:.2f} s", later, f"{memory:.0f} MB"])
    print(markdown(["Method", "Results", "First suggestion", "Later ones", "Memory added"], rows))


def training(args, *network):
    from experimentation_task import Training, load_digits

    return Training(load_digits(args.data), *network)


def savings(runs, baseline, unit):
    """Each method's median, and when that reaches the baseline's last."""
    rows = []
    for problem, methods in group(runs).items():
        final, budget = np.median(curves(methods[baseline])[:, -1]), methods[baseline][0].trials
        for name, seeds in methods.items():
            reached, found = benchmarks.trials_to_reach(seeds, final), curves(seeds)
            share = f"{reached} ({reached / budget:.0%})" if reached else f"over {found.shape[1]}"
            end = spread(found[:, -1]) if found.shape[1] == budget else ""
            rows.append([problem, name, spread(found[:, budget // 2 - 1]), end, share])
    print(
        markdown(["Task", "Method", "At half", "At the end", f"{unit} to the baseline's end"], rows)
    )


def cost(args):
    names, file = args.problems or list(NETWORKS), "experimentation-cost.jsonl"
    done = {(run.problem, run.method, run.seed) for run in saved(file, names, args.seeds)}
    for name in names:
        network = training(args, *NETWORKS[name])
        for method, search in (costs.SAVERS | (costs.PEER_SAVERS if args.peers else {})).items():
            for seed in (s for s in range(args.seeds) if (name, method, s) not in done):
                share = 1.0 if "full fidelity" in method else 0.75
                run = costs.by_epoch(search, network, seed, round(share * costs.BUDGET))
                results.append(RESULTS / file, replace(run, problem=name, method=method))
    savings(saved(file, names, args.seeds), "full fidelity", "Epochs")


def related(args):
    """The digits' related study tuned a smaller network on mostly other images."""
    losses = [training(args, *shape).loss for shape in (NETWORKS["digits-8000"], RELATED_NETWORK)]
    digits = [benchmarks.Problem("digits-8000", costs.PARAMETERS, f, costs.TRIALS) for f in losses]
    hartmann = replace(benchmarks.PROBLEMS["hartmann6"], trials=40)
    tasks = {"digits-8000": digits, "hartmann6": (hartmann, costs.moved(hartmann, 0.05, 2.0))}
    names, file = args.problems or list(tasks), "experimentation-related.jsonl"
    for target, source in map(tasks.get, names):
        half = {"related study": costs.warm_started(source)}
        if args.peers:
            half["botorch, related study"] = costs.botorch_warm_started(source)
        whole = {"alone": None, "unrelated study": costs.warm_started(costs.mirrored(source))}
        for trials, methods in ((target.trials // 2, half), (target.trials, whole)):
            problem = replace(target, trials=trials)
            benchmarks.run([problem], methods, args.seeds, RESULTS / file, timed=False)
    savings(saved(file, names, args.seeds), "alone", "Trials")


def deep(args):
    surrogates = {
        "plain": kr.surrogates.GaussianProcess(),
        "deep kernel": kr.surrogates.DeepKernel(),
        "deep process": kr.surrogates.DeepGaussianProcess(),
    }
    rows = []
    for name in args.problems or models.UNEVEN:
        samples = [models.sample(name, seed) for seed in range(args.seeds)]
        found = [[models.our_log_likelihood(s, *d) for d in samples] for s in surrogates.values()]
        found += [[models.botorch_log_likelihood(*d) for d in samples]] if args.peers else []
        wins = [f", {(np.array(f) > found[0]).sum()} wins" for f in found]
        wins[0] = ""
        rows.append([name, *(f"{np.median(f):.2f}{w}" for f, w in zip(found, wins, strict=True))])
    print(markdown(["Function", *surrogates, *["botorch"] * args.peers], rows))


def bandit(args):
    methods = {OURS: models.our_bandit, "even allocation": models.even}
    methods |= {"ax": models.ax_bandit} if args.peers else {}
    rows = [
        [name, spread([models.bandit_regret(method, seed) for seed in range(args.seeds)])]
        for name, method in methods.items()
    ]
    print(markdown(["Method", "Conversions lost"], rows))


if __name__ == "__main__":
    tables = {
        table.__name__: table for table in (regret, speed, cost, related, scale, deep, bandit)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--peers", action="store_true", help="run the peers too")
    parser.add_argument("--problems", nargs="+", help="some of the table's problems")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--data", help="an .npz file of 28x28 digits `x` and labels `y`")
    arguments = parser.parse_args()
    tables[arguments.table](arguments)
