"""Which configurations exist: conditions, linear constraints, sampling and listing.

Everything here works on codes `[n, p]`, one float per parameter (see `parameters.py`). In a
constraint an inactive parameter counts as zero, and a constraint with none active holds.
"""

import math
from collections.abc import Sequence

import numpy as np

from keras_revopt.records.constraints import LinearConstraint
from keras_revopt.records.parameters import Choice, Parameter, Range

_ROUNDING = 1e-14  # 0.1 + 0.2 <= 0.3 holds


class FeasibleRegion:
    def __init__(
        self, parameters: Sequence[Parameter], constraints: Sequence[LinearConstraint]
    ) -> None:
        self._parameters = parameters
        self._namesakes: dict[str, list[int]] = {}
        for i, parameter in enumerate(parameters):
            self._namesakes.setdefault(parameter.name, []).append(i)
        self._dependent = [
            i for i, p in enumerate(parameters) if p.when or self._namesakes[p.name][0] != i
        ]
        self.weights = np.zeros((len(constraints), len(parameters)))
        self._bounds = np.array([constraint.bound for constraint in constraints])
        for row, constraint in zip(self.weights, constraints, strict=True):
            for name, weight in constraint.weights.items():
                row[self._numeric(name, constraint)] = weight
        self._constrained: list[int] = np.flatnonzero(self.weights.any(0)).tolist()
        if constraints:
            self._anchors = self._find_anchors()
            if not len(self._anchors):
                raise ValueError(
                    "No values within the parameters' bounds satisfy the constraints "
                    f"{[c.text for c in constraints]}. Loosen them or widen the bounds."
                )

    def _numeric(self, name: str, constraint: LinearConstraint) -> list[int]:
        found = [self._parameters[i] for i in self._namesakes.get(name, [])]
        if not found or any(isinstance(p, Choice) and not p.numeric for p in found):
            raise ValueError(
                f"Constraint {constraint.text!r} needs {name!r} to be a numeric parameter. A "
                "constraint holds numeric parameters only, or a single metric. The parameters "
                f"are {list(self._namesakes)}."
            )
        return self._namesakes[name]

    def active(self, codes: np.ndarray) -> np.ndarray:
        """`[n, p]`. Of two namesakes whose conditions both hold, the first is active."""
        active = np.ones(codes.shape, bool)
        for i in self._dependent:
            parameter = self._parameters[i]
            for parent, values in parameter.when.items():
                met = np.zeros(len(codes), bool)
                for j in self._namesakes[parent]:
                    wanted = np.array([self._parameters[j].code(value) for value in values])
                    close = 1e-6 * (getattr(self._parameters[j], "step", None) or 1)
                    met |= active[:, j] & (np.abs(codes[:, j, None] - wanted) < close).any(1)
                active[:, i] &= met
            for j in self._namesakes[parameter.name]:
                if j < i:
                    active[:, i] &= ~active[:, j]
        return active

    def _numbers(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The constrained parameters' values `[n, p]`, and which constraints apply `[n, c]`."""
        active = self.active(codes) & ~np.isnan(codes)
        numbers = np.zeros(codes.shape)
        for i in self._constrained:
            numbers[:, i] = self._parameters[i].numbers(codes[:, i])
        return np.where(active, numbers, 0.0), active @ (self.weights != 0).T

    def slack(self, codes: np.ndarray) -> np.ndarray:
        numbers, applies = self._numbers(codes)
        return np.where(applies, self._bounds - numbers @ self.weights.T, 1.0)

    def holds(self, codes: np.ndarray) -> np.ndarray:
        numbers, applies = self._numbers(codes)
        allowance = _ROUNDING * np.abs(numbers) @ np.abs(self.weights.T)
        return ~applies | (numbers @ self.weights.T <= self._bounds + allowance)

    def feasible(self, codes: np.ndarray) -> np.ndarray:
        return np.all(self.holds(codes), axis=1)

    def from_uniform(self, draws: np.ndarray) -> np.ndarray:
        codes = np.empty(draws.shape)
        for i, parameter in enumerate(self._parameters):
            codes[:, i] = parameter.from_uniform(draws[:, i])
        return codes

    def _draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.from_uniform(random.random((count, len(self._parameters))))

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        if not len(self._bounds):
            return self._draw(count, random)
        codes = self._draw(4 * count + 64, random)
        codes = codes[self.feasible(codes)][:count]
        if len(codes) == count:
            return codes
        return np.concatenate([codes, self._walk(count - len(codes), random)])

    def _walk(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Gibbs sampling from blends of known feasible points, where rejection finds too few."""
        codes = self._anchors[random.integers(len(self._anchors), size=count)]
        shares = random.dirichlet(np.full(len(self._anchors), 2 / len(self._anchors)), count)
        blends = self._draw(count, random)
        for i in self._constrained:
            parameter = self._parameters[i]
            blends[:, i] = parameter.nearest(shares @ parameter.numbers(self._anchors[:, i]))
        codes = np.where(self.feasible(blends)[:, None], blends, codes)
        for _ in range(3):
            moved = self._draw(count, random)
            moved[:, self._constrained] = codes[:, self._constrained]
            codes = np.where(self.feasible(moved)[:, None], moved, codes)
            moved, room = codes.copy(), np.maximum(self.slack(codes), 0.0)
            for i in random.permutation(self._constrained):
                self._redraw(i, moved, room, random)
            codes = np.where(self.feasible(moved)[:, None], moved, codes)
        return codes

    def _redraw(
        self, i: int, codes: np.ndarray, room: np.ndarray, random: np.random.Generator
    ) -> None:
        """Moves parameter `i` within the `room` `[n, c]` that the others leave, in place."""
        parameter, weights = self._parameters[i], self.weights[:, i]
        now = parameter.numbers(codes[:, i])
        draws = random.random(len(codes))
        if isinstance(parameter, Range):
            down = (room[:, weights < 0] / weights[weights < 0]).max(1, initial=-math.inf)
            up = (room[:, weights > 0] / weights[weights > 0]).min(1, initial=math.inf)
            low, high = (parameter.to_units(parameter.nearest(now + d))[:, 0] for d in (down, up))
            half_cell = 0.5 / parameter.levels
            draws = low - half_cell + draws * (high - low + 2 * half_cell)
        drawn = parameter.from_uniform(draws)
        left = room - (parameter.numbers(drawn) - now)[:, None] * weights
        fits = (left >= 0).all(1)
        codes[fits, i], room[fits] = drawn[fits], left[fits]

    def _find_anchors(self) -> np.ndarray:
        """Some feasible points: random ones where they are common, else corners of the region."""
        random = np.random.default_rng(0)
        codes = self._draw(4096, random)
        found = codes[self.feasible(codes)][:64]
        if len(found) == 64:
            return found
        # Which parameters count depends on the branch, so solve in each of several.
        active = self.active(codes)
        _, branches = np.unique(active[:, self._constrained], axis=0, return_index=True)
        corners = [found]
        for row in np.resize(random.permutation(branches), 32):
            corner = self._solve(codes[row].copy(), active[row], random)
            corners.append(corner[self.feasible(corner)])
        return np.concatenate(corners)

    def _solve(
        self, codes: np.ndarray, active: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Moves `codes` `[p]` to a random corner by integer programming; returns `[1, p]`."""
        from scipy import linalg, optimize

        moving = [i for i in self._constrained if active[i]]
        if not moving:
            return codes[None]
        # value = offset + row @ variables: a share, a number of steps, or a flag for each choice.
        offsets, rows, upper, whole, flags = [], [], [], [], []
        for parameter in (self._parameters[i] for i in moving):
            if isinstance(parameter, Range):
                offsets.append(parameter.low)
                rows.append([parameter.step or parameter.high - parameter.low])
                upper.append(parameter.levels - 1 if parameter.step else 1)
            else:
                offsets.append(0.0)
                rows.append(list(parameter.values))
                upper += [1] * len(parameter.values)
            whole += [parameter.levels < math.inf] * len(rows[-1])
            flags.append([float(isinstance(parameter, Choice))] * len(rows[-1]))
        values, one_flag = linalg.block_diag(*rows), linalg.block_diag(*flags)
        applies = self.weights[:, moving].any(1)
        weights = self.weights[applies][:, moving]
        matrix, bounds = weights @ values, self._bounds[applies] - weights @ offsets
        size = np.maximum(np.abs(matrix).max(1), 1e-300)
        costs = random.normal(size=len(upper)) / upper
        for margin in (1e-6, 0.0):  # Inside the solver's tolerance, if there is an inside.
            solution = optimize.milp(
                costs,
                integrality=whole,
                bounds=optimize.Bounds(0, upper),
                constraints=[
                    optimize.LinearConstraint(matrix / size[:, None], ub=bounds / size - margin),
                    optimize.LinearConstraint(one_flag, one_flag.max(1), one_flag.max(1)),
                ],
                options={"node_limit": 1000, "mip_rel_gap": 0.5},
            ).x
            if solution is not None:
                for i, number in zip(moving, offsets + values @ solution, strict=True):
                    codes[i] = self._parameters[i].nearest(np.array([number]))[0]
                break
        return codes[None]

    def enumerate(self, limit: int) -> np.ndarray | None:
        """All feasible codes, or None if there are more than `limit`."""
        if any(parameter.levels > limit for parameter in self._parameters):
            return None
        least = np.zeros(self.weights.shape)  # the least that each parameter can add to each sum
        for i in self._constrained:
            parameter = self._parameters[i]
            numbers = parameter.numbers(parameter.all_codes())
            numbers = np.append(numbers, 0.0) if i in self._dependent else numbers
            least[:, i] = np.outer(self.weights[:, i], numbers).min(1)
        codes = np.full((1, len(self._parameters)), np.nan)
        for i, parameter in enumerate(self._parameters):
            active = self.active(codes)[:, i]
            if active.sum() * parameter.levels > 4 * limit:
                return None
            grown = np.repeat(codes[active], int(parameter.levels), axis=0)
            grown[:, i] = np.tile(parameter.all_codes(), active.sum())
            codes = np.concatenate([codes[~active], grown])
            numbers, applies = self._numbers(codes)
            lowest = numbers @ self.weights.T + least[:, i + 1 :].sum(1)
            codes = codes[(~applies | (lowest <= self._bounds + 1e-9 * (1 + abs(lowest)))).all(1)]
        codes = codes[self.feasible(codes)]
        return codes if len(codes) <= limit else None
