"""A study's trials as arrays."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from keras_revopt.records.goals import Goals
from keras_revopt.records.pareto import non_dominated
from keras_revopt.records.space import Space
from keras_revopt.records.trial import COMPLETED, FAILED, RUNNING, STOPPED, Trial


class History:
    """All `n` trials so far, in order, with their `points` `[n, d]` in the present space."""

    def __init__(
        self,
        space: Space,
        goals: Goals,
        trials: Sequence[Trial] = (),
        points: np.ndarray | None = None,
    ) -> None:
        self.space, self.goals, self.trials = space, goals, trials
        self.points = space.encode([t.parameters for t in trials]) if points is None else points

    def _with_status(self, status: str) -> np.ndarray:
        return np.array([trial.status == status for trial in self.trials], bool)

    @cached_property
    def completed(self) -> np.ndarray:
        """`[n]` mask, like `running`, `failed` and `stopped`."""
        return self._with_status(COMPLETED)

    @cached_property
    def running(self) -> np.ndarray:
        return self._with_status(RUNNING)

    @cached_property
    def failed(self) -> np.ndarray:
        return self._with_status(FAILED)

    @cached_property
    def stopped(self) -> np.ndarray:
        return self._with_status(STOPPED)

    def values(self, metric: str) -> np.ndarray:
        """`[n]`; NaN where a trial has no finite value, as for running and failed ones."""
        values = np.array([trial.metrics.get(metric, np.nan) for trial in self.trials], float)
        return np.where(np.isfinite(values) & ~self.failed, values, np.nan)

    def standard_errors(self, metric: str) -> np.ndarray:
        """`[n]`; NaN where none was given.

        An error from a few repeats (`extras["executions"]`) is itself noisy, so it is shrunk
        towards the typical one, which counts as two more repeats.
        """
        errors = np.array([t.standard_errors.get(metric, np.nan) for t in self.trials], float)
        repeats = [trial.extras.get("executions") for trial in self.trials]
        counts = np.array([count if isinstance(count, int) else 0 for count in repeats])
        estimated = (counts > 1) & np.isfinite(errors)
        if estimated.any():
            counts, freedom = counts[estimated], counts[estimated] - 1
            variances = np.minimum(errors[estimated], 1e150) ** 2 * counts
            # The median, which diverged runs cannot move, over that of a chi-squared variable.
            typical = np.median(variances / (1 - 2 / (9 * freedom)) ** 3)
            errors[estimated] = np.sqrt(
                (freedom * variances + 2 * typical) / (freedom + 2) / counts
            )
        return errors

    def gradients(self, metric: str) -> np.ndarray:
        """`[n, d]` derivatives of `metric` for the unit cube's columns; NaN where unknown."""
        gradients = np.full(self.points.shape, np.nan)
        rows = [i for i, trial in enumerate(self.trials) if metric in trial.gradients]
        if rows:
            names = [self.space.parameters[owner].name for owner in self.space.owners]
            given = [[self.trials[i].gradients[metric].get(n, np.nan) for n in names] for i in rows]
            points = self.points[rows]
            with np.errstate(over="ignore", invalid="ignore"):
                scaled = np.array(given, float) * self.space.slopes(points)
            usable = self.space.active(points) & self.space.continuous & np.isfinite(scaled)
            gradients[rows] = np.where(usable, scaled, np.nan)
        return gradients

    @cached_property
    def scores(self) -> np.ndarray:
        """`[n, objectives]`: the objectives' values with signs that make higher better."""
        return np.stack([o.sign * self.values(o.name) for o in self.goals.objectives], axis=1)

    @cached_property
    def allowed(self) -> np.ndarray:
        """`[n]`: whether the space, which may have been narrowed since, holds each trial."""
        return np.array([self.space.contains(trial.parameters) for trial in self.trials], bool)

    def ranking(self, count: int | None = None) -> list[Trial]:
        """The feasible completed trials, best first by the first objective.

        With a fidelity parameter, only those that came closest to its target are compared.
        """
        order = np.lexsort(-np.nan_to_num(self.scores, nan=-np.inf).T[::-1])
        order = order[self.completed[order]]
        if self.space.fidelity_column and len(order):
            column, target = self.space.fidelity_column
            distances = np.abs(self.points[order, column] - target)
            order = order[distances <= distances.min() + 1e-9]
        ranked: list[Trial] = []
        for trial in (self.trials[i] for i in order):
            if len(ranked) == count:
                break
            if self.goals.admits(trial.metrics) and self.space.contains(trial.parameters):
                ranked.append(trial)
        return ranked

    def pareto_front(self) -> list[Trial]:
        """The trials of `ranking` that no other beats in every objective."""
        ranked = self.ranking()
        scores = [[o.sign * t.metrics[o.name] for o in self.goals.objectives] for t in ranked]
        kept = non_dominated(np.reshape(scores, (len(ranked), len(self.goals.objectives))))
        return [trial for trial, keep in zip(ranked, kept, strict=True) if keep]
