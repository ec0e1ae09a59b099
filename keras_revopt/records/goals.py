"""What a study wants of its metrics."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from keras_revopt.records.constraints import parse_constraint
from keras_revopt.records.parameters import is_number, plain

_SIGNS = {"min": -1.0, "minimize": -1.0, "max": 1.0, "maximize": 1.0}


@dataclass(frozen=True)
class Objective:
    """A metric to improve: `sign * value` is to be maximized.

    With several objectives, `reference` is the worst value that is still of interest.
    """

    name: str
    sign: float
    reference: float | None = None

    @property
    def direction(self) -> str:
        return "max" if self.sign > 0 else "min"


@dataclass(frozen=True)
class OutcomeConstraint:
    """A limit on a metric, met where `sign * (value - bound) >= 0`."""

    name: str
    sign: float
    bound: float
    text: str

    def holds(self, value: float) -> bool:
        return self.sign * (value - self.bound) >= 0


class Goals:
    """Objectives, limits on metrics, the metric that is a trial's cost, and others to record.

    Attributes:
        required: the metrics that every result must have.
        metrics: those and the ones that are only recorded.
    """

    def __init__(
        self,
        objectives: Mapping[str, str],
        constraints: Iterable[str] = (),
        metrics: Iterable[str] = (),
        reference_point: Mapping[str, float] | None = None,
        cost: str | None = None,
    ) -> None:
        if not (
            isinstance(objectives, Mapping)
            and objectives
            and all(isinstance(n, str) and str(d) in _SIGNS for n, d in objectives.items())
        ):
            raise ValueError(
                "`objectives` maps each metric's name to 'min' or 'max', as in {'loss': 'min'}. "
                f"Received: {objectives!r}"
            )
        references = {name: plain(value) for name, value in (reference_point or {}).items()}
        for name, value in references.items():
            if name not in objectives or not (is_number(value) and math.isfinite(value)):
                raise ValueError(
                    f"`reference_point` maps objectives ({list(objectives)}) to finite numbers. "
                    f"Received: {name!r}: {value!r}"
                )
        metrics = list(metrics)
        self.objectives = tuple(
            Objective(name, _SIGNS[direction], references.get(name))
            for name, direction in objectives.items()
        )
        self.constraints = tuple(_limit(text, [*objectives, *metrics]) for text in constraints)
        self.cost = cost
        required = [*objectives, *(c.name for c in self.constraints), *([cost] if cost else [])]
        self.required = tuple(dict.fromkeys(required))
        self.metrics = tuple(dict.fromkeys([*required, *metrics]))
        if not all(isinstance(name, str) for name in self.metrics):
            raise TypeError(f"Metrics are named by strings. Received: {list(self.metrics)}")
        for low in self.constraints:
            for high in self.constraints:
                if low.name == high.name and low.sign > high.sign and low.bound > high.bound:
                    raise ValueError(f"No value satisfies both {low.text!r} and {high.text!r}.")

    def __repr__(self) -> str:
        directions = {objective.name: objective.direction for objective in self.objectives}
        return f"Goals({directions}, {[constraint.text for constraint in self.constraints]})"

    def admits(self, metrics: Mapping[str, float]) -> bool:
        """Whether `metrics` has a finite value for each objective and is within the limits."""
        return all(math.isfinite(metrics.get(o.name, math.nan)) for o in self.objectives) and all(
            c.holds(metrics.get(c.name, math.nan)) for c in self.constraints
        )


def _limit(text: str, names: list[str]) -> OutcomeConstraint:
    constraint = parse_constraint(text, names)
    if len(constraint.weights) > 1:
        raise ValueError(
            f"Constraint {text!r} combines {list(constraint.weights)}, which are not parameters. "
            "Correct the names, or report the combination as one metric and limit that."
        )
    ((name, weight),) = constraint.weights.items()
    return OutcomeConstraint(name, -math.copysign(1, weight), constraint.bound / weight, text)
