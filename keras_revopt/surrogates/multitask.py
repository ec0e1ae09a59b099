"""A multitask Gaussian process in which this task is a weighted sum of others, plus its own part.

The other tasks are independent of each other, so each is fitted once and alone (Tighineanu et al.
2024). An unrelated one gets the weight zero, and then has no say even in the length scales.

Shapes: `n` results of this task, `t` other tasks, `d` columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from scipy.stats import norm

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

DOUBT = 0.1  # the variance of a weight, over its square
LEAST_WEIGHT = 0.02  # below which a task is unrelated


class Hyperparameters(NamedTuple):
    length_scales: Tensor  # [d]
    weights: Tensor  # [t]
    variance: Tensor  # of this task's own part
    noise: Tensor
    mean: Tensor

    @classmethod
    def of(cls, vector: Tensor, groups: Tensor, tasks: int) -> "Hyperparameters":
        lengths, weights, rest = tf.split(vector, [-1, tasks, 3])
        variance, noise, mean = tf.unstack(rest, 3)
        return cls(
            tf.gather(tf.exp(lengths), groups), weights, *map(tf.exp, (variance, noise)), mean
        )

    def prior_mean(self, means: Tensor) -> Tensor:
        """`[n]`, from the tasks' centred means `[t, n]`."""
        return self.mean + tf.reduce_sum(means * self.weights[:, None], 0)

    def prior_covariance(self, points: tuple, means: tuple, covariances: Tensor) -> Tensor:
        """`[n, m]` between a pair of sets of points, from the tasks' `[t, n, m]`."""
        left, right = (side * self.weights[:, None] for side in means)
        borrowed = tf.reduce_sum(covariances * tf.square(self.weights)[:, None, None], 0)
        own = Matern(self.variance, self.length_scales).matrix(*points)
        return own + (1 + DOUBT) * borrowed + DOUBT * tf.matmul(left, right, transpose_a=True)


class MultiTaskPosterior(NamedTuple):
    """An embedding holds the points, the whitened covariance with the results, and the tasks'."""

    hyperparameters: Hyperparameters
    tasks: tuple[Any, ...]  # their posteriors
    widths: tuple[int, ...]  # how many tensors each task's embedding has
    centres: Tensor  # [t]
    results: tuple  # an embedding of the results
    whitener: Tensor
    whitened: Tensor

    def embed(self, points: Tensor) -> tuple:
        borrowed = [part for task in self.tasks for part in task.embed(points)]
        cross = self._prior((points, None, *borrowed), self.results)
        return points, tf.matmul(cross, self.whitener, transpose_b=True), *borrowed

    def mean(self, embedded: tuple) -> Tensor:
        explained = tf.squeeze(tf.matmul(embedded[1], self.whitened), 1)
        return self.hyperparameters.prior_mean(self._means(embedded)) + explained

    def variance(self, embedded: tuple) -> Tensor:
        own = tf.stack([task.variance(part) for task, part in self._by_task(embedded)])
        borrowed = (1 + DOUBT) * own + DOUBT * tf.square(self._means(embedded))
        borrowed *= tf.square(self.hyperparameters.weights)[:, None]
        prior = self.hyperparameters.variance + tf.reduce_sum(borrowed, 0)
        return prior - tf.reduce_sum(tf.square(embedded[1]), 1)

    def covariance(self, left: tuple, right: tuple) -> Tensor:
        return self._prior(left, right) - tf.matmul(left[1], right[1], transpose_b=True)

    def _prior(self, left: tuple, right: tuple) -> Tensor:
        pairs = zip(self._by_task(left), self._by_task(right), strict=True)
        covariances = tf.stack([task.covariance(a, b) for (task, a), (_, b) in pairs])
        means = self._means(left), self._means(right)
        return self.hyperparameters.prior_covariance((left[0], right[0]), means, covariances)

    def _means(self, embedded: tuple) -> Tensor:
        means = tf.stack([task.mean(part) for task, part in self._by_task(embedded)])
        return means - self.centres[:, None]

    def _by_task(self, embedded: tuple) -> list[tuple[Any, tuple]]:
        ends = np.cumsum([2, *self.widths]).tolist()
        return [
            (task, embedded[a:b]) for task, a, b in zip(self.tasks, ends, ends[1:], strict=False)
        ]


