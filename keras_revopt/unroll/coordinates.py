"""The coordinates of an outer descent, in which rates stay positive and decays below 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from keras_revopt.unroll.hyperparameters import FRACTIONS
from keras_revopt.unroll.program import Nest, Tensor
from keras_revopt.unroll.update import CLIPS

_KINDS: dict[str, tuple[Any, Any, str]] = {
    "log": (np.log, tf.exp, "above 0"),
    "logit": (scipy.special.logit, tf.sigmoid, "between 0 and 1"),
    "linear": (np.asarray, tf.identity, "finite"),
}
_DEFAULTS = {
    **dict.fromkeys(["learning_rate", "weight_decay", "epsilon", *CLIPS], "log"),
    **dict.fromkeys(FRACTIONS, "logit"),
    **dict.fromkeys(["x", "y", "initial_weights"], "linear"),
}


class Coordinates:
    """Named hyperparameters as one free vector.

    Attributes:
        start: `[size]`, the vector for the values that were given.
    """

    def __init__(self, values: dict[str, Nest], chosen: Mapping[str, str], dtype: Any) -> None:
        for name, kind in chosen.items():
            if name not in values or kind not in _KINDS:
                raise ValueError(
                    f"`coordinates` must map names from {list(values)} to one of {list(_KINDS)}. "
                    f"Received: {name!r}: {kind!r}"
                )
        self._layout, self._dtype, self._parts, free = values, dtype, [], []
        for name in sorted(values):
            arrays = [np.asarray(tensor, float) for tensor in tf.nest.flatten(values[name])]
            positive = all((array > 0).all() for array in arrays)
            kind = chosen.get(name) or _DEFAULTS.get(name, "log" if positive else "linear")
            for array in arrays:
                with np.errstate(all="ignore"):
                    free.append(_KINDS[kind][0](array.ravel()))
                if not np.isfinite(free[-1]).all():
                    raise ValueError(
                        f"In {kind} coordinates, {name!r} must start {_KINDS[kind][2]}. Received: "
                        f"{array.ravel()[~np.isfinite(free[-1])][0]}. Start elsewhere, or pass "
                        f"coordinates={{{name!r}: 'linear'}}."
                    )
                self._parts.append((name, kind, array.shape))
        self._sizes = [len(part) for part in free]
        self.start = np.concatenate(free)

    def where(self, name: str | None = None, kind: str | None = None) -> np.ndarray:
        """`[size]` booleans: the entries of this name and kind."""
        matches = [name in (None, own) and kind in (None, way) for own, way, _ in self._parts]
        return np.repeat(matches, self._sizes)

    def values(self, free: Tensor) -> dict[str, Nest]:
        pieces = zip(tf.split(free, self._sizes), self._parts, strict=True)
        flat = [tf.reshape(_KINDS[kind][1](piece), shape) for piece, (_, kind, shape) in pieces]
        return tf.nest.pack_sequence_as(self._layout, [tf.cast(t, self._dtype) for t in flat])

    def __repr__(self) -> str:
        return repr(self._parts)
