"""A multitask Gaussian process in which this task is a weighted sum of others, plus its own part.

The other tasks are independent of each other, so each is fitted once and alone (Tighineanu et al.
2024). Each may also be moved a little along the ranges, as a best learning rate moves with the
size of a model. An unrelated one gets the weight zero, and then has no say at all.

A few results can be fitted exactly by many weights and moves. So the fitted ones are only the
centre of a belief: what a change in each would do to the prediction enters the covariance.

Shapes: `n` results of this task, `t` other tasks, `d` columns, `p` parameters, `k` nudges.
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
    Targets,
    condition,
    leave_one_out,
    widened,
)
from keras_revopt.surrogates.gaussian_process import GaussianProcess
from keras_revopt.surrogates.kernels import Matern
from keras_revopt.surrogates.priors import Prior
from keras_revopt.surrogates.warp import Warp

DOUBT = 0.1  # the variance of a weight, over its square
LEVEL = 1.0  # the variance of this task's mean
OWN = 0.1  # the usual variance of this task's own part, if the others are related
SHIFT = 0.05  # the usual move of a task, as a share of each range
MOST_NUDGES = 8  # ranges along which a move is in doubt; each costs two predictions of each task
LONGEST = 4.0  # times the usual length scale, for this task's own part
HEAD_START = 2.0  # nats, since the user says that the tasks are related
LEAST_WEIGHT = 0.02  # below which a task is unrelated


class Borrowed(NamedTuple):
    """The other tasks at some points."""

    mean: Tensor  # [n, 1]: their weighted sum
    doubts: Tensor  # [n, t * (k + 1)]: how a likely error in each weight and move would change it
    embeddings: list[tuple]


class MultiTaskPrior(NamedTuple):
    tasks: tuple[Any, ...]  # their posteriors
    centres: Tensor  # [t]: their means over this task's results
    weights: Tensor  # [t]
    shifts: Tensor  # [t, d]
    nudges: Tensor  # [2 * k, d]: half a usual move up each of `k` ranges, and then down
    length_scales: Tensor  # [d], of this task's own part, like all that follow
    own_variance: Tensor
    own_mean: Tensor
    bowl: Tensor  # [d, 1]

    def borrow(self, points: Tensor) -> Borrowed:
        means, doubts, embeddings = [], [], []
        for i, task in enumerate(self.tasks):
            moved = points + self.shifts[i]
            embeddings.append(task.embed(moved))
            mean = tf.expand_dims(task.mean(embeddings[-1]) - self.centres[i], 1)
            around = tf.reshape(tf.expand_dims(moved, 1) + self.nudges, [-1, tf.shape(points)[1]])
            around = tf.reshape(task.mean(task.embed(around)), [-1, tf.shape(self.nudges)[0]])
            up, down = tf.split(around, 2, axis=1)
            means.append(self.weights[i] * mean)
            doubts.append(self.weights[i] * tf.concat([math.sqrt(DOUBT) * mean, up - down], 1))
        return Borrowed(tf.add_n(means), tf.concat(doubts, 1), embeddings)

    def mean(self, points: Tensor, borrowed: Borrowed) -> Tensor:
        return self.own_mean + tf.squeeze(bowl.heights(points, self.bowl) + borrowed.mean, 1)

    def variance(self, borrowed: Borrowed) -> Tensor:
        parts = [t.variance(e) for t, e in zip(self.tasks, borrowed.embeddings, strict=True)]
        doubt = LEVEL + tf.reduce_sum(tf.square(borrowed.doubts), 1)
        return self.own_variance + self._weighted(parts) + doubt

    def covariance(self, x: Tensor, left: Borrowed, y: Tensor, right: Borrowed) -> Tensor:
        pairs = zip(self.tasks, left.embeddings, right.embeddings, strict=True)
        shared = self._weighted([task.covariance(a, b) for task, a, b in pairs])
        doubt = LEVEL + tf.matmul(left.doubts, right.doubts, transpose_b=True)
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
        return points, projected, borrowed.mean, borrowed.doubts, *parts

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
        parts = iter(embedded[4:])
        embeddings = [tuple(itertools.islice(parts, len(e))) for e in self.borrowed.embeddings]
        return Borrowed(embedded[2], embedded[3], embeddings)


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
        if np.ptp(data.values) == 0:  # nothing to weigh the tasks by
            return replace(alone, state={"alone": alone.state, "weights": [0.0] * count})
        posteriors = tuple(task.posterior for task in self.tasks)
        units = SHIFT * np.sign(bowl.column_weights(data)[:, 0])  # only ranges have a direction
        shortest = np.min([np.asarray(task.length_scales) for task in self.tasks], 0)
        nudges = np.diag(units / 2)[np.argsort(-units / shortest, kind="stable")[:MOST_NUDGES]]
        shape = _Shape(
            posteriors,
            np.array([task.marginals(data.points)[0].mean() for task in self.tasks]),
            data.parameter_numbers,
            units,
            np.r_[nudges, -nudges],
            alone.posterior.bowl,  # type: ignore[attr-defined]
        )
        unit = alone.scale.to_unit(data.values)
        results = _Results(data.points, unit, alone.warp.slope(unit), Targets.of(data, alone))
        program = FITTING.bind(_evidence, shape, results)
        vector = _learn(program, alone, self.tasks, data, state.get("vector"))
        *_, found, prior, borrowed, noise, warp = program(vector)
        state, values = {"alone": alone.state, "vector": vector.tolist()}, warp.apply(unit)

        # The plain process stays if it predicts this task better, as gradients can make it.
        together = replace(alone, warp=warp, held_out=lambda: leave_one_out(found, values))
        ours, theirs = (_held_out_density(fit, unit) for fit in (together, alone))
        if not (prior.weights.max() >= LEAST_WEIGHT and ours + HEAD_START > theirs):
            return replace(alone, state={**state, "weights": [0.0] * count})

        size = backend.size(len(data.values))
        posterior = MultiTaskPosterior(
            prior._replace(tasks=posteriors),
            widened(data.points, size, 0),
            tf.nest.map_structure(lambda part: widened(part, size, 0), borrowed),
            widened(found.whitener, size, 0, 1),
            widened(found.whitened, size, 0),
        )
        return replace(
            together,
            posterior=posterior,
            noise=float(np.median(noise)),
            state={**state, "weights": prior.weights.tolist()},
            length_scales=prior.length_scales,
        )


def _held_out_density(fit: Fit, unit: np.ndarray) -> float:
    """The log density of each result given the others, with heavy tails and before the warp."""
    assert fit.held_out is not None
    with np.errstate(all="ignore"):
        mean, variance = fit.held_out()
        density = student.logpdf(fit.warp.apply(unit), 4, mean, np.sqrt(variance))
        return float((density + np.log(fit.warp.slope(unit))).sum())


class _Results(NamedTuple):
    """This task's, `[n]` each."""

    points: Tensor
    unit: Tensor
    slopes: Tensor  # of the warp that `targets` are in
    targets: Targets


