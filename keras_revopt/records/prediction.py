"""What a study's model believes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_revopt.records.history import History


class Prediction(NamedTuple):
    """A metric's mean and standard deviation, `[n]` each, without the noise of a measurement."""

    mean: np.ndarray
    std: np.ndarray


@dataclass(frozen=True)
class Recommendation:
    """A configuration with each metric's predicted `(mean, standard deviation)`.

    `number` is the trial that tried it, perhaps at a lower fidelity.
    """

    parameters: dict[str, Any]
    metrics: dict[str, tuple[float, float]]
    number: int


class Model:
    """A strategy's model of the trials in `history`."""

    def __init__(self, history: History, predict: Callable[[Any, np.ndarray], Any]) -> None:
        self.history, self._predict = history, predict

    def __repr__(self) -> str:
        count = self.history.completed.sum()
        return f"Model({list(self.history.goals.required)}, {count} completed trials)"

    def predict(self, parameters: Sequence[Mapping[str, Any]]) -> dict[str, Prediction]:
        """Each metric's mean and standard deviation at each of the `n` configurations."""
        space = self.history.space
        parameters = [parameters] if isinstance(parameters, Mapping) else parameters
        return self._at(space.encode([space.check(p, constrained=False) for p in parameters]))

    def _at(self, points: np.ndarray) -> dict[str, Prediction]:
        if not np.isfinite(self.history.scores).any(0).all():
            raise ValueError("There is nothing to predict from yet. Tell or attach a result first.")
        predictions = self._predict(self.history, points).items()
        return {name: Prediction(*map(np.asarray, moments)) for name, moments in predictions}

    def best(self) -> Recommendation | None:
        """The completed trial with the best mean among those whose means meet the limits."""
        history, space = self.history, self.history.space
        rows = np.flatnonzero(history.completed & history.allowed).tolist()
        if not rows or not np.isfinite(history.scores).any(0).all():
            return None
        target = {space.fidelity.name: space.fidelity.target} if space.fidelity else {}
        candidates = [space.restate(history.trials[row].parameters) | target for row in rows]
        predicted = self._at(space.encode(candidates))
        objective = history.goals.objectives[0]
        for i in np.argsort(-objective.sign * predicted[objective.name].mean, kind="stable"):
            metrics = {n: (float(p.mean[i]), float(p.std[i])) for n, p in predicted.items()}
            means = {name: mean for name, (mean, _) in metrics.items()}
            if history.goals.admits(means) and space.contains(candidates[i]):
                return Recommendation(candidates[i], metrics, rows[i])
        return None
