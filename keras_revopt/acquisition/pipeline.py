"""The one way a batch is scored: samples, utility, feasibility, reduction.

Shapes are those of `base.py`.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.acquisition.base import Acquisition
from keras_revopt.acquisition.sampling import Sampler
from keras_revopt.acquisition.smooth import log_mean_exp, log_step
from keras_revopt.surrogates import Warp
from keras_revopt.surrogates.backend import Tensor

# No result comes from behind a barrier, so its promise never fades: the barrier must be steep.
BARRIER_POWER = 4
NEGLIGIBLE = -7.0  # the logarithm of a gain that is not worth paying more for


class Bound(NamedTuple):
    """A `Limit` as the graph sees it."""

    output: int  # the position of its sampler
    threshold: Tensor  # warped
    sign: float


class Scalarization(NamedTuple):
    """The augmented Chebyshev function, lowest where a ray from `origin` meets the front."""

    weights: Tensor  # [m]
    origin: Tensor  # [m]

    def __call__(self, values: Tensor) -> Tensor:
        weighted = (values - self.origin) * self.weights
        return tf.reduce_max(weighted, -1) + 0.05 * tf.reduce_sum(weighted, -1)


class Plan(NamedTuple):
    """All that the graph needs besides the candidates."""

    acquisition: Acquisition
    q: int
    samplers: tuple[Sampler, ...]  # the objectives' first
    warps: tuple[Warp, ...] | None  # to undo, where objectives are compared with each other
    scalarization: Scalarization | None
    bounds: tuple[Bound, ...]
    barrier: tuple[Any, Tensor] | None  # a posterior and its warped threshold
    # The log cost's posterior and warp, its span, and the overhead as a share of that span.
    cost: tuple[Any, Warp, Tensor, Tensor] | None
    prepared: Any
    infeasible: Tensor | None  # [s]: the utility of an infeasible point, unless it is a logarithm
    floor: Tensor | None  # [s]: the utility that the pending trials already have


def score(points: Tensor, plan: Plan) -> Tensor:
    """The acquisition value `[b]` of `b` batches, given as `[b * q, d]`."""
    shape = [-1, plan.q, plan.acquisition.draws]
    drawn, variances = zip(*(s.draw(points, plan.q) for s in plan.samplers), strict=True)
    if plan.warps is None:
        samples = tf.reshape(drawn[0], shape)
    else:
        samples = tf.stack(
            [tf.reshape(w.invert(drawn[i]), shape) for i, w in enumerate(plan.warps)], -1
        )
        samples = samples if plan.scalarization is None else plan.scalarization(samples)
    utility = plan.acquisition.utility(samples, plan.prepared)

    log_weights = []
    for output, threshold, sign in plan.bounds:
        variance = tf.expand_dims(tf.abs(variances[output]), 1) + plan.samplers[output].jitter
        room = (threshold - drawn[output]) / (0.05 * sign * tf.sqrt(variance))
        log_weights.append(tf.reshape(log_step(room), shape))
    if plan.barrier is not None:
        posterior, threshold = plan.barrier
        embedded = posterior.embed(points)
        deviation = tf.sqrt(tf.abs(posterior.variance(embedded)) + 1e-6)
        room = 2 * (threshold - posterior.mean(embedded)) / deviation
        steep = BARRIER_POWER * log_step(room) - tf.square(tf.nn.relu(-room))
        log_weights.append(tf.reshape(steep, [-1, plan.q, 1]))
    if plan.cost is not None:
        posterior, warp, span, overhead = plan.cost
        log_cost = warp.invert(posterior.mean(posterior.embed(points)))
        if plan.acquisition.log:  # where nothing promises more, the cost alone decides
            utility = tf.nn.softplus(utility - NEGLIGIBLE) + NEGLIGIBLE
        log_total = tf.nn.softplus(span * (log_cost - overhead))
        log_weights.append(tf.reshape(-log_total, [-1, plan.q, 1]))
    for log_weight in log_weights:
        if plan.acquisition.log:
            utility += log_weight
        else:
            utility = plan.infeasible + (utility - plan.infeasible) * tf.exp(log_weight)

    best = tf.squeeze(utility, 1) if plan.q == 1 else tf.reduce_max(utility, 1)
    if plan.acquisition.log:
        return log_mean_exp(best)
    return tf.reduce_mean(tf.maximum(best, plan.floor), -1)


def score_and_gradient(points: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(points)
        value = score(points, plan)
    return value, tape.gradient(value, points, unconnected_gradients="zero")
