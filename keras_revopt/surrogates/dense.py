"""What the surrogates that refine an exact Gaussian process's fit have in common."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.surrogates.backend import Backend, Tensor
from keras_revopt.surrogates.base import Fit, Observations

# They are fitted in float64 and without XLA. Only their posteriors run on the caller's backend.
FITTING = Backend()
LEAST_NOISE = 1e-7  # a variance, in warped units


class Targets(NamedTuple):
    """Observations in a fit's warped units, `[n]` each."""

    values: Tensor
    known_noise: Tensor  # the variance that was told, or 0
    infers_noise: Tensor  # 1 where none was told

    @classmethod
    def of(cls, data: Observations, fit: Fit) -> "Targets":
        errors = np.full(len(data.values), np.nan) if data.errors is None else data.errors
        slopes = fit.scale.slope(data.values) * fit.warp.slope(fit.scale.to_unit(data.values))
        with np.errstate(over="ignore"):
            known = np.minimum(np.nan_to_num(errors) * slopes, 1e3) ** 2
        return cls(fit.to_warped(data.values), known, np.isnan(errors).astype(float))

    def noise(self, inferred: Tensor) -> Tensor:
        return self.known_noise + self.infers_noise * inferred + LEAST_NOISE


class Conditioned(NamedTuple):
    """A Gaussian given its observations. Any leading axes are a batch."""

    surprise: Tensor  # -log p(observations), less n * log(2 pi) / 2
    stand_in: Tensor  # a scalar with the gradient of the total surprise
    whitener: Tensor  # [..., n, n]: inverts the covariance's Cholesky factor
    whitened: Tensor  # [..., n, 1]: the whitener times the residuals


def condition(prior: Tensor, noise: Tensor, residuals: Tensor) -> Conditioned:
    """Conditions on `residuals` `[n]` of covariance `prior` `[..., n, n]` plus `noise` `[n]`."""
    covariance = prior + tf.linalg.diag(noise)
    residuals = tf.expand_dims(residuals, -1)
    factor = tf.linalg.cholesky(tf.stop_gradient(covariance))
    whitener = tf.linalg.triangular_solve(factor, tf.linalg.diag(tf.ones_like(noise)))
    whitened = tf.matmul(whitener, residuals)
    surprise = tf.reduce_sum(
        tf.square(whitened[..., 0]) / 2 + tf.math.log(tf.linalg.diag_part(factor)), -1
    )
    # The gradient in closed form is several times cheaper than through the factorization.
    weights = tf.stop_gradient(tf.matmul(whitener, whitened, transpose_a=True))
    pull = tf.matmul(whitener, whitener, transpose_a=True)
    pull = tf.stop_gradient(pull - tf.matmul(weights, weights, transpose_b=True))
    stand_in = tf.reduce_sum(pull * covariance) / 2 + tf.reduce_sum(weights * residuals)
    return Conditioned(surprise, stand_in, whitener, whitened)


def leave_one_out(found: Conditioned, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance `[..., n]` of each of `values` given the others."""
    variance = 1 / (found.whitener**2).sum(-2)
    return values - (found.whitener * found.whitened).sum(-2) * variance, variance


def widened(array: np.ndarray, size: int, *axes: int) -> np.ndarray:
    """Pads `axes` with zeros up to `size`, so that XLA rarely sees a new shape."""
    widths = [(0, size - length if axis in axes else 0) for axis, length in enumerate(array.shape)]
    return np.pad(array, widths)
