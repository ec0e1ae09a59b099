"""A Gaussian process on top of a hidden layer whose weights are uncertain.

The weights have a standard normal prior and a diagonal normal posterior, fitted by stochastic
variational inference. Given a draw of them the process on top is exact, so it is integrated out
in closed form. The surrogate is the Gaussian with the moments of the mixture over a few draws,
which keeps it from the overconfidence of one fitted layer (Ober et al. 2021).

Shapes: `s` draws, `w` weights, `n` results, `d` columns, `h` hidden features.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_revopt.surrogates.backend import Backend, Tensor
from keras_revopt.surrogates.base import Fit, Observations
from keras_revopt.surrogates.dense import (
    FITTING,
    Conditioned,
    Targets,
    condition,
    leave_one_out,
    widened,
)
from keras_revopt.surrogates.gaussian_process import GaussianProcess
from keras_revopt.surrogates.kernels import Matern

MOST_RESULTS = 1000
LEAST_RESULTS = 8  # with fewer, a hidden layer has nothing to learn from
BATCH = 160  # results in a step of training
DRAWS = 8
REFIT_GROWTH = 1.15
RATE = 0.05


class Layer(Protocol):
    """A `NamedTuple`, like a posterior, with uncertain weights and point-estimated settings."""

    @property
    def temperature(self) -> float:
        """The weight of the divergence from the prior; 1 gives the evidence lower bound."""

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The first mean of the weights `[w]`, and the centre of the settings' prior."""

    def features(self, points: Tensor, weights: Tensor, settings: Tensor, draws: int) -> Tensor:
        """Maps `[n, d]` and `[s, w]` to `[s, n, h]`, in units of the top process's length scale."""


