"""A box round the best point that grows with successes and shrinks with failures.

After Eriksson et al. 2019. Its size is replayed from the results, so it needs no state.
"""

import numpy as np

LARGEST, FIRST, SMALLEST = 1.6, 0.8, 0.05
SUCCESSES, FAILURES = 3, 8


def side_length(values: np.ndarray, initial: int) -> float:
    """The box's side after `values` `[n]`, in the order tried; infeasible ones are infinite."""
    side, streak = FIRST, 0
    best = values[:initial].min(initial=np.inf)
    for value in values[initial:]:
        streak = max(streak, 0) + 1 if value < best else min(streak, 0) - 1
        best = min(best, value)
        if streak == SUCCESSES:
            side, streak = min(2 * side, LARGEST), 0
        elif streak == -FAILURES:
            side, streak = side / 2 if side > SMALLEST else LARGEST, 0
    return side


def box(centre: np.ndarray, scales: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Bounds `[d]`, longer along longer length scales, with the volume of a cube of `side`."""
    shape = np.clip(scales / np.exp(np.log(scales).mean()), 0.5, 2.0)
    return centre - side * shape / 2, centre + side * shape / 2
