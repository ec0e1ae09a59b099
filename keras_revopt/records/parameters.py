"""The kinds of parameter, and how each maps to columns of the unit cube.

A value has three forms. Users see the plain *value*. Its *code* is one float: the number itself
for a range, the position for a choice. Its *unit* form is `width` columns in [0, 1], where every
level of a discrete parameter owns a cell, so that rounding a uniform draw favours none.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

CONTINUOUS, ORDERED, CATEGORICAL = "continuous", "ordered", "categorical"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """Turns a NumPy or TensorFlow scalar into the Python one."""
    if hasattr(value, "__array__") and np.ndim(value) == 0:
        return np.asarray(value).item()
    return value


@dataclass(frozen=True, kw_only=True)
class _Declared:
    name: str
    # Active only while each named parent is active and has one of the listed values.
    when: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    # What trials are taken to have used if they ran before the parameter was declared.
    default: Any = None
    # Set on a fidelity parameter: the value at which results count.
    target: Any = None


@dataclass(frozen=True, kw_only=True)
class Range(_Declared):
    """Numbers from `low` to `high`: all of them, or `low + k * step`."""

    low: float
    high: float
    scale: str = "linear"  # or "log", "reverse_log"
    integer: bool = False
    step: float | None = None
    width = 1

    @property
    def kind(self) -> str:
        return CONTINUOUS if self.step is None else ORDERED

    @cached_property
    def levels(self) -> float:
        if self.step is None:
            return math.inf
        if self.integer:
            return int((self.high - self.low) // self.step) + 1
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    @cached_property
    def _top(self) -> float:
        return self.high if self.step is None else self.low + (self.levels - 1) * self.step

    @cached_property
    def _ends(self) -> tuple[float, float]:
        """The origin and length of the unit interval on the warped axis."""
        margin = (self.step or 0) / 2
        if self.scale != "linear":
            margin = min(margin, self.low / 2)
        start, end = self._warp(np.array([self.low - margin, self._top + margin], float))
        return start, end - start

    def _warp(self, codes: np.ndarray) -> np.ndarray:
        if self.scale == "linear":
            return codes
        # The floor only meets results kept from a wider space.
        if self.scale == "log":
            return np.log(np.maximum(codes, self.low * 1e-3))
        return -np.log(np.maximum(self.high - codes + self.low, self.low * 1e-3))

    def relaxed(self, units: np.ndarray) -> np.ndarray:
        """The values at `units` `[n]`, neither rounded nor clipped."""
        warped = self._ends[0] + units * self._ends[1]
        if self.scale == "linear":
            return warped
        return np.exp(warped) if self.scale == "log" else self.high + self.low - np.exp(-warped)

    def slope(self, units: np.ndarray) -> np.ndarray:
        """The derivative of `relaxed`."""
        sign = {"linear": 0, "log": 1, "reverse_log": -1}[self.scale]
        return self._ends[1] * np.exp(sign * (self._ends[0] + units * self._ends[1]))

    def nearest(self, numbers: np.ndarray) -> np.ndarray:
        """The codes closest to `numbers`."""
        if self.step is not None:
            numbers = self.low + np.rint((numbers - self.low) / self.step) * self.step
        return np.minimum(np.maximum(numbers, self.low), self._top)

    def from_uniform(self, draws: np.ndarray) -> np.ndarray:
        numbers = self.relaxed(draws)
        if self.step is None:  # The bounds themselves, whatever the logarithm's rounding.
            numbers = np.where(draws <= 0, self.low, np.where(draws >= 1, self.high, numbers))
        return self.nearest(numbers)

    def from_units(self, units: np.ndarray) -> np.ndarray:
        return self.from_uniform(units[:, 0])

    def to_units(self, codes: np.ndarray) -> np.ndarray:
        return ((self._warp(codes) - self._ends[0]) / self._ends[1])[:, None]

    def numbers(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def all_codes(self) -> np.ndarray:
        return self.low + np.arange(self.levels) * float(self.step or 0)

    def adjacent(self, code: float) -> np.ndarray:
        """Levels 1, 2, 4, ... steps away, so that a climb crosses a long range quickly."""
        strides = float(self.step or 0) * 2.0 ** np.arange(math.ceil(math.log2(self.levels)))
        return np.unique(self.nearest(code + np.concatenate([-strides, strides])))

    def code(self, value: Any) -> float:
        return float(value) if is_number(value) else math.nan

    def value(self, code: float) -> Any:
        if self.integer:
            return round(code)
        if self.step is not None:  # 0.3, not 0.30000000000000004
            code = min(max(round(code, 9 - math.floor(math.log10(self.step))), self.low), self.high)
        return float(code)

    def contains(self, value: Any) -> bool:
        if not is_number(value) or not self.low <= value <= self.high:
            return False
        if self.step is None:
            return True
        steps = (value - self.low) / self.step
        return abs(steps - round(steps)) < 1e-5

    def describe(self) -> str:
        usual_step = 1 if self.integer else None
        return f"{'an integer' if self.integer else 'a number'} from {self.low} to {self.high}" + (
            "" if self.step == usual_step else f" in steps of {self.step}"
        )


@dataclass(frozen=True, kw_only=True)
class Choice(_Declared):
    """One of `values`: one column if they are ordered, else a column each.

    With a single value it is a fixed parameter and has no column.
    """

    values: tuple[Any, ...]
    ordered: bool = False
    control: int | None = None  # in an A/B test, the position of the value to compare with

    @property
    def kind(self) -> str:
        return ORDERED if self.ordered else CATEGORICAL

    @property
    def levels(self) -> float:
        return len(self.values)

    @cached_property
    def width(self) -> int:
        return 0 if len(self.values) == 1 else 1 if self.ordered else len(self.values)

    @cached_property
    def numeric(self) -> bool:
        return all(map(is_number, self.values))

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: position for position, value in enumerate(self.values)}

    def relaxed(self, units: np.ndarray) -> np.ndarray:
        return np.interp(units * len(self.values) - 0.5, self.all_codes(), self.values)

    def nearest(self, numbers: np.ndarray) -> np.ndarray:
        return np.abs(numbers[:, None] - np.array(self.values)).argmin(1).astype(float)

    def from_uniform(self, draws: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(np.floor(draws * len(self.values)), 0), len(self.values) - 1)

    def from_units(self, units: np.ndarray) -> np.ndarray:
        if self.width == 0:
            return np.zeros(len(units))
        return self.from_uniform(units[:, 0]) if self.ordered else units.argmax(1).astype(float)

    def to_units(self, codes: np.ndarray) -> np.ndarray:
        if self.width == 1:
            return (codes[:, None] + 0.5) / len(self.values)
        return (codes[:, None] == np.arange(self.width)).astype(float)

    def numbers(self, codes: np.ndarray) -> np.ndarray:
        return np.interp(codes, self.all_codes(), self.values)

    def all_codes(self) -> np.ndarray:
        return np.arange(len(self.values), dtype=float)

    def adjacent(self, code: float) -> np.ndarray:
        return self.all_codes()

    def code(self, value: Any) -> float:
        if self.contains(value):
            return self._positions[value]
        if self.width == 1 and self.numeric and is_number(value):
            # A number that was dropped from the choice still lies between its neighbours.
            return float(np.interp(value, self.values, self.all_codes(), -1, len(self.values)))
        return math.nan

    def value(self, code: float) -> Any:
        return self.values[int(code)]

    def contains(self, value: Any) -> bool:
        return isinstance(value, str | int | float | None) and value in self._positions

    def describe(self) -> str:
        return repr(self.values[0]) if self.width == 0 else f"one of {list(self.values)}"


Parameter = Range | Choice
