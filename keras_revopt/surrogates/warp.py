"""The map from a metric's own units to values that a Gaussian process models well.

It has two stages. `Scale` is fixed by the data: it pulls outliers in and maps the observed range
to [0, 1]. `Warp` is learned with the kernel: a logarithm at either end (Johnson's bounded
family), then standardization.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import expit

from keras_revopt.surrogates.backend import Tensor

STRAIGHT = 30.0  # margins this wide leave a warp straight to four digits
LARGEST_JUMP = 100.0


@dataclass(frozen=True)
class Scale:
    """Maps the observed values onto [0, 1], linearly except across gaps before outliers."""

    low: float
    half_span: float  # halved, as the span between two finite floats can overflow
    knots: np.ndarray  # sorted halved distances from `low`
    pulled: np.ndarray  # the same with the outliers pulled in

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        low = float(values.min())
        knots = np.unique(values / 2 - low / 2)
        if len(knots) == 1:
            half_span = max(abs(low), 1.0) / 2
            return cls(low, half_span, knots, knots)
        pulled = knots.copy()
        middle = max(len(knots) // 2, 2)
        for index in middle + np.flatnonzero(
            knots[middle:] / LARGEST_JUMP > knots[middle - 1 : -1]
        ):
            pulled[index:] = pulled[index - 1] * LARGEST_JUMP * (knots[index:] / knots[index])
        return cls(low, float(pulled[-1]), knots, pulled)

    def to_unit(self, values: Any) -> np.ndarray:
        distances = np.asarray(values, float) / 2 - self.low / 2
        inside = np.clip(distances, 0.0, self.knots[-1])
        with np.errstate(over="ignore"):
            pulled = np.interp(inside, self.knots, self.pulled) + (distances - inside)
            return pulled / self.half_span

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """The inverse, except that outliers stay pulled in: one would swamp every mean."""
        return (self.low / 2 + unit * self.half_span) * 2

    def slope(self, values: np.ndarray) -> np.ndarray:
        """The derivative of `to_unit` at observed values, which scales errors and gradients."""
        index = np.searchsorted(self.knots, values / 2 - self.low / 2)
        shrink = np.divide(self.pulled, self.knots, np.ones(len(self.knots)), where=self.knots > 0)
        return shrink[index] / self.half_span / 2


class Warp(NamedTuple):
    """`(log(u + below) - log(1 + above - u) - shift) / spread` for `u` in [0, 1].

    A small `below` spreads out the lowest values, as a logarithm does for a training loss.
    The fields are scalars: arrays on the host, tensors in a graph.
    """

    below: Tensor
    above: Tensor
    shift: Tensor
    spread: Tensor

    @classmethod
    def of(cls, unit: np.ndarray, below: float = STRAIGHT, above: float = STRAIGHT) -> "Warp":
        """The warp with these margins that standardizes `unit`; straight by default."""
        raw = cls(below, above, 0.0, 1.0).apply(unit)
        return cls(*map(np.float64, (below, above, raw.mean(), np.sqrt(raw.var() + 1e-12))))

    def apply(self, unit: Tensor) -> Tensor:
        """Warps values. On the host, a threshold beyond a margin stops just short of it."""
        if tf.is_tensor(unit):
            log = tf.math.log
        else:
            log, unit = np.log, np.clip(unit, -0.99 * self.below, 1 + 0.99 * self.above)
        return (log((unit + self.below) / (1 - unit + self.above)) - self.shift) / self.spread

    def slope(self, unit: Tensor) -> Tensor:
        return (1 / (unit + self.below) + 1 / (1 - unit + self.above)) / self.spread

    def invert(self, warped: Tensor) -> Tensor:
        sigmoid = tf.sigmoid if tf.is_tensor(warped) else expit
        share = sigmoid(warped * self.spread + self.shift)
        return (1 + self.below + self.above) * share - self.below
