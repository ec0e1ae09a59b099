"""Projected BFGS from many starts at once.

Each start keeps its own curvature and step length, and one call of the graph serves them all.
SciPy's L-BFGS-B on the sum of the starts shares one line search, which the sharpest peak sets.
"""

from collections.abc import Callable

import numpy as np

STEPS = 30
FIRST_STEP = 0.1  # in length scales
TOLERANCE = 5e-3  # of the logarithm of the acquisition, or of its spread over the starts


def climb(
    function: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    starts: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    scales: np.ndarray,
    project: Callable[[np.ndarray], np.ndarray] | None = None,
    relative: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Maximizes `function` inside boxes, and returns the points `[b, d]` and values `[b]`.

    Args:
        function: maps `[b, d]` to values `[b]` and gradients `[b, d]`.
        low, high: each start's box, `[b, d]`. Equal bounds hold a coordinate still.
        scales: `[d]`, the distance over which the function changes along each coordinate.
        project: moves points of the box to ones that meet further constraints, or to NaN.
        relative: whether the function's unit is arbitrary, as opposed to a logarithm.
    """
    x = starts.copy()
    value, gradient = function(x)
    movable = high > low
    gradient = gradient * movable
    steepness = np.linalg.norm(gradient * scales, axis=1) + 1e-100
    inverse = np.diag(scales**2) * (FIRST_STEP / steepness)[:, None, None]
    stride = np.ones(len(x))
    unscaled = np.ones(len(x), bool)
    for step in range(STEPS):
        free = ~(((x <= low) & (gradient < 0)) | ((x >= high) & (gradient > 0))) & movable
        direction = (inverse @ (gradient * free)[..., None])[..., 0] * free
        trial = np.clip(x + stride[:, None] * direction, low, high)
        if project is not None:
            trial = project(trial)
            trial = np.where(np.isnan(trial), x, trial)
        move = trial - x
        promised = (move * gradient).sum(1)

        # Stop once no start that is still rising could overtake the best.
        hope = np.maximum(promised, 0.25 * stride * (direction * gradient).sum(1) * (step < 8))
        unit = min(np.ptp(np.fmax(value, -1e30)), abs(value.max())) if relative else 1.0
        if step > 2 and not ((hope > TOLERANCE * unit) & (value + 10 * hope >= value.max())).any():
            break

        new_value, new_gradient = function(trial)
        new_gradient = new_gradient * movable
        with np.errstate(invalid="ignore"):
            gain = np.fmax(new_value - value, -1e30)
        accepted = gain > 0
        change = (gradient - new_gradient) * (move != 0)
        curvature = (move * change).sum(1)
        learns = accepted & (curvature > 1e-3 * np.abs(promised)) & (curvature > 1e-100)
        if learns.any():
            inverse[learns] = _update(
                inverse[learns], move[learns], change[learns], curvature[learns], unscaled[learns]
            )
            unscaled &= ~learns
        # After a miss, step to the top of the parabola through the two values and the slope.
        shorter = np.clip(promised / (2 * np.abs(promised - gain) + 1e-100), 0.1, 0.5)
        stride = np.where(learns, 1.0, stride * np.where(accepted, 2.5, shorter))
        x[accepted], value[accepted] = trial[accepted], new_value[accepted]
        gradient[accepted] = new_gradient[accepted]
    return x, value


def _update(
    inverse: np.ndarray,
    move: np.ndarray,
    change: np.ndarray,
    curvature: np.ndarray,
    first: np.ndarray,
) -> np.ndarray:
    """The BFGS update of inverse Hessians `[b, d, d]`; a first update also sets their size."""
    pulled = (inverse @ change[..., None])[..., 0]
    bend = (change * pulled).sum(1) / curvature
    size = np.where(first, 1 / np.clip(bend, 0.1, 1e12), 1.0)
    partner = (move * (1 + bend * size)[:, None] / 2 - pulled * size[:, None]) / curvature[:, None]
    half = move[:, :, None] * partner[:, None, :]
    return inverse * size[:, None, None] + half + half.swapaxes(1, 2)
