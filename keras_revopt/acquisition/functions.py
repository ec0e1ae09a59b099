"""The built-in acquisition functions for one objective. Each is a utility of samples."""

import math
from dataclasses import dataclass
from typing import ClassVar

import tensorflow as tf

from keras_revopt.acquisition.base import Acquisition, Incumbent
from keras_revopt.acquisition.smooth import log_relu
from keras_revopt.surrogates.backend import Tensor


@dataclass(frozen=True)
class LogNoisyExpectedImprovement(Acquisition):
    """The default: noisy qEI in logarithms, which keeps a gradient where improvement is rare.

    Args:
        tail: the width over which the improvement's kink is rounded, in posterior deviations.
    """

    log: ClassVar[bool] = True
    draws: int = 128
    tail: float = 0.01

    def __post_init__(self) -> None:
        if not self.tail > 0:
            raise ValueError(f"tail must be above 0. Received: {self.tail}")

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        gains = prepared.best - samples
        centred = gains - tf.reduce_mean(gains, -1, keepdims=True)
        deviation = tf.sqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-16)
        return log_relu(gains, self.tail * deviation)


@dataclass(frozen=True)
class NoisyExpectedImprovement(Acquisition):
    """qEI over the best noise-free value so far, which is drawn jointly with the batch."""

    draws: int = 128

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return tf.nn.relu(prepared.best - samples)


@dataclass(frozen=True)
class ExpectedImprovement(Acquisition):
    """Plain qEI over the best value told."""

    draws: int = 128

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return tf.nn.relu(prepared.best_observed - samples)


@dataclass(frozen=True)
class ProbabilityOfImprovement(Acquisition):
    """The chance of beating the best value by `margin` standard deviations of the results."""

    margin: float = 0.01
    draws: int = 128

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return tf.sigmoid((prepared.best - self.margin - samples) / 0.005)


@dataclass(frozen=True)
class UpperConfidenceBound(Acquisition):
    """`-mean + sqrt(beta) * deviation` for one point, in the batch form of Wilson et al. 2018."""

    beta: float = 2.0
    draws: int = 128

    def __post_init__(self) -> None:
        if not self.beta >= 0:
            raise ValueError(f"beta must be at least 0. Received: {self.beta}")

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        mean = tf.reduce_mean(samples, -1, keepdims=True)
        return math.sqrt(self.beta * math.pi / 2) * tf.abs(samples - mean) - mean


@dataclass(frozen=True)
class ThompsonSampling(Acquisition):
    """Each trial minimizes one function drawn from the posterior."""

    support: ClassVar[int] = 256
    draws: int = 1

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return -samples
