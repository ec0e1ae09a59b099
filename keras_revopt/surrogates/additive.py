"""An additive kernel: each parameter has an effect of its own, whatever the others are.

Unlike the Matérn kernel, it carries what a trial shows about one parameter to trials that differ
in all the rest. It is a few slow waves along each column, so its matrix is one product of
features, and its variance is the same everywhere.

Shapes: `n` points, `d` columns, `8 * d` features.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.surrogates.backend import Tensor
from keras_revopt.surrogates.base import Observations

_FREQUENCIES = np.pi * np.tile([0.5, 1.0, 2.0, 3.0], 2)
_PHASES = np.repeat([0.0, np.pi / 2], 4)  # a cosine and a sine of each
_AMPLITUDES = np.sqrt(2) / _FREQUENCIES / np.linalg.norm(1 / _FREQUENCIES)


class Waves(NamedTuple):
    """The kernel's features, `[d, 8]` each. Faster waves are smaller."""

    frequencies: Tensor
    amplitudes: Tensor

    @classmethod
    def of(cls, data: Observations, variance: float = 1.0) -> "Waves":
        """Waves of this `variance` in all, slow enough not to repeat among the observations."""
        spans = data.spans[:, None]
        sizes = _AMPLITUDES * np.sqrt(variance / len(spans))
        return cls(_FREQUENCIES / spans, np.tile(sizes, (len(spans), 1)))

    def features(self, points: Tensor) -> Tensor:
        """`[n, 8 * d]` at `points` `[n, d]`, in a graph."""
        waves = tf.cos(tf.expand_dims(points, 2) * self.frequencies - _PHASES) * self.amplitudes
        return tf.reshape(waves, [-1, tf.size(self.amplitudes)])

    def rows(self, points: np.ndarray, directions: np.ndarray | None = None) -> np.ndarray:
        """`features` in NumPy, or their derivatives along `directions` `[n, d]`."""
        angles = points[..., None] * self.frequencies - _PHASES
        if directions is None:
            waves = np.cos(angles)
        else:
            waves = -np.sin(angles) * self.frequencies * directions[..., None]
        return (waves * self.amplitudes).reshape(len(points), self.amplitudes.size)
