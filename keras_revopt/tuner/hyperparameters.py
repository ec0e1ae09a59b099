"""keras-tuner's `HyperParameters`, and the space that they add up to over a search."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras_tuner

from keras_revopt.records.keras_tuner_config import (
    accepts,
    from_hyperparameter,
    identity,
    reachable,
)
from keras_revopt.records.parameters import plain


class HyperParameters(keras_tuner.HyperParameters):
    """Mends the stock class, which loses the value of a name that is declared in two branches."""

    @classmethod
    def of(cls, space: Iterable[Any], values: Mapping[str, Any]) -> "HyperParameters":
        result = cls()
        for entry in space:  # Entries never change, so they are shared, which is much faster.
            result._hps[entry.name].append(entry)
            result._space.append(entry)
        result.values = {name: plain(value) for name, value in values.items()}
        return result

    def copy(self) -> "HyperParameters":
        return self.of(self.space, self.values)

    def in_force(self) -> "HyperParameters":
        """With only the active entry of each name. TensorBoard refuses a name that comes twice."""
        active = {entry.name: entry for entry in self.space[::-1] if self.is_active(entry)}
        return self.of(reversed(active.values()), self.values)

    def ensure_active_values(self) -> None:
        for _ in range(len(self.space)):  # A child may come before its parent.
            before = dict(self.values)
            for name, entries in self._hps.items():
                active = next((entry for entry in entries if self.is_active(entry)), None)
                if entries and active is None:
                    self.values.pop(name, None)
                elif entries and (name not in self.values or self._misfits(active, len(entries))):
                    self.values[name] = plain(active.default)  # type: ignore[union-attr]
            if self.values == before:
                return

    def _misfits(self, entry: Any, namesakes: int = 2) -> bool:
        return namesakes > 1 and not accepts(from_hyperparameter(entry), self.values[entry.name])

    def _retrieve(self, entry: Any) -> Any:
        if self.is_active(entry):
            if self._exists(entry.name, entry.conditions):
                self.values.setdefault(entry.name, entry.default)
            elif (
                entry.name in self.values
                and not self.is_active(entry.name)
                and self._misfits(entry)
            ):
                del self.values[entry.name]  # It was drawn for bounds that the code has since left.
        return super()._retrieve(entry)


class Declarations:
    """The parameters of a search, in a stable order.

    The code's declarations always beat stored ones. Names that appear only while a trial runs
    ("late" ones) are taken from the store until a trial declares them again.
    """

    def __init__(self, space: Iterable[Any], fidelity: str | None) -> None:
        self._fidelity = fidelity
        self._known: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._early: set[tuple[Any, ...]] = set()
        self.add(space)
        self._early = set(self._known)

    def inherit(self, stored: Iterable[dict[str, Any]]) -> None:
        for declaration in stored:
            self._known.setdefault(identity(declaration), declaration)

    def add(self, space: Iterable[Any]) -> bool:
        """Returns whether anything changed."""
        before = dict(self._known)
        self._known |= {identity(d): d for d in map(from_hyperparameter, space)}
        return self._known != before

    def late_names(self) -> list[str]:
        return sorted({key[0] for key in self._known if key not in self._early})

    def parameters(self) -> list[dict[str, Any]]:
        stale = ("is_fidelity", "target_value")
        return [
            {key: value for key, value in d.items() if key not in stale}
            | {"is_fidelity": d["name"] == self._fidelity}
            for d in reachable(self._known.values())
        ]
