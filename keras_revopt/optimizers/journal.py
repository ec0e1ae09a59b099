"""A few numbers about each recent update, without which none could be undone or checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.rules import STEP, Values

# How far back an optimizer without `history` can look.
FLOATING_STEPS = 1000
PROJECTIONS = 4
_MASK_BITS = 48


class Entry(NamedTuple):
    scalars: dict[str, float]
    moved: tuple[int, ...]
    fingerprint: np.ndarray


class Journal:
    """A ring with a row per update: its step and hyperparameters, which variables had a gradient,
    and, where the undo is in floating point, a fingerprint of those gradients.
    """

    def __init__(self, names: Sequence[str], variables: int, history: int | None) -> None:
        self.names = (STEP, *names)
        self._variables = variables
        self._words = -(-variables // _MASK_BITS)
        self._fingerprints = history is None
        width = len(self.names) + self._words + PROJECTIONS * self._fingerprints
        rows = tf.zeros([history or FLOATING_STEPS, width], tf.float64)
        self.rows = tf.Variable(rows, trainable=False, name="journal")

    def pack(self, scalars: Values) -> tf.Tensor:
        """The step and hyperparameters as one float64 vector, in the order of `names`."""
        return tf.stack([as_dtype(scalars[name], tf.float64, True) for name in self.names])

    def write(
        self, rows: Any, update: Any, scalars: Values, moved: Sequence[int], gradients: Any
    ) -> None:
        """Records an update in `rows`, which is one device's copy of the ring."""
        mask = np.zeros(self._words)
        for index in moved:
            mask[index // _MASK_BITS] += 2.0 ** (index % _MASK_BITS)
        parts = [self.pack(scalars), mask]
        if self._fingerprints:
            parts.append(fingerprint([g for _, g in sorted(zip(moved, gradients, strict=True))]))
        rows.scatter_nd_update([[update % rows.shape[0]]], tf.concat(parts, 0)[None])

    def read(self, rows: np.ndarray, update: int) -> Entry | None:
        """The record of an update, counted from zero, if `rows` still holds it."""
        row = rows[update % len(rows)]
        values, mask, marks = np.split(row, np.cumsum([len(self.names), self._words]))
        if values[0] != update + 1:
            return None
        moved = (
            i for i in range(self._variables) if int(mask[i // _MASK_BITS]) >> i % _MASK_BITS & 1
        )
        return Entry(dict(zip(self.names, values.tolist(), strict=True)), tuple(moved), marks)


def fingerprint(gradients: Sequence[Any]) -> tf.Tensor:
    """Fixed pseudo-random projections of the gradients' column sums: float64 `[PROJECTIONS]`."""
    sums = []
    for gradient in gradients:
        values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
        values = tf.cast(values, tf.float32)
        if values.shape.rank > 1:
            values = tf.reduce_sum(values, list(range(values.shape.rank - 1)))
        elif isinstance(gradient, tf.IndexedSlices):
            values = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
        sums.append(values if values.shape.rank == 1 else values[None])
    columns = tf.concat(sums, 0)
    # A chirp and not a random generator, whose stream a later release might change.
    index = tf.range(1.0, tf.cast(tf.size(columns), tf.float64) + 1, dtype=tf.float64)
    pitch = tf.constant(np.sqrt([2.0, 3.0, 5.0, 7.0])[:, None])
    directions = tf.cast((pitch * index * index) % 1 - 0.5, tf.float32)
    return tf.cast(tf.reduce_sum(directions * columns, 1), tf.float64)


def as_dtype(value: Any, dtype: Any, tensor: bool = False) -> Any:
    """A hyperparameter for formulas in `dtype`. A plain number keeps its precision."""
    if isinstance(value, int | float | np.number):
        return tf.constant(float(value), dtype) if tensor else float(value)
    return tf.cast(value, dtype)
