"""A multitask Gaussian process in which this task is a weighted sum of others, plus its own part.

The other tasks are independent of each other, so each is fitted once and alone (Tighineanu et al.
2024). Each may also be moved a little along the ranges, as a best learning rate moves with the
size of a model. An unrelated one gets the weight zero, and then has no say at all.

Shapes: `n` results of this task, `t` other tasks, `d` columns, `p` parameters.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from scipy.stats import t as student

from keras_revopt.surrogates import bowl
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
OWN = 0.2  # the usual variance of this task's own part, if the others are related
SHIFT = 0.05  # the usual move of a task, as a share of each range
HEAD_START = 2.0  # nats, since the user says that the tasks are related
LEAST_WEIGHT = 0.02  # below which a task is unrelated


class Borrowed(NamedTuple):
    """The other tasks at some points."""

    means: Tensor  # [t, n], centred and weighted
    embeddings: list[tuple]


class MultiTaskPrior(NamedTuple):
    tasks: tuple[Any, ...]  # their posteriors
    centres: Tensor  # [t]: their means over this task's results
    weights: Tensor  # [t]
    shifts: Tensor  # [t, d]
    length_scales: Tensor  # [d], of this task's own part, like all that follow
    own_variance: Tensor
    own_mean: Tensor
    bowl: Tensor  # [d, 1]

    def borrow(self, points: Tensor) -> Borrowed:
        embeddings = [task.embed(points + self.shifts[i]) for i, task in enumerate(self.tasks)]
        means = tf.stack([t.mean(e) for t, e in zip(self.tasks, embeddings, strict=True)])
        return Borrowed((means - self.centres[:, None]) * self.weights[:, None], embeddings)

    def mean(self, points: Tensor, borrowed: Borrowed) -> Tensor:
        own = self.own_mean + tf.squeeze(bowl.heights(points, self.bowl), 1)
        return own + tf.reduce_sum(borrowed.means, 0)

    def variance(self, borrowed: Borrowed) -> Tensor:
        parts = [t.variance(e) for t, e in zip(self.tasks, borrowed.embeddings, strict=True)]
        doubt = DOUBT * tf.reduce_sum(tf.square(borrowed.means), 0)
        return self.own_variance + self._weighted(parts) + doubt

    def covariance(self, x: Tensor, left: Borrowed, y: Tensor, right: Borrowed) -> Tensor:
        pairs = zip(self.tasks, left.embeddings, right.embeddings, strict=True)
        shared = self._weighted([task.covariance(a, b) for task, a, b in pairs])
        doubt = DOUBT * tf.matmul(left.means, right.means, transpose_a=True)
        return Matern(self.own_variance, self.length_scales).matrix(x, y) + shared + doubt

    def _weighted(self, variances: list[Tensor]) -> Tensor:
        factors = tf.unstack((1 + DOUBT) * tf.square(self.weights), len(variances))
        return tf.add_n([factor * part for factor, part in zip(factors, variances, strict=True)])


class MultiTaskPosterior(NamedTuple):
    """Embeds points as themselves, their whitened covariance with the results, and `Borrowed`."""

    prior: MultiTaskPrior
    points: Tensor  # of the results
    borrowed: Borrowed  # at the results
    whitener: Tensor
    whitened: Tensor

    def embed(self, points: Tensor) -> tuple:
        borrowed = self.prior.borrow(points)
        cross = self.prior.covariance(points, borrowed, self.points, self.borrowed)
        projected = tf.matmul(cross, self.whitener, transpose_b=True)
        parts = itertools.chain(*borrowed.embeddings)
        return points, projected, tf.transpose(borrowed.means), *parts

    def mean(self, embedded: tuple) -> Tensor:
        explained = tf.squeeze(tf.matmul(embedded[1], self.whitened), 1)
        return self.prior.mean(embedded[0], self._borrowed(embedded)) + explained

    def variance(self, embedded: tuple) -> Tensor:
        explained = tf.reduce_sum(tf.square(embedded[1]), 1)
        return self.prior.variance(self._borrowed(embedded)) - explained

    def covariance(self, left: tuple, right: tuple) -> Tensor:
        sides = left[0], self._borrowed(left), right[0], self._borrowed(right)
        return self.prior.covariance(*sides) - tf.matmul(left[1], right[1], transpose_b=True)

    def _borrowed(self, embedded: tuple) -> Borrowed:
        parts = iter(embedded[3:])
        embeddings = [tuple(itertools.islice(parts, len(e))) for e in self.borrowed.embeddings]
        return Borrowed(tf.transpose(embedded[2]), embeddings)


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
        targets, posteriors = Targets.of(data, alone), tuple(t.posterior for t in self.tasks)
        shape = _Shape(
            posteriors,
            np.array([task.marginals(data.points)[0].mean() for task in self.tasks]),
            data.parameter_numbers,
            SHIFT * np.sign(bowl.column_weights(data)[:, 0]),  # only ranges have a direction
            alone.posterior.bowl,  # type: ignore[attr-defined]
        )
        program = FITTING.bind(_surprise, shape, data.points, targets)
        vector = _learn(program, alone, self.tasks, shape.groups, state.get("vector"))
        found, prior, borrowed, noise = FITTING.bind(_condition, shape, data.points, targets)(
            vector
        )
        state = {"alone": alone.state, "vector": vector.tolist()}

        # The plain process stays if it predicts this task better, as gradients can make it.
        assert alone.held_out is not None
        with np.errstate(all="ignore"):
            ours, theirs = (
                student.logpdf(targets.values, 4, mean, np.sqrt(variance)).sum()
                for mean, variance in (leave_one_out(found, targets.values), alone.held_out())
            )
        if not (prior.weights.max() >= LEAST_WEIGHT and ours + HEAD_START > theirs):
            return replace(alone, state={**state, "weights": [0.0] * count})

        size = backend.size(len(data.values))
        embeddings = [tuple(widened(part, size, 0) for part in e) for e in borrowed.embeddings]
        posterior = MultiTaskPosterior(
            prior._replace(tasks=posteriors),
            widened(data.points, size, 0),
            Borrowed(widened(borrowed.means, size, 1), embeddings),
            widened(found.whitener, size, 0, 1),
            widened(found.whitened, size, 0),
        )
        return replace(
            alone,
            posterior=posterior,
            noise=float(np.median(noise)),
            state={**state, "weights": prior.weights.tolist()},
            length_scales=prior.length_scales,
            held_out=lambda: leave_one_out(found, targets.values),
        )


class _Shape(NamedTuple):
    """What turns a vector into a prior.

    The vector has `t` weights, `t * d` shifts, `p` log length scales, the log variance, the log
    noise, the mean, and the share that this task keeps of the bowl that it has alone.
    """

    tasks: tuple[Any, ...]
    centres: Tensor
    groups: Tensor  # [d]
    shift_units: Tensor  # [d]
    bowl: Tensor


def _condition(
    vector: Tensor, shape: _Shape, points: Tensor, targets: Targets
) -> tuple[Conditioned, MultiTaskPrior, Borrowed, Tensor]:
    count = len(shape.tasks)
    sizes = [count, count * tf.size(shape.groups), -1, 4]
    weights, shifts, lengths, rest = tf.split(vector, sizes, num=4)
    variance, noise, mean, depth = tf.unstack(rest, 4)
    shifts = tf.reshape(shifts, [count, -1]) * shape.shift_units
    own = tf.gather(tf.exp(lengths), shape.groups), tf.exp(variance), mean, depth * shape.bowl
    prior = MultiTaskPrior(shape.tasks, shape.centres, weights, shifts, *own)
    borrowed, noise = prior.borrow(points), targets.noise(tf.exp(noise))
    covariance = prior.covariance(points, borrowed, points, borrowed)
    found = condition(covariance, noise, targets.values - prior.mean(points, borrowed))
    return found, prior._replace(tasks=()), borrowed, noise


def _surprise(vector: Tensor, *constants: Any) -> tuple[Tensor, Tensor]:
    found = _condition(vector, *constants)[0]
    return found.surprise, tf.gradients(found.stand_in, vector)[0]


def _learn(
    program: Any, alone: Fit, tasks: Sequence[Fit], groups: np.ndarray, previous: list | None
) -> np.ndarray:
    """The most probable vector. A priori the own part is small and has the tasks' length scales."""
    firsts, count = np.unique(groups, return_index=True)[1], len(tasks)
    deviations, *bounds = np.transpose(
        [
            *[(1.5, 0, 20)] * count,
            *[(1.0, -6, 6)] * (count * len(groups)),
            *[(0.5, -6, 7)] * len(firsts),
            *[(1.0, -8, 10), (3.0, -18, 3), (2.0, -30, 30), (0.7, 0, 2)],
        ]
    )
    warm = [np.array(previous)] if previous and len(previous) == len(deviations) else []
    lengths = np.log([np.asarray(fit.length_scales)[firsts] for fit in tasks])
    lengths = np.average(lengths, 0, 0.1 + (warm[0][:count] if warm else np.ones(count)))
    still, noise = np.zeros(count * len(groups)), min(math.log(max(alone.noise, 1e-8)), -6)
    centre = np.r_[[1 / count] * count, still, lengths, math.log(OWN), noise, 0, 0]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        surprise, gradient = program(vector)
        offset = (vector - centre) / deviations
        if not np.isfinite(surprise + gradient.sum()):
            return 1e10, np.zeros_like(vector)
        return surprise + offset @ offset / 2, gradient + offset / deviations

    start = min([centre, *warm], key=lambda start: loss(start)[0])
    settings = {"bounds": np.transpose(bounds), "options": {"maxfun": 30, "ftol": 1e-4}}
    return minimize(loss, start, method="L-BFGS-B", jac=True, **settings).x
