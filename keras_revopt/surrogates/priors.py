"""Priors and bounds for the exact Gaussian process's hyperparameters."""

import math
from typing import NamedTuple

import numpy as np

from keras_revopt.surrogates.base import Observations
from keras_revopt.surrogates.likelihood import Scalars
from keras_revopt.surrogates.warp import STRAIGHT, Scale

LENGTH = 0.25  # the typical length scale, over the root of the dimension
CATEGORY_LENGTH = 4.0  # at which the values of an unordered choice have a correlation of 0.9
FIDELITY_LENGTH = 2.0
LENGTH_SHARED = 0.7  # the deviation of the log length scales' mean
LENGTH_OWN = 0.7  # and of each about that mean
MANY = 25  # parameters, past which that deviation grows up to twofold, as few of them will matter


class LogNormal(NamedTuple):
    """A prior and bounds for one hyperparameter. Warped values have a variance of 1."""

    median: float
    deviation: float  # of the logarithm
    low: float
    high: float

    @classmethod
    def fixed(cls, value: float) -> "LogNormal":
        return cls(value, 1.0, value, value)


SCALARS = Scalars(
    variance=LogNormal(0.8, 1.0, 1e-2, 1e4),
    additive=LogNormal(0.6, 1.5, 1e-3, 1e4),
    noise=LogNormal(1e-4, 3.0, 1e-9, 10.0),
    # Relative to the distance from the median value to that end of the range.
    below=LogNormal(3.0, 1.5, 0.02, STRAIGHT),
    above=LogNormal(3.0, 1.5, 0.02, STRAIGHT),
    gradient_noise=LogNormal(3e-2, 3.0, 1e-3, 1e8),
    gradient_noise_square=LogNormal(0.2, 1.0, 1e-2, 1e2),
    gradient_noise_fourth=LogNormal(1e-4, 3.0, 1e-10, 1e2),
    depth=LogNormal(2.0, 1.0, 1e-3, 30.0),
    mean=LogNormal(1.0, 2.0, math.exp(-30), math.exp(30)),  # of its exponential
)
ABSENT = LogNormal.fixed(1e-12)
NOISY = LogNormal(0.1, 1.5, 1e-3, 10.0)


class Prior:
    """A Gaussian over one log length scale per parameter, followed by `Scalars`.

    Length scales grow with the root of the dimension (Hvarfner et al. 2024), and are drawn
    towards each other, which steadies them while there are few trials. The other arguments are
    those of `GaussianProcess`.
    """

    def __init__(
        self,
        data: Observations,
        scale: Scale,
        warp: bool = True,
        trend: bool = True,
        noisy: bool = False,
    ) -> None:
        groups = data.parameter_numbers
        self.lengths = int(groups.max()) + 1
        self._index = np.r_[groups, self.lengths + np.arange(len(Scalars._fields))]
        middle = float(np.median(scale.pulled)) / scale.half_span or 0.5

        def margin(relative: LogNormal, room: float) -> LogNormal:
            if not warp:
                return LogNormal.fixed(STRAIGHT)
            room = max(room, 1e-12)
            return relative._replace(median=relative.median * room, low=relative.low * room)

        own = LENGTH_OWN * float(np.clip(math.sqrt(self.lengths / MANY), 1, 2))
        length = LogNormal(LENGTH * math.sqrt(self.lengths), own, 5e-3, 1e3)
        scalars = SCALARS._replace(
            noise=NOISY if noisy else SCALARS.noise,
            below=margin(SCALARS.below, middle),
            above=margin(SCALARS.above, 1 - middle),
        )
        if not trend:
            scalars = scalars._replace(additive=ABSENT, depth=ABSENT)
        if data.traded:
            scalars = scalars._replace(depth=ABSENT)
        table = np.array([*[length] * self.lengths, *scalars])
        table[: self.lengths, 0][np.bincount(groups) > 1] = CATEGORY_LENGTH
        if data.fidelity is not None:
            table[groups[data.fidelity], 0] = FIDELITY_LENGTH
        first_columns = np.unique(groups, return_index=True)[1]
        table[: self.lengths, [0, 3]] *= data.spans[first_columns, None]
        self.centre, self.low, self.high = np.log(table[:, [0, 2, 3]]).T
        # A fit that starts with little noise has no gradient towards more.
        self.start = self.centre.copy()
        noise = self.lengths + Scalars._fields.index("noise")
        self.start[noise] = max(self.centre[noise], math.log(0.03))
        self._deviation = table[:, 1]
        self._shrink = LENGTH_SHARED**2 / (own**2 + self.lengths * LENGTH_SHARED**2)

    def penalty(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log density, up to a constant, and its gradient."""
        offset = parameters - self.centre
        pull = offset.copy()
        pull[: self.lengths] -= self._shrink * offset[: self.lengths].sum()
        pull /= self._deviation**2
        return offset @ pull / 2, pull

    def step(self, rows: int) -> np.ndarray:
        """Roughly the posterior's deviation after `rows` observations."""
        information = np.r_[
            np.full(self.lengths, rows / self.lengths),
            Scalars._make([rows / 20] * len(Scalars._fields))._replace(
                variance=rows / 4, noise=rows / 50, additive=2, depth=2, mean=1
            ),
        ]
        return (information + self._deviation**-2) ** -0.5

    def expand(self, parameters: np.ndarray) -> np.ndarray:
        """Repeats each length scale for the columns of its parameter."""
        return parameters[self._index]

    def contract(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `expand`."""
        return np.bincount(self._index, gradient, len(self.centre))
