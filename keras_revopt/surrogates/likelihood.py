"""The exact Gaussian process in tensors: its marginal likelihood and its posterior.

Shapes: `r` rows, each a value or a directional derivative; `d` columns of the encoded space.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.surrogates import bowl
from keras_revopt.surrogates.additive import Waves
from keras_revopt.surrogates.backend import Tensor
from keras_revopt.surrogates.kernels import DerivativeMatern, Matern
from keras_revopt.surrogates.warp import Warp


class Scalars(NamedTuple):
    """The hyperparameters that follow the `d` length scales. All but `mean` are fitted as logs."""

    variance: Any  # of the Matérn kernel
    additive: Any  # the variance of the additive one
    noise: Any
    below: Any  # the warp's margins
    above: Any
    # A derivative's noise variance is a polynomial in its trial's mean squared derivative.
    gradient_noise: Any
    gradient_noise_square: Any
    gradient_noise_fourth: Any
    depth: Any  # of the prior mean's bowl
    mean: Any


class Rows(NamedTuple):
    """What is observed, on the scale where values span [0, 1]. Vectors are `[r]`."""

    index_points: Tensor  # [r, d], or [r, 2 * d + 1] with derivatives
    features: Tensor  # [r, 8 * d]: the additive kernel's, at variance 1
    gram: Tensor  # [r, r]: their dot products
    unit: Tensor  # the value of the row's trial
    share: Tensor  # 1 / (number of values) for a value, otherwise 0
    bowl: Tensor  # what the row would read of a bowl of depth 1
    is_real: Tensor  # 0 for padding
    known_variance: Tensor
    infers_noise: Tensor
    extra_variance: Tensor  # in warped units; so large for padding that it says nothing
    jitter: Tensor  # a scalar, relative to the kernel's variance
    derivative: Tensor | None = None  # 0 for a value
    steepness: Tensor | None = None  # the mean squared derivative of the row's trial


class ExactPosterior(NamedTuple):
    """A Gaussian process given its rows. `whitener` inverts their covariance's Cholesky factor."""

    index_points: Tensor
    length_scales: Tensor
    prior_variance: Tensor  # of both kernels together
    matern_variance: Tensor
    waves: Waves  # the additive kernel's
    features: Tensor  # [r, 8 * d]
    prior_mean: Tensor  # its average over the cube
    bowl: Tensor  # [d, 1]: the column weights times the depth
    whitener: Tensor  # [r, r]
    whitened: Tensor  # [r, 1]: the whitener times the residuals
    has_derivatives: bool

    def embed(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.has_derivatives:
            kernel = DerivativeMatern(self.matern_variance, self.length_scales)
            cross = kernel.values_against(points, self.index_points)
        else:
            cross = self.kernel().matrix(points, self.index_points)
        features = self.waves.features(points)
        cross += tf.matmul(features, self.features, transpose_b=True)
        return points, tf.matmul(cross, self.whitener, transpose_b=True), features

    def mean(self, embedded: tuple) -> Tensor:
        varying = bowl.heights(embedded[0], self.bowl) + tf.matmul(embedded[1], self.whitened)
        return self.prior_mean + tf.squeeze(varying, 1)

    def variance(self, embedded: tuple) -> Tensor:
        return self.prior_variance - tf.reduce_sum(tf.square(embedded[1]), 1)

    def covariance(self, left: tuple, right: tuple) -> Tensor:
        explained = tf.matmul(left[1], right[1], transpose_b=True)
        waves = tf.matmul(left[2], right[2], transpose_b=True)
        return self.kernel().matrix(left[0], right[0]) + waves - explained

    def kernel(self) -> Matern:
        """The fitted TFP kernel between values, without the additive part."""
        return Matern(self.matern_variance, self.length_scales)


class Evidence(NamedTuple):
    """The likelihood at one setting of the hyperparameters, with the posterior's ingredients."""

    surprise: Tensor  # [r]: -log p(row | earlier rows), less log(2 pi) / 2
    gradient: Tensor  # of the total surprise
    whitener: Tensor
    whitened: Tensor
    targets: Tensor  # [r]: the warped observations
    warp: Warp


def evidence(parameters: Tensor, rows: Rows) -> Evidence:
    """The negative log marginal likelihood of the unwarped rows, and its gradient.

    It equals `tfp.distributions.GaussianProcess.log_prob` with the warp's Jacobian. The gradient
    is in closed form up to the covariance matrix, which gives a graph a third of the size and
    the inverse factor that the posterior needs.

    Args:
        parameters: `[d + 10]`: log length scales, then `Scalars`.
    """
    logs, mean = tf.split(parameters, [-1, 1])
    length_scales, positive = tf.split(tf.exp(logs), [-1, len(Scalars._fields) - 1])
    scalars = Scalars._make([*tf.unstack(positive, len(Scalars._fields) - 1), mean])

    raw = Warp(scalars.below, scalars.above, 0.0, 1.0).apply(rows.unit)
    shift = tf.reduce_sum(raw * rows.share)
    centred = raw - shift
    spread = tf.sqrt(tf.reduce_sum(tf.square(centred) * rows.share) + 1e-12)
    warp = Warp(scalars.below, scalars.above, shift, spread)
    targets, slope = centred / spread, warp.slope(rows.unit)

    residuals = targets - scalars.mean
    noise = (
        rows.known_variance * tf.square(slope)
        + rows.infers_noise * scalars.noise
        + (rows.extra_variance + rows.jitter * (scalars.variance + scalars.additive))
    )
    kernel = Matern
    if rows.derivative is not None:
        kernel = DerivativeMatern
        is_value = tf.sign(rows.share)
        residuals = is_value * residuals + rows.derivative * slope
        steepness = rows.steepness * tf.square(slope)
        noise += (1 - is_value) * (
            scalars.gradient_noise
            + steepness
            * (scalars.gradient_noise_square + steepness * scalars.gradient_noise_fourth)
        )
    residuals -= scalars.depth * rows.bowl
    prior = kernel(scalars.variance, length_scales).matrix(rows.index_points, rows.index_points)
    prior += scalars.additive * rows.gram

    factor = tf.linalg.cholesky(tf.linalg.set_diag(prior, tf.linalg.diag_part(prior) + noise))
    whitener = tf.linalg.triangular_solve(factor, tf.linalg.diag(tf.ones_like(noise)))
    whitened = tf.matmul(whitener, tf.expand_dims(residuals, 1))
    log_slope = tf.math.log(slope)
    surprise = rows.is_real * (
        tf.square(tf.squeeze(whitened, 1)) / 2
        + tf.math.log(tf.linalg.diag_part(factor))
        - log_slope
    )

    weights = tf.matmul(whitener, whitened, transpose_a=True)
    precision = tf.matmul(whitener, whitener, transpose_a=True)
    pull = (precision - tf.matmul(weights, weights, transpose_b=True)) / 2
    (gradient,) = tf.gradients(
        [prior, noise, residuals, log_slope],
        parameters,
        [pull, tf.linalg.diag_part(pull), tf.squeeze(weights, 1), -rows.is_real],
    )
    return Evidence(surprise, gradient, whitener, whitened, targets, warp)


def evidence_without_gradient(parameters: Tensor, rows: Rows) -> Evidence:
    """`evidence` in half the time, as the graph is pruned of what it does not return."""
    return evidence(parameters, rows)._replace(gradient=None)


def surprise_and_gradient(parameters: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """`evidence` without the matrices, which are costly to fetch from an accelerator."""
    return evidence(parameters, rows)[:2]
