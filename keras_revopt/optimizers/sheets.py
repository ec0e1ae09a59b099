"""Several weight tensors laid out as one, so that a model's many small ones share one program."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic.adaptive import LANES, Members

# Saved histories depend on both. From the first size on, copying costs more than a launch.
_ALONE = 2**15
_FULL = 2**19
# XLA on a CPU fuses a sum over this many elements with its terms, and no longer one.
_RUN = 32


class Sheet:
    """A `[rows, LANES]` layout in which each tensor starts a row. Spare lanes hold zeros.

    A *whole* sheet is one large tensor, flattened.

    Args:
        shapes: Of the members, by their index among the optimizer's variables.
        dtype: Theirs.
    """

    def __init__(self, shapes: Mapping[int, Sequence[int]], dtype: Any) -> None:
        self.shapes, self.dtype = dict(shapes), tf.as_dtype(dtype)
        self._sizes = np.array([math.prod(shape) for shape in shapes.values()])
        self.whole = bool(self._sizes[0] >= _ALONE)
        self._spare = -self._sizes % (1 if self.whole else LANES)
        size = int(np.sum(self._sizes + self._spare))
        self.shape = (size,) if self.whole else (size // LANES, LANES)

    def pack(self, tensors: Mapping[int, Any]) -> tf.Tensor:
        """The members as one tensor, with zeros for any that `tensors` lacks."""
        parts = []
        for index, size, spare in zip(self.shapes, self._sizes, self._spare, strict=True):
            if index in tensors:
                parts.append(tf.reshape(tensors[index], [-1]))
            zeros = spare if index in tensors else size + spare
            parts += [tf.zeros([zeros], self.dtype)] if zeros else []
        return tf.reshape(tf.concat(parts, 0), self.shape)

    def unpack(self, packed: tf.Tensor) -> dict[int, tf.Tensor]:
        lengths = np.stack([self._sizes, self._spare], 1).ravel().tolist()
        parts = [packed] if self.whole else tf.split(tf.reshape(packed, [-1]), lengths)[::2]
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {index: tf.reshape(part, shape) for (index, shape), part in pairs}

    def members(self, moved: Collection[int]) -> Members:
        moving = tf.constant([index in moved for index in self.shapes])
        if self.whole:
            return Members(moving)
        rows = (self._sizes + self._spare) // LANES
        filled = np.full(self.shape[0], LANES, np.int32)
        filled[np.cumsum(rows) - 1] -= self._spare.astype(np.int32)
        owner = np.repeat(np.arange(len(rows), dtype=np.int32), rows)
        return Members(moving, tf.constant(owner), tf.constant(filled))


def sheets_of(variables: Mapping[int, Any], kinds: Sequence[Hashable]) -> list[Sheet]:
    """A sheet for each large variable, and shared ones for small variables of the same kind."""
    groups: list[list[int]] = []
    shared: dict[Hashable, tuple[list[int], int]] = {}
    for index, variable in variables.items():
        size, kind = math.prod(variable.shape), (kinds[index], tf.as_dtype(variable.dtype))
        group, total = shared.get(kind, ([], 0))
        if size >= _ALONE or total + size > _FULL:
            group, total = [], 0
        if not group:
            groups.append(group)
        group.append(index)
        if size < _ALONE:
            shared[kind] = (group, total + size)
    return [
        Sheet({i: tuple(variables[i].shape) for i in group}, variables[group[0]].dtype)
        for group in groups
    ]


def checksum(sheets: Mapping[str, tf.Tensor], spoil: tf.Tensor | None = None) -> tf.Tensor:
    """32 bits that depend on every element and its place, as a float64 scalar.

    Any true element of `spoil` changes them too, which spares its own pass over the memory.
    """
    size = sheets[min(sheets)].shape.num_elements()
    run = max(length for length in range(1, _RUN + 1) if size % length == 0)
    mixed = tf.range(run) * 0x2C1B3C6D
    for _, sheet in sorted(sheets.items()):
        sheet = tf.cast(tf.reshape(sheet, [-1, run]), widened(sheet.dtype))
        # Zero has two signs, and devices differ on subnormal numbers.
        sheet = tf.where(tf.abs(sheet) < np.finfo(np.float32).tiny, tf.zeros_like(sheet), sheet)
        words = tf.bitcast(sheet, tf.int32)
        for word in tf.unstack(words, axis=2) if sheet.dtype == tf.float64 else [words]:
            mixed = _stir(mixed + word)
    mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, 13))
    if spoil is not None:
        mixed += tf.cast(tf.reshape(spoil, [-1, run]), tf.int32)
    rows = tf.reduce_sum(mixed, 1)
    return tf.cast(tf.reduce_sum(_stir(_stir(rows) + tf.range(rows.shape[0]))), tf.float64)


def widened(dtype: tf.DType) -> tf.DType:
    return dtype if dtype == tf.float64 else tf.float32


def _stir(bits: tf.Tensor) -> tf.Tensor:
    high = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 15), 0x1FFFF)
    return tf.bitwise.bitwise_xor(bits, high) * 0x297A2D39
