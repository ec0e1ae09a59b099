"""A study's arguments as the JSON that its store keeps."""

import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from keras_revopt.records.history import History
from keras_revopt.records.keras_tuner_config import from_hyperparameters
from keras_revopt.records.ledger import interpret
from keras_revopt.records.parameters import plain
from keras_revopt.records.space import Space
from keras_revopt.records.store import to_json

_BLANK: dict[str, Any] = {"constraints": [], "metrics": [], "reference_point": None, "cost": None}


def check_count(name: str, value: Any, least: int = 1) -> int:
    value = plain(value)
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}. Received: {value!r}")
    return value


def revise(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Checked settings: `old` with `changes`. Metrics that were ever declared stay declared."""
    new = {**_BLANK, **old, **changes}
    if hasattr(new["parameters"], "get_config"):
        new["parameters"] = from_hyperparameters(new["parameters"].space)
    new["parameters"] = Space(new["parameters"]).declarations()
    for name in ("constraints", "metrics"):
        new[name] = [new[name]] if isinstance(new[name], str) else list(new[name] or ())
    if new.get("seed") is None:
        new["seed"] = old["seed"] if old else secrets.randbits(31)
    new["seed"] = check_count("seed", new["seed"], least=0)
    new["metrics"] = [*old.get("metrics", ()), *new["metrics"]]
    space, goals = interpret(new)
    for limit in goals.constraints:  # A metric's name may hold a slash, so "x/2" reads as one.
        parts = limit.name.split("/")
        if parts[0] in space.names and all(p in space.names or p[:1].isdigit() for p in parts):
            raise ValueError(
                f"A constraint cannot divide. Received: {limit.text!r}. Multiply instead, as in "
                "'0.5 * x <= 1' or 'x <= 2 * y'."
            )
    new["objectives"] = {objective.name: objective.direction for objective in goals.objectives}
    new["metrics"] = list(dict.fromkeys([*old.get("metrics", ()), *goals.metrics]))
    return json.loads(to_json(new))


def related_results(
    others: Iterable[History], settings: dict[str, Any]
) -> list[list[dict[str, Any]]]:
    """The completed trials of other studies, which must have this one's parameters and metrics."""
    space, goals = interpret(settings)
    results = []
    for other in others:
        if set(other.space.names) != set(space.names):
            raise ValueError(
                f"A related study needs the same parameters, {list(space.names)}; its bounds may "
                f"differ. Received one with {list(other.space.names)}."
            )
        for theirs in other.space.parameters:
            ours = [p for p in space.parameters if p.name == theirs.name]
            values = getattr(theirs, "values", None) or [theirs.value(theirs.low)]  # type: ignore[union-attr]
            if not any(p.code(value) == p.code(value) for p in ours for value in values):
                raise ValueError(
                    f"In a related study {theirs.name!r} is {theirs.describe()}, but here it is "
                    f"{ours[0].describe()}. Declare it alike in both."
                )
        if missing := [o.name for o in goals.objectives if o.name not in other.goals.metrics]:
            raise ValueError(
                f"A related study needs this one's objectives, and lacks {missing}. "
                f"It has {list(other.goals.metrics)}."
            )
        fields = ("parameters", "metrics", "standard_errors")
        done = [t for t, completed in zip(other.trials, other.completed, strict=True) if completed]
        results.append([{name: getattr(trial, name) for name in fields} for trial in done])
    return results
