"""Moves in fixed point, which undo bit for bit.

A register is an integer tensor and one scalar scale; its value is their product. `Scale` changes
only the scale, and `Add` adds a rounded integer, which subtraction takes back. Once the scale has
shrunk 256-fold, `push_byte` moves the integers' low byte out and the scale grows 256-fold.

The integers are held in float64. Past `LIMIT` they round instead of wrapping, and NaN stays NaN,
so an overflow costs the way back and never corrupts the way forwards. A wide register has two
limbs, `high * 2**44 + low`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_revopt.rules import Move, Scale, Values

Limbs = tuple[tf.Tensor, ...]

LIMIT = 2.0**52
LIMB = 2.0**44
# The low limb has room for this many additions between two calls of `carry`.
ADDITIONS_PER_CARRY = 256


def weight_quanta(weights: Sequence[tf.Tensor]) -> tf.Tensor:
    """For each weight tensor, a power of two 2**36 times finer than its likely size: `[count]`."""
    own = tf.stack([tf.cast(tf.reduce_max(tf.abs(w)), tf.float64) for w in weights])
    largest = tf.reduce_max(own)
    largest = tf.where(largest > 0, largest, tf.ones_like(largest))
    # A tensor that starts far smaller than the rest, or at zero, may well grow to their size.
    size = tf.where(own > 0, tf.clip_by_value(largest * 2.0**-6, own, own * 2.0**10), largest)
    two = tf.constant(2.0, tf.float64)
    return two ** (tf.math.ceil(tf.math.log(size) / tf.math.log(two)) - 36)


def encode(value: tf.Tensor, scale: tf.Tensor, wide: bool) -> Limbs:
    """The integers nearest to `value / scale`."""
    whole = tf.math.rint(tf.cast(value, tf.float64) * (1 / scale))
    if not wide:
        return (whole,)
    high = tf.math.rint(whole * (1 / LIMB))
    return high, whole - high * LIMB


def decode(limbs: Limbs, scale: tf.Tensor, dtype: Any) -> tf.Tensor:
    """The register's value. It does not depend on how the limbs share the integer."""
    whole = limbs[0] if len(limbs) == 1 else limbs[0] * LIMB + limbs[1]
    return tf.cast(whole * scale, dtype)


def carry(limbs: Limbs) -> Limbs:
    """The same integers in their one standard form, with the low limb small."""
    if len(limbs) == 1:
        return limbs
    excess, low = _divide(limbs[1], LIMB)
    return limbs[0] + excess, low


def fits(limbs: Limbs) -> tf.Tensor:
    """Whether the integers are finite and still exact: a boolean scalar."""
    return tf.reduce_all(tf.abs(limbs[0]) < LIMIT)


def push_byte(limbs: Limbs, due: tf.Tensor) -> tuple[Limbs, tf.Tensor]:
    """Where the scalar `due` holds, divides by 256. Also returns the remainders, as int8."""
    divisor = _divisor(due)
    limbs = carry(limbs)
    top, rest = _divide(limbs[0], divisor)
    if len(limbs) == 1:
        return (top,), tf.cast(rest, tf.int8)
    low, rest = _divide(rest * LIMB + limbs[1], divisor)
    return carry((top, low)), tf.cast(rest, tf.int8)


def pop_byte(limbs: Limbs, due: tf.Tensor, byte: tf.Tensor) -> Limbs:
    """Undoes `push_byte`. `byte` must be zero unless `due` holds."""
    *high, low = (limb * _divisor(due) for limb in carry(limbs))
    return carry((*high, low + tf.cast(byte, tf.float64)))


def apply(
    moves: Sequence[Move],
    registers: Mapping[str, Limbs],
    scales: Mapping[str, tf.Tensor],
    next_scales: Mapping[str, tf.Tensor],
    values: Values,
    dtype: Any,
    backwards: bool = False,
) -> tuple[dict[str, Limbs], dict[str, tf.Tensor]]:
    """Carries the moves out, or undoes them, and returns the registers and their scales.

    Args:
        moves: `Add` and `Scale` moves, in their forward order.
        registers: The integers of each register.
        scales: Their present scales, as float64 scalars.
        next_scales: The scale that each register takes when its `Scale` is passed. Going
            backwards this must be the very number that it had before, not a quotient.
        values: The gradient, the step and the hyperparameters.
        dtype: What formulas compute in.
        backwards: Undo the moves.
    """
    registers, scales = dict(registers), dict(scales)
    for move in reversed(moves) if backwards else moves:
        name = move.register
        if isinstance(move, Scale):
            scales[name] = next_scales[name]
            continue
        read = {n: decode(registers[n], scales[n], dtype) for n in move.reads if n in registers}
        change = encode(move({**values, **read}), scales[name], wide=len(registers[name]) > 1)
        registers[name] = tuple(
            limb - part if backwards else limb + part
            for limb, part in zip(registers[name], change, strict=True)
        )
    return registers, scales


def _divisor(due: tf.Tensor) -> tf.Tensor:
    return tf.cast(due, tf.float64) * 255 + 1


def _divide(whole: tf.Tensor, divisor: Any) -> tuple[tf.Tensor, tf.Tensor]:
    # To nearest, so that a decaying register reaches zero from either side.
    quotient = tf.floor(whole * (1 / divisor) + 0.5)
    return quotient, whole - quotient * divisor
