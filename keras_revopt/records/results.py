"""Checking what users report, and turning it into a trial's fields."""

import math
from collections.abc import Mapping
from typing import Any

from keras_revopt.records.goals import Goals
from keras_revopt.records.parameters import CONTINUOUS, is_number, plain
from keras_revopt.records.space import Space
from keras_revopt.records.trial import COMPLETED, FAILED


def to_float(value: Any, what: str) -> float:
    number = plain(value)
    if not (is_number(number) or isinstance(number, bool)):
        raise TypeError(f"{what} must be a number. Received: {value!r}")
    return float(number)


def parse_metrics(metrics: Any, goals: Goals) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the values and the standard errors. A bare value is the only objective's."""
    if not isinstance(metrics, Mapping):
        if len(goals.required) > 1:
            raise TypeError(
                f"Report a dictionary with the metrics {list(goals.required)}. "
                f"Received: {metrics!r}"
            )
        metrics = {goals.required[0]: metrics}
    if unknown := [name for name in metrics if name not in goals.metrics]:
        raise ValueError(
            f"Unknown metrics {unknown}. The study has {list(goals.metrics)}. To record others, "
            "name them in `metrics`, of Study() or of study.update()."
        )
    values, errors = {}, {}
    for name, value in metrics.items():
        error = None
        if isinstance(value, list):  # `model.evaluate` gives [loss, accuracy].
            raise TypeError(
                f"Metric {name!r} must be a number or a tuple (mean, standard error). Received the "
                f"list {value}. Pick one value, or name them in a dictionary."
            )
        if isinstance(value, tuple) and len(value) == 2:
            value, error = value
        values[name] = to_float(value, f"Metric {name!r}, unless it is (mean, standard error),")
        error = math.nan if error is None else to_float(error, f"The standard error of {name!r}")
        if error < 0 or (error == math.inf and math.isfinite(values[name])):
            raise ValueError(
                f"The standard error of {name!r} must be finite and at least 0, or None to infer "
                f"it. Received: {error}"
            )
        if math.isfinite(error):
            errors[name] = error
    return values, errors


def parse_gradients(
    gradients: Any, parameters: Mapping[str, Any], space: Space, goals: Goals
) -> dict[str, dict[str, float]]:
    if not isinstance(gradients, Mapping):
        raise TypeError(
            "`gradients` has the form {metric: {parameter: derivative}}. "
            f"Received: {gradients!r}"
        )
    if gradients and not all(isinstance(value, Mapping) for value in gradients.values()):
        if len(goals.objectives) > 1:
            raise TypeError(
                "With several objectives, `gradients` has the form "
                f"{{metric: {{parameter: derivative}}}}. Received: {gradients!r}"
            )
        gradients = {goals.objectives[0].name: gradients}
    active = space.active_parameters(parameters)
    smooth = [n for n, p in active.items() if p.kind == CONTINUOUS and n in parameters]
    for metric, derivatives in gradients.items():
        if metric not in goals.metrics:
            raise ValueError(
                f"Gradients of unknown metric {metric!r}. The study has {list(goals.metrics)}."
            )
        for name in derivatives:
            if name not in smooth:
                inactive = name not in active or name not in parameters
                why = (
                    "unknown" if name not in space.names else "inactive" if inactive else "discrete"
                )
                raise ValueError(
                    f"A gradient was given for the {why} parameter {name!r}. Leave it out: this "
                    f"trial's continuous parameters are {smooth}."
                )
    return {
        metric: {n: to_float(d, f"The derivative for {n!r}") for n, d in derivatives.items()}
        for metric, derivatives in gradients.items()
    }


def failure(values: Mapping[str, float], goals: Goals) -> dict[str, Any]:
    """The fields of a failed trial if a required metric is not finite, else none."""
    for name in goals.required:
        if not math.isfinite(values.get(name, 0.0)):
            return {"status": FAILED, "message": f"{name} was {values[name]}"}
    return {}


def parse_result(
    metrics: Any, gradients: Any, parameters: Mapping[str, Any], space: Space, goals: Goals
) -> dict[str, Any]:
    """The fields of a finished trial, which has failed if a required metric is not finite."""
    values, errors = parse_metrics(metrics, goals)
    fields: dict[str, Any] = {"status": COMPLETED, "metrics": values}
    if failed := failure(values, goals):
        fields |= failed
    elif missing := [name for name in goals.required if name not in values]:
        raise ValueError(
            f"Missing metrics {missing}: the objectives, constraints and cost need "
            f"{list(goals.required)}. Received: {list(values)}"
        )
    if errors:
        fields["standard_errors"] = errors
    if gradients is not None:
        fields["gradients"] = parse_gradients(gradients, parameters, space, goals)
    return fields
