"""A sparse variational Gaussian process, whose time and memory are linear in the results.

Shapes: `n` results, `r` inducing points, `d` columns.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.linalg import cholesky, lapack, solve_triangular
from tensorflow_probability.python.math.psd_kernels import PositiveSemidefiniteKernel

from keras_revopt.surrogates.backend import Backend, Tensor
from keras_revopt.surrogates.base import CHUNK, Fit, Observations
from keras_revopt.surrogates.dense import FITTING, Targets, widened
from keras_revopt.surrogates.gaussian_process import GaussianProcess
from keras_revopt.surrogates.kernels import Matern

MOST_RESULTS = 20_000
MOST_INDUCING = 2048
FITTED = 256  # results that the hyperparameters are learned from
REFIT_GROWTH = 1.25
JITTER = 1e-8


class SparsePosterior(NamedTuple):
    """The whitened values at the inducing points are normal: `loc`, and `scale.T @ scale`."""

    inducing: Tensor  # [r, d]
    length_scales: Tensor
    prior_variance: Tensor
    prior_mean: Tensor
    whitener: Tensor  # [r, r]
    loc: Tensor  # [r, 1]
    scale: Tensor  # [r, r]

    def embed(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cross = self.kernel().matrix(points, self.inducing)
        features = tf.matmul(cross, self.whitener, transpose_b=True)
        return points, features, tf.matmul(features, self.scale, transpose_b=True)

    def mean(self, embedded: tuple) -> Tensor:
        return self.prior_mean + tf.squeeze(tf.matmul(embedded[1], self.loc), 1)

    def variance(self, embedded: tuple) -> Tensor:
        _, features, doubt = embedded
        return self.prior_variance + tf.reduce_sum(tf.square(doubt) - tf.square(features), 1)

    def covariance(self, left: tuple, right: tuple) -> Tensor:
        explained, doubt = (tf.matmul(left[i], right[i], transpose_b=True) for i in (1, 2))
        return self.kernel().matrix(left[0], right[0]) - explained + doubt

    def kernel(self) -> Matern:
        return Matern(self.prior_variance, self.length_scales)


@dataclass(frozen=True)
class SparseGaussianProcess:
    """TFP's variational Gaussian process at its optimal posterior (Titsias 2009).

    The inducing points are results, and are densest among the best and the latest. What they
    cannot explain of a result is added to its noise. The kernel and the warp are those of an
    exact process on a sample of the results. Gradients are not used.

    Args:
        inducing_points: more resolve finer detail, at a cost that grows with their square.

    Example:
        ```python
        kr.strategies.Bayesian(surrogate=kr.surrogates.SparseGaussianProcess(1024))
        ```
    """

    inducing_points: int = 512

    def __post_init__(self) -> None:
        count = self.inducing_points
        if not (isinstance(count, int) and 8 <= count <= MOST_INDUCING):
            raise ValueError(
                f"`inducing_points` must be an integer from 8 to {MOST_INDUCING}. "
                f"Received: {count!r}"
            )

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        """Learns the hyperparameters, unless those in `state` are recent, and conditions."""
        count = len(data.values)
        if not 0 < count <= MOST_RESULTS:
            raise ValueError(
                f"A sparse Gaussian process takes 1 to {MOST_RESULTS} results. Received: {count}. "
                "Start a new study from the best of them, or use kr.strategies.Sobol()."
            )
        exact, state = _hyperparameters(data, state or {})
        prior: Any = exact.posterior
        kernel = (np.float64(prior.prior_variance), exact.length_scales)
        inducing, whitener = _inducing_points(data, kernel, self.inducing_points)
        cross = FITTING.bind(_cross, inducing, kernel)
        features = np.concatenate(
            [cross(data.points[at : at + CHUNK]) @ whitener.T for at in range(0, count, CHUNK)]
        )
        targets = Targets.of(data, exact)
        unexplained = np.maximum(kernel[0] - np.einsum("nr,nr->n", features, features), 0)
        noise = targets.noise(exact.noise) + unexplained + JITTER * kernel[0]
        residuals = targets.values - prior.prior_mean
        features /= np.sqrt(noise)[:, None]
        loc, scale = FITTING.bind(_optimal_posterior, residuals / np.sqrt(noise))(features)

        size = backend.size(len(inducing), least=self.inducing_points)
        posterior = SparsePosterior(
            widened(inducing, size, 0),
            exact.length_scales,
            kernel[0],
            np.float64(prior.prior_mean),
            widened(whitener, size, 0, 1),
            widened(loc[:, None], size, 0),
            widened(scale, size, 0, 1),
        )

        def held_out() -> tuple[np.ndarray, np.ndarray]:
            features = cross(data.points) @ whitener.T
            kept = np.maximum(1 - ((features @ scale.T) ** 2).sum(1) / noise, 1e-12)
            return targets.values - (residuals - features @ loc) / kept, noise / kept

        return replace(exact, posterior=posterior, backend=backend, state=state, held_out=held_out)


def _hyperparameters(data: Observations, state: dict[str, Any]) -> tuple[Fit, dict[str, Any]]:
    """An exact fit to results of all ranks, the best and the worst among them."""
    count = len(data.values)
    ranks = np.linspace(0, count - 1, min(count, FITTED)).round().astype(int)
    sample = replace(data, gradients=None).take(np.argsort(data.values, kind="stable")[ranks])
    # The sample stops growing, so the exact process cannot tell when to learn again.
    if not state.get("sampled", 0) <= count < state.get("sampled", 0) * REFIT_GROWTH:
        state = {"sampled": count}
    exact = GaussianProcess(trend=False).fit(sample, state.get("exact"), FITTING)
    return exact, {**state, "exact": exact.state}


def _inducing_points(data: Observations, kernel: tuple, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Points `[r, d]` and the inverse of their covariance's Cholesky factor.

    Each is the result that the earlier ones explain least, weighted by its quality (Moss et al.
    2023). The latest count most, or the search would not see that it has just been there.
    """
    count = len(data.values)
    order = np.argsort(data.values, kind="stable")
    weights = np.empty(count)
    weights[order] = 1 / (0.05 + np.arange(count) / count)
    weights[order[: most // 8]] = weights[-(most // 8) :] = 1e3
    spread = np.linspace(0, count - 1, 2 * most).round().astype(int)
    pool = np.unique(np.r_[order[: most // 2], np.flatnonzero(weights == 1e3), spread])
    covariance = FITTING.bind(_cross, data.points[pool], kernel)(data.points[pool])
    weighted = covariance * np.sqrt(weights[pool] * weights[pool, None])
    _, pivots, rank, _ = lapack.dpstrf(weighted, tol=10 * JITTER * kernel[0], overwrite_a=True)
    chosen = pivots[: min(rank, most)] - 1
    identity = np.eye(len(chosen))
    factor = cholesky(covariance[np.ix_(chosen, chosen)] + JITTER * kernel[0] * identity, True)
    return data.points[pool[chosen]], solve_triangular(factor, identity, lower=True)


def _cross(points: Tensor, others: Tensor, kernel: tuple) -> Tensor:
    return Matern(*kernel).matrix(points, others)


class _DotProduct(PositiveSemidefiniteKernel):
    """TFP's `Linear`, without its `[n, r, r]` tensor of products."""

    def __init__(self) -> None:
        super().__init__(1, dtype=tf.float64, name="DotProduct", parameters={})

    def _matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return tf.matmul(x1, x2, transpose_b=True)


def _optimal_posterior(features: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """TFP takes one noise for all results and no whitening, so both are folded into `features`."""
    from tensorflow_probability.python.distributions import variational_gaussian_process as tfp_vgp

    return tfp_vgp.VariationalGaussianProcess.optimal_variational_posterior(
        _DotProduct(),
        inducing_index_points=tf.eye(tf.shape(features)[1], dtype=features.dtype),
        observation_index_points=features,
        observations=residuals,
        observation_noise_variance=tf.ones([], features.dtype),
        jitter=0.0,
    )
