"""Thompson sampling over the arms of a finite space."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from keras_revopt.strategies.arms import Arms
from keras_revopt.strategies.base import Request


@dataclass(frozen=True)
class Bandit:
    """Repeats each configuration in proportion to its chance of being the best.

    It is the default once a choice names a `"control"`. Every arm is tried once first.

    Args:
        explore: the share of trials that is spread evenly, to keep measuring the weaker arms.

    Example:
        >>> arms = [{"name": "button", "type": "choice", "values": ["red", "green", "blue"]}]
        >>> study = kr.Study(arms, {"clicked": "max"}, strategy=kr.strategies.Bandit())
        >>> trials = study.ask(100)
    """

    repeats: ClassVar[bool] = True
    explore: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.explore, int | float) and 0 <= self.explore <= 1):
            raise ValueError(f"`explore` must be a share from 0 to 1. Received: {self.explore!r}")

    def __call__(self, request: Request) -> np.ndarray:
        arms, rng = Arms(request), np.random.default_rng(request.seed)
        untried = np.flatnonzero(arms.count(np.ones(len(request.trials), bool)) == 0)
        first = rng.permutation(untried)[: request.count]
        left = request.count - len(first)
        # Evenly spaced draws give each arm its share of the batch to within one trial.
        marks = (rng.random() + np.arange(left)) / max(left, 1)
        rest = np.searchsorted(np.cumsum(self.weights(arms, rng))[:-1], marks, side="right")
        return arms.points[np.r_[first, rng.permutation(rest)]]

    def weights(self, arms: Arms, rng: np.random.Generator) -> np.ndarray:
        """`[k]`: each arm's share of the next batch."""
        return (1 - self.explore) * arms.weights(rng) + self.explore / len(arms.points)

    def predict(
        self, request: Request, points: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The shrunk mean and its standard deviation, `[n]` each, of every metric with a result."""
        arms = Arms(request)
        places = arms.find(points)
        if (places < 0).any():
            raise ValueError(
                "A bandit predicts only its arms, which meet the parameter constraints. "
                f"Received: {request.space.decode(points[places < 0])[0]}"
            )
        beliefs = {metric: arms.belief(metric) for metric in request.goals.metrics}
        return {m: (b.moments[0][places], b.moments[1][places]) for m, b in beliefs.items() if b}

    def should_stop(self, request: Request, trial: object) -> bool:
        """Never: stopping the poor measurements would bias an arm's mean."""
        return False
