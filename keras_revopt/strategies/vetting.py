"""Turning what a strategy returned into valid, untried configurations."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from keras_revopt.strategies.base import Request, Strategy


def propose(
    strategy: Strategy, request: Request, tried: Set[tuple[Any, ...]]
) -> list[dict[str, Any]]:
    """`request.count` configurations whose keys are not in `tried`, or all that are left."""
    space = request.space
    if getattr(strategy, "repeats", False):
        proposed = _configurations(strategy(request), request)[: request.count]
        return proposed + space.decode(space.sample(request.count - len(proposed), request.seed))
    chosen: dict[tuple[Any, ...], dict[str, Any]] = {}
    for configuration in _candidates(strategy, request, tried):
        key = space.key(configuration)
        if key not in tried and space.contains(configuration):
            chosen.setdefault(key, configuration)
            if len(chosen) == request.count:
                break
    return list(chosen.values())


def _candidates(
    strategy: Strategy, request: Request, tried: Set[tuple[Any, ...]]
) -> Iterator[dict[str, Any]]:
    space, random = request.space, np.random.default_rng([request.seed, 1])
    if space.width:
        yield from _configurations(strategy(request), request)
    for count in (4 + 2 * request.count, 256 + 2 * request.count):
        yield from space.decode(space.sample(count, random))
    if space.grid is None:
        yield from space.decode(space.sample(4096 + 8 * request.count, random))
        return
    # Comparing points spares decoding the whole of a grid that is nearly used up.
    seen = {point.tobytes() for point in request.points[request.allowed].round(12)}
    fresh = np.array([point.tobytes() not in seen for point in space.grid.round(12)])
    for point in random.permutation(space.grid[fresh]):
        yield from space.decode(point[None])
    if len(tried) < len(space.grid):
        yield from space.decode(space.grid[~fresh])


def _configurations(proposal: Any, request: Request) -> list[dict[str, Any]]:
    space = request.space
    if isinstance(proposal, list | tuple) and all(isinstance(c, Mapping) for c in proposal):
        checked = [space.check(configuration, constrained=False) for configuration in proposal]
        return [configuration for configuration in checked if space.contains(configuration)]
    points = np.asarray(proposal)
    if points.dtype.kind not in "fiub" or points.shape[1:] != (space.width,):
        raise ValueError(
            f"A strategy returns points of shape [count, {space.width}] or a list of parameter "
            f"dictionaries. Received: {proposal!r}"
        )
    points = points[np.isfinite(points).all(1)].astype(float)
    return space.decode(points[space.feasible(points)])
