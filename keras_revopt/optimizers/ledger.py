"""The exact history of one weight tensor: what is stored, and the programs that move it.

Keras's own float variables (the weight and the slots) stay the visible state. Each has a hidden
fixed-point register that it is the rounding of. A checksum of the visible state, the *mark*, tells
on the way forwards that someone else changed it, and on the way back that the undo is true.

Where the weight's move reads the gradient, no computation is sure to find the earlier weight, so
it has no register and its past values are kept instead.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic import adaptive, fixed, floating
from keras_revopt.arithmetic.adaptive import Register, Stack, read_row, write_row
from keras_revopt.arithmetic.sparse import Inputs, moves_on
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Add, Move, Rule, Scale, Slot, Values

# Variables or tensors by name: "head", "log", "stack", "kept", "<register>_origin" and limbs.
Book = Mapping[str, Any]

# The head's first fields; each register's scale and bound follow.
COUNT, START, OVERFLOWED, TOP_COUNT, POSITION, TOP_POSITION, MARK = range(7)
_FIELDS = 7
# Rows of the stack beyond what the decays need: room for the values to grow by many powers of ten.
SPARE_ROWS = 16


class Ledger:
    """The programs for one rule. They hold no state, so all tensors and optimizers share them.

    Args:
        rule: With its weight decay, if any.
        names: What the vector of scalars holds.
        keep_weight: Keep the weight's past values instead of undoing its moves.
    """

    def __init__(self, rule: Rule, names: Sequence[str], keep_weight: bool) -> None:
        self.rule, self.names, self.keep_weight = rule, names, keep_weight
        slots = [*([] if keep_weight else [Slot(WEIGHT)]), *rule.slots]
        self.slots = {slot.name: slot for slot in slots}
        self.moves = [move for move in rule.moves if move.register in self.slots]
        # A log row: the mark, the gradient's checksum, the stack's position and the bounds before
        # the step, then each move's earlier scale, then each Add's earlier position.
        self._scales_at = 3 + len(self.slots)
        adds = [index for index, move in enumerate(self.moves) if isinstance(move, Add)]
        self._position_at = {i: self._scales_at + len(self.moves) + n for n, i in enumerate(adds)}
        compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
        self.forward = compiled(self._forward)
        self.undo_weight = compiled(self._undo_weight)
        self.undo_slots = compiled(self._undo_slots)

    def layout(self, variable: Any, steps: int, scalars: Values) -> dict[str, tuple[Any, Any]]:
        """The shape and dtype of each variable in a book that holds `steps` steps."""
        shape = tuple(variable.shape)
        width = self._scales_at + len(self.moves) + len(self._position_at)
        rows = math.ceil(self._bits(steps, scalars) / 8) + SPARE_ROWS if self.slots else 1
        layout = {
            "head": ((_FIELDS + 2 * len(self.slots),), tf.float64),
            "log": ((steps, width), tf.float64),
            "stack": ((rows, *shape), tf.int8),
        }
        if self.keep_weight:
            layout["kept"] = ((steps, *shape), tf.as_dtype(variable.dtype))
        for name in self.slots:
            layout[f"{name}_origin"] = (shape, tf.as_dtype(variable.dtype))
            layout.update(dict.fromkeys(self._limbs(name), (shape, tf.float64)))
        return layout

    def _bits(self, steps: int, scalars: Values) -> float:
        """What `steps` steps push for each weight, early in training or late."""
        totals = []
        for first in (1, 10**7):
            at = {**scalars, STEP: tf.range(first, first + steps, dtype=tf.float64)}
            factors = [move.factor(at) for move in self.moves if isinstance(move, Scale)]
            sizes = [np.broadcast_to(np.abs(factor), steps) for factor in factors]
            totals.append(-np.log2(np.clip(sizes, adaptive.SMALLEST_FACTOR, 1)).sum())
        return max(totals)

    @staticmethod
    def depth(book: Book) -> int:
        """How many steps the book can still undo."""
        head, log = np.asarray(book["head"]), np.asarray(book["log"])
        count = int(head[COUNT])
        oldest = int(max(head[START], head[TOP_COUNT] - len(log)))
        positions = log[np.arange(oldest, count) % len(log), 2]
        return int(np.sum(positions > head[TOP_POSITION] - book["stack"].shape[0]))

    def moving_part(self, book: Book) -> Book:
        """What changes on the way back."""
        names = ["head", *(limb for name in self.slots for limb in self._limbs(name))]
        return {name: book[name] for name in names}

    def _forward(self, book: Book, visible: Book, inputs: Inputs, scalars: tf.Tensor) -> None:
        """Takes one step, in place, on a book and on the visible variables."""
        before = {name: tf.convert_to_tensor(variable) for name, variable in visible.items()}
        dtype = before[WEIGHT].dtype
        precise, values = self._scalars(scalars, dtype)
        head = tf.unstack(book["head"])
        count = head[COUNT]
        quanta = {name: _quanta(slot, precise) for name, slot in self.slots.items()}

        def start_afresh(*_: Any) -> tuple[Any, ...]:
            registers = {
                name: adaptive.encode(before[name], quanta[name], slot.wide)
                for name, slot in self.slots.items()
            }
            mark = checksum({**before, **self._visible(registers, dtype)})
            return tf.constant(False), registers, {name: before[name] for name in self.slots}, mark

        mark = checksum(before)
        afresh = tf.not_equal(mark, head[MARK]) | tf.equal(count, head[START])
        origins = {name: tf.convert_to_tensor(book[f"{name}_origin"]) for name in self.slots}
        _, registers, origins, mark = tf.while_loop(
            lambda due, *_: due, start_afresh, (afresh, self._registers(book), origins, mark)
        )

        stack = Stack(tf.convert_to_tensor(book["stack"]), head[POSITION])
        row = [mark, self._witness(inputs), stack.position, *(registers[n].bound for n in quanta)]
        positions = []
        carry = tf.equal(count % (fixed.ADDITIONS_PER_CARRY // len(self.rule.moves)), 0)
        values = {**values, **inputs, WEIGHT: before[WEIGHT]}
        for move in moves_on(self.rule, inputs)[: len(self.moves)]:
            name = move.register
            row.append(registers[name].scale)
            if isinstance(move, Scale):
                registers[name] = adaptive.decay(registers[name], move.factor(precise))
                continue
            positions.append(stack.position)
            increment = self._increment(move, registers, values, dtype)
            registers[name], stack = adaptive.add(
                registers[name], increment, stack, quanta[name], carry
            )

        after = self._visible(registers, dtype)
        exact = [register.bound < fixed.LIMIT for register in registers.values()]
        if self.keep_weight:
            book["kept"].assign(write_row(book["kept"], count, before[WEIGHT]))
            after[WEIGHT] = floating.apply(self.rule.weight_moves, {**values, **after})[WEIGHT]
        start = tf.where(afresh, count, head[START])
        overflowed = ~tf.reduce_all([*exact, True])
        head[OVERFLOWED] = tf.cast(overflowed, tf.float64)
        head[START] = tf.where(overflowed, count + 1, start)
        head[COUNT], head[POSITION], head[MARK] = count + 1, stack.position, checksum(after)
        for top, now in ((TOP_COUNT, COUNT), (TOP_POSITION, POSITION)):
            head[top] = tf.where(afresh, head[now], tf.maximum(head[top], head[now]))

        changed = {
            **self._store(head, registers),
            **{f"{name}_origin": origin for name, origin in origins.items()},
            "stack": stack.ring,
            "log": write_row(book["log"], count, tf.stack([*row, *positions])),
        }
        for name, tensor in changed.items():
            book[name].assign(tensor)
        for name, tensor in after.items():
            visible[name].assign(tensor)

    def _undo_weight(
        self, book: Book, inputs: Inputs, scalars: tf.Tensor
    ) -> tuple[Book, tf.Tensor]:
        """The first half of an undo: the book's new moving part, and the earlier weight."""
        count = book["head"][COUNT] - 1
        if self.keep_weight:
            return self.moving_part(book), read_row(book["kept"], count)
        origin = book[f"{WEIGHT}_origin"]
        indices = range(len(self.rule.slot_moves), len(self.moves))
        head, registers = self._undo(book, indices, inputs, scalars, origin.dtype)
        first = tf.equal(count, head[START])
        weight = tf.where(first, origin, registers[WEIGHT].value(origin.dtype))
        return self._store(head, registers), weight

    def _undo_slots(
        self, book: Book, weight: tf.Tensor, inputs: Inputs, scalars: tf.Tensor
    ) -> tuple[Book, Book, tf.Tensor]:
        """The second half: the moving part, the visible state, and whether that state is true."""
        indices = range(len(self.rule.slot_moves))
        head, registers = self._undo(book, indices, inputs, scalars, weight.dtype, weight)
        head[COUNT] -= 1
        row = read_row(book["log"], head[COUNT])
        for index, name in enumerate(self.slots):
            registers[name] = registers[name]._replace(bound=row[3 + index])
        visible = {WEIGHT: weight, **self._visible(registers, weight.dtype)}
        true = tf.equal(checksum(visible), row[0]) & tf.equal(self._witness(inputs), row[1])
        # A history starts by rounding the visible state, so its first state is stored as it was.
        first = tf.equal(head[COUNT], head[START])
        for name in self.slots:
            visible[name] = tf.where(first, book[f"{name}_origin"], visible[name])
        head[MARK] = checksum(visible)
        return self._store(head, registers), visible, true

    def _undo(
        self,
        book: Book,
        indices: Sequence[int],
        inputs: Inputs,
        scalars: tf.Tensor,
        dtype: Any,
        weight: Any = None,
    ) -> tuple[list[tf.Tensor], dict[str, Register]]:
        head, registers = tf.unstack(book["head"]), self._registers(book)
        row = read_row(book["log"], head[COUNT] - 1)
        stack = Stack(book["stack"], head[POSITION])
        values = {**self._scalars(scalars, dtype)[1], **inputs, WEIGHT: weight}
        moves = moves_on(self.rule, inputs)
        for index in reversed(indices):
            name = moves[index].register
            if isinstance(moves[index], Add):
                increment = self._increment(moves[index], registers, values, dtype)
                registers[name], stack = adaptive.subtract(
                    registers[name], increment, stack, row[self._position_at[index]]
                )
            registers[name] = registers[name]._replace(scale=row[self._scales_at + index])
        head[POSITION] = stack.position
        return head, registers

    def _increment(
        self, move: Move, registers: Mapping[str, Register], values: Values, dtype: Any
    ) -> tf.Tensor:
        read = {name: registers[name].value(dtype) for name in move.reads if name in registers}
        return tf.cast(move({**values, **read}), dtype)

    def _witness(self, inputs: Inputs) -> tf.Tensor:
        """A wrong gradient shows in the slots. Without any, it needs a checksum of its own."""
        if self.keep_weight and not self.slots:
            return checksum({GRADIENT: inputs[GRADIENT]})
        return tf.zeros([], tf.float64)

    def _scalars(self, scalars: tf.Tensor, dtype: Any) -> tuple[Values, Values]:
        precise = dict(zip(self.names, tf.unstack(scalars), strict=True))
        return precise, {name: tf.cast(value, dtype) for name, value in precise.items()}

    def _limbs(self, name: str) -> list[str]:
        return [f"{name}_high", f"{name}_low"] if self.slots[name].wide else [f"{name}_whole"]

    def _registers(self, book: Book) -> dict[str, Register]:
        numbers = tf.unstack(book["head"])[_FIELDS:]
        return {
            name: Register(
                tuple(tf.convert_to_tensor(book[limb]) for limb in self._limbs(name)),
                *numbers[2 * index : 2 * index + 2],
            )
            for index, name in enumerate(self.slots)
        }

    def _store(self, head: Sequence[tf.Tensor], registers: Mapping[str, Register]) -> Book:
        numbers, stored = list(head[:_FIELDS]), {}
        for name in self.slots:
            numbers += [registers[name].scale, registers[name].bound]
            stored.update(zip(self._limbs(name), registers[name].limbs, strict=True))
        return {**stored, "head": tf.stack(numbers)}

    @staticmethod
    def _visible(registers: Mapping[str, Register], dtype: Any) -> dict[str, tf.Tensor]:
        return {name: register.value(dtype) for name, register in registers.items()}


