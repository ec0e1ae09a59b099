"""Strategies that ignore the results."""

from functools import lru_cache

import numpy as np

from keras_revopt.strategies.base import Request


class Random:
    """Independent draws, uniform on each parameter's own scale."""

    def __call__(self, request: Request) -> np.ndarray:
        return request.space.sample(request.count, request.seed)


class Sobol:
    """A scrambled Sobol sequence, in which a trial's number is its place.

    Example:
        >>> study = kr.Study(parameters, {"loss": "min"}, strategy=kr.strategies.Sobol())
    """

    def __call__(self, request: Request) -> np.ndarray:
        space, start = request.space, len(request.trials)
        if not space.parameters:
            return np.empty((request.count, 0))
        end = start + request.count
        draws = _sequence(len(space.parameters), request.study_seed, max(end.bit_length(), 6))
        points = space.from_uniform(draws[start:end])
        broken = ~space.feasible(points)
        if broken.any():
            points[broken] = space.sample(int(broken.sum()), request.seed)
        return points


@lru_cache(maxsize=4)
def _sequence(dimensions: int, seed: int, log2_length: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import, and not needed to read a study

    return qmc.Sobol(dimensions, seed=seed).random_base2(log2_length)
