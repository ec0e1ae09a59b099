"""Priors and bounds for the exact Gaussian process's hyperparameters."""

import math

import numpy as np

from keras_revopt.surrogates.base import Observations
from keras_revopt.surrogates.likelihood import Scalars
from keras_revopt.surrogates.warp import STRAIGHT, Scale

LENGTH = 0.2  # the typical length scale, over the root of the dimension
CATEGORY_LENGTH = 2.0  # at which the values of an unordered choice have a correlation of 0.7
FIDELITY_LENGTH = 2.0
LENGTH_SHARED = 1.0  # the deviation of the log length scales' mean
LENGTH_OWN = 0.7  # and of each about that mean
VARIANCE = (1.0, 1.5)
GRADIENT_NOISE = (3e-2, 3.0, 1e-3, 1e8)
GRADIENT_SQUARE = (0.1, 1.0, 1e-2, 1e2)
GRADIENT_FOURTH = (1e-4, 3.0, 1e-10, 1e2)
MEAN = (1.0, 2.0)
NOISE = (1e-3, 3.0)
MARGIN = (2.0, 1.5, 0.02)


class Prior:
    """A Gaussian over one log length scale per parameter, followed by `Scalars`.

    Length scales grow with the root of the dimension (Hvarfner et al. 2024), and are drawn
    towards each other, which steadies them while there are few trials.
    """

    def __init__(self, data: Observations, scale: Scale, warp: bool) -> None:
        groups = np.arange(data.points.shape[1]) if data.groups is None else data.groups
        self.lengths = int(groups.max()) + 1
        self._index = np.r_[groups, self.lengths + np.arange(len(Scalars._fields))]
        middle = float(np.median(scale.pulled)) / scale.half_span or 0.5

        def margin(room: float) -> tuple[float, ...]:
            if not warp:
                return STRAIGHT, 1.0, STRAIGHT, STRAIGHT
            room = max(room, 1e-12)
            return MARGIN[0] * room, MARGIN[1], MARGIN[2] * room, STRAIGHT

        # Each is a median, the deviation of the logarithm, and two bounds.
        length = (LENGTH * math.sqrt(self.lengths), LENGTH_OWN, 5e-3, 1e3)
        scalars = Scalars(
            variance=(*VARIANCE, 1e-2, 1e4),
            noise=(*NOISE, 1e-9, 10.0),
            below=margin(middle),
            above=margin(1 - middle),
            gradient_noise=GRADIENT_NOISE,
            gradient_noise_square=GRADIENT_SQUARE,
            gradient_noise_fourth=GRADIENT_FOURTH,
            mean=(*MEAN, math.exp(-30), math.exp(30)),
        )
        table = np.array([*[length] * self.lengths, *scalars])
        table[: self.lengths, 0][np.bincount(groups) > 1] = CATEGORY_LENGTH
        if data.fidelity is not None:
            table[groups[data.fidelity], 0] = FIDELITY_LENGTH
        self.centre, self.low, self.high = np.log(table[:, [0, 2, 3]]).T
        # A fit that starts with little noise has no gradient towards more.
        self.start = self.centre.copy()
        self.start[self.lengths + Scalars._fields.index("noise")] = math.log(0.03)
        self._deviation = table[:, 1]
        self._shrink = LENGTH_SHARED**2 / (LENGTH_OWN**2 + self.lengths * LENGTH_SHARED**2)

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
            Scalars(rows / 4, rows / 50, rows / 20, rows / 20, rows / 20, rows / 20, rows / 20, 1),
        ]
        return (information + self._deviation**-2) ** -0.5

    def expand(self, parameters: np.ndarray) -> np.ndarray:
        """Repeats each length scale for the columns of its parameter."""
        return parameters[self._index]

    def contract(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `expand`."""
        return np.bincount(self._index, gradient, len(self.centre))
