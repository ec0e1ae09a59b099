"""A study at one moment, with the model of its results."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_revopt import strategies
from keras_revopt.records import Trial
from keras_revopt.strategies.base import Request
from keras_revopt.study import Study

Z = 1.96  # standard deviations either side of a 95% interval
LEAST_RESULTS = 3


class View:
    """Fixes the trials, so that all plots of a running study agree and share their fits."""

    def __init__(self, study: Study, model: bool = True) -> None:
        if not isinstance(study, Study):
            raise TypeError(
                "Expected a Study: kr.Study.load(directory), or tuner.oracle.study. "
                f"Received: {study!r}"
            )
        self.study, self.history = study, study.history()
        self._model = model
        self.space, self.goals = self.history.space, self.history.goals
        goals: list[Any] = [*self.goals.constraints, *self.goals.objectives]
        self._signs = {goal.name: goal.sign for goal in goals}
        self.objectives = [goal.name for goal in self.goals.objectives]
        self.goal_metrics = list(dict.fromkeys([*self.objectives, *self._signs]))
        self.hovers: dict[int, str] = {}  # by trial, once written
        self.importances: dict[str, dict[str, float]] = {}  # by metric, once computed
        self.searched = list(dict.fromkeys(p.name for p in self.space.parameters if p.levels > 1))

    @classmethod
    def of(cls, source: "Study | View") -> "View":
        return source if isinstance(source, View) else cls(source)

    def metric(self, name: str | None, among: Sequence[str] | None = None) -> str:
        """`name` if the study has that metric; by default the first objective."""
        among = self.goals.metrics if among is None else among
        if name is not None and name not in among:
            raise ValueError(f"The metric must be one of {list(among)}. Received: {name!r}")
        return self.objectives[0] if name is None else name

    def parameter(self, name: str) -> str:
        if name not in self.searched:
            raise ValueError(f"The parameter must be one of {self.searched}. Received: {name!r}")
        return name

    def sign(self, metric: str) -> float:
        """1 if higher values of the metric are better, otherwise -1."""
        return self._signs.get(metric, -1.0)

    def trials(self, numbers: np.ndarray) -> list[Trial]:
        return [self.history.trials[number] for number in numbers.tolist()]

    @cached_property
    def ranking(self) -> list[Trial]:
        """The trials that can be the best, best first."""
        return self.history.ranking()

    @cached_property
    def active(self) -> list[dict[str, Any]]:
        """By trial, the declaration in force for each active parameter."""
        return [self.space.active_parameters(trial.parameters) for trial in self.history.trials]

    def obstacle(self, metric: str) -> str | None:
        """Why a model of the metric would say nothing; None if it can be fitted."""
        values = self.history.values(metric)
        values = values[np.isfinite(values)]
        if not self._model:
            return "The model was left out of this report."
        if not self.searched:
            return "No parameter is searched."
        if len(values) < LEAST_RESULTS:
            return f"A model needs at least {LEAST_RESULTS} results; there are {len(values)}."
        return "All results are equal so far." if values.min() == values.max() else None

    @cached_property
    def strategy(self) -> Any:
        """The study's strategy if that has a model, otherwise the default one."""
        own = self.study.strategy
        return (
            own if hasattr(own, "predict") else strategies.default_strategy(self.space, self.goals)
        )

    def interval(self, points: np.ndarray, metric: str) -> np.ndarray:
        """`[3, n]`: the 2.5%, 50% and 97.5% quantiles of the noise-free metric at `[n, d]`."""
        if hasattr(self.strategy, "quantiles"):
            return self.strategy.quantiles(self._request(), points, metric).T
        mean, deviation = self.strategy.predict(self._request(), points)[metric]
        return mean + np.array([[-Z], [0], [Z]]) * deviation

    def leave_one_out(self, metric: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Trial numbers `[n]` and the quantiles `[3, n]` of each result given the others."""
        if self.obstacle(metric) or not hasattr(self.strategy, "cross_validate"):
            return None
        numbers, quantiles = self.strategy.cross_validate(self._request(), metric)
        return (numbers, quantiles.T) if len(numbers) else None

    def _request(self) -> Request:
        # A strategy writes its fit into the state, and would then fit again from there.
        request = copy.copy(self.history)
        request.state = copy.deepcopy(request.state)
        return request


Source = Study | View
