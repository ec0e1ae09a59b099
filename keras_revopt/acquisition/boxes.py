"""Cuts the region that a Pareto front leaves undominated into boxes, for many fronts at once.

Each box hangs from a local upper bound: a corner that no point of the front lies below
(Lacour, Klamroth and Fonseca 2017). Lower is better.

Shapes: `a` points, `s` fronts, `m` objectives, `k` boxes.
"""

import numpy as np


def undominated_boxes(
    points: np.ndarray, reference: np.ndarray, ideal: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Disjoint boxes that fill what `points` `[a, s, m]` do not dominate below `reference` `[m]`.

    Args:
        ideal: a number below every value, where the boxes start.

    Returns:
        The lower and upper corners, `[k, m]` each, and the front `[k]` that each box belongs to.
    """
    _, count, objectives = points.shape
    diagonal = np.eye(objectives, dtype=bool)
    fronts = np.arange(count)
    # Row j of a bound's matrix is the point that sets its j-th coordinate.
    setters = np.tile(np.where(diagonal, reference, ideal), (count, 1, 1))
    # Good points first, so that few bounds are made only to be removed.
    for row in points[np.argsort(np.minimum(points, reference).sum(2).mean(1))]:
        is_cut = (row[fronts] < setters[:, diagonal]).all(1)
        if not is_cut.any():
            continue
        cut, owners = setters[is_cut], fronts[is_cut]
        parents, axes = np.nonzero(row[owners] >= np.where(diagonal, ideal, cut).max(1))
        children = cut[parents]
        children[np.arange(len(axes)), axes] = row[owners[parents]]
        setters = np.concatenate([setters[~is_cut], children])
        fronts = np.concatenate([fronts[~is_cut], owners[parents]])
    lower = np.where(np.triu(~diagonal), setters, ideal).max(1)
    return lower, setters[:, diagonal], fronts
