"""What the runner needs of a search method, and a `Study` in that form."""

import copy
from collections import deque
from typing import Any, Protocol

from keras_revopt.benchmarks.problem import Gradients, Metrics, Parameters, Problem
from keras_revopt.study import Study


class Searcher(Protocol):
    """One search in progress, made by `SearcherClass(problem, seed)`.

    With a true `uses_gradients` attribute it is told the gradients that a problem offers.
    """

    def ask(self, count: int) -> list[Parameters]:
        """Returns `count` configurations, or fewer when nothing else is left to try."""

    def tell(self, metrics: Metrics, gradients: Gradients | None) -> None:
        """Takes the result of the oldest configuration that has none yet."""


class StudySearcher:
    """A `Study` in memory, with its own copy of `strategy`; None is the default strategy."""

    uses_gradients = True

    def __init__(self, problem: Problem, seed: int, strategy: Any = None) -> None:
        self.study = Study(
            problem.parameters,
            dict.fromkeys(problem.objectives, "min"),
            problem.constraints,
            seed=seed,
            strategy=copy.deepcopy(strategy),
            reference_point=dict(zip(problem.objectives, problem.reference, strict=False)),
        )
        self._pending: deque[Any] = deque()

    def ask(self, count: int) -> list[Parameters]:
        trials = self.study.ask(count)
        self._pending.extend(trials)
        return [trial.parameters for trial in trials]

    def tell(self, metrics: Metrics, gradients: Gradients | None) -> None:
        self.study.tell(self._pending.popleft(), metrics, gradients=gradients)


def start(method: Any, problem: Problem, seed: int) -> Searcher:
    """Begins a search by a `Searcher` class, a strategy or None."""
    if isinstance(method, type):
        return method(problem, seed)
    return StudySearcher(problem, seed, method)


def check(name: str, method: Any) -> None:
    """Refuses what `start` could not use."""
    is_class = isinstance(method, type)
    if not (hasattr(method, "ask") if is_class else method is None or callable(method)):
        raise TypeError(
            f"Method {name!r} must be a strategy such as kr.strategies.Sobol(), None for the "
            f"default one, or a class with `ask` and `tell`. Received: {method!r}"
        )
