"""Posterior samples at candidates, joint with draws at the anchors that are made once.

A sample is a smooth function of the candidate and of fixed normal base samples (the
reparameterization trick), so the acquisition has a gradient and the same value on every call.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.linalg import lapack
from scipy.special import ndtri
from scipy.stats import qmc

from keras_revopt.surrogates import Fit
from keras_revopt.surrogates.backend import Tensor, pad


class Sampler(NamedTuple):
    """One metric's posterior, given its draws at the anchors."""

    posterior: Any
    anchors: tuple  # their embedding
    whitener: Tensor  # [a, a]: inverts the Cholesky factor of their covariance
    anchor_base: Tensor  # [a, s]
    base: Tensor  # [q, s]
    jitter: Tensor

    def draw(self, points: Tensor, q: int) -> tuple[Tensor, Tensor]:
        """Samples `[b * q, s]` and the posterior variance `[b * q]` at `[b * q, d]` points."""
        posterior = self.posterior
        embedded = posterior.embed(points)
        variance = posterior.variance(embedded)
        cross = posterior.covariance(embedded, self.anchors)
        shared = tf.matmul(cross, self.whitener, transpose_b=True)
        if q == 1:
            left = tf.nn.relu(variance - tf.reduce_sum(tf.square(shared), 1)) + self.jitter / 100
            own = tf.matmul(tf.expand_dims(tf.sqrt(left), 1), self.base)
        else:
            left = posterior.covariance(embedded, embedded)
            left -= tf.matmul(shared, shared, transpose_b=True)
            batches = tf.shape(points)[0] // q
            blocks = tf.transpose(tf.reshape(left, [batches, q, batches, q]), [1, 3, 0, 2])
            blocks = tf.transpose(tf.linalg.diag_part(blocks), [2, 0, 1])
            factor = tf.linalg.cholesky(blocks + 10 * self.jitter * tf.eye(q, dtype=blocks.dtype))
            own = tf.matmul(tf.reshape(factor, [-1, q]), self.base)
        mean = tf.expand_dims(posterior.mean(embedded), 1)
        return mean + tf.matmul(shared, self.anchor_base) + own, variance


def anchor(
    fit: Fit, joint: tuple, anchor_base: np.ndarray, base: np.ndarray
) -> tuple[Sampler, np.ndarray]:
    """Draws at the anchors, `[a, s]`, and the sampler that is consistent with them.

    Args:
        joint: `fit.joint` at the anchors.
    """
    embedded, mean, covariance = joint
    count = len(mean)
    jitter = fit.backend.jitter * float(getattr(fit.posterior, "prior_variance", 1.0))
    factor = _cholesky(covariance, jitter / 10)
    size = fit.backend.size(count, least=64)
    whitener = np.zeros((size, size))  # zeros leave the padding out
    whitener[:count, :count] = lapack.dtrtri(factor, lower=True)[0]
    embedded = tuple(pad(part, size) for part in embedded)
    sampler = Sampler(
        fit.posterior, embedded, whitener, pad(anchor_base, size), base, np.float64(jitter)
    )
    return sampler, mean[:, None] + factor @ anchor_base


def base_samples(dimensions: int, draws: int) -> np.ndarray:
    """`[dimensions, draws]` standard normal quasi-random numbers, the same on every call."""
    return _sobol_normal(max(128, 1 << (dimensions - 1).bit_length()), draws)[:dimensions]


@functools.lru_cache(maxsize=16)
def _sobol_normal(dimensions: int, draws: int) -> np.ndarray:
    power = (draws - 1).bit_length()
    uniform = qmc.Sobol(dimensions, seed=0).random_base2(power)[:draws]
    # The centre of each stratum: every marginal is then symmetric, with no stray extreme.
    return ndtri((np.floor(uniform * 2**power) + 0.5) / 2**power).T.copy()


def _cholesky(covariance: np.ndarray, jitter: float) -> np.ndarray:
    for _ in range(12):
        factor, failed = lapack.dpotrf(covariance + jitter * np.eye(len(covariance)), lower=True)
        if not failed and np.isfinite(factor).all():
            return factor
        jitter *= 10
    raise np.linalg.LinAlgError("The posterior covariance could not be factorized.")