@dataclass(frozen=True)
class MultiTaskGaussianProcess:
    """Borrows from the fits of related tasks as far as this task's results bear them out.

    A study with `related` studies uses it by itself. The fit's `state["weights"]` says how much
    of each task it took.

    Args:
        tasks: a fit of the same metric, over the same columns, for each other task.
    """

    tasks: Sequence[Fit]

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        state, count = state or {}, len(self.tasks)
        alone = GaussianProcess().fit(data, state.get("alone"), backend)
        embeddings, means, covariances = zip(
            *(task.joint(data.points) for task in self.tasks), strict=True
        )
        centres = np.mean(means, axis=1)
        groups = np.arange(data.points.shape[1]) if data.groups is None else data.groups
        targets = Targets.of(data, alone)
        borrowed = np.array(means) - centres[:, None], np.array(covariances)
        program = FITTING.bind(_evidence, data.points, groups, targets, *borrowed, count)
        vector = _learn(program, alone, groups, count, state.get("vector"))
        _, found, learned = program(vector)
        state = {"alone": alone.state, "vector": vector.tolist()}

        is_better = learned.weights.max() >= LEAST_WEIGHT and np.isfinite(found.surprise)
        if is_better and data.gradients is not None and alone.held_out is not None:
            # Only the plain process can use gradients, and they may be worth more.
            ours, theirs = (
                norm.logpdf(targets.values, mean, np.sqrt(variance)).sum()
                for mean, variance in (leave_one_out(found, targets.values), alone.held_out())
            )
            is_better = ours > theirs
        if not is_better:
            return replace(alone, state={**state, "weights": [0.0] * count})

        size = backend.size(len(data.values))
        parts = [data.points, data.points[:, :0], *(part for e in embeddings for part in e)]
        posterior = MultiTaskPosterior(
            learned,
            tuple(task.posterior for task in self.tasks),
            tuple(map(len, embeddings)),
            centres,
            tuple(widened(part, size, 0) for part in parts),
            widened(found.whitener, size, 0, 1),
            widened(found.whitened, size, 0),
        )
        strongest = self.tasks[int(learned.weights.argmax())]
        return replace(
            alone,
            posterior=posterior,
            noise=float(np.median(targets.noise(learned.noise))),
            state={**state, "weights": learned.weights.tolist()},
            length_scales=np.minimum(learned.length_scales, strongest.length_scales),
            held_out=lambda: leave_one_out(found, targets.values),
        )


def _evidence(
    vector: Tensor,
    points: Tensor,
    groups: Tensor,
    targets: Targets,
    means: Tensor,
    covariances: Tensor,
    tasks: int,
) -> tuple[Tensor, Conditioned, Hyperparameters]:
    learned = Hyperparameters.of(vector, groups, tasks)
    prior = learned.prior_covariance((points, points), (means, means), covariances)
    residuals = targets.values - learned.prior_mean(means)
    found = condition(prior, targets.noise(learned.noise), residuals)
    return tf.gradients(found.stand_in, vector)[0], found, learned


def _learn(
    program: Any, alone: Fit, groups: np.ndarray, tasks: int, previous: list[float] | None
) -> np.ndarray:
    """The most probable hyperparameters. The prior holds them near the fit without other tasks."""
    assert alone.length_scales is not None
    prior: Any = alone.posterior
    lengths = np.log(alone.length_scales[np.unique(groups, return_index=True)[1]])
    variance, mean = math.log(prior.prior_variance), float(prior.prior_mean)
    noise = math.log(max(alone.noise, 1e-8))
    # Each is a centre, a deviation and two bounds.
    table = np.array(
        [
            *[(length, 0.7, -6, 7) for length in lengths],
            *[(1 / tasks, 1.5, 0, 20)] * tasks,
            (variance - 1, 2.0, variance - 6, 10),
            (min(noise, -6), 3.0, -18, 3),
            (0.0, 2.0, -30, 30),
        ]
    )
    centre, deviation = table[:, 0], table[:, 1]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        gradient, found, _ = program(vector)
        offset = (vector - centre) / deviation
        if not np.isfinite(found.surprise + gradient.sum()):
            return 1e10, np.zeros_like(vector)
        return found.surprise + offset @ offset / 2, gradient + offset / deviation

    starts = [centre, np.r_[lengths, np.zeros(tasks), variance, noise, mean]]
    if previous is not None and len(previous) == len(centre):
        starts[0] = min((np.array(previous), centre), key=lambda start: loss(start)[0])
    options = {"maxfun": 30, "ftol": 1e-4}
    results = [
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=table[:, 2:], options=options)
        for start in starts
    ]
    return min(results, key=lambda result: result.fun).x
