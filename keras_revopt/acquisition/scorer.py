"""Sets the pipeline up for one state of a search: anchors, their draws, and what to beat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.acquisition.base import Acquisition, Baseline
from keras_revopt.acquisition.pipeline import Bound, Plan, Scalarization, score, score_and_gradient
from keras_revopt.acquisition.sampling import anchor, base_samples
from keras_revopt.records import non_dominated
from keras_revopt.surrogates import Fit, Warp
from keras_revopt.surrogates.backend import pad

SCORED_AT_ONCE = 512
CLIMBED_AT_ONCE = 16
NO_FLOOR = -1e30
# Added to each cost, as a share of the best trial's, or the search stays among the cheapest trials.
OVERHEAD = 0.5


class Limit(NamedTuple):
    """A constraint `sign * (metric - bound) <= 0`, with the fit of that metric."""

    fit: Fit
    bound: float
    sign: float = 1.0


@dataclass(frozen=True)
class Beliefs:
    """The fitted metrics that a search cares about, and the results they came from.

    Attributes:
        objectives: a fit for each objective, to be minimized.
        limits: the constraints. One may share its fit with an objective or another limit.
        points: `[n, d]`, the trials that may be the best so far.
        observed: `[k, m]`, the objectives told for feasible trials.
        reference: `[m]`, the worst value of interest for each objective; NaN if not given.
        log_cost: a fit of the logarithm of a trial's cost, to favour cheap ones.
        barrier: an upper limit that only keeps candidates out, and casts no doubt on past trials.
    """

    objectives: Sequence[Fit]
    limits: Sequence[Limit]
    points: np.ndarray
    observed: np.ndarray
    reference: np.ndarray | None = None
    log_cost: Fit | None = None
    barrier: Limit | None = None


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
        self.gradients_program = self.values_program.sibling(score_and_gradient)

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


def _plan(
    acquisition: Acquisition,
    beliefs: Beliefs,
    pending: np.ndarray,
    rng: np.random.Generator,
    q: int,
    support: np.ndarray | None,
) -> Plan:
    count = len(beliefs.objectives)
    every = [*beliefs.objectives, *(limit.fit for limit in beliefs.limits)]
    fits = list({id(fit): fit for fit in every}.values())
    outputs = {id(fit): output for output, fit in enumerate(fits)}
    bounds = tuple(
        Bound(outputs[id(fit)], np.float64(fit.to_warped(bound)), sign)
        for fit, bound, sign in beliefs.limits
    )
    if support is not None:  # each trial draws its own function, which spreads a batch out
        beliefs_points, pending = np.r_[beliefs.points, support], pending[:0]
    else:
        beliefs_points = beliefs.points
    points = np.r_[pending, beliefs_points]
    joints = [fit.joint(points) for fit in fits]
    kept = np.arange(len(points))
    if support is None:
        kept = np.flatnonzero(
            (kept < len(pending)) | _contenders(joints, count, bounds, len(pending))
        )
    joints = [(tuple(p[kept] for p in e), m[kept], c[np.ix_(kept, kept)]) for e, m, c in joints]

    # Candidates take the first Sobol dimensions, which are the most even.
    base = base_samples(len(fits) * (q + len(kept)), acquisition.draws)
    base = base.reshape(-1, len(fits), acquisition.draws).swapaxes(0, 1).copy()
    if support is not None:
        # The candidate's own number adds the variance that the support leaves unexplained.
        base = rng.standard_normal(base.shape)
    samplers, drawn = zip(
        *(anchor(f, j, b[q:], b[:q]) for f, j, b in zip(fits, joints, base, strict=True)),
        strict=True,
    )
    feasible = np.ones(drawn[0].shape, bool)
    for output, threshold, sign in bounds:
        feasible &= sign * (drawn[output] - threshold) <= 0

    baseline, warps, scalarization = _baseline(
        acquisition, beliefs, drawn[:count], feasible, kept < len(pending), rng
    )
    prepared = acquisition.prepare(baseline, lambda length: fits[0].backend.size(length, least=8))
    infeasible, floor = (
        (None, None) if acquisition.log else _floors(acquisition, baseline, prepared)
    )
    barrier = cost = None
    if (limit := beliefs.barrier) is not None:
        barrier = (limit.fit.posterior, np.float64(limit.fit.to_warped(limit.bound)))
    if (fit := beliefs.log_cost) is not None:
        span = np.float64(2 * fit.scale.half_span)
        leader = fit.warp.invert(fit.marginals(beliefs.points[:1])[0][0])
        cost = (fit.posterior, fit.warp, span, leader + np.log(OVERHEAD) / span)
    return Plan(
        acquisition,
        q,
        samplers,
        warps,
        scalarization,
        bounds,
        barrier,
        cost,
        prepared,
        infeasible,
        floor,
    )


def _contenders(
    joints: list[tuple], count: int, bounds: Sequence[Bound], pending: int
) -> np.ndarray:
    """Which points could be feasible, and are not surely beaten by a finished, feasible one."""
    means = np.stack([mean for _, mean, _ in joints], 1)
    reach = 3 * np.sqrt(np.abs(np.stack([np.diag(covariance) for *_, covariance in joints], 1)))
    sure, possible = np.arange(len(means)) >= pending, np.ones(len(means), bool)
    for output, threshold, sign in bounds:
        room = sign * (threshold - means[:, output])
        sure &= room >= reach[:, output]
        possible &= room >= -reach[:, output]
    low, high = (means - reach)[:, :count], (means + reach)[:, :count]
    contends = possible & ~(high[sure, None] < low).all(2).any(0)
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

    # A random ray from the reference point, or from beyond the front's worst corner.
    front = observed[non_dominated(-observed)] if len(observed) else np.eye(len(fits))
    beyond = front.max(0) + np.maximum(0.1 * np.ptp(front, axis=0), 0.1)
    origin = np.where(np.isnan(reference), beyond, reference)
    ray = np.abs(rng.standard_normal(len(fits))) * np.maximum(origin - front.min(0), 0.01)
    weights = 1 / ray / (1 / ray).sum()
    if np.isnan(reference).any() and rng.random() < 0.25:  # or else the front only creeps outwards
        weights = 0.98 * np.eye(len(fits))[rng.integers(len(fits))] + 0.02 * weights
        origin = front.min(0)
    scalarization = Scalarization(weights, origin)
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
