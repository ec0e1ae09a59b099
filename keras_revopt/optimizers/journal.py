"""A few numbers about each recent update, without which none could be undone or checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.rules import STEP, Values

# How far back an optimizer without `history` can look.
FLOATING_STEPS = 1000
PROJECTIONS = 4
_MASK_BITS = 48
# A fingerprint reads at least this many elements and tensors.
_FINGERPRINTED, _FINGERPRINTED_TENSORS = 128, 3
# Set in the mask's first word since format 2. Format 1 counted elements alone.
_BROAD = 2**_MASK_BITS


class Entry(NamedTuple):
    scalars: dict[str, float]
    moved: tuple[int, ...]
    fingerprint: np.ndarray
    broad: bool


class Journal:
    """A ring with a row per update: its step and hyperparameters, which variables had a gradient,
    and, where the undo is in floating point, a fingerprint of those gradients.
    """

    def __init__(
        self, names: Sequence[str], sizes: Sequence[int], history: int | None, cycle: int
    ) -> None:
        self.names = (STEP, *names)
        self._sizes = sizes
        self._words = -(-len(sizes) // _MASK_BITS)
        self._fingerprints = history is None
        width = len(self.names) + self._words + PROJECTIONS * self._fingerprints
        rows = tf.zeros([history or FLOATING_STEPS, width], tf.float64)
        self.rows = tf.Variable(rows, trainable=False, name="journal")
        # For dynamic loss scaling, a row per `apply`, of which an update takes `cycle`.
        scalings = tf.zeros([(len(rows) + 1) * cycle, 3], tf.float64)
        self.scalings = tf.Variable(scalings, trainable=False, name="scalings")

    def pack(self, scalars: Values) -> tf.Tensor:
        """The step and hyperparameters as one float64 vector, in the order of `names`."""
        return tf.stack([as_dtype(scalars[name], tf.float64, True) for name in self.names])

    def write(self, rows: Any, step: Any, scalars: tf.Tensor, gradients: Mapping[int, Any]) -> None:
        """Records an update in `rows`, which is one device's copy of the ring."""
        mask = np.zeros(self._words)
        for index in gradients:
            mask[index // _MASK_BITS] += 2.0 ** (index % _MASK_BITS)
        mask[:1] += _BROAD
        parts = [scalars, mask]
        if self._fingerprints:
            parts.append(self.fingerprint(gradients))
        rows.scatter_update(tf.IndexedSlices(tf.concat(parts, 0), step % rows.shape[0]))

    def read(self, rows: np.ndarray, update: int) -> Entry | None:
        """The record of an update, counted from zero, if `rows` still holds it."""
        row = rows[(update + 1) % len(rows)]
        values, mask, marks = np.split(row, np.cumsum([len(self.names), self._words]))
        if values[0] != update + 1:
            return None
        words = mask.astype(np.int64).tolist()
        moved = (i for i in range(len(self._sizes)) if words[i // _MASK_BITS] >> i % _MASK_BITS & 1)
        scalars = dict(zip(self.names, values.tolist(), strict=True))
        return Entry(scalars, tuple(moved), marks, broad=words[0] >= _BROAD)

    def fingerprint(self, gradients: Mapping[int, Any], broad: bool = True) -> tf.Tensor:
        """Fixed projections of the column sums of a few gradients: float64 `[PROJECTIONS]`.

        Other data or other weights change those too, and reading them all would slow each step.
        They are the smallest ones and the last, since a bias before a normalization has a gradient
        of rounding errors alone.
        """
        filled = [index for index in gradients if self._sizes[index]]
        chosen: list[int] = []
        for index in sorted(filled, key=lambda index: (self._sizes[index], index)):
            size = sum(self._sizes[earlier] for earlier in chosen)
            if size >= _FINGERPRINTED and len(chosen) >= _FINGERPRINTED_TENSORS * broad:
                break
            chosen.append(index)
        if broad and filled and max(filled) not in chosen:
            chosen.append(max(filled))
        sums = [_column_sums(gradients[index]) for index in chosen]
        columns = tf.concat(sums or [tf.zeros([1])], 0)
        # A chirp and not a random generator, whose stream a later release might change.
        place = tf.range(1.0, tf.cast(tf.size(columns), tf.float64) + 1, dtype=tf.float64)
        pitch = tf.constant(np.sqrt([2.0, 3.0, 5.0, 7.0])[:, None])
        return tf.reduce_sum(((pitch * place * place) % 1 - 0.5) * tf.cast(columns, tf.float64), 1)


def _column_sums(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices) and gradient.values.shape.rank > 1:
        gradient = gradient.values
    values = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
    if values.shape.rank > 1:
        return tf.reduce_sum(values, list(range(values.shape.rank - 1)))
    return values if values.shape.rank else values[None]


def as_dtype(value: Any, dtype: Any, tensor: bool = False) -> Any:
    """A hyperparameter for formulas in `dtype`. A plain number keeps its precision."""
    if isinstance(value, int | float | np.number):
        return tf.constant(float(value), dtype) if tensor else float(value)
    return tf.cast(value, dtype)
