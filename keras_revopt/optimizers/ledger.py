"""The compiled programs that move one sheet's exact history: a step forwards, and a step back.

A step first looks ahead in floating point. Nearly always the registers have room and nobody has
touched the visible state, and it just carries the moves out. Otherwise it starts a new history,
or pushes bytes, or, if no scale would do (a gradient that is not finite, say), *bypasses* the
registers: the visible state takes the floating-point step and the registers wait as they were.

Where the weight's move reads the gradient, no computation is sure to find the earlier weight, so
it has no register and its past values are kept instead.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic import adaptive, fixed, floating
from keras_revopt.arithmetic.adaptive import Demand, Members, Register, Stack, number
from keras_revopt.optimizers.book import Book, Head, Line
from keras_revopt.arithmetic.sparse import Inputs, moves_on
from keras_revopt.optimizers.sheets import Sheet, checksum, widened
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Move, Rule, Scale, Slot, Values

# Rows of the stack beyond what the decays need: room for the values to grow by many powers of ten.
SPARE_ROWS = 16

Registers = dict[str, Register]
Layout = dict[str, tuple[tuple[int, ...], tf.DType]]


class Step(NamedTuple):
    """What a step is given: packed inputs, the step and hyperparameters, and who moves."""

    inputs: Inputs
    scalars: tf.Tensor
    members: Members


class _Ready(NamedTuple):
    """The hidden state as a step's moves find it."""

    head: Head
    registers: Registers
    origins: dict[str, tf.Tensor]
    ring: tf.Tensor
    bypass: tf.Tensor


