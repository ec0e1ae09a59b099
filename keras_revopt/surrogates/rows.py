"""Turns observations into the rows of the likelihood, keeping a bounded number of derivatives."""

import numpy as np

from keras_revopt.surrogates import bowl
from keras_revopt.surrogates.additive import Waves
from keras_revopt.surrogates.backend import Backend, pad
from keras_revopt.surrogates.base import Observations
from keras_revopt.surrogates.likelihood import Rows
from keras_revopt.surrogates.warp import Scale

SILENT = 1e12  # the noise variance of a padding row
VANISHED = 0.03  # a derivative that would cross this share of the values' range in the whole cube
EXPLODED = 1e3  # a derivative that would cross the values' range in a thousandth of the cube


def usable_gradients(data: Observations, scale: Scale) -> np.ndarray | None:
    """`[n, d]` gradients on the unit scale, NaN where unknown or exploded; None if all are."""
    if data.gradients is None:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        gradients = data.gradients * scale.slope(data.values)[:, None]
    gradients[(np.abs(gradients) > EXPLODED).any(1)] = np.nan
    # A run that learned nothing has a poor value and no slope, which would teach that none has.
    flat = ~(np.abs(gradients) > VANISHED).any(1)
    gradients[flat & (scale.to_unit(data.values) > VANISHED)] = np.nan
    return None if np.isnan(gradients).all() else gradients


def value_rows(data: Observations, scale: Scale, backend: Backend) -> Rows:
    """One row for each observation."""
    return _finished(_values(data, scale, backend), backend)


def derivative_rows(
    data: Observations, scale: Scale, backend: Backend, gradients: np.ndarray, limit: int
) -> Rows:
    """At most `limit` derivative rows, followed by the value rows."""
    values = _values(data, scale, backend)
    trials, directions = _choose_derivatives(data, gradients, limit)
    known = ~np.isnan(gradients[trials])
    chosen = np.where(known, gradients[trials], 0.0)
    zeros, ones = np.zeros(len(trials)), np.ones(len(trials))
    count = len(data.values)
    index_points = np.block(
        [
            [data.points[trials], directions, zeros[:, None]],
            [data.points, np.zeros_like(data.points), np.ones((count, 1))],
        ]
    )
    bowl_slopes = bowl.slopes(data.points[trials], directions, bowl.column_weights(data))
    rows = Rows(
        index_points=index_points,
        features=np.r_[Waves.of(data).rows(data.points[trials], directions), values.features],
        gram=None,
        unit=np.r_[values.unit[trials], values.unit],
        share=np.r_[zeros, values.share],
        bowl=np.r_[bowl_slopes[:, 0], values.bowl],
        is_real=np.r_[ones, values.is_real],
        known_variance=np.r_[zeros, values.known_variance],
        infers_noise=np.r_[zeros, values.infers_noise],
        extra_variance=np.r_[zeros, values.extra_variance],
        jitter=values.jitter,
        derivative=np.r_[(chosen * directions).sum(1), np.zeros(count)],
        steepness=np.r_[(chosen**2).sum(1) / known.sum(1), np.zeros(count)],
    )
    return _finished(rows, backend)


def _choose_derivatives(
    data: Observations, gradients: np.ndarray, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """The trial `[r]` and the direction `[r, d]` of each derivative row.

    Past the limit, the best trials keep every partial derivative and the next best keep one: the
    slope towards the best point. (The slope along a trial's own gradient would always be steep,
    and would teach the model too short a length scale.)
    """
    known = ~np.isnan(gradients)
    order = np.argsort(data.values, kind="stable")
    best = data.points[order[0]]
    order = order[known[order].any(1)]
    counts = known[order].sum(1)
    room = limit if counts.sum() <= limit else limit - min(len(order), limit // 4)
    whole = max(int((np.cumsum(counts) <= room).sum()), 1)
    trials, columns = (index[:limit] for index in np.nonzero(known[order[:whole]]))

    rest = order[whole:]
    towards = (best - data.points[rest]) * known[rest]
    lengths = np.linalg.norm(towards, axis=1)
    kept = np.flatnonzero(lengths > 0)[: limit - len(trials)]
    return (
        np.r_[order[trials], rest[kept]],
        np.r_[np.eye(known.shape[1])[columns], towards[kept] / lengths[kept, None]],
    )


def _values(data: Observations, scale: Scale, backend: Backend) -> Rows:
    count = len(data.values)
    errors = np.full(count, np.nan) if data.errors is None else data.errors
    with np.errstate(over="ignore"):
        known = np.minimum(np.nan_to_num(errors) * scale.slope(data.values), 1e3) ** 2
    return Rows(
        index_points=data.points,
        features=Waves.of(data).rows(data.points),
        gram=None,
        unit=scale.to_unit(data.values),
        share=np.full(count, 1 / count),
        bowl=bowl.heights(data.points, bowl.column_weights(data))[:, 0],
        is_real=np.ones(count),
        known_variance=known,
        infers_noise=np.isnan(errors).astype(float),
        extra_variance=np.zeros(count),
        jitter=np.float64(backend.jitter),
    )


def _finished(rows: Rows, backend: Backend) -> Rows:
    """Pads the rows, and fills in `gram`."""
    size = backend.size(len(rows.unit))
    fill = {"extra_variance": SILENT, "unit": 0.5}
    vectors = {name: v for name, v in rows._asdict().items() if v is not None and v.ndim}
    rows = rows._replace(**{k: pad(v, size, fill.get(k, 0.0)) for k, v in vectors.items()})
    return rows._replace(gram=rows.features @ rows.features.T)