@functools.lru_cache(maxsize=64)
def ledger_of(
    slots: tuple[Slot, ...], moves: tuple[Move, ...], decayed: bool, names: tuple[str, ...]
) -> Ledger:
    """The shared ledger of a rule, so that a new optimizer need not compile again."""
    rule = Rule(slots, moves)
    return Ledger(rule.with_weight_decay() if decayed else rule, names, not rule.explicit)


def checksum(tensors: Mapping[str, Any]) -> tf.Tensor:
    """32 bits that depend on every element and its place, as a float64 scalar."""
    mixed = None
    for name in sorted(tensors):
        flat = tf.reshape(tensors[name], [-1])
        if flat.dtype != tf.float64:
            flat = tf.cast(flat, tf.float32)
        # Zero has two signs, and devices differ on subnormal numbers.
        flat = tf.where(tf.abs(flat) < np.finfo(np.float32).tiny, tf.zeros_like(flat), flat)
        bits = tf.reshape(tf.bitcast(flat, tf.int32), [-1])
        mixed = bits + (tf.range(tf.size(bits)) * 0x2C1B3C6D if mixed is None else mixed)
        mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, 15)) * 0x297A2D39
    mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, 13))
    return tf.cast(tf.reduce_sum(mixed), tf.float64)


def _quanta(slot: Slot, scalars: Values) -> tuple[Any, Any]:
    if slot.quantum is None:
        return tuple(tf.constant(q, tf.float64) for q in adaptive.WEIGHT_QUANTA)
    epsilon = scalars.get("epsilon", tf.constant(1e-7, tf.float64))
    finest = tf.convert_to_tensor(slot.quantum(tf.maximum(epsilon, 1e-20)), tf.float64)
    return finest, finest * 2.0**20
