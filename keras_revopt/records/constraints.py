"""Constraint strings such as "x1 + 2 * x2 <= 4", read without evaluating them."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NAME = r"`[^`]+`|[^\W\d][\w./:@]*"


@dataclass(frozen=True)
class LinearConstraint:
    """`sum(weight * value for each name) <= bound`."""

    text: str
    weights: dict[str, float]
    bound: float


def parse_constraint(text: str, names: Collection[str] = ()) -> LinearConstraint:
    """Reads one inequality. Any of `names`, and any name in backticks, may hold odd characters."""
    if not isinstance(text, str):
        raise TypeError(f"A constraint is a string such as 'x + y <= 1'. Received: {text!r}")
    odd = [name for name in names if not re.fullmatch(f"{_NAME}|{_NUMBER}", name)]
    known = "".join(rf"{re.escape(name)}(?!\w)|" for name in sorted(odd, key=len, reverse=True))
    term = re.compile(
        rf"\s*(?P<signs>(?:[-+]\s*)*)(?:(?:(?P<before>{_NUMBER})\s*\*\s*)?(?P<name>{known}{_NAME})"
        rf"(?:\s*\*\s*(?P<after>{_NUMBER}))?|(?P<constant>{_NUMBER}))\s*"
    )
    malformed = ValueError(
        "A constraint is one linear inequality with <= or >=, such as 'x1 + 2 * x2 <= 4' or "
        f"'latency <= 20'. Put a name with unusual characters in backticks. Received: {text!r}"
    )
    weights: dict[str, float] = {}
    bound, side, position, operator, first = 0.0, 1.0, 0, "", True
    while first or position < len(text):
        if not first and not operator and text.startswith(("<=", ">="), position):
            operator, side, position, first = text[position], -1.0, position + 2, True
        match = term.match(text, position)
        if not match or not (first or match["signs"]):
            raise malformed
        sign = side * (-1) ** match["signs"].count("-")
        if match["constant"]:
            bound -= sign * float(match["constant"])
        else:
            name = match["name"].strip("`")
            factor = float(match["before"] or 1) * float(match["after"] or 1)
            weights[name] = weights.get(name, 0.0) + sign * factor
        position, first = match.end(), False
    flip = -1.0 if operator == ">" else 1.0
    weights = {name: flip * weight for name, weight in weights.items() if weight}
    if not operator or not weights or not all(map(math.isfinite, [bound, *weights.values()])):
        raise malformed
    return LinearConstraint(text, weights, flip * bound + 0.0)
