"""One evaluation of one configuration."""

from dataclasses import dataclass, field
from typing import Any

RUNNING, COMPLETED, FAILED, STOPPED = "running", "completed", "failed", "stopped"


@dataclass(frozen=True, repr=False)
class Trial:
    """A snapshot of a trial; `study.trials[trial.number]` is always the latest.

    Attributes:
        number: its position in the study, from 0.
        parameters: the value of each active parameter.
        status: "running", "completed", "failed" or "stopped".
        metrics: each metric's value; for a stopped trial, its last report.
        standard_errors: for the metrics that came with one.
        gradients: `{metric: {parameter: derivative}}`, in the parameters' own units.
        curve: the intermediate results, `[(step, {metric: value}), ...]`.
        message: why it failed.
        extras: any JSON data kept with it.
        started, finished: seconds since the epoch. Without a start, as for an attached result, the
            trial does not count towards the budget.
    """

    number: int
    parameters: dict[str, Any]
    status: str = RUNNING
    metrics: dict[str, float] = field(default_factory=dict)
    standard_errors: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, dict[str, float]] = field(default_factory=dict)
    curve: list[tuple[float, dict[str, float]]] = field(default_factory=list)
    message: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    started: float | None = field(default=None, compare=False)
    finished: float | None = field(default=None, compare=False)

    def __hash__(self) -> int:
        return hash(self.number)

    def __repr__(self) -> str:
        parts = [str(self.number), self.status, f"parameters={self.parameters}"]
        if self.metrics:
            parts.append(f"metrics={self.metrics}")
        if self.message:
            parts.append(f"message={self.message.strip().splitlines()[-1:]}")
        return f"Trial({', '.join(parts)})"

    @property
    def duration(self) -> float | None:
        """The seconds from asking to telling."""
        if self.started is None or self.finished is None:
            return None
        return self.finished - self.started
