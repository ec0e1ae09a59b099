"""At which fidelity to run a configuration that was chosen for its promise at the target."""

import numpy as np

from keras_revopt.records import History, Space
from keras_revopt.surrogates import Fit

LEVELS = 6
OVERHEAD = 0.03  # without a cost metric, a trial costs this plus its share of the target fidelity
LEAST_SHARE = 0.25  # of the cost so far is spent at the target, where the recommendation is made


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
    moved[:, column] = cheapest + (target - cheapest) * points[:, column] ** 3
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


def choose(
    history: History, earlier: np.ndarray, options: np.ndarray, fit: Fit, log_cost: Fit | None
) -> np.ndarray:
    """The option that explains most of the first one's variance for its cost.

    Args:
        earlier: `[n, d]`, the trials that have run or will.
        options: `[k, d]`, one configuration at several fidelities, the target first.
    """
    space, points = history.space, np.r_[options, earlier]
    costs = (
        _assumed_costs(space, points) if log_cost is None else np.exp(log_cost.predict(points)[0])
    )
    costs, spent = costs[: len(options)], costs[len(options) :]
    if spent[is_at_target(space, earlier)].sum() < LEAST_SHARE * spent.sum():
        return options[0]
    covariance = fit.joint(options)[2]
    explained = covariance[0] ** 2 / (np.abs(np.diag(covariance)) + fit.noise + 1e-12)
    return options[np.argmax(explained / costs)]


def _assumed_costs(space: Space, points: np.ndarray) -> np.ndarray:
    assert space.fidelity is not None and space.fidelity_column is not None
    column, target = space.fidelity_column
    if target >= 0.5 and getattr(space.fidelity, "numeric", True):
        amounts = space.fidelity.relaxed(np.r_[0.0, target, points[:, column]])
        if amounts[0] >= 0 and amounts[1] > 0:  # epochs, a share of the data
            return OVERHEAD + np.maximum(amounts[2:], 0) / amounts[1]
    return OVERHEAD + 1 - np.minimum(np.abs(points[:, column] - target), 1)