class Ledger:
    """The programs for one rule. They hold no state, so all sheets and optimizers share them.

    Args:
        rule: With its weight decay, if any.
        names: What the vector of scalars holds.
        keep_weight: Keep the weight's past values instead of undoing its moves.
    """

    def __init__(self, rule: Rule, names: Sequence[str], keep_weight: bool) -> None:
        self.rule, self.names, self.keep_weight = rule, names, keep_weight
        # The weight pushes last, because it must pop first.
        slots = [*rule.slots, *([] if keep_weight else [Slot(WEIGHT)])]
        self.slots = {slot.name: slot for slot in slots}
        # What changes in a book on the way back.
        self.moving = ["head", *(limb for name in self.slots for limb in self._limbs(name))]
        compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
        self._shared_forward = compiled(self._forward)
        self.undo_weight = compiled(self._undo_weight)
        self.undo_slots = compiled(self._undo_slots)

    def layout(self, sheet: Sheet, steps: int, scalars: Values) -> Layout:
        """The shape and dtype of each variable in a book that holds `steps` steps."""
        counts = len(self.slots), len(sheet.shapes)
        rows = math.ceil(self._bits(steps, scalars) / 8) + SPARE_ROWS if self.slots else 1
        layout: Layout = {
            "head": ((Head.size(*counts),), tf.float64),
            "log": ((steps, Line.size(*counts)), tf.float64),
            "stack": ((rows, *sheet.shape), tf.int8),
        }
        if self.keep_weight:
            layout["kept"] = ((steps, *sheet.shape), sheet.dtype)
        for name in self.slots:
            layout[f"{name}_origin"] = (sheet.shape, sheet.dtype)
            layout.update(dict.fromkeys(self._limbs(name), (sheet.shape, tf.float64)))
        return layout

    def _bits(self, steps: int, scalars: Values) -> float:
        """What `steps` steps push for each weight, early in training or late."""
        totals, sample = [], min(steps, 10**5)
        for first in (1, 10**7):
            at = {**scalars, STEP: tf.range(first, first + sample, dtype=tf.float64)}
            sizes = [np.broadcast_to(np.abs(f), sample) for f in self._factors(at).values()]
            totals.append(-np.log2(np.minimum(sizes, 1)).sum() * steps / sample)
        return max(totals)

    def forward(self, book: Book, before: Book, step: Step) -> Book:
        """Takes one step, in place on the book's variables, and returns the visible state."""
        program, traces = self._shared_forward, self._shared_forward.experimental_get_tracing_count
        earlier, after = traces(), program(book, before, step)
        if traces() > earlier:
            # A trace lists its first caller's variables, and fails for others once those are gone.
            program.get_concrete_function(book, before, step).set_variables([])
        return after

    def _forward(self, book: Book, before: Book, step: Step) -> Book:
        members, dtype = step.members, before[WEIGHT].dtype
        book, variables = tf.nest.map_structure(tf.convert_to_tensor, book), book
        head, registers = self._read(book, members)
        precise = self._scalars(step, head)
        values = {**_cast(precise, dtype), **step.inputs, **before}
        moves = moves_on(self.rule, step.inputs)

        origins = {name: book[f"{name}_origin"] for name in self.slots}
        ready = _Ready(head, registers, origins, book["stack"], tf.constant(False))
        ready = _rarely(
            self._unusual(ready, before, values, precise, members),
            lambda ready: self._prepare(ready, before, values, precise, members),
            ready,
        )
        prepared, registers, bypass = ready.head, dict(ready.registers), ready.bypass
        afresh = tf.equal(prepared.start, head.count)
        moving, factors = members.moving & ~bypass, self._factors(precise)
        for move in moves:
            name = move.register
            if name in registers and isinstance(move, Scale):
                factor = tf.where(moving, factors[name], number(1))
                registers[name] = registers[name]._replace(scales=registers[name].scales * factor)
            elif name in registers:
                increment = self._increment(move, registers, before[WEIGHT], precise, step)
                increment = tf.where(bypass, tf.zeros_like(increment), increment)
                registers[name] = registers[name].plus(increment, members)

        def settled(after: Values) -> Book:
            return {name: members.select(after[name], old) for name, old in before.items()}

        after = {**values, **{name: r.value(members, dtype) for name, r in registers.items()}}
        if self.keep_weight:
            variables["kept"].assign(adaptive.write_row(book["kept"], head.count, before[WEIGHT]))
            after = floating.apply(self.rule.weight_moves, after)
        after = _rarely(bypass, lambda _: settled(floating.apply(moves, values)), settled(after))

        line = Line(prepared.mark, head.position, self._witness(step), prepared.scales)
        count, position = head.count + 1, prepared.position
        head = prepared._replace(
            count=count,
            bypassed=tf.where(bypass, prepared.bypassed + 1, number(0)),
            top_count=tf.where(afresh, count, tf.maximum(head.top_count, count)),
            top_position=tf.where(afresh, position, tf.maximum(head.top_position, position)),
            mark=checksum(after),
            since=tf.where(moving, tf.minimum(prepared.since, head.count), prepared.since),
        )
        changed = {
            **self._stored(head, registers),
            **{f"{name}_origin": origin for name, origin in ready.origins.items()},
            "stack": ready.ring,
            "log": adaptive.write_row(book["log"], count - 1, line.packed()),
        }
        for name, tensor in changed.items():
            variables[name].assign(tensor)
        return after

    def _unusual(
        self, ready: _Ready, before: Book, values: Values, precise: Values, members: Members
    ) -> tf.Tensor:
        """Whether the step needs `_prepare`. It takes one pass over the visible state."""
        head, factors = ready.head, self._factors(precise)
        unusual = tf.equal(head.count, head.start) | (head.bypassed > 0)
        pressed = tf.constant(False)
        for name, peak in self._peaks(values, factors, members).items():
            slot = self.slots[name]
            scale = ready.registers[name].finest(members) * tf.abs(factors[name])
            pressed |= ~(peak < tf.cast(scale * adaptive.capacity(slot.wide), peak.dtype))
            unusual |= scale < _quanta(slot, precise)[0] / 256
            if slot.wide:  # `_prepare` also carries.
                period = fixed.ADDITIONS_PER_CARRY // len(self.rule.moves)
                unusual |= tf.equal(head.count % period, 0)
        return unusual | tf.not_equal(checksum(before, pressed), head.mark)

    def _prepare(
        self, ready: _Ready, before: Book, values: Values, precise: Values, members: Members
    ) -> _Ready:
        """Starts a new history, makes room, or chooses to bypass, as the step requires."""
        head, factors, mark = ready.head, self._factors(precise), checksum(before)
        changed = tf.not_equal(mark, head.mark) | tf.equal(head.count, head.start)
        renew = changed | (head.bypassed > 0)
        demands, pushes, fits = {}, {}, tf.constant(True)
        for name, peak in self._peaks(values, factors, members).items():
            slot, register, factor = self.slots[name], ready.registers[name], tf.abs(factors[name])
            held = tf.abs(tf.cast(before[name], peak.dtype)) * tf.cast(factor, peak.dtype)
            sizes = tf.where(peak < held, held, peak)
            demand = demands[name] = Demand.of(sizes, _quanta(slot, precise), slot.wide)
            pushes[name] = adaptive.bytes_to_push(register, members, demand.finest / factor)
            most = tf.reduce_max(pushes[name])
            harmless = register.finest(members) * factor * 256**most <= demand.coarsest
            fits &= tf.math.is_finite(demand.finest)
            fits &= tf.where(renew, demand.possible(), tf.equal(most, 0) | harmless)

        afresh = changed | (renew & fits)
        registers, origins, stack, scales = {}, {}, Stack(ready.ring, head.position), []
        for name, slot in self.slots.items():
            scale = demands[name].fresh_scale() / tf.abs(factors[name])
            old, new = ready.registers[name], fixed.encode(before[name], scale, slot.wide)
            limbs = tuple(tf.where(afresh, *pair) for pair in zip(new, old.limbs, strict=True))
            scales.append(tf.where(afresh, scale, old.scales))
            origins[name] = tf.where(afresh, before[name], ready.origins[name])
            counts = tf.where(fits & ~afresh, pushes[name], number(0))
            register = Register(limbs, scales[-1])
            registers[name], stack = adaptive.push(register, counts, stack, members)
        head = head._replace(
            start=tf.where(afresh, head.count, head.start),
            bypassed=tf.where(afresh, number(0), head.bypassed),
            position=stack.position,
            mark=mark,
            since=tf.where(afresh, number("inf"), head.since),
            scales=tf.stack(scales) if scales else head.scales,
        )
        return _Ready(head, registers, origins, stack.ring, ~fits)

    def _peaks(self, values: Values, factors: Values, members: Members) -> dict[str, tf.Tensor]:
        """How large each register's elements get in the coming step, in the units of its end."""
        kind = widened(values[WEIGHT].dtype)
        peaks = {name: tf.zeros(values[WEIGHT].shape, kind) for name in self.slots}
        for move in moves_on(self.rule, values):
            name = move.register
            if name not in peaks:
                continue
            values = floating.apply([move], values)
            if isinstance(move, Scale):
                peaks[name] *= tf.cast(tf.abs(factors[name]), kind)
            else:
                peaks[name] += members.select(tf.abs(tf.cast(values[name], kind)), 0)
        return peaks

    def _undo_weight(self, book: Book, weight: tf.Tensor, step: Step) -> tuple[Book, tf.Tensor]:
        """The first half of an undo: what changes in the book, and the earlier weight."""
        head, registers = self._read(book, step.members)
        if self.keep_weight:
            return {}, adaptive.read_row(book["kept"], head.count - 1)
        head, registers = self._undo(book, head, registers, [WEIGHT], weight, step)
        earlier = self._visible(book, WEIGHT, registers, head.since < head.count - 1, step.members)
        return self._stored(head, registers, [WEIGHT]), step.members.select(earlier, weight)

    def _undo_slots(self, book: Book, visible: Book, step: Step) -> tuple[Book, Book, tf.Tensor]:
        """The second half, given the earlier weight. Also returns whether the result is true."""
        members, names = step.members, [slot.name for slot in self.rule.slots]
        head, registers = self._read(book, members)
        line = self._line(book, head, members)
        head, registers = self._undo(book, head, registers, names, visible[WEIGHT], step)
        count = head.count - 1
        first, visible = tf.equal(head.since, count), dict(visible)
        for name in names:
            earlier = self._visible(book, name, registers, head.since < count, members)
            visible[name] = members.select(earlier, visible[name])

        def arrived() -> tf.Tensor:
            """A member's first state is stored as it was, so its mark proves nothing."""
            same = tf.constant(True)
            for name, register in registers.items():
                origin, scale = book[f"{name}_origin"], members.spread(register.scales)
                rounded = fixed.encode(origin, scale, self.slots[name].wide)
                rounded = fixed.decode(rounded, scale, origin.dtype)
                equal = tf.equal(register.value(members, origin.dtype), rounded)
                same &= tf.reduce_all(equal | ~members.spread(first))
            return same

        true = tf.equal(checksum(visible), line.mark) & tf.equal(self._witness(step), line.witness)
        true &= tf.cond(tf.reduce_any(first), arrived, lambda: tf.constant(True))
        since = tf.where(first, number("inf"), head.since)
        head = head._replace(count=count, mark=line.mark, since=since)
        return self._stored(head, registers, names), visible, true

    def undo_bypass(self, book: Book, visible: Book, members: Members) -> tuple[Book, Book]:
        """Undoes a step that bypassed the registers. They hold the state before the first such."""
        head, registers = self._read(book, members)
        visible, mark = dict(visible), self._line(book, head, members).mark
        head = head._replace(count=head.count - 1, bypassed=head.bypassed - 1, mark=mark)
        if self.keep_weight:
            visible[WEIGHT] = adaptive.read_row(book["kept"], head.count)
        for name in [] if head.bypassed else self.slots:
            visible[name] = self._visible(book, name, registers, head.since < head.count, members)
        return {"head": head.packed()}, visible

    def _undo(
        self,
        book: Book,
        head: Head,
        registers: Registers,
        names: Sequence[str],
        weight: tf.Tensor,
        step: Step,
    ) -> tuple[Head, Registers]:
        """Takes back the moves on the named registers, and then the bytes that they pushed."""
        members, precise = step.members, self._scalars(step, head)
        line, factors = self._line(book, head, members), self._factors(precise)
        earlier = dict(zip(self.slots, tf.unstack(line.scales), strict=True))
        pushes = {}
        for name in names:
            decayed = earlier[name] * tf.where(members.moving, factors[name], number(1))
            pushes[name] = adaptive.bytes_between(decayed, registers[name].scales)
        for move in reversed(moves_on(self.rule, step.inputs)):
            name = move.register
            if name in names and isinstance(move, Scale):
                scales = adaptive.coarsened(earlier[name], pushes[name])
                registers[name] = registers[name]._replace(scales=scales)
            elif name in names:
                increment = self._increment(move, registers, weight, precise, step)
                registers[name] = registers[name].plus(increment, members, sign=-1)
        stack = Stack(book["stack"], head.position)
        for name in reversed(names):
            limbs, stack = adaptive.pop(registers[name].limbs, pushes[name], stack, members)
            registers[name] = Register(limbs, earlier[name])
        return head._replace(position=stack.position), registers

    def _increment(
        self, move: Move, registers: Registers, weight: tf.Tensor, precise: Values, step: Step
    ) -> tf.Tensor:
        # Float64 keeps `1 - beta` accurate, and costs nothing where no root or quotient is taken.
        dtype = weight.dtype if set(move.reads) & set(self.rule.registers) else tf.float64
        values = _cast({**precise, **step.inputs}, dtype)
        for name in set(move.reads) & set(self.rule.registers):
            values[name] = weight if name == WEIGHT else registers[name].value(step.members, dtype)
        return step.members.select(tf.cast(move(values), dtype), 0)

    def _scalars(self, step: Step, head: Head) -> Values:
        # Inlined in a compiled training step they would be constants, which XLA folds and rounds.
        scalars = tf.where(head.count >= 0, step.scalars, number(0))
        return dict(zip(self.names, tf.unstack(scalars), strict=True))

    def _factors(self, precise: Values) -> dict[str, tf.Tensor]:
        scales = self.rule.scales
        factors = {n: scales[n].factor(precise) if n in scales else 1.0 for n in self.slots}
        return {name: adaptive.safe_factor(factor) for name, factor in factors.items()}

    def _witness(self, step: Step) -> tf.Tensor:
        return number(0) if self.rule.slots else checksum({GRADIENT: step.inputs[GRADIENT]})

    def _limbs(self, name: str) -> list[str]:
        return [f"{name}_high", f"{name}_low"] if self.slots[name].wide else [f"{name}_whole"]

    def _read(self, book: Book, members: Members) -> tuple[Head, Registers]:
        head = Head.read(book["head"], members.moving.shape[0])
        return head, {
            name: Register(tuple(book[limb] for limb in self._limbs(name)), head.scales[index])
            for index, name in enumerate(self.slots)
        }

    def _stored(self, head: Head, registers: Registers, only: Sequence[str] | None = None) -> Book:
        if registers:
            head = head._replace(scales=tf.stack([registers[name].scales for name in self.slots]))
        stored = {"head": head.packed()}
        for name in self.slots if only is None else only:
            stored.update(zip(self._limbs(name), registers[name].limbs, strict=True))
        return stored

    @staticmethod
    def _line(book: Book, head: Head, members: Members) -> Line:
        return Line.read(adaptive.read_row(book["log"], head.count - 1), members.moving.shape[0])

    @staticmethod
    def _visible(
        book: Book, name: str, registers: Registers, moved: tf.Tensor, members: Members
    ) -> tf.Tensor:
        """The rounded register where a member has `moved` in this history, else its origin."""
        origin = book[f"{name}_origin"]
        return tf.where(members.spread(moved), registers[name].value(members, origin.dtype), origin)


