"""keras-tuner's hyperparameters as parameter dictionaries, without importing keras-tuner.

Only the declarations are read. keras-tuner's own maps from probabilities to values overshoot
bounds and skip steps.
"""

import math
from collections.abc import Iterable
from typing import Any

from keras_revopt.records.declarations import parse_parameters
from keras_revopt.records.parameters import plain


def from_hyperparameters(hyperparameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Translates the entries of a `keras_tuner.HyperParameters().space`."""
    declarations: list[dict[str, Any]] = []
    for hyperparameter in hyperparameters:
        when: dict[str, list[Any]] = {}
        for condition in hyperparameter.conditions:  # Nested scopes may name one parent twice.
            allowed = when.get(condition.name, condition.values)
            when[condition.name] = [value for value in allowed if value in condition.values]
        name = hyperparameter.name
        repeated = any(d["name"] == name and d["when"] == when for d in declarations)
        if not repeated and _reachable(when, declarations):
            shared = {"name": name, "when": when, "default": plain(hyperparameter.default)}
            declarations.append(shared | _domain(hyperparameter))
    return declarations


def _reachable(when: dict[str, list[Any]], declared: list[dict[str, Any]]) -> bool:
    """False for a branch that a fixed or narrowed parent no longer leads to."""
    return all(
        any(_takes(d, value) for d in declared if d["name"] == parent for value in values)
        for parent, values in when.items()
    )


def _takes(declaration: dict[str, Any], value: Any) -> bool:
    (parent,) = parse_parameters([declaration | {"when": {}}])
    return parent.levels < math.inf and parent.contains(value)


def _domain(hyperparameter: Any) -> dict[str, Any]:
    kinds = {base.__name__ for base in type(hyperparameter).__mro__}
    if "Boolean" in kinds:
        return {"type": "choice", "values": [False, True]}
    if "Fixed" in kinds:
        return {"type": "fixed", "value": hyperparameter.value}
    if "Choice" in kinds:
        values = list(dict.fromkeys(hyperparameter.values))
        return {"type": "choice", "values": values, "is_ordered": hyperparameter.ordered}
    if not kinds & {"Int", "Float"}:
        raise TypeError(
            "A hyperparameter must be a Float, Int, Choice, Boolean or Fixed. "
            f"Received: {hyperparameter!r}"
        )
    cast = int if "Int" in kinds else float
    low, high = cast(hyperparameter.min_value), cast(hyperparameter.max_value)
    step, sampling = plain(hyperparameter.step), hyperparameter.sampling or "linear"
    if low == high or (step and sampling == "linear" and low < high < low + step * (1 - 1e-9)):
        return {"type": "fixed", "value": low}
    if step and sampling != "linear":  # The step is a factor.
        count = math.floor(math.log(high / low, step) + 1e-8) + 1
        levels = [low * step**power for power in range(count)]
        if sampling == "reverse_log":
            levels = [high + low - level for level in levels]
        rounded = [cast(min(max(float(f"{level:.14g}"), low), high)) for level in levels]
        return {"type": "choice", "values": sorted(set(rounded)), "is_ordered": True}
    domain = {"type": "range", "bounds": [low, high], "value_type": cast.__name__, "step": step}
    return domain if sampling == "linear" else domain | {f"{sampling}_scale": True}
