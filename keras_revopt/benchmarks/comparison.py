"""Compares methods across seeds: medians with intervals, ranks, and trials to a target."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from keras_revopt.benchmarks.results import Run

CONFIDENCE = 0.9
_RESAMPLES = 1000


def label(run: Run) -> str:
    """The method's name in tables and plots."""
    return run.method if run.batch_size == 1 else f"{run.method} (batches of {run.batch_size})"


def group(runs: Iterable[Run]) -> dict[str, dict[str, list[Run]]]:
    """Sorts runs by problem, then by method."""
    groups: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        groups.setdefault(run.problem, {}).setdefault(label(run), []).append(run)
    return groups


def common_budget(methods: dict[str, list[Run]]) -> int:
    """The number of trials that every one of these runs has reached."""
    return min(run.trials for runs in methods.values() for run in runs)


def curves(runs: Sequence[Run]) -> np.ndarray:
    """`[seeds, trials]`: the regret so far, cut to the shortest run."""
    trials = min(run.trials for run in runs)
    return np.array([run.regrets[:trials] for run in runs])


def median_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The median over axis 0, and the ends of its 90% bootstrap interval."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    medians = np.median(values[draws], axis=1)
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(medians, [tail, 1 - tail], axis=0, method="inverted_cdf")
    return np.median(values, axis=0), low, high


def mean_ranks(runs: Iterable[Run], share: float = 1.0) -> dict[str, float]:
    """Each method's mean rank (1 is best) after this share of the budget.

    Methods are ranked for each problem and seed that all of them ran. Ties share their ranks.
    """
    groups = group(runs)
    names = list(dict.fromkeys(name for methods in groups.values() for name in methods))
    ranks = []
    for methods in groups.values():
        trial = math.ceil(share * common_budget(methods) - 1e-9)
        by_seed = defaultdict(list)
        for name in names:
            for run in methods.get(name, []):
                by_seed[run.seed].append(run.regrets[trial - 1])
        for row in map(np.array, by_seed.values()):
            if len(row) == len(names):
                ranks.append((row[:, None] > row).sum(1) + ((row[:, None] == row).sum(1) + 1) / 2)
    return dict(zip(names, np.mean(ranks, axis=0).tolist(), strict=True)) if ranks else {}


def trials_to_reach(runs: Sequence[Run], regret: float) -> int | None:
    """The first trial at which the median over these runs is at most `regret`, or None."""
    reached = np.flatnonzero(np.median(curves(runs), axis=0) <= regret)
    return int(reached[0]) + 1 if reached.size else None


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def table(runs: Iterable[Run]) -> str:
    """Median final regret with its 90% interval, then the mean ranks, as a Markdown table.

    Example:
        >>> print(table(load("results.jsonl")))  # doctest: +SKIP
    """
    runs = list(runs)
    names = list(dict.fromkeys(map(label, runs)))
    rows = []
    for problem, methods in group(runs).items():
        trials = common_budget(methods)
        counts = sorted({len(seeds) for seeds in methods.values()})
        cells = dict.fromkeys(names, "")
        for name, seeds in methods.items():
            median, low, high = median_interval(curves(seeds)[:, trials - 1])
            cells[name] = f"{median:.3g} ({low:.3g} to {high:.3g})"
        rows.append([problem, str(trials), " or ".join(map(str, counts)), *cells.values()])
    for title, share in [("Mean rank at a third", 1 / 3), ("Mean rank at the end", 1.0)]:
        if len(ranks := mean_ranks(runs, share)) > 1:
            rows.append([title, "", "", *(f"{ranks[name]:.2f}" for name in names)])
    return markdown(["Problem", "Trials", "Seeds", *names], rows)
