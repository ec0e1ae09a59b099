"""Smooth stand-ins for kinks and steps, in logarithms.

Their tails decay like a power, so a point where no draw improves still has a gradient (the idea
of Ament et al. 2023, with functions that need one `asinh` each).
"""

import tensorflow as tf

from keras_revopt.surrogates.backend import Tensor


def log_relu(x: Tensor, width: Tensor = 1e-6) -> Tensor:
    """`log((x + sqrt(x**2 + width**2)) / 2)`"""
    return tf.asinh(x / width) + tf.math.log(tf.convert_to_tensor(width, x.dtype) / 2)


def log_step(x: Tensor) -> Tensor:
    """`log((1 + x / sqrt(x**2 + 1)) / 2)`: from 0 far below zero to 1 far above."""
    return -tf.nn.softplus(-2 * tf.asinh(x))


def log_mean_exp(x: Tensor, axis: int = -1) -> Tensor:
    peak = tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True))
    return tf.math.log(tf.reduce_mean(tf.exp(x - peak), axis)) + tf.squeeze(peak, axis)
