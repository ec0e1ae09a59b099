"""The one way a batch is scored: samples, utility, feasibility, reduction.

Shapes are those of `base.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.acquisition.base import Acquisition, Baseline
from keras_revopt.acquisition.sampling import Sampler, anchor, base_samples
from keras_revopt.acquisition.smooth import log_mean_exp, log_step
from keras_revopt.surrogates import Fit, Warp
from keras_revopt.surrogates.backend import Tensor, pad

SCORED_AT_ONCE = 512
CLIMBED_AT_ONCE = 16
NO_FLOOR = -1e30


@dataclass(frozen=True)
class Beliefs:
    """The fitted metrics that a search cares about, and the results they came from.

    Attributes:
        objectives: a fit for each objective, to be minimized.
        constraints: pairs of a fit and the value that its metric must not exceed.
        points: `[n, d]`, the trials that may be the best so far.
        observed: `[k, m]`, the objectives told for feasible trials.
        reference: `[m]`, the worst value of interest for each objective; NaN if not given.
    """

    objectives: Sequence[Fit]
    constraints: Sequence[tuple[Fit, float]]
    points: np.ndarray
    observed: np.ndarray
    reference: np.ndarray | None = None

    @property
    def fits(self) -> list[Fit]:
        return [*self.objectives, *(fit for fit, _ in self.constraints)]


class Scalarization(NamedTuple):
    """The augmented Chebyshev distance from the ideal point (Knowles 2006)."""

    weights: Tensor  # [m]
    ideal: Tensor  # [m]

    def __call__(self, values: Tensor) -> Tensor:
        weighted = (values - self.ideal) * self.weights
        return tf.reduce_max(weighted, -1) + 0.05 * tf.reduce_sum(weighted, -1)


class Plan(NamedTuple):
    """All that the graph needs besides the candidates."""

    acquisition: Acquisition
    q: int
    objectives: tuple[Sampler, ...]
    warps: tuple[Warp, ...] | None  # to undo, where objectives are compared with each other
    scalarization: Scalarization | None
    constraints: tuple[tuple[Sampler, Tensor], ...]
    prepared: Any
    infeasible: Tensor | None  # [s]: the utility of an infeasible point, unless it is a logarithm
    floor: Tensor | None  # [s]: the utility that the pending trials already have


def score(points: Tensor, plan: Plan) -> Tensor:
    """The acquisition value `[b]` of `b` batches, given as `[b * q, d]`."""
    drawn = [sampler.draw(points, plan.q)[0] for sampler in plan.objectives]
    draws = plan.acquisition.draws
    samples = _objective([tf.reshape(d, [-1, plan.q, draws]) for d in drawn], plan)
    utility = plan.acquisition.utility(samples, plan.prepared)

    for sampler, threshold in plan.constraints:
        outcome, variance = sampler.draw(points, plan.q)
        width = 0.05 * tf.sqrt(tf.expand_dims(tf.abs(variance), 1) + sampler.jitter)
        feasible = tf.reshape(log_step((threshold - outcome) / width), [-1, plan.q, draws])
        if plan.acquisition.log:
            utility += feasible
        else:
            utility = plan.infeasible + (utility - plan.infeasible) * tf.exp(feasible)

    best = tf.squeeze(utility, 1) if plan.q == 1 else tf.reduce_max(utility, 1)
    if plan.acquisition.log:
        return log_mean_exp(best)
    return tf.reduce_mean(tf.maximum(best, plan.floor), -1)


def score_and_gradient(points: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    value = score(points, plan)
    return value, tf.gradients(value, points, unconnected_gradients="zero")[0]


class Scorer:
    """An acquisition function for one state of the search, on NumPy batches `[b, q, d]`.

    Args:
        pending: `[p, d]`, trials that are running or were just chosen.
        support: `[acquisition.support, d]` points that carry a drawn function.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        beliefs: Beliefs,
        pending: np.ndarray,
        rng: np.random.Generator,
        q: int = 1,
        support: np.ndarray | None = None,
    ) -> None:
        self.q, self.log = q, acquisition.log
        self._backend = beliefs.objectives[0].backend
        plan = _plan(acquisition, beliefs, pending, rng, q, support)
        self.values_program = self._backend.bind(score, plan)
        self.gradients_program = self._backend.bind(score_and_gradient, plan)

    def __call__(self, batches: np.ndarray) -> np.ndarray:
        """The values `[b]`; minus infinity where the arithmetic failed."""
        at_once = SCORED_AT_ONCE if self.q == 1 else CLIMBED_AT_ONCE
        chunks = (batches[start : start + at_once] for start in range(0, len(batches), at_once))
        values = [self.values_program(self._flat(c, at_once))[: len(c)] for c in chunks]
        return np.fmax(np.concatenate(values), -np.inf)

    def with_gradients(self, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values `[b]` and their gradients `[b, q, d]`."""
        count = len(batches)
        values, gradients = self.gradients_program(self._flat(batches, CLIMBED_AT_ONCE))
        gradients = gradients[: count * self.q].reshape(batches.shape)
        return np.fmax(values[:count], -np.inf), np.where(np.isfinite(gradients), gradients, 0.0)

    def _flat(self, batches: np.ndarray, least: int) -> np.ndarray:
        return pad(batches, self._backend.size(len(batches), least)).reshape(-1, batches.shape[-1])


def _objective(warped: list[Tensor], plan: Plan) -> Tensor:
    """What the utility sees, from each objective's warped samples."""
    if plan.warps is None:
        return warped[0]
    unit = tf.stack([w.invert(v) for w, v in zip(plan.warps, warped, strict=True)], -1)
    return unit if plan.scalarization is None else plan.scalarization(unit)


def _plan(
    acquisition: Acquisition,
    beliefs: Beliefs,
    pending: np.ndarray,
    rng: np.random.Generator,
    q: int,
    support: np.ndarray | None,
) -> Plan:
    fits, count = beliefs.fits, len(beliefs.objectives)
    thresholds = [np.float64(fit.to_warped(bound)) for fit, bound in beliefs.constraints]
    if support is not None:  # each trial draws its own function, which spreads a batch out
        beliefs_points, pending = np.r_[beliefs.points, support], pending[:0]
    else:
        beliefs_points = beliefs.points
    points = np.r_[pending, beliefs_points]
    joints = [fit.joint(points) for fit in fits]
    kept = np.arange(len(points))
    if support is None:
        kept = np.flatnonzero((kept < len(pending)) | _contenders(joints, thresholds, len(pending)))
    joints = [(tuple(p[kept] for p in e), m[kept], c[np.ix_(kept, kept)]) for e, m, c in joints]

    # Candidates take the first Sobol dimensions, which are the most even.
    base = base_samples(len(fits) * (q + len(kept)), acquisition.draws)
    base = base.reshape(-1, len(fits), acquisition.draws).swapaxes(0, 1).copy()
    if support is not None:
        base[:, :q], base[:, q:] = 0.0, rng.standard_normal(base[:, q:].shape)
    samplers, drawn = zip(
        *(anchor(f, j, b[q:], b[:q]) for f, j, b in zip(fits, joints, base, strict=True)),
        strict=True,
    )
    feasible = np.ones(drawn[0].shape, bool)
    for outcome, threshold in zip(drawn[count:], thresholds, strict=True):
        feasible &= outcome <= threshold

    baseline, warps, scalarization = _baseline(
        acquisition, beliefs, drawn[:count], feasible, kept < len(pending), rng
    )
    prepared = acquisition.prepare(baseline, lambda length: fits[0].backend.size(length, least=8))
    infeasible, floor = (
        (None, None) if acquisition.log else _floors(acquisition, baseline, prepared)
    )
    constraints = tuple(zip(samplers[count:], thresholds, strict=True))
    return Plan(
        acquisition,
        q,
        samplers[:count],
        warps,
        scalarization,
        constraints,
        prepared,
        infeasible,
        floor,
    )


def _contenders(joints: list[tuple], thresholds: list, skipped: int) -> np.ndarray:
    """Which points, after the first `skipped`, could be feasible and beaten by no other."""
    means = np.stack([mean for _, mean, _ in joints], 1)
    reach = 3 * np.sqrt(np.abs(np.stack([np.diag(covariance) for *_, covariance in joints], 1)))
    low, high, count = means - reach, means + reach, len(joints) - len(thresholds)
    sure = (high[:, count:] <= thresholds).all(1)
    sure[:skipped] = False
    beaten = (high[sure, None, :count] < low[None, :, :count]).all(2).any(0)
    contends = (low[:, count:] <= thresholds).all(1) & ~beaten
    contends[0] |= not contends.any()  # the graph needs one anchor
    return contends


def _baseline(
    acquisition: Acquisition,
    beliefs: Beliefs,
    drawn: Sequence[np.ndarray],
    feasible: np.ndarray,
    pending: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Baseline, tuple[Warp, ...] | None, Scalarization | None]:
    """The anchors' draws in the utility's units, and what takes samples to those units."""
    fits = beliefs.objectives
    if len(fits) == 1 and not acquisition.multi_objective:
        observed = fits[0].to_warped(beliefs.observed[:, 0])
        worst: Any = np.float64(max(fits[0].warp.apply(1.0), 3.0))
        return Baseline(drawn[0], feasible, pending, observed, worst, None), None, None

    def to_unit(values: np.ndarray) -> np.ndarray:
        return np.stack([fit.scale.to_unit(values[..., i]) for i, fit in enumerate(fits)], -1)

    warps = tuple(fit.warp for fit in fits)
    samples = np.stack([warp.invert(d) for warp, d in zip(warps, drawn, strict=True)], -1)
    given = np.full(len(fits), np.nan) if beliefs.reference is None else beliefs.reference
    observed, reference, worst = to_unit(beliefs.observed), to_unit(given), np.full(len(fits), 1.1)
    if acquisition.multi_objective:
        return Baseline(samples, feasible, pending, observed, worst, reference), warps, None

    # Each weight is a random share of the way from the ideal point to the front's far end.
    best = observed[observed.argmin(0)] if len(observed) else np.eye(len(fits))
    ideal = np.minimum(best.min(0), 0.0) if len(observed) < 2 else best.min(0)
    spans = np.maximum(np.where(np.isnan(reference), best.max(0), reference) - ideal, 0.05)
    scalarization = Scalarization(rng.dirichlet(np.ones(len(fits))) / spans, ideal - 0.1 * spans)
    samples, observed, worst = (scalarization(v).numpy() for v in (samples, observed, worst))
    return Baseline(samples, feasible, pending, observed, worst, None), warps, scalarization


def _floors(acquisition: Acquisition, baseline: Baseline, prepared: Any) -> tuple[np.ndarray, ...]:
    """For each draw, the utility of the worst value and the best utility among the pending."""
    worst = np.broadcast_to(baseline.worst, (1, *baseline.samples.shape[1:]))
    samples = np.r_[worst, baseline.samples[baseline.pending]][None]
    utility = np.asarray(acquisition.utility(tf.constant(samples), prepared))
    if utility.shape != samples.shape[:3]:
        raise ValueError(
            "An acquisition must return one utility per sample, [batch, q, draws] = "
            f"{samples.shape[:3]}. Received: {utility.shape}. Leave the averaging to the search."
        )
    pending = np.where(baseline.feasible[baseline.pending], utility[0, 1:], NO_FLOOR)
    return utility[0, 0], pending.max(0, initial=NO_FLOOR)
