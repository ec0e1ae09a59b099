"""What a benchmark problem is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Parameters = dict[str, Any]
Metrics = dict[str, float]
Gradients = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Problem:
    """A function to minimize, with its space and its budget.

    Args:
        name: Identifies the problem in saved results.
        parameters: Parameter dictionaries, as `Study` takes them.
        function: Maps parameters to the noise-free loss, or to a dictionary of metrics. A metric
            named `test` is hidden from the method and recorded beside each new best.
        trials: Evaluations in one run.
        optimum: The lowest loss, or with several objectives the largest hypervolume. Where it is
            unknown, leave it at zero: the regret is then the loss itself.
        noise: Standard deviation of the Gaussian noise on each metric that the method is told.
        objectives: The metrics to minimize.
        reference: With several objectives, the point that hypervolume is measured from.
        limits: The upper limit on each constrained metric.
        with_gradients: Like `function`, but returns `(metrics, {metric: {parameter: slope}})`.

    Example:
        >>> space = [{"name": "x", "type": "range", "bounds": [-1.0, 2.0]}]
        >>> Problem("parabola", space, lambda p: p["x"] ** 2, trials=10).evaluate({"x": 0.5})
        {'loss': 0.25}
    """

    name: str
    parameters: Sequence[Mapping[str, Any]] = field(repr=False)
    function: Callable[[Parameters], float | Metrics] = field(repr=False)
    trials: int
    optimum: float = 0.0
    noise: Mapping[str, float] = field(default_factory=dict)
    objectives: Sequence[str] = ("loss",)
    reference: Sequence[float] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    with_gradients: Callable[[Parameters], tuple[Metrics, Gradients]] | None = field(
        default=None, repr=False
    )

    def __post_init__(self) -> None:
        if self.trials < 1:
            raise ValueError(f"`trials` must be at least 1. Received: trials={self.trials}")
        if len(self.objectives) > 1 and len(self.reference) != len(self.objectives):
            raise ValueError(
                "Several objectives need a `reference` point with one value for each. Received: "
                f"objectives={list(self.objectives)}, reference={list(self.reference)}"
            )

    @property
    def constraints(self) -> list[str]:
        """The limits, as `Study` takes them."""
        return [f"{metric} <= {limit!r}" for metric, limit in self.limits.items()]

    @property
    def metrics(self) -> list[str]:
        """The metrics that a method is told."""
        return list(dict.fromkeys([*self.objectives, *self.limits]))

    def admits(self, metrics: Metrics) -> bool:
        """Whether a result is finite and within the limits."""
        return all(math.isfinite(metrics[name]) for name in self.objectives) and all(
            metrics[name] <= limit for name, limit in self.limits.items()
        )

    def evaluate(self, parameters: Parameters) -> Metrics:
        """Returns the noise-free metrics."""
        result = self.function(parameters)
        if not isinstance(result, Mapping):
            result = {self.objectives[0]: result}
        if missing := [name for name in self.metrics if name not in result]:
            raise ValueError(f"The function of {self.name!r} must report {missing}. Got: {result}")
        return {name: float(value) for name, value in result.items()}


def floats(bounds: Sequence[tuple[float, float]]) -> list[dict[str, Any]]:
    """Declares the continuous parameters x1, x2, ..."""
    return [between(f"x{i + 1}", float(low), float(high)) for i, (low, high) in enumerate(bounds)]


def between(name: str, low: float, high: float, log: bool = False) -> dict[str, Any]:
    """Declares a range; integer bounds mean integers."""
    return {"name": name, "type": "range", "bounds": [low, high], "log_scale": log}


def one_of(name: str, values: Sequence[Any] | Mapping[Any, Sequence[str]]) -> dict[str, Any]:
    """Declares an unordered choice; a mapping names the parameters that each value turns on."""
    choice = {"name": name, "type": "choice", "values": list(values), "is_ordered": False}
    if isinstance(values, Mapping):
        choice["dependents"] = {value: list(names) for value, names in values.items() if names}
    return choice
