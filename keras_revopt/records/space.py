"""The search space and its encoding in the unit cube.

Shapes: `n` points; `d` columns (`Space.width`); `p` parameters; `c` linear constraints.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_revopt.records.constraints import LinearConstraint, parse_constraint
from keras_revopt.records.declarations import declare, parse_parameters
from keras_revopt.records.feasible import FeasibleRegion
from keras_revopt.records.parameters import CATEGORICAL, CONTINUOUS, ORDERED, Choice, Range, plain


class Space:
    """Parameters, their conditions and the linear constraints on them.

    A range or an ordered choice has one column, an unordered choice one per value, a fixed
    parameter none. A name declared in two branches is two parameters.

    Attributes:
        parameters: the `Range` and `Choice` objects, parents first.
        columns: each parameter's slice of a point.
        owners: `[d]`, the position in `parameters` of each column's parameter.
        continuous, ordered, categorical: `[d]` masks of the columns' kinds.
        resting: `[d]`, what the columns of an inactive parameter hold.

    Example:
        >>> space = Space([{"name": "rate", "type": "range", "bounds": [0.0, 4.0]}])
        >>> space.encode([{"rate": 1.0}])
        array([[0.25]])
    """

    def __init__(
        self, parameters: Iterable[Mapping[str, Any]], constraints: Iterable[str] = ()
    ) -> None:
        self.parameters = parse_parameters(parameters)
        self.names = tuple(dict.fromkeys(parameter.name for parameter in self.parameters))
        widths = np.array([parameter.width for parameter in self.parameters], int)
        self.width = int(widths.sum())
        ends = np.cumsum(widths).tolist()
        self.columns = tuple(map(slice, [0, *ends], ends))
        self.owners = np.repeat(np.arange(len(widths)), widths)
        kinds = np.array([parameter.kind for parameter in self.parameters], str)[self.owners]
        self.continuous, self.ordered = kinds == CONTINUOUS, kinds == ORDERED
        self.categorical = kinds == CATEGORICAL
        self.resting = np.where(self.categorical, 0.0, 0.5)
        self.conditional = any(parameter.when for parameter in self.parameters)
        self.fidelity = next((p for p in self.parameters if p.target is not None), None)
        self.constraints: tuple[LinearConstraint, ...] = tuple(
            parse_constraint(text, self.names) for text in constraints
        )
        self._region = FeasibleRegion(self.parameters, self.constraints)

    def __repr__(self) -> str:
        return f"Space({self.declarations()}, {[c.text for c in self.constraints]})"

    def declarations(self) -> list[dict[str, Any]]:
        """The parameters as the dictionaries that `Study` takes."""
        return [declare(parameter) for parameter in self.parameters]

    def encode(self, configurations: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Points `[n, d]`. Values from a wider space fall outside [0, 1]; unknown ones rest."""
        return self._to_points(self._codes_of(configurations))

    def decode(self, points: np.ndarray) -> list[dict[str, Any]]:
        """The nearest configuration to each of `points` `[n, d]`, with active parameters only."""
        codes = self._to_codes(points)
        return [
            {p.name: p.value(c) for p, c, on in zip(self.parameters, row, mask, strict=True) if on}
            for row, mask in zip(codes.tolist(), self._region.active(codes).tolist(), strict=True)
        ]

    def snap(self, points: np.ndarray) -> np.ndarray:
        """Clips and rounds `[n, d]` to valid values, and puts inactive columns at rest."""
        if self.continuous.all():
            return np.clip(points, 0.0, 1.0)
        return self._to_points(self._to_codes(points))

    def active(self, points: np.ndarray) -> np.ndarray:
        """`[n, d]`: whether each column's parameter is active."""
        if not self.conditional:
            return np.ones(np.shape(points), bool)
        return self._region.active(self._to_codes(points))[:, self.owners]

    def neighbours(self, point: np.ndarray) -> np.ndarray:
        """The feasible points `[n, d]` that differ from `point` `[d]` in one discrete value."""
        start = self._to_codes(point[None])
        moves = [start[:0]]
        for i in np.flatnonzero(self._region.active(start)[0]):
            if 1 < self.parameters[i].levels < math.inf:
                codes = self.parameters[i].adjacent(start[0, i])
                codes = codes[codes != start[0, i]]
                moves.append(np.repeat(start, len(codes), axis=0))
                moves[-1][:, i] = codes
        moved = np.concatenate(moves)
        return self._to_points(moved[self._region.feasible(moved)])

    def from_uniform(self, draws: np.ndarray) -> np.ndarray:
        """Valid points `[n, d]` from one draw per parameter, `[n, p]`. Ignores the constraints."""
        return self._to_points(self._region.from_uniform(draws))

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> np.ndarray:
        """Random valid points `[count, d]` that meet the constraints, however tight they are."""
        return self._to_points(self._region.sample(count, np.random.default_rng(seed)))

    def feasible(self, points: np.ndarray) -> np.ndarray:
        """`[n]`: whether each point meets the constraints once it is rounded."""
        if not self.constraints:
            return np.ones(len(points), bool)
        return self._region.feasible(self._to_codes(points))

    def slack(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each constraint's room `[n, c]`, negative where broken, and its Jacobian `[n, c, d]`.

        Smooth in the continuous columns; the discrete ones are rounded and have no derivative.
        """
        codes = self._to_codes(points)
        weights = self._region.weights[:, self.owners] * self.continuous
        slopes = self.slopes(points) * self.active(points)
        return self._region.slack(codes), -weights * slopes[:, None, :]

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """`[n, d]`: d(value) / d(column) for ranges, zero for choices."""
        slopes = np.zeros(np.shape(points))
        for parameter, columns in zip(self.parameters, self.columns, strict=True):
            if isinstance(parameter, Range):
                slopes[:, columns] = parameter.slope(points[:, columns])
        return slopes

    @cached_property
    def grid(self) -> np.ndarray | None:
        """Every feasible point `[n, d]`, or None if they are endless or too many to list."""
        codes = self._region.enumerate(limit=min(200_000, 20_000_000 // max(self.width, 1)))
        return None if codes is None else self._to_points(codes)

    @property
    def size(self) -> float:
        """The number of feasible configurations; infinite where there is no `grid`."""
        return math.inf if self.grid is None else len(self.grid)

    @cached_property
    def fidelity_column(self) -> tuple[int, float] | None:
        """The fidelity parameter's column, and what it holds at the target."""
        if self.fidelity is None:
            return None
        column = self.columns[self.parameters.index(self.fidelity)].start
        return column, float(self.encode([{self.fidelity.name: self.fidelity.target}])[0, column])

    def active_parameters(self, configuration: Mapping[str, Any]) -> dict[str, Range | Choice]:
        """The declaration in force for each name that is active in `configuration`."""
        found: dict[str, Range | Choice] = {}
        for parameter in self.parameters:
            if parameter.name not in found and all(
                parent in found and configuration.get(parent, found[parent].default) in values
                for parent, values in parameter.when.items()
            ):
                found[parameter.name] = parameter
        return found

    def restate(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier trial's values without the names since removed, and with added defaults."""
        return {
            name: configuration.get(name, parameter.default)
            for name, parameter in self.active_parameters(configuration).items()
            if name in configuration or parameter.default is not None
        }

    def key(self, configuration: Mapping[str, Any]) -> tuple[Any, ...]:
        """Equal for configurations that differ only in what is inactive or undeclared."""
        active = self.active_parameters(configuration)
        return tuple(configuration.get(name, p.default) for name, p in active.items())

    def contains(self, configuration: Mapping[str, Any]) -> bool:
        """Whether a trial's values, which may predate some parameters, are still allowed."""
        return all(
            parameter.contains(configuration[name])
            for name, parameter in self.active_parameters(configuration).items()
            if name in configuration
        ) and not self._broken(configuration)

    def check(
        self, configuration: Mapping[str, Any], constrained: bool = True, defaults: bool = False
    ) -> dict[str, Any]:
        """Returns the active values as plain ones, or says why they are not in the space.

        With `defaults`, a missing value is the parameter's default. One that the parameter cannot
        take is left out, as in a trial from before the parameter was declared.
        """
        if not isinstance(configuration, Mapping):
            raise TypeError(f"Parameters come as a dictionary by name. Received: {configuration!r}")
        if unknown := [name for name in configuration if name not in self.names]:
            raise ValueError(f"Unknown parameters {unknown}. The study has {list(self.names)}.")
        given = {name: plain(value) for name, value in configuration.items()}
        given = {p.name: p.value(0) for p in self.parameters if self._is_constant(p)} | given
        checked = {}
        for name, parameter in self.active_parameters(given).items():
            if defaults and parameter.default is not None:
                is_default = given.setdefault(name, parameter.default) == parameter.default
                if is_default and not parameter.contains(parameter.default):
                    continue
            if name not in given:
                raise ValueError(f"Parameter {name!r} is missing: give {parameter.describe()}.")
            if not parameter.contains(given[name]):
                raise ValueError(
                    f"Parameter {name!r} must be {parameter.describe()}. "
                    f"Received: {given[name]!r}. Correct the value or widen the space."
                )
            code = parameter.code(given[name])
            if isinstance(parameter, Range) and parameter.step:
                code = parameter.nearest(np.array(code)).item()
            checked[name] = parameter.value(code)
        if constrained and (broken := self._broken(checked)):
            raise ValueError(f"The parameters {checked} break the constraints {broken}.")
        return checked

    def _is_constant(self, parameter: Range | Choice) -> bool:
        return parameter.width == 0 and sum(p.name == parameter.name for p in self.parameters) == 1

    def _broken(self, configuration: Mapping[str, Any]) -> list[str]:
        if not self.constraints:
            return []
        holds = self._region.holds(self._codes_of([configuration]))[0]
        return [c.text for c, held in zip(self.constraints, holds, strict=True) if not held]

    def _codes_of(self, configurations: Sequence[Mapping[str, Any]]) -> np.ndarray:
        rows = [[p.code(c.get(p.name, p.default)) for p in self.parameters] for c in configurations]
        return np.array(rows, float).reshape(len(rows), len(self.parameters))

    def _to_codes(self, points: np.ndarray) -> np.ndarray:
        codes = np.empty((len(points), len(self.parameters)))
        for i, parameter in enumerate(self.parameters):
            codes[:, i] = parameter.from_units(points[:, self.columns[i]])
        return codes

    def _to_points(self, codes: np.ndarray) -> np.ndarray:
        points = np.empty((len(codes), self.width))
        for i, parameter in enumerate(self.parameters):
            points[:, self.columns[i]] = parameter.to_units(codes[:, i])
        known = self._region.active(codes) & ~np.isnan(codes)
        return np.where(known[:, self.owners], points, self.resting)
