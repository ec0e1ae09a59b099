"""Runs methods on problems, and picks up where an earlier call stopped."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_revopt.benchmarks import results, searcher
from keras_revopt.benchmarks.catalogue import find
from keras_revopt.benchmarks.problem import Metrics, Problem
from keras_revopt.benchmarks.results import Run
from keras_revopt.progress import progress
from keras_revopt.records.pareto import hypervolume


def run(
    problems: Iterable[Problem | str],
    methods: Mapping[str, Any],
    seeds: int | Iterable[int] = 10,
    path: str | os.PathLike[str] | None = None,
    batch_size: int = 1,
    timed: bool = True,
    verbose: int = 1,
) -> list[Run]:
    """Searches every problem with every method and seed.

    Args:
        problems: `Problem` objects, or names from `PROBLEMS`.
        methods: By name: a strategy, None for the default strategy, or a `Searcher` class.
        seeds: A count, or the seeds themselves.
        path: A file that gets each run as it ends. A run that it already has, with the same
            names, seed, budget and batch size, is read and not repeated.
        batch_size: The trials that are asked for together, before any of them is told.
        timed: False leaves the times out, for a machine that is busy with other work.
        verbose: 0 hides the progress bar.

    Example:
        >>> runs = run(["branin"], {"sobol": kr.strategies.Sobol()}, seeds=3, verbose=0)
        >>> runs[0].regrets.shape
        (30,)
    """
    chosen = [find(p) for p in ([problems] if isinstance(problems, str | Problem) else problems)]
    seeds = list(range(seeds) if isinstance(seeds, int) else map(int, seeds))
    _check(chosen, methods, seeds, batch_size)
    file = None if path is None else Path(path)
    saved = {old.key: old for old in results.prepare(file)} if file else {}
    # Seeds go outermost, so that an unfinished file already compares all the methods.
    jobs = {
        (problem.name, name, seed, problem.trials, batch_size): problem
        for seed in seeds
        for problem in chosen
        for name in methods
    }
    with progress("Runs", len(jobs), verbose, len(jobs.keys() & saved.keys())) as advance:
        for key, problem in jobs.items():
            if key not in saved:
                saved[key] = Run(*key)
                _search(problem, methods[key[1]], saved[key])
                if not timed:
                    saved[key].seconds.clear()
                if file:
                    results.append(file, saved[key])
                advance(f"{problem.name}, {key[1]}, seed {key[2]}")
    return [saved[key] for key in jobs]


def _check(problems: list[Problem], methods: Any, seeds: list[int], batch_size: int) -> None:
    if not isinstance(methods, Mapping):
        raise TypeError(
            f"`methods` maps names to methods: {{'default': None}}. Received: {methods}"
        )
    for name, method in methods.items():
        searcher.check(name, method)
    names = [problem.name for problem in problems]
    if len(set(names)) < len(names):
        raise ValueError(f"Each problem needs a name of its own. Received: {names}")
    if not seeds or min(seeds) < 0:
        raise ValueError(f"Give at least one seed, and none below zero. Received: {seeds}")
    if batch_size < 1:
        raise ValueError(f"The batch size must be at least 1. Received: {batch_size}")


def _search(problem: Problem, method: Any, record: Run) -> None:
    """Carries out one run, and fills in its record."""
    began = time.perf_counter()
    search = searcher.start(method, problem, record.seed)
    differentiate = problem.with_gradients if getattr(search, "uses_gradients", False) else None
    noise = np.random.default_rng([record.seed, 1])
    feasible: list[list[float]] = []
    best = math.inf
    while (room := min(record.batch_size, problem.trials - len(record.seconds))) and (
        batch := search.ask(room)[:room]
    ):
        for parameters in batch:
            metrics, gradients = (
                differentiate(parameters) if differentiate else (problem.evaluate(parameters), None)
            )
            search.tell(_observe(problem, metrics, noise), gradients)
            record.seconds.append(round(time.perf_counter() - began, 4))
            if problem.admits(metrics):
                feasible.append([metrics[objective] for objective in problem.objectives])
                if (regret := _regret(problem, feasible)) < best:
                    best = regret
                    figures = [regret, metrics["test"]] if "test" in metrics else [regret]
                    rounded = [float(f"{figure:.6g}") for figure in figures]
                    record.improvements.append([len(record.seconds), *rounded])


def _observe(problem: Problem, metrics: Metrics, noise: np.random.Generator) -> Metrics:
    """What the method is told."""
    return {
        name: metrics[name] + noise.normal(0, problem.noise.get(name, 0.0))
        for name in problem.metrics
    }


def _regret(problem: Problem, feasible: list[list[float]]) -> float:
    if len(problem.objectives) == 1:
        return feasible[-1][0] - problem.optimum
    return problem.optimum - hypervolume(np.array(feasible), np.array(problem.reference))
