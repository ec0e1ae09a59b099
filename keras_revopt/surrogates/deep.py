"""Two surrogates for metrics that are smooth in one region and abrupt in another.

Both are the process of `layered.py`, over a different hidden layer.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy.stats import qmc

from keras_revopt.surrogates.backend import Backend, Tensor
from keras_revopt.surrogates.base import Fit, Observations
from keras_revopt.surrogates.kernels import Matern
from keras_revopt.surrogates.layered import fit_layered

MOST_WEIGHTS = 20_000
GAIN = 2.0  # the prior deviation of a kernel's entries, times the root of its inputs


def small_network(columns: int) -> keras.Model:
    """The default feature extractor."""
    layers = [keras.layers.Dense(16, "tanh"), keras.layers.Dense(2, "tanh")]
    return keras.Sequential([keras.Input((columns,)), *layers])


@dataclass(frozen=True)
class DeepKernel:
    """Deep kernel learning (Wilson et al. 2016): a Matérn kernel on the columns and on the
    features that a Keras network computes from them.

    Args:
        extractor: maps the number of columns `d` to a built Keras model from `[n, d]` values in
            [-1, 1] to `[n, h]` features. Its trainable weights are learned afresh, with a
            normal prior; the others are used as they are.
        steps: of variational inference, each time the results have grown by 15%.

    Example:
        ```python
        def extractor(columns):
            layers = [keras.layers.Dense(32, "gelu"), keras.layers.Dense(4)]
            return keras.Sequential([keras.Input((columns,)), *layers])

        kr.strategies.Bayesian(surrogate=kr.surrogates.DeepKernel(extractor))
        ```
    """

    extractor: Callable[[int], keras.Model] = small_network
    steps: int = 400

    def __post_init__(self) -> None:
        _check_positive(steps=self.steps)
        if isinstance(self.extractor, keras.Layer) or not callable(self.extractor):
            raise TypeError(
                "`extractor` must be a function from the number of columns to a Keras model, as "
                f"the space decides the model's input. Received: {self.extractor!r}"
            )

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        network = _network(self.extractor, data.points.shape[1])
        layer = functools.partial(_NetworkLayer, network)
        return fit_layered(layer, self.steps, data, state, backend)


@dataclass(frozen=True)
class DeepGaussianProcess:
    """Two layers of Gaussian processes, by variational inference (Salimbeni and Deisenroth 2017).

    The hidden layer passes the columns on, and adds `width` processes that are spanned by their
    inducing points.

    Args:
        width: the hidden processes.
        inducing_points: of each, spread evenly over the space.
        steps: of variational inference, each time the results have grown by 15%.

    Example:
        ```python
        kr.strategies.Bayesian(surrogate=kr.surrogates.DeepGaussianProcess())
        ```
    """

    width: int = 2
    inducing_points: int = 32
    steps: int = 400

    def __post_init__(self) -> None:
        _check_positive(width=self.width, inducing_points=self.inducing_points, steps=self.steps)
        if self.inducing_points > 512 or self.width > 32:
            raise ValueError(
                "A deep Gaussian process has a `width` of at most 32 and at most 512 "
                f"`inducing_points`. Received: {self.width} and {self.inducing_points}"
            )

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        inducing = qmc.Halton(data.points.shape[1], seed=0).random(self.inducing_points)
        layer = functools.partial(_ProcessLayer, inducing, self.width)
        return fit_layered(layer, self.steps, data, state, backend)


class _NetworkLayer(NamedTuple):
    """Its settings are the logarithms of the columns' length scales and of the features' one."""

    network: Any
    length_scales: Tensor
    temperature: float = 0.3  # at 1, independent weights pay so much that the network is dropped

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        size = sum(math.prod(v.shape) for v in self.network.trainable_variables)
        return 0.5 * rng.standard_normal(size), np.log(np.r_[self.length_scales, 1.0])

    def features(self, points: Tensor, weights: Tensor, settings: Tensor, draws: int) -> Tensor:
        network, scales = self.network, tf.exp(settings)
        variables = network.trainable_variables
        frozen = [variable.value for variable in network.non_trainable_variables]
        outputs = []
        for vector in tf.unstack(weights, draws):
            parts = tf.split(vector, [math.prod(v.shape) for v in variables])
            values = [
                tf.cast(tf.reshape(part, v.shape) * _prior_deviation(v.shape), v.dtype)
                for part, v in zip(parts, variables, strict=True)
            ]
            inputs = tf.ensure_shape(2 * points - 1, network.input_shape)
            inputs = tf.cast(inputs, network.inputs[0].dtype)
            hidden = tf.cast(network.stateless_call(values, frozen, inputs)[0], points.dtype)
            outputs.append(tf.concat([points / scales[:-1], hidden / scales[-1]], 1))
        return tf.stack(outputs)


class _ProcessLayer(NamedTuple):
    """Its weights are the whitened values at the inducing points. Its settings are the logarithms
    of the columns' length scales in each layer, and of the hidden processes' deviation."""

    inducing: Tensor  # [r, d]
    width: int
    length_scales: Tensor
    temperature: float = 1.0

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        weights = 0.3 * rng.standard_normal(len(self.inducing) * self.width)
        return weights, np.log(np.r_[self.length_scales, self.length_scales, 1.0])

    def features(self, points: Tensor, weights: Tensor, settings: Tensor, draws: int) -> Tensor:
        outer, inner = tf.split(tf.exp(settings[:-1]), 2)
        kernel = Matern(1.0, inner)
        covariance = kernel.matrix(self.inducing, self.inducing)
        jitter = 1e-4 * tf.eye(tf.shape(covariance)[0], dtype=points.dtype)
        whitened = tf.reshape(weights, [draws, -1, self.width]) * tf.exp(settings[-1])
        factor = tf.linalg.cholesky(covariance + jitter)
        pulls = tf.linalg.triangular_solve(factor, whitened, adjoint=True)
        hidden = tf.matmul(kernel.matrix(points, self.inducing), pulls)
        return tf.concat([tf.tile((points / outer)[None], [draws, 1, 1]), hidden], 2)


@functools.lru_cache(maxsize=16)
def _network(extractor: Callable[[int], keras.Model], columns: int) -> keras.Model:
    """One model for all fits, so that its graphs are traced once."""
    network = extractor(columns)
    shapes: list[Any] = [
        getattr(network, name, None) or () for name in ("input_shape", "output_shape")
    ]
    if tuple(shapes[0]) != (None, columns) or len(shapes[1]) != 2 or shapes[1][0] is not None:
        raise ValueError(
            f"The extractor must return a Keras model from [n, {columns}] to [n, features], which "
            f"starts with keras.Input(({columns},)). Received: {network!r} with shapes {shapes}"
        )
    size = sum(math.prod(variable.shape) for variable in network.trainable_variables)
    if not 0 < size <= MOST_WEIGHTS:
        raise ValueError(
            f"The extractor must have 1 to {MOST_WEIGHTS} trainable weights. Received: {size}"
        )
    return network


def _prior_deviation(shape: tuple[int, ...]) -> float:
    return GAIN / math.sqrt(math.prod(shape[:-1])) if len(shape) > 1 else 1.0


def _check_positive(**counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int) and count > 0):
            raise ValueError(f"`{name}` must be a positive integer. Received: {count!r}")
