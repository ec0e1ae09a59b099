"""Fixed-point registers whose scale follows their values, for runs of unknown length and range.

A register gives up low bytes when, and only when, the coming step needs the room. In a steady run
that happens at the rate of its decay; a spike costs a few bytes at once.

One register holds several tensors, its *members*, as `[rows, LANES]` integers with a scale for
each member. A step may move only some of them.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.arithmetic import fixed

# XLA on a CPU unrolls much shorter rows, and then fails to vectorize them.
LANES = 128
# Below this a decay counts as total; a scale of zero could not be divided by.
SMALLEST_FACTOR = 2.0**-40
# The finest useful and the coarsest safe scale of a register in the weight's own units.
WEIGHT_QUANTA = (2.0**-80, 2.0**-28)

Quanta = tuple[Any, Any]


class Members(NamedTuple):
    """Which members move `[members]`; each row's member, and its lanes in use `[rows]`.

    The last two are `None` for a single member, whose integers may have any shape.
    """

    moving: tf.Tensor
    owner: tf.Tensor | None = None
    filled: tf.Tensor | None = None

    def spread(self, numbers: tf.Tensor) -> tf.Tensor:
        """A number per member, in a shape that broadcasts over their elements."""
        return numbers[0] if self.owner is None else tf.gather(numbers, self.owner)[:, None]

    def select(self, moved: tf.Tensor, still: Any) -> tf.Tensor:
        """`moved` at the elements that move, and `still` elsewhere."""
        if self.filled is None:
            return moved
        live = self.spread(self.moving) & (tf.range(LANES) < self.filled[:, None])
        return tf.where(live, moved, still)


class Register(NamedTuple):
    """Integers `[rows, LANES]`, and their scales `[members]`."""

    limbs: fixed.Limbs
    scales: tf.Tensor

    def value(self, members: Members, dtype: Any) -> tf.Tensor:
        return fixed.decode(self.limbs, members.spread(self.scales), dtype)

    def plus(self, increment: tf.Tensor, members: Members, sign: int = 1) -> "Register":
        change = fixed.encode(increment, members.spread(self.scales), len(self.limbs) > 1)
        pairs = zip(self.limbs, change, strict=True)
        return self._replace(limbs=tuple(limb + sign * part for limb, part in pairs))

    def finest(self, members: Members) -> tf.Tensor:
        """The smallest scale among the members that move."""
        return tf.reduce_min(tf.where(members.moving, tf.abs(self.scales), number("inf")))


class Stack(NamedTuple):
    """A ring of byte tensors, `[depth, rows, LANES]`, and how many were ever pushed."""

    ring: tf.Tensor
    position: tf.Tensor


class Demand(NamedTuple):
    """The finest scale that holds some values, and the coarsest that does them no harm."""

    finest: tf.Tensor
    coarsest: tf.Tensor

    @classmethod
    def of(cls, sizes: tf.Tensor, quanta: Quanta, wide: bool) -> "Demand":
        infinity = tf.constant(float("inf"), sizes.dtype)
        largest = tf.reduce_max(tf.where(sizes < infinity, sizes, infinity))
        smallest = tf.reduce_min(tf.where(sizes > 0, sizes, infinity))
        largest, smallest = tf.cast(largest, tf.float64), tf.cast(smallest, tf.float64)
        return cls(
            tf.maximum(largest / capacity(wide), quanta[0] / 256),
            tf.maximum(tf.minimum(smallest, largest) * 2.0**-16, quanta[1]),
        )

    def possible(self) -> tf.Tensor:
        return self.finest * 4 < self.coarsest

    def fresh_scale(self) -> tf.Tensor:
        """A power of two that leaves the values some room to grow."""
        bits = tf.bitcast(tf.minimum(self.finest * 512, self.coarsest), tf.int64)
        return tf.bitcast(tf.bitwise.bitwise_and(bits, -(2**52)), tf.float64)


def capacity(wide: bool) -> float:
    """The largest integer to plan for: a quarter of what is exact, as plans are in float32."""
    return fixed.LIMIT / 2 * (fixed.LIMB if wide else 1.0)


def safe_factor(factor: Any) -> tf.Tensor:
    factor = tf.convert_to_tensor(factor, tf.float64)
    return tf.where(tf.abs(factor) < SMALLEST_FACTOR, number(SMALLEST_FACTOR), factor)


def bytes_to_push(register: Register, members: Members, scale: tf.Tensor) -> tf.Tensor:
    """How many bytes each member must give up to be no finer than `scale`: `[members]`.

    Members within a byte of the finest go with it, so that they share the stack's rows.
    """
    finest = register.finest(members)
    lead = tf.floor(_log256(tf.abs(register.scales) / finest) + 1e-9)
    count = tf.maximum(tf.math.ceil(_log256(scale / finest)) - lead, 0)
    return tf.where(members.moving, count, number(0))


def bytes_between(earlier: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
    """How many pushes lie between two scales."""
    return tf.math.rint(_log256(tf.abs(later / earlier)))


def coarsened(scales: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """`scales * 256**counts`, exactly."""
    return scales * tf.bitcast((tf.cast(counts, tf.int64) * 8 + 1023) * 2**52, tf.float64)


def push(
    register: Register, counts: tf.Tensor, stack: Stack, members: Members
) -> tuple[Register, Stack]:
    """Moves `counts` low bytes of each member on to the stack."""

    def push_one(done: tf.Tensor, limbs: fixed.Limbs, ring: tf.Tensor) -> tuple[Any, ...]:
        limbs, byte = fixed.push_byte(limbs, members.spread(done < counts))
        return done + 1, limbs, write_row(ring, stack.position + done, byte)

    most = tf.reduce_max(counts)
    start = (number(0), fixed.carry(register.limbs), stack.ring)
    _, limbs, ring = tf.while_loop(lambda done, *_: done < most, push_one, start)
    return Register(limbs, coarsened(register.scales, counts)), Stack(ring, stack.position + most)


def pop(
    limbs: fixed.Limbs, counts: tf.Tensor, stack: Stack, members: Members
) -> tuple[fixed.Limbs, Stack]:
    """Undoes `push` on the integers."""
    most = tf.reduce_max(counts)
    bottom = stack.position - most

    def pop_one(left: tf.Tensor, limbs: fixed.Limbs) -> tuple[Any, ...]:
        byte = read_row(stack.ring, bottom + left - 1)
        return left - 1, fixed.pop_byte(limbs, members.spread(left <= counts), byte)

    _, limbs = tf.while_loop(lambda left, _: left > 0, pop_one, (most, fixed.carry(limbs)))
    return limbs, Stack(stack.ring, bottom)


def read_row(ring: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    # Slicing would make XLA compile again for each position.
    return tf.gather(ring, _row(ring, position))


def write_row(ring: tf.Tensor, position: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(ring, [[_row(ring, position)]], row[None])


def number(value: float | str) -> tf.Tensor:
    return tf.constant(float(value), tf.float64)


def _row(ring: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    return tf.cast(position, tf.int64) % ring.shape[0]


def _log256(value: tf.Tensor) -> tf.Tensor:
    return tf.math.log(value) / tf.math.log(number(256))
