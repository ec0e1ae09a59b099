"""Finds the batch that an acquisition scores highest.

Many candidates are scored, the best climb by gradient along their continuous columns, and the
winners try changing one discrete value at a time. Only real configurations are ever compared.
"""

from typing import Protocol

import numpy as np

from keras_revopt.acquisition.climb import climb
from keras_revopt.acquisition.scorer import Scorer

STARTS = 5  # from each pool
ROUNDS = 4


class Domain(Protocol):
    """Where the search may go, in the unit cube. Points are `[n, d]`."""

    low: np.ndarray  # [d]
    high: np.ndarray
    constrained: bool

    def snap(self, points: np.ndarray) -> np.ndarray:
        """The nearest real configurations."""

    def slides(self, points: np.ndarray) -> np.ndarray:
        """`[n, d]`: whether a column is active and continuous, or nearly so."""

    def project(self, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Nearby points of the boxes `[n, d]` that meet the parameter constraints, or NaN."""

    def neighbours(self, points: np.ndarray) -> np.ndarray:
        """`[k, d]`: configurations that differ from one of `points` in one discrete value."""

    def is_open(self, points: np.ndarray) -> np.ndarray:
        """`[n]`: whether a configuration meets the parameter constraints and is untried."""


def best_point(
    scorer: Scorer, domain: Domain, pools: list[np.ndarray], scales: np.ndarray
) -> np.ndarray | None:
    """The open point `[d]` with the highest score, or None if no candidate is open.

    Args:
        pools: sets of candidates. Each supplies its own starts, so none crowds the others out.
        scales: `[d]`, the surrogate's length scales.
    """
    points = np.concatenate(pools)
    origin = np.repeat(np.arange(len(pools)), [len(pool) for pool in pools])
    is_open = domain.is_open(points)
    if not is_open.any():
        return None
    points, origin = points[is_open], origin[is_open]
    values = scorer(points[:, None])
    order = np.argsort(-values, kind="stable")
    chosen = np.concatenate([order[origin[order] == pool][:STARTS] for pool in range(len(pools))])
    starts, best, highest = points[chosen], points[order[0]], values[order[0]]

    for _ in range(ROUNDS):
        peaks, values = _climb(scorer, domain, starts[:, None], scales)
        peaks = peaks[:, 0]
        neighbours = domain.neighbours(peaks[np.argsort(-values, kind="stable")[:3]])
        if len(neighbours):
            values = np.r_[values, scorer(neighbours[:, None])]
        points = np.r_[peaks, neighbours]
        order = np.flatnonzero(domain.is_open(points))
        order = order[np.argsort(-values[order], kind="stable")]
        if not len(order) or values[order[0]] <= highest:
            break
        best, highest = points[order[0]], values[order[0]]
        if order[0] < len(peaks):  # no discrete change helps
            break
        starts = points[order[:STARTS]]
    return best


def best_batch(
    scorer: Scorer, domain: Domain, starts: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Moves all points of each batch `[b, q, d]` together, and returns the best batch `[q, d]`.

    The first start must be open, and is returned if nothing beats it.
    """
    batches, values = _climb(scorer, domain, starts, scales)
    to_beat = scorer(starts[:1])[0]
    for index in np.argsort(-values, kind="stable"):
        batch = batches[index]
        distinct = len(np.unique(batch, axis=0)) == len(batch)
        if values[index] > to_beat and distinct and domain.is_open(batch).all():
            return batch
    return starts[0]


def _climb(
    scorer: Scorer, domain: Domain, starts: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The real configurations `[b, q, d]` nearest the peaks above `starts`, with their scores."""
    count, q, columns = starts.shape
    points = starts.reshape(-1, columns)
    slides = domain.slides(points)
    if not slides.any():
        return starts, scorer(starts)
    low, high = np.where(slides, domain.low, points), np.where(slides, domain.high, points)

    def function(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = scorer.with_gradients(x.reshape(starts.shape))
        return values, gradients.reshape(x.shape)

    def project(x: np.ndarray) -> np.ndarray:
        return domain.project(x.reshape(points.shape), low, high).reshape(x.shape)

    peaks, values = climb(
        function,
        starts.reshape(count, -1),
        low.reshape(count, -1),
        high.reshape(count, -1),
        np.tile(np.minimum(scales, 2.0), q),
        project if domain.constrained else None,
        relative=not scorer.log,
    )
    peaks = peaks.reshape(starts.shape)
    snapped = domain.snap(peaks.reshape(-1, columns)).reshape(starts.shape)
    return snapped, values if np.allclose(snapped, peaks, 0, 1e-12) else scorer(snapped)
