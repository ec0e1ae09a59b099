"""At which fidelity to run a configuration that was chosen for its promise at the target."""

from dataclasses import replace

import numpy as np

from keras_revopt.acquisition import Beliefs
from keras_revopt.records import History, Space, non_dominated
from keras_revopt.strategies.domain import SpaceDomain
from keras_revopt.surrogates import Fit

LEVELS = 6
OVERHEAD = 0.03  # without a cost metric, a trial costs this plus its share of the target fidelity
# Cheap trials may cost this many full ones at first, and this many more for each full one.
HEAD_START, CHEAP_PER_FULL = 1.5, 0.75
LONGEST_WAIT = 14  # trials between two at the target, however cheap they are
HINTS = 32


def at_target(space: Space, points: np.ndarray) -> np.ndarray:
    """`points` `[n, d]` with their fidelity, if there is one, set to the target."""
    if space.fidelity_column is None:
        return points
    column, target = space.fidelity_column
    return np.where(np.arange(space.width) == column, target, points)


def is_at_target(space: Space, points: np.ndarray) -> np.ndarray:
    return (np.abs(points - at_target(space, points)) < 1e-9).all(1)


def cheapened(space: Space, points: np.ndarray) -> np.ndarray:
    """Evenly spread `points` with most fidelities moved to the cheap end."""
    if space.fidelity_column is None:
        return points
    column, target = space.fidelity_column
    cheapest = float(target < 0.5)
    moved = points.copy()
    moved[:, column] = cheapest + (target - cheapest) * points[:, column] ** 2 / 2
    moved = space.snap(moved)
    return np.where(space.feasible(moved)[:, None], moved, points)


def levels(space: Space, point: np.ndarray) -> np.ndarray:
    """`point` `[d]` at the target fidelity, then at ever lower ones: `[LEVELS, d]`."""
    assert space.fidelity_column is not None
    column, target = space.fidelity_column
    cheapest = float(target < 0.5)
    points = np.tile(point, (LEVELS, 1))
    points[:, column] = cheapest + (target - cheapest) * np.r_[0.5 ** np.arange(LEVELS - 1), 0]
    return space.snap(points)


def is_due(space: Space, earlier: np.ndarray, log_cost: Fit | None) -> bool:
    """Whether the trial after `earlier` `[n, d]` must be at the target, to confirm the hints."""
    confirmed = is_at_target(space, earlier)
    if len(earlier) >= LONGEST_WAIT and not confirmed[-LONGEST_WAIT:].any():
        return True
    shares = _costs(space, earlier, log_cost) / _costs(space, at_target(space, earlier), log_cost)
    return bool(shares[~confirmed].sum() > HEAD_START + CHEAP_PER_FULL * confirmed.sum())


def with_hints(history: History, beliefs: Beliefs) -> Beliefs:
    """`beliefs` in which a configuration that was only run cheaply may be the best, too.

    A cheap trial is then worth running only where it may beat the other cheap ones.
    """
    told = np.isfinite(history.scores).all(1) & history.allowed
    points = np.unique(
        np.r_[beliefs.points, at_target(history.space, history.points[told])], axis=0
    )
    means = np.stack([fit.marginals(points)[0] for fit in beliefs.objectives], 1)
    misses = np.zeros(len(points), bool)
    for fit, bound, sign in beliefs.limits:
        misses |= sign * (fit.marginals(points)[0] - fit.to_warped(bound)) > 0
    order = np.lexsort((means[:, 0], ~non_dominated(-means), misses))
    return replace(beliefs, points=points[order[: HINTS * len(beliefs.objectives)]])


def cheaper(
    domain: SpaceDomain, point: np.ndarray | None, fit: Fit, log_cost: Fit | None
) -> np.ndarray | None:
    """`point` `[d]` at the fidelity that explains most of its result at the target, for the cost.

    None if that is the target itself, or if there is no point.
    """
    if point is None:
        return None
    options = levels(domain.space, point)
    options = options[domain.is_open(options)]
    covariance = fit.joint(options)[2]
    explained = covariance[0] ** 2 / (np.abs(np.diag(covariance)) + fit.noise + 1e-12)
    best = options[np.argmax(explained / _costs(domain.space, options, log_cost))]
    return None if is_at_target(domain.space, best[None])[0] else best


def _costs(space: Space, points: np.ndarray, log_cost: Fit | None) -> np.ndarray:
    if log_cost is not None:
        return np.exp(log_cost.predict(points)[0])
    assert space.fidelity is not None and space.fidelity_column is not None
    column, target = space.fidelity_column
    if target >= 0.5 and getattr(space.fidelity, "numeric", True):
        amounts = space.fidelity.relaxed(np.r_[0.0, target, points[:, column]])
        if amounts[0] >= 0 and amounts[1] > 0:  # epochs, a share of the data
            return OVERHEAD + np.maximum(amounts[2:], 0) / amounts[1]
    return OVERHEAD + 1 - np.minimum(np.abs(points[:, column] - target), 1)
