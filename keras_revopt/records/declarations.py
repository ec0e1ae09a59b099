"""Parameters to and from dictionaries in Ax's classic form, which is also how they are stored."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from keras_revopt.records.parameters import Choice, Parameter, Range, is_number, plain

_SHARED_KEYS = {"name", "type", "value_type", "when", "default", "is_fidelity", "target_value"}
_KEYS = {
    "range": {"bounds", "log_scale", "reverse_log_scale", "step"},
    "choice": {"values", "is_ordered", "sort_values", "dependents", "control"},
    "fixed": {"value", "dependents"},
}
_REQUIRED = {"range": "bounds", "choice": "values", "fixed": "value"}
_VALUE_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


def parse_parameters(declarations: Iterable[Mapping[str, Any]]) -> tuple[Parameter, ...]:
    """Checks the dictionaries and returns their parameters, parents before their children."""
    if isinstance(declarations, Mapping | str) or not isinstance(declarations, Iterable):
        raise TypeError(
            "`parameters` must be a list of dictionaries such as "
            f"{{'name': 'x', 'type': 'range', 'bounds': [0.0, 1.0]}}. Received: {declarations!r}"
        )
    declarations = list(declarations)
    parameters = [_parse(declaration) for declaration in declarations]
    for parent in declarations:
        for value, children in (parent.get("dependents") or {}).items():
            for child in _listed(children):
                places = [i for i, p in enumerate(parameters) if p.name == child]
                if not places:
                    raise ValueError(
                        f"The dependents of {parent['name']!r} name {child!r}, which is not a "
                        "parameter. Declare it or correct the name."
                    )
                for i in places:
                    when = parameters[i].when
                    allowed = (*when.get(parent["name"], ()), plain(value))
                    parameters[i] = replace(parameters[i], when={**when, parent["name"]: allowed})
    _check_relations(parameters)
    return _parents_first(parameters)


def declare(parameter: Parameter) -> dict[str, Any]:
    """The dictionary that parses to `parameter`."""
    result: dict[str, Any] = {"name": parameter.name}
    if isinstance(parameter, Range):
        result |= {"type": "range", "bounds": [parameter.low, parameter.high]}
        result["value_type"] = "int" if parameter.integer else "float"
        if parameter.scale != "linear":
            result[f"{parameter.scale}_scale"] = True
        if parameter.step != (1 if parameter.integer else None):
            result["step"] = parameter.step
    elif parameter.width == 0:
        result |= {"type": "fixed", "value": parameter.values[0]}
    else:
        result |= {"type": "choice", "values": list(parameter.values)}
        result["is_ordered"] = parameter.ordered
        if parameter.control is not None:
            result["control"] = parameter.values[parameter.control]
    if parameter.when:
        result["when"] = {name: list(values) for name, values in parameter.when.items()}
    if parameter.default is not None:
        result["default"] = parameter.default
    if parameter.target is not None:
        result |= {"is_fidelity": True, "target_value": parameter.target}
    return result


def _listed(values: Any) -> tuple[Any, ...]:
    values = plain(values)
    single = isinstance(values, str) or not isinstance(values, Iterable)
    return tuple(map(plain, [values] if single else values))


def _parse(declaration: Mapping[str, Any]) -> Parameter:
    name = declaration.get("name") if isinstance(declaration, Mapping) else None
    if not isinstance(name, str) or not name:
        raise ValueError(f"A parameter is a dictionary with a 'name'. Received: {declaration!r}")
    try:
        return _build(name, declaration)
    except ValueError as error:
        raise ValueError(f"Parameter {name!r}: {error}") from None


def _build(name: str, declaration: Mapping[str, Any]) -> Parameter:
    kind = declaration.get("type")
    if kind not in _KEYS:
        raise ValueError(f"'type' must be one of {list(_KEYS)}. Received: {kind!r}")
    allowed = _SHARED_KEYS | _KEYS[kind]
    if unknown := sorted(set(declaration) - allowed):
        raise ValueError(f"unknown keys {unknown}. A {kind} takes {sorted(allowed)}.")
    if _REQUIRED[kind] not in declaration:
        raise ValueError(f"a {kind} needs {_REQUIRED[kind]!r}.")
    if declaration.get("value_type") not in (None, *_VALUE_TYPES):
        raise ValueError(
            f"'value_type' must be one of {list(_VALUE_TYPES)}. "
            f"Received: {declaration['value_type']!r}"
        )
    when = declaration.get("when") or {}
    if not isinstance(when, Mapping):
        raise ValueError(f"'when' maps a parent's name to its values. Received: {when!r}")
    parameter = replace(
        _range(name, declaration) if kind == "range" else _choice(name, declaration),
        when={parent: _listed(values) for parent, values in when.items()},
        default=plain(declaration.get("default")),
    )
    if not declaration.get("is_fidelity"):
        return parameter
    if isinstance(parameter, Choice) and not (parameter.numeric and parameter.width == 1):
        raise ValueError("a fidelity must be a range or an ordered choice of numbers.")
    highest = parameter.high if isinstance(parameter, Range) else parameter.values[-1]
    target = plain(declaration.get("target_value", highest))
    if not parameter.contains(target) or when:
        raise ValueError(
            f"a fidelity has no 'when', and its 'target_value' is {parameter.describe()}. "
            f"Received: {target!r}"
        )
    return replace(parameter, target=target)


def _range(name: str, declaration: Mapping[str, Any]) -> Parameter:
    bounds = _listed(declaration["bounds"])
    if len(bounds) != 2 or not all(is_number(b) and math.isfinite(b) for b in bounds):
        raise ValueError(f"'bounds' must be two finite numbers. Received: {list(bounds)}")
    low, high = bounds
    if low >= high:
        fix = "Swap them." if low > high else "For a single value use {'type': 'fixed'}."
        raise ValueError(f"the lower bound must be below the upper. Received: {[*bounds]}. {fix}")
    if high - low == math.inf:
        raise ValueError(f"the bounds are too far apart to subtract. Received: {[*bounds]}")
    step = plain(declaration.get("step"))
    if step is not None and not (is_number(step) and 0 < step <= (high - low) * (1 + 1e-9)):
        raise ValueError(f"'step' must be above 0 and at most {high - low}. Received: {step!r}")
    whole = all(isinstance(number, int) for number in (low, high, step or 1))
    value_type = declaration.get("value_type") or ("int" if whole else "float")
    if value_type not in ("int", "float"):
        raise ValueError(f"a range holds 'int' or 'float' values. Received: {value_type!r}")
    if value_type == "int":
        step = step or 1
        if any(number != int(number) or abs(number) > 2**52 for number in (low, high, step)):
            raise ValueError(
                "an integer range needs whole bounds and step, at most 2**52 in size. "
                f"Received: bounds {[*bounds]}, step {step}"
            )
    scales = [scale for scale in ("log", "reverse_log") if declaration.get(f"{scale}_scale")]
    if len(scales) > 1:
        raise ValueError("set only one of 'log_scale' and 'reverse_log_scale'.")
    if scales and low <= 0:
        raise ValueError(f"a logarithmic scale needs bounds above 0. Received: {[*bounds]}")
    cast = _VALUE_TYPES[value_type]
    return Range(
        name=name,
        low=cast(low),
        high=cast(high),
        scale=scales[0] if scales else "linear",
        integer=value_type == "int",
        step=step and cast(step),
    )


def _choice(name: str, declaration: Mapping[str, Any]) -> Parameter:
    if declaration["type"] == "fixed":
        values: tuple[Any, ...] = (plain(declaration["value"]),)
    elif isinstance(declaration["values"], str | set | frozenset):
        raise ValueError(f"'values' must be a list. Received: {declaration['values']!r}")
    else:
        values = _listed(declaration["values"])
    for value in values:
        if not isinstance(value, str | int | float | None) or value != value:
            raise ValueError(
                f"values must be numbers, strings, booleans or None. Received: {value!r}. "
                "Use a name for it, and look the object up when evaluating."
            )
    if declaration.get("value_type") == "float":
        values = tuple(float(value) if is_number(value) else value for value in values)
    if not values or len(set(values)) < len(values):
        raise ValueError(f"'values' must be distinct and not empty. Received: {list(values)}")
    numeric = all(is_number(value) and math.isfinite(value) for value in values)
    ordered = declaration.get("is_ordered")
    ordered = len(values) <= 2 or (numeric if ordered is None else bool(ordered))
    if ordered and numeric:
        values = tuple(sorted(values))
    control = plain(declaration.get("control", values[0]))
    if control not in values:
        raise ValueError(f"'control' must be one of {list(values)}. Received: {control!r}")
    position = values.index(control) if "control" in declaration else None
    return Choice(name=name, values=values, ordered=ordered, control=position)


def _check_relations(parameters: list[Parameter]) -> None:
    by_name: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        namesakes = by_name.setdefault(parameter.name, [])
        if any(other.when == parameter.when for other in namesakes):
            raise ValueError(
                f"Parameter {parameter.name!r} is declared twice. Rename one, or give them "
                "different 'when' conditions."
            )
        namesakes.append(parameter)
    for parameter in parameters:
        for parent, values in parameter.when.items():
            candidates = [p for p in by_name.get(parent, []) if p.levels < math.inf]
            if not any(p.contains(value) for p in candidates for value in values):
                raise ValueError(
                    f"Parameter {parameter.name!r} is active when {parent!r} is one of "
                    f"{list(values)}, but no discrete parameter {parent!r} takes such a value."
                )
    if len(fidelities := [p.name for p in parameters if p.target is not None]) > 1:
        raise ValueError(f"Only one parameter can be the fidelity. Received: {fidelities}")


def _parents_first(waiting: list[Parameter]) -> tuple[Parameter, ...]:
    placed: list[Parameter] = []
    while waiting:
        unplaced = [parameter.name for parameter in waiting]
        later = []
        for parameter in waiting:
            if any(parent in unplaced for parent in parameter.when):
                later.append(parameter)
            else:
                placed.append(parameter)
                unplaced.remove(parameter.name)
        if len(later) == len(waiting):
            raise ValueError(f"The conditions of {unplaced} depend on each other in a circle.")
        waiting = later
    return tuple(placed)
