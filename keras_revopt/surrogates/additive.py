"""An additive kernel: each parameter has an effect of its own, whatever the others are.

Unlike the Matérn kernel, it carries what a trial shows about one parameter to trials that differ
in all the rest. It is a few slow waves along each column, so its matrix is one product of
features, and its variance is the same everywhere.

Shapes: `n` points, `d` columns, `8 * d` features.
"""

import numpy as np
import tensorflow as tf

from keras_revopt.surrogates.backend import Tensor

_FREQUENCIES = np.pi * np.tile([0.5, 1.0, 2.0, 3.0], 2)
_PHASES = np.repeat([0.0, np.pi / 2], 4)  # a cosine and a sine of each
_AMPLITUDES = np.sqrt(2) / _FREQUENCIES / np.linalg.norm(1 / _FREQUENCIES)


def amplitudes(columns: int, variance: float = 1.0) -> np.ndarray:
    """`[d, 8]`: each wave's size in a kernel of this `variance`. Faster waves are smaller."""
    return np.tile(_AMPLITUDES * np.sqrt(variance / columns), (columns, 1))


def features(points: Tensor, sizes: Tensor) -> Tensor:
    """`[n, 8 * d]` at `points` `[n, d]`, in a graph, for the `amplitudes` in `sizes`."""
    waves = tf.cos(tf.expand_dims(points, 2) * _FREQUENCIES - _PHASES) * sizes
    return tf.reshape(waves, [-1, tf.size(sizes)])


def row_features(points: np.ndarray, directions: np.ndarray | None = None) -> np.ndarray:
    """`features` of variance 1 in NumPy, or their derivatives along `directions` `[n, d]`."""
    angles = points[..., None] * _FREQUENCIES - _PHASES
    if directions is None:
        waves = np.cos(angles)
    else:
        waves = -np.sin(angles) * _FREQUENCIES * directions[..., None]
    sizes = amplitudes(points.shape[1])
    return (waves * sizes).reshape(len(points), sizes.size)
