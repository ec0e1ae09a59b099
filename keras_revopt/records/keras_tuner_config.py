"""keras-tuner's hyperparameters as parameter dictionaries, without importing keras-tuner.

Only the declarations are read. keras-tuner's own maps from probabilities to values overshoot
bounds and skip steps.
"""

import math
from collections.abc import Iterable
from typing import Any

from keras_revopt.records.declarations import parse_parameters
from keras_revopt.records.parameters import Parameter, plain


def from_hyperparameters(hyperparameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Translates the entries of a `keras_tuner.HyperParameters().space`."""
    return reachable(map(from_hyperparameter, hyperparameters))


def from_hyperparameter(hyperparameter: Any) -> dict[str, Any]:
    when: dict[str, list[Any]] = {}
    for condition in hyperparameter.conditions:  # Nested scopes may name one parent twice.
        allowed = when.get(condition.name, condition.values)
        when[condition.name] = [plain(value) for value in allowed if value in condition.values]
    shared = {"name": hyperparameter.name, "when": when, "default": plain(hyperparameter.default)}
    return shared | _domain(hyperparameter)


def identity(declaration: dict[str, Any]) -> tuple[Any, ...]:
    """What tells two declarations apart, whatever their bounds."""
    when = declaration.get("when", {})
    return declaration["name"], frozenset((name, frozenset(when[name])) for name in when)


def unconditional(declaration: dict[str, Any]) -> Parameter:
    return parse_parameters([declaration | {"when": {}}])[0]


def accepts(declaration: dict[str, Any], value: Any) -> bool:
    return unconditional(declaration).contains(value)


def reachable(declarations: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drops repeats, and the branches that a fixed or narrowed parent no longer leads to."""
    unique: dict[tuple[Any, ...], dict[str, Any]] = {}
    for declaration in declarations:
        unique.setdefault(identity(declaration), declaration)
    kept = [
        child
        for child in unique.values()
        if all(
            any(accepts(d, value) for d in unique.values() if d["name"] == name for value in values)
            for name, values in child.get("when", {}).items()
        )
    ]
    return kept if len(kept) == len(unique) else reachable(kept)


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
