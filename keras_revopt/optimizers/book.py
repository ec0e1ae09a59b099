"""What the exact history of one sheet stores.

Keras's own float variables (the weight and the slots) stay the *visible* state. Each is the
rounding of a hidden fixed-point register. A book holds, by name:

    head                  the counters and scales below
    <register>_whole      its integers; a wide register has `_high` and `_low` instead
    <register>_origin     its visible value when the history started, before any rounding
    stack                 a ring of the bytes that the registers gave up
    log                   a ring with a `Line` for each step
    kept                  a ring of past weights, for a rule with no explicit inverse
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

# Variables or tensors, by name.
Book = Mapping[str, Any]


class Head(NamedTuple):
    """Where a history stands. All fields are float64."""

    count: Any
    start: Any  # The count at which this history began.
    bypassed: Any  # The latest steps that did not fit the registers, and left them as they were.
    position: Any  # Of the stack.
    top_count: Any  # The furthest count and position reached: what lay a ring earlier is gone.
    top_position: Any
    mark: Any  # The visible state's checksum, which shows a change from outside.
    since: Any  # The count at which each member first moved in this history, or infinity.
    scales: Any  # `[registers, members]`

    @classmethod
    def size(cls, registers: int, members: int) -> int:
        return len(cls._fields) - 2 + (1 + registers) * members

    @classmethod
    def read(cls, vector: Any, members: int) -> "Head":
        numbers, since, scales = tf.split(vector, [len(cls._fields) - 2, members, -1])
        return cls._make([*tf.unstack(numbers), since, tf.reshape(scales, [-1, members])])

    def packed(self) -> tf.Tensor:
        return tf.concat([tf.stack(self[:-2]), self.since, tf.reshape(self.scales, [-1])], 0)


class Line(NamedTuple):
    """How things stood before a step."""

    mark: Any
    position: Any
    witness: Any  # The gradient's checksum, for a rule with no slot that would show a wrong one.
    scales: Any

    @classmethod
    def size(cls, registers: int, members: int) -> int:
        return len(cls._fields) - 1 + registers * members

    @classmethod
    def read(cls, vector: Any, members: int) -> "Line":
        numbers, scales = tf.split(vector, [len(cls._fields) - 1, -1])
        return cls._make([*tf.unstack(numbers), tf.reshape(scales, [-1, members])])

    def packed(self) -> tf.Tensor:
        return tf.concat([tf.stack(self[:-1]), tf.reshape(self.scales, [-1])], 0)


def depth(book: Book, head: Head) -> int:
    """How many steps the rings still hold."""
    log = np.asarray(book["log"])
    oldest = max(int(head.start), int(head.top_count) - len(log))
    positions = log[np.arange(oldest, int(head.count)) % len(log), Line._fields.index("position")]
    return int(np.sum(positions >= int(head.top_position) - book["stack"].shape[0]))
