"""A study's space as the maximizer sees it: a box, what was tried, and candidates to start from."""

import numpy as np

from keras_revopt.records import Space

EVERYWHERE = 256  # candidates
NEAR_THE_BEST = 128
WHOLE_GRID = 1024  # a finite space up to this size is scored in full
FINE = 16  # an integer with more levels than this climbs like a float before it is rounded
MOST_NEIGHBOURS = 512


class SpaceDomain:
    """Implements `acquisition.maximize.Domain`.

    Args:
        tried: `[n, d]`, the points that may not be suggested again.
        box: bounds `[d]` for the columns that are not categorical; the unit cube by default.
    """

    def __init__(
        self,
        space: Space,
        tried: np.ndarray,
        rng: np.random.Generator,
        box: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.space, self._rng = space, rng
        self.constrained = bool(space.constraints)
        self.low, self.high = np.zeros(space.width), np.ones(space.width)
        if box is not None:
            self.low = np.where(space.categorical, 0.0, np.clip(box[0], 0, 1))
            self.high = np.where(space.categorical, 1.0, np.clip(box[1], 0, 1))
        if space.fidelity_column:
            column, target = space.fidelity_column
            self.low[column] = self.high[column] = target
        levels = np.array([parameter.levels for parameter in space.parameters])[space.owners]
        # A constraint's Jacobian covers continuous columns only.
        self._slides = space.continuous | (space.ordered & (levels > FINE) & (not self.constrained))
        self._mixer = np.random.default_rng(0).integers(1 << 62, size=space.width) | 1
        self._tried = set(self._hashes(tried))

    def snap(self, points: np.ndarray) -> np.ndarray:
        return self.space.snap(points)

    def slides(self, points: np.ndarray) -> np.ndarray:
        return self.space.active(points) & self._slides

    def project(self, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Newton steps onto the constraints that have been broken, along the free columns."""
        binding, free = np.zeros((len(points), len(self.space.constraints)), bool), high > low
        for _ in range(8):
            room, jacobian = self.space.slack(points)
            if (room >= 0).all():
                return points
            binding = (binding | (room < 0)) & (room < 0).any(1, keepdims=True)
            jacobian = jacobian * free[:, None, :] * binding[..., None]
            size = np.linalg.norm(jacobian, axis=2) + 1e-100
            normals = jacobian / size[..., None]
            gram = normals @ normals.swapaxes(1, 2) + 1e-9 * np.eye(room.shape[1])
            shortfall = np.where(size > 1e-99, 1e-8 - room / size, 0.0)
            moved = points + (np.linalg.solve(gram, shortfall[..., None]) * normals).sum(1)
            points = np.clip(moved, low, high)
            free = free & (points == moved)
        return np.where(self.space.feasible(points)[:, None], points, np.nan)

    def neighbours(self, points: np.ndarray) -> np.ndarray:
        if self.space.continuous.all():
            return points[:0]
        found = np.concatenate([self.space.neighbours(point) for point in points])
        if self.space.fidelity_column:
            column, target = self.space.fidelity_column
            found = found[np.abs(found[:, column] - target) < 1e-9]
        return found[self._rng.permutation(len(found))[:MOST_NEIGHBOURS]]

    def is_open(self, points: np.ndarray) -> np.ndarray:
        untried = np.array([key not in self._tried for key in self._hashes(points)], bool)
        return untried & self.space.feasible(points)

    def close(self, point: np.ndarray) -> None:
        """Counts `point` `[d]` as tried."""
        self._tried.update(self._hashes(point[None]))

    def pools(self, best: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
        """Candidates from the whole box, and others at all distances from the `best` `[n, d]`."""
        space, rng = self.space, self._rng
        if space.size <= WHOLE_GRID and space.grid is not None:
            return [self._inside(space.grid)]
        drawn = space.sample(EVERYWHERE, rng)
        everywhere = drawn
        if (self.high - self.low < 1).any():
            everywhere = self._inside(self.low + drawn * (self.high - self.low))

        shape = (NEAR_THE_BEST, space.width)
        centres = best[rng.integers(len(best), size=NEAR_THE_BEST)]
        reach = np.minimum(scales, 1.0) * 10 ** rng.uniform(-2.3, -0.3, (NEAR_THE_BEST, 1))
        moves = rng.random(shape) < 20 / space.width  # in many dimensions, a few at a time
        near = centres + rng.standard_normal(shape) * reach * moves
        if not space.continuous.all():
            parameters = len(space.parameters)
            redrawn = (rng.random((NEAR_THE_BEST, parameters)) < 1 / parameters)[:, space.owners]
            asleep = ~space.active(centres)
            near = np.where((redrawn & ~space.continuous) | asleep, drawn[:NEAR_THE_BEST], near)
        return [everywhere, self._inside(near)]

    def _inside(self, points: np.ndarray) -> np.ndarray:
        return self.snap(np.clip(points, self.low, self.high))

    def _hashes(self, points: np.ndarray) -> list[int]:
        return (np.rint(points * 2**30).astype(np.int64) @ self._mixer).tolist()
