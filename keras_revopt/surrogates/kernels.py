"""Matérn 5/2 as TensorFlow Probability kernels, for values and for derivatives.

TFP's own Matérn forms an `[n, n, d]` tensor of differences; these use matrix products.
"""

import math
from collections.abc import Callable

import tensorflow as tf
from tensorflow_probability.python.math.psd_kernels import PositiveSemidefiniteKernel

from keras_revopt.surrogates.backend import Tensor


class Matern(PositiveSemidefiniteKernel):
    """`variance * (1 + r + r**2 / 3) * exp(-r)`, where `r = sqrt(5) * |(x - y) / length_scales|`.

    Args:
        variance: a scalar.
        length_scales: `[d]`.

    Example:
        `Matern(1.0, [0.5, 2.0]).matrix(x, y)` maps `[n, 2]` and `[m, 2]` to `[n, m]`.
    """

    def __init__(self, variance: Tensor, length_scales: Tensor) -> None:
        parameters = {"variance": variance, "length_scales": length_scales}
        length_scales = tf.convert_to_tensor(length_scales)
        dtype = length_scales.dtype
        self.variance = tf.convert_to_tensor(variance, dtype)
        self._stretch = math.sqrt(5) / length_scales
        super().__init__(1, dtype=dtype, name=type(self).__name__, parameters=parameters)

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _batch_shape_tensor(self) -> Tensor:
        return tf.constant([], tf.int32)

    def _apply(self, x1: Tensor, x2: Tensor, example_ndims: int = 0) -> Tensor:
        return self._matrix(x1[..., None, :], x2[..., None, :])[..., 0, 0]

    def _matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        left = x1 * self._stretch
        right = left if x2 is x1 else x2 * self._stretch
        if left.shape.rank == right.shape.rank == 2:
            return self.variance * _correlation(left, right)
        square, r, decay = self._radial(left, right)
        return (1 + r + square / 3) * decay

    def _radial(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`r**2`, `r` and `variance * exp(-r)` between stretched points."""
        square = _squared_distances(left, right)
        r = tf.sqrt(square + 1e-30)
        return square, r, self.variance * tf.exp(-r)


class DerivativeMatern(Matern):
    """The Matérn covariance between values and directional derivatives.

    An index point has `2 * d + 1` entries: a location `x`, a direction `v` and a weight `w`. It
    stands for `w * f(x) + v . grad f(x)`. So `(x, 0, 1)` is a value, `(x, e_i, 0)` a partial
    derivative, and any mixture of full, partial and absent gradients is one list of such rows.
    """

    def _matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        x, u, a = self._split(x1)
        y, v, b = (x, u, a) if x2 is x1 else self._split(x2)
        square, r, decay = self._radial(x, y)
        b = tf.linalg.matrix_transpose(b)
        along_u = _dot_each(x, u) - tf.matmul(u, y, transpose_b=True)  # (x - y) . u
        along_v = _along(x, y, v)
        first = a * along_v - b * along_u + tf.matmul(u, v, transpose_b=True)
        return ((1 + r) * (a * b + first / 3) + (a * b * square - along_u * along_v) / 3) * decay

    def values_against(self, points: Tensor, rows: Tensor) -> Tensor:
        """`matrix` for plain values at `points` `[n, d]`, without the terms that vanish."""
        x = points * self._stretch
        y, v, b = self._split(rows)
        square, r, decay = self._radial(x, y)
        b = tf.linalg.matrix_transpose(b)
        return ((1 + r) * (b + _along(x, y, v) / 3) + b * square / 3) * decay

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        location, direction = tf.split(rows[..., :-1], 2, axis=-1)
        return location * self._stretch, direction * self._stretch, rows[..., -1:]


@tf.custom_gradient
def _correlation(left: Tensor, right: Tensor) -> tuple[Tensor, Callable]:
    """Between stretched points. The automatic gradient has five times the operations."""
    square = _squared_distances(left, right)
    r = tf.sqrt(square)
    decay = tf.exp(-r)
    near = decay + r * decay

    def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
        pull = upstream * near
        towards_right = tf.matmul(pull, right) - tf.reduce_sum(pull, 1, keepdims=True) * left
        totals = tf.expand_dims(tf.reduce_sum(pull, 0), 1)
        return towards_right / 3, (tf.matmul(pull, left, transpose_a=True) - totals * right) / 3

    return near + square * decay * (1 / 3), gradient


def _squared_distances(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == tf.float32:  # the expansion below would cancel all seven digits
        return tf.reduce_sum(tf.square(tf.expand_dims(left, -2) - tf.expand_dims(right, -3)), -1)
    lengths = _dot_each(left, left) + tf.linalg.matrix_transpose(_dot_each(right, right))
    return tf.abs(lengths - tf.matmul(2 * left, right, transpose_b=True))


def _dot_each(left: Tensor, right: Tensor) -> Tensor:
    return tf.reduce_sum(left * right, -1, keepdims=True)


def _along(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """`(x_i - y_j) . v_j`"""
    return tf.matmul(x, v, transpose_b=True) - tf.linalg.matrix_transpose(_dot_each(y, v))
