"""Fixed-point registers whose scale follows their values, for runs of unknown length and range.

A register gives up low bytes when, and only when, the next addition needs the room. In a steady
run that happens at the rate of its decay; a spike costs a few bytes at once.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.arithmetic import fixed

# Below this a decay counts as total; a scale of zero could not be divided by.
SMALLEST_FACTOR = 2.0**-40
# The least and the greatest unconditional scale of a register in the weight's own units.
WEIGHT_QUANTA = (2.0**-80, 2.0**-28)


class Register(NamedTuple):
    """Integers, their scale, and a bound on the top limb that is zero only if they all are."""

    limbs: fixed.Limbs
    scale: tf.Tensor
    bound: tf.Tensor

    def value(self, dtype: Any) -> tf.Tensor:
        return fixed.decode(self.limbs, self.scale, dtype)


class Stack(NamedTuple):
    """A ring of byte tensors, `[rows, ...]`, and how many were ever pushed."""

    ring: tf.Tensor
    position: tf.Tensor


def encode(value: tf.Tensor, quanta: tuple[Any, Any], wide: bool) -> Register:
    """A register holding `value`. `quanta` is its finest useful and its coarsest safe scale."""
    sizes = tf.abs(tf.cast(value, tf.float64))
    scale = _fitting_scale(sizes, quanta, wide)
    largest = tf.reduce_max(sizes)
    bound = largest / (scale * _unit(wide)) + tf.sign(largest)
    return Register(fixed.encode(value, scale, wide), scale, bound)


def decay(register: Register, factor: Any) -> Register:
    factor = tf.convert_to_tensor(factor, tf.float64)
    factor = tf.where(tf.abs(factor) < SMALLEST_FACTOR, _number(SMALLEST_FACTOR), factor)
    return register._replace(scale=register.scale * factor)


def add(
    register: Register, increment: tf.Tensor, stack: Stack, quanta: tuple[Any, Any], carry: Any
) -> tuple[Register, Stack]:
    """Makes room, then adds. The sum is exact if the new bound is under `fixed.LIMIT`.

    Where room could only be made by rounding some values away, none is made: the integers then
    overflow into plain floats, so training stays right. `carry` must hold every so often, as
    `fixed.ADDITIONS_PER_CARRY` says.
    """
    wide = len(register.limbs) > 1
    largest = tf.cast(tf.reduce_max(tf.abs(increment)), tf.float64)

    def need(register: Register) -> tf.Tensor:
        return register.bound + largest / (tf.abs(register.scale) * _unit(wide)) + tf.sign(largest)

    def too_fine(register: Register) -> tf.Tensor:
        return tf.abs(register.scale) * 256 < quanta[0]

    def pressed(register: Register) -> tf.Tensor:
        return (need(register) > fixed.LIMIT / 2) | too_fine(register)

    def tidy(again: tf.Tensor, register: Register, stack: Stack) -> tuple[Any, ...]:
        limbs, scale, bound = register
        sizes = tf.abs(register.value(tf.float64)) + tf.abs(tf.cast(increment, tf.float64))
        empty = tf.equal(bound, 0)
        register = Register(
            limbs,
            tf.where(empty, _fitting_scale(sizes, quanta, wide), scale),
            tf.minimum(bound, tf.reduce_max(tf.abs(limbs[0])) + fixed.ADDITIONS_PER_CARRY),
        )
        due = (need(register) > fixed.LIMIT / 32) | too_fine(register)
        due &= ~empty & (tf.abs(scale) * 256 <= _coarsest_scale(sizes, quanta))
        limbs, byte = fixed.push_byte(limbs, due)
        register = Register(
            limbs,
            tf.where(due, register.scale * 256, register.scale),
            tf.where(due, register.bound / 256 + 1, register.bound),
        )
        # The row at the position is free, so writing it without advancing does no harm.
        ring = write_row(stack.ring, stack.position, byte)
        stack = Stack(ring, stack.position + tf.cast(due, tf.float64))
        return due & pressed(register), register, stack

    fresh = tf.equal(register.bound, 0) & (largest > 0)
    wanted = pressed(register) | fresh | (carry if wide else False)
    # A loop and not a branch, because XLA updates a loop's buffers in place.
    _, register, stack = tf.while_loop(
        lambda again, *_: again, tidy, (wanted & tf.math.is_finite(need(register)), register, stack)
    )
    change = fixed.encode(increment, register.scale, wide)
    limbs = tuple(limb + part for limb, part in zip(register.limbs, change, strict=True))
    return Register(limbs, register.scale, need(register)), stack


def subtract(
    register: Register, increment: tf.Tensor, stack: Stack, position: tf.Tensor
) -> tuple[Register, Stack]:
    """Undoes the `add` that found the stack at `position`, all but its scale and bound."""
    change = fixed.encode(increment, register.scale, wide=len(register.limbs) > 1)
    limbs = tuple(limb - part for limb, part in zip(register.limbs, change, strict=True))

    def pop(top: tf.Tensor, limbs: fixed.Limbs) -> tuple[Any, ...]:
        return top - 1, fixed.pop_byte(limbs, tf.constant(True), read_row(stack.ring, top - 1))

    _, limbs = tf.while_loop(lambda top, _: top > position, pop, (stack.position, limbs))
    return register._replace(limbs=fixed.carry(limbs)), Stack(stack.ring, position)


def read_row(ring: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    # Slicing would make XLA compile again for each position.
    return tf.gather(ring, _row(ring, position))


def write_row(ring: tf.Tensor, position: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(ring, [[_row(ring, position)]], row[None])


def _row(ring: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    return tf.cast(position, tf.int64) % ring.shape[0]


def _fitting_scale(sizes: tf.Tensor, quanta: tuple[Any, Any], wide: bool) -> tf.Tensor:
    """A power of two that leaves the values 2**15 of headroom."""
    largest = tf.reduce_max(tf.where(tf.math.is_finite(sizes), sizes, _number(0)))
    scale = tf.maximum(largest * (2.0**-37 / _unit(wide)), quanta[0])
    scale = tf.minimum(scale, _coarsest_scale(sizes, quanta))
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(scale, tf.int64), -(2**52)), tf.float64)


def _coarsest_scale(sizes: tf.Tensor, quanta: tuple[Any, Any]) -> tf.Tensor:
    smallest = tf.reduce_min(tf.where(sizes > 0, sizes, _number(float("inf"))))
    return tf.maximum(smallest / 16, quanta[1])


def _unit(wide: bool) -> float:
    return fixed.LIMB if wide else 1.0


def _number(value: float) -> tf.Tensor:
    return tf.constant(value, tf.float64)