class LayeredPosterior(NamedTuple):
    """Embeds points as their features `[n, s, h]`, whitened covariances `[n, s, r]` and means."""

    layer: Any
    weights: Tensor  # [s, w]
    settings: Tensor
    prior_variance: Tensor
    prior_mean: Tensor
    features: Tensor  # [s, r, h], of the results
    whitener: Tensor  # [s, r, r]
    whitened: Tensor  # [s, r, 1]

    def embed(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.layer.features(points, self.weights, self.settings, DRAWS)
        cross = _top(self.prior_variance).matrix(features, self.features)
        projected = tf.matmul(cross, self.whitener, transpose_b=True)
        means = tf.transpose(tf.matmul(projected, self.whitened)[..., 0])
        return _swap(features), _swap(projected), means

    def mean(self, embedded: tuple) -> Tensor:
        return self.prior_mean + tf.reduce_mean(embedded[2], 1)

    def variance(self, embedded: tuple) -> Tensor:
        explained = tf.reduce_sum(tf.square(embedded[1]), 2)
        return self.prior_variance + tf.reduce_mean(tf.square(_centred(embedded)) - explained, 1)

    def covariance(self, left: tuple, right: tuple) -> Tensor:
        within = _top(self.prior_variance).matrix(_swap(left[0]), _swap(right[0]))
        within -= tf.matmul(_swap(left[1]), _swap(right[1]), transpose_b=True)
        between = tf.matmul(_centred(left), _centred(right), transpose_b=True)
        return tf.reduce_mean(within, 0) + between / DRAWS


def fit_layered(
    make_layer: Any,
    steps: int,
    data: Observations,
    state: dict[str, Any] | None,
    backend: Backend,
) -> Fit:
    """Fits the layer that `make_layer(length scales [d])` returns, and the process on top.

    The plain process supplies the warp and the starting point. Gradients are not used.
    """
    count, state = len(data.values), state or {}
    if count > MOST_RESULTS:
        raise ValueError(
            f"A deep surrogate takes at most {MOST_RESULTS} results. Received: {count}. Leave the "
            "surrogate to the strategy, which takes many more."
        )
    plain = GaussianProcess().fit(replace(data, gradients=None), state.get("plain"), backend)
    if count < LEAST_RESULTS or np.ptp(data.values) == 0:
        return replace(plain, state={"plain": plain.state})
    rng, targets = np.random.default_rng(0), Targets.of(data, plain)
    layer, prior = make_layer(plain.length_scales), plain.posterior
    weights, settings = layer.start(rng)
    top = [math.log(prior.prior_variance), math.log(max(plain.noise, 1e-6)), prior.prior_mean]  # type: ignore[attr-defined]
    centre = np.r_[settings, top]
    vector = np.r_[weights, np.full(len(weights), -3.0), centre]
    half = rng.standard_normal((DRAWS // 2, len(weights)))

    span = plain.scale.half_span
    if (
        len(state.get("vector", ())) == len(vector)
        and state["trained"] <= count < state["trained"] * REFIT_GROWTH
        and 0.5 < span / state["span"] < 2
    ):
        state, vector = {**state, "plain": plain.state}, np.array(state["vector"])
    else:
        vector = _train(layer, vector, centre, data.points, targets, steps, rng).round(6)
        state = {"plain": plain.state, "vector": vector.tolist(), "trained": count, "span": span}
    program = FITTING.bind(_condition, layer, np.r_[half, -half], data.points, targets, DRAWS)
    found, posterior, noise = program(vector)
    if not np.isfinite(found.surprise).all():
        return replace(plain, state=state)

    def held_out() -> tuple[np.ndarray, np.ndarray]:
        means, variances = leave_one_out(found, targets.values)
        return means.mean(0), variances.mean(0) + means.var(0)

    size = backend.size(count)
    weights, settings, variance, mean, features = posterior
    posterior = LayeredPosterior(
        layer,
        weights,
        settings,
        variance,
        mean,
        widened(features, size, 1),
        widened(found.whitener, size, 1, 2),
        widened(found.whitened, size, 1),
    )
    noise = float(np.median(noise))
    return replace(plain, posterior=posterior, noise=noise, state=state, held_out=held_out)


def _train(
    layer: Layer,
    vector: np.ndarray,
    centre: np.ndarray,
    points: np.ndarray,
    targets: Targets,
    steps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Adam on the negative evidence lower bound, with a fresh draw of the weights in each step."""
    size = (len(vector) - len(centre)) // 2
    first, second = np.zeros((2, len(vector)))
    for step in range(1, steps + 1):
        rows = rng.permutation(len(points))[:BATCH]
        batch = points[rows], Targets._make(part[rows] for part in targets)
        noise = rng.standard_normal((1, size))
        # At full strength from the start, the prior switches the layer off before it has learned.
        pull = np.float64(layer.temperature * min(1.0, 2 * step / steps) ** 2)
        gradient = FITTING.bind(_gradient, layer, noise, *batch, centre, pull)(vector)
        if not np.isfinite(gradient).all():
            continue
        first += 0.1 * (gradient - first)
        second += 0.05 * (gradient**2 - second)
        rate = RATE * min(1, step / 10, 2.05 - 2 * step / steps)
        vector = vector - rate * first / (np.sqrt(second) + 1e-8)
    return vector


def _gradient(
    vector: Tensor,
    layer: Layer,
    noise: Tensor,
    points: Tensor,
    targets: Targets,
    centre: Tensor,
    pull: Tensor,
) -> Tensor:
    found, size = _condition(vector, layer, noise, points, targets, 1)[0], tf.shape(noise)[1]
    means, log_deviations, rest = tf.split(vector, [size, size, -1], num=3)
    divergence = (tf.square(means) + tf.exp(2 * log_deviations)) / 2 - log_deviations
    penalty = (
        pull * tf.reduce_sum(divergence) + tf.reduce_sum(tf.square(rest - centre)) / 2 / 2.0**2
    )
    return tf.gradients(found.stand_in + penalty, vector)[0]


def _condition(
    vector: Tensor, layer: Layer, noise: Tensor, points: Tensor, targets: Targets, draws: int
) -> tuple[Conditioned, tuple, Tensor]:
    size = tf.shape(noise)[1]
    means, log_deviations, settings, top = tf.split(vector, [size, size, -1, 3], num=4)
    weights = means + tf.exp(log_deviations) * noise
    variance, variances, mean = tf.exp(top[0]), targets.noise(tf.exp(top[1])), top[2]
    features = layer.features(points, weights, settings, draws)
    prior = _top(variance).matrix(features, features)
    found = condition(prior, variances + 1e-8 * variance, targets.values - mean)
    return found, (weights, settings, variance, mean, features), variances


def _top(variance: Tensor) -> Matern:
    return Matern(variance, tf.ones([1], variance.dtype))


def _swap(tensor: Tensor) -> Tensor:
    return tf.transpose(tensor, [1, 0, 2])


def _centred(embedded: tuple) -> Tensor:
    return embedded[2] - tf.reduce_mean(embedded[2], 1, keepdims=True)