class _Shape(NamedTuple):
    """What turns a vector into a prior.

    The vector has `t` weights, `t * d` shifts, `p` log length scales, the log variance, the log
    noise, the mean, the share that this task keeps of the bowl that it has alone, and the log
    margins of the warp. That is learned again, as only under like warps are two tasks alike.
    """

    tasks: tuple[Any, ...]
    centres: Tensor
    groups: Tensor  # [d]
    shift_units: Tensor  # [d]
    nudges: Tensor
    bowl: Tensor


def _evidence(vector: Tensor, shape: _Shape, results: _Results) -> tuple:
    """The negative log likelihood and its gradient, and then the parts of the posterior."""
    count = len(shape.tasks)
    sizes = [count, count * tf.size(shape.groups), -1, 6]
    weights, shifts, lengths, rest = tf.split(vector, sizes, num=4)
    variance, noise, mean, depth, below, above = tf.unstack(rest, 6)
    shifts = tf.reshape(shifts, [count, -1]) * shape.shift_units
    own = tf.gather(tf.exp(lengths), shape.groups), tf.exp(variance), mean, depth * shape.bowl
    prior = MultiTaskPrior(shape.tasks, shape.centres, weights, shifts, shape.nudges, *own)

    points, unit, slopes, targets = results
    warp = Warp(tf.exp(below), tf.exp(above), 0.0, 1.0)
    centre, spread = tf.nn.moments(warp.apply(unit), [0])
    warp = warp._replace(shift=centre, spread=tf.sqrt(spread + 1e-12))
    stretch = warp.slope(unit) / slopes
    targets = targets._replace(known_noise=targets.known_noise * tf.square(stretch))

    borrowed, noise = prior.borrow(points), targets.noise(tf.exp(noise))
    covariance = prior.covariance(points, borrowed, points, borrowed)
    found = condition(covariance, noise, warp.apply(unit) - prior.mean(points, borrowed))
    jacobian = tf.reduce_sum(tf.math.log(stretch))
    (gradient,) = tf.gradients(found.stand_in - jacobian, vector)
    parts = found, prior._replace(tasks=()), borrowed, noise, warp
    return found.surprise - jacobian, gradient, *parts


def _learn(
    program: Any, alone: Fit, tasks: Sequence[Fit], data: Observations, previous: list | None
) -> np.ndarray:
    """The most probable vector. A priori the own part is small and has the tasks' length scales."""
    groups = data.parameter_numbers
    firsts, count = np.unique(groups, return_index=True)[1], len(tasks)
    size = count * (1 + len(groups)) + len(firsts) + 6
    warm = [np.array(previous)] if previous and len(previous) == size else []
    shares = 0.1 + (warm[0][:count] if warm else np.ones(count))
    lengths = np.average(np.log([np.asarray(t.length_scales)[firsts] for t in tasks]), 0, shares)
    # What is flat or additive in the others may be neither here.
    usual = Prior(data, alone.scale).centre[: len(firsts)]
    lengths = np.minimum(lengths, usual + math.log(LONGEST))
    margins = np.average(np.log([task.warp[:2] for task in tasks]), 0, shares)
    margins = (margins + np.log(alone.warp[:2])) / 2
    centre, deviations, *bounds = np.transpose(
        [
            *[(1 / count, 1.5, 0, 20)] * count,
            *[(0.0, 1.0, -6, 6)] * (count * len(groups)),
            *[(length, 0.5, -6, 7) for length in lengths],
            (math.log(OWN), 1.0, -8, 10),
            (min(math.log(max(alone.noise, 1e-8)), -6), 3.0, -18, 3),
            (0.0, 2.0, -30, 30),
            (0.0, 0.7, 0, 2),
            *[(margin, 1.0, margin - 3, margin + 3) for margin in margins],
        ]
    )

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        surprise, gradient, *_ = program(vector)
        offset = (vector - centre) / deviations
        if not np.isfinite(surprise + gradient.sum()):
            return 1e10, np.zeros_like(vector)
        return surprise + offset @ offset / 2, gradient + offset / deviations

    start = min([centre, *warm], key=lambda start: loss(start)[0])
    settings = {"bounds": np.transpose(bounds), "options": {"maxfun": 30, "ftol": 1e-4}}
    return minimize(loss, start, method="L-BFGS-B", jac=True, **settings).x
