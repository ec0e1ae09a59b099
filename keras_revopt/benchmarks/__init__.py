"""Test problems, and a resumable runner that compares search methods over many seeds.

Example:
    >>> runs = run(["branin"], {"default": None, "sobol": kr.strategies.Sobol()}, seeds=5)
    >>> print(table(runs))  # doctest: +SKIP
"""

from keras_revopt.benchmarks.catalogue import PROBLEMS
from keras_revopt.benchmarks.comparison import mean_ranks, table, trials_to_reach
from keras_revopt.benchmarks.plots import plot
from keras_revopt.benchmarks.problem import Problem
from keras_revopt.benchmarks.results import Run, load
from keras_revopt.benchmarks.runner import run
from keras_revopt.benchmarks.searcher import Searcher

__all__ = [
    "PROBLEMS",
    "Problem",
    "Run",
    "Searcher",
    "load",
    "mean_ranks",
    "plot",
    "run",
    "table",
    "trials_to_reach",
]