@functools.lru_cache(maxsize=64)
def ledger_of(
    slots: tuple[Slot, ...], moves: tuple[Move, ...], decayed: bool, names: tuple[str, ...]
) -> Ledger:
    """The shared ledger of a rule, so that a new optimizer need not compile again."""
    rule = Rule(slots, moves)
    return Ledger(rule.with_weight_decay() if decayed else rule, names, not rule.explicit)


def _rarely(due: tf.Tensor, change: Callable[[Any], Any], state: Any) -> Any:
    """`change(state) if due else state`, as a loop, whose buffers XLA updates in place."""
    loop = tf.while_loop(
        lambda due, _: due, lambda _, state: (tf.constant(False), change(state)), (due, state)
    )
    return loop[1]


def _cast(values: Mapping[str, Any], dtype: Any) -> dict[str, Any]:
    return {name: tf.cast(value, dtype) for name, value in values.items()}


def _quanta(slot: Slot, scalars: Values) -> adaptive.Quanta:
    if slot.quantum is None:
        return number(adaptive.WEIGHT_QUANTA[0]), number(adaptive.WEIGHT_QUANTA[1])
    epsilon = scalars.get("epsilon", number(1e-7))
    finest = tf.convert_to_tensor(slot.quantum(tf.maximum(epsilon, 1e-20)), tf.float64)
    return finest, finest * 2.0**20
