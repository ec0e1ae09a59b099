"""Pareto sets."""

import numpy as np


def non_dominated(scores: np.ndarray) -> np.ndarray:
    """Marks the rows of `scores` `[n, objectives]` that no other beats; higher is better."""
    kept = np.zeros(len(scores), bool)
    # In descending lexicographic order, the first row left is never dominated.
    left = np.lexsort(-scores.T[::-1])
    while len(left):
        leader = scores[left[0]]
        kept[left[(scores[left] == leader).all(1)]] = True
        left = left[(scores[left] > leader).any(1)]
    return kept


def hypervolume(points: np.ndarray, reference: np.ndarray) -> float:
    """The volume that `points` `[n, objectives]` dominate below `reference`; lower is better."""
    reference = np.asarray(reference, float)
    points = np.asarray(points, float).reshape(-1, len(reference))
    points = points[(points < reference).all(1)]
    if not len(points):
        return 0.0
    if len(reference) == 1:
        return float(reference[0] - points.min())
    points = points[non_dominated(-points)]
    points = points[np.argsort(points[:, -1])]
    depths = np.diff(points[:, -1], append=reference[-1])
    if len(reference) == 2:
        return float(depths @ (reference[0] - points[:, 0]))
    slices = [hypervolume(points[: i + 1, :-1], reference[:-1]) for i in range(len(points))]
    return float(depths @ slices)
