"""What a study takes from related ones: its first trials, and a fit of each of their metrics."""

import weakref
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from keras_revopt.records import History
from keras_revopt.strategies import fidelity
from keras_revopt.strategies.base import Request
from keras_revopt.surrogates import Backend, Fit, Observations, Surrogate

LEAST_RESULTS = 3  # of a related study, for a model of it
MOST_SEEDS = 2  # the other first trials stay spread out, to show which studies are related
# A study keeps its related histories until they change, so each is fitted once.
_FITS: weakref.WeakKeyDictionary[History, dict[tuple, Fit]] = weakref.WeakKeyDictionary()


def seeded(request: Request, points: np.ndarray) -> np.ndarray:
    """The initial `points` `[n, d]`, with those after a study's first set to related ones' best."""
    bests = [trial.parameters for other in request.related for trial in other.ranking(1)]
    if not bests:
        return points
    seeds = fidelity.at_target(request.space, request.space.snap(request.space.encode(bests)))
    seeds = seeds[np.sort(np.unique(seeds, axis=0, return_index=True)[1])][:MOST_SEEDS]
    points = points.copy()
    for place, seed in enumerate(seeds, 1 - len(request.trials)):
        if 0 <= place < len(points):
            points[place] = seed
    return points


def related_fits(
    request: Request,
    like: Observations,
    backend: Backend,
    choose: Callable[[Observations], Surrogate],
) -> list[Fit]:
    """A fit of `like`'s metric for each related study that has enough of it."""
    fits = []
    for history in request.related:
        values = like.sign * history.values(like.metric) + 0.0
        told = np.flatnonzero(np.isfinite(values))
        if len(told) < LEAST_RESULTS or np.ptp(values[told]) == 0:
            continue
        known, key = _FITS.setdefault(history, {}), (like.metric, like.sign, backend)
        if key not in known:
            errors = history.standard_errors(like.metric)
            data = replace(
                like, points=history.points, values=values, errors=errors, gradients=None
            )
            known[key] = choose(data.take(told)).fit(data.take(told), None, backend)
        fits.append(known[key])
    return fits
