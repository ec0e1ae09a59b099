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
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic import adaptive, fixed, floating
from keras_revopt.arithmetic.adaptive import Demand, Members, Register, Stack, number
from keras_revopt.arithmetic.sparse import Inputs, moves_on
from keras_revopt.optimizers.book import Book, Head, Line
from keras_revopt.optimizers.sheets import Sheet, checksum, widened
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Add, Move, Rule, Scale, Slot, Values

# Rows of the stack beyond what the decays need: room for the values to grow by many powers of ten.
SPARE_ROWS = 14

Registers = dict[str, Register]
Layout = dict[str, tuple[tuple[int, ...], tf.DType]]


class Step(NamedTuple):
    """What a step is given: packed inputs, the step and hyperparameters, and who moves."""

    inputs: Inputs
    scalars: tf.Tensor
    members: Members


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
        """Takes one step, in place on the book's variables.

        The visible state `before` is either packed tensors, whose next values are returned, or
        the variables of a whole sheet's one member, which change in place.
        """
        program, traces = self._shared_forward, self._shared_forward.experimental_get_tracing_count
        earlier, after = traces(), program(book, before, step)
        if traces() > earlier:
            # A trace lists its first caller's variables, and fails for others once those are gone.
            program.get_concrete_function(book, before, step).set_variables([])
        return after

    def _forward(self, variables: Book, visible: Book, step: Step) -> Book:
        members, shape = step.members, step.inputs[GRADIENT].shape
        book = {name: tf.convert_to_tensor(variable) for name, variable in variables.items()}
        # XLA updates a buffer in place only while it keeps its shape.
        shaped = {name: tf.convert_to_tensor(tensor) for name, tensor in visible.items()}
        own_shape, dtype = shaped[WEIGHT].shape, shaped[WEIGHT].dtype
        head, before = self._read(book, members)[0], _reshaped(shaped, shape)
        log, line = book.pop("log"), Line(head.mark, head.position, number(0), head.scales).packed()
        if self.keep_weight:
            kept = adaptive.write_row(book.pop("kept"), head.count, before[WEIGHT])
            variables["kept"].assign(kept)

        def prepare(_: Any, book: Book, shaped: Book, line: tf.Tensor) -> tuple[Any, ...]:
            book, ahead, line = self._prepare(book, _reshaped(shaped, shape), step)
            return False, book, settled(book, ahead, shaped), line

        def settled(book: Book, bypassing: Book, usual: Book) -> Book:
            bypass = self._read(book, members)[0].bypassed > 0
            bypassing, usual = _reshaped(bypassing, own_shape), _reshaped(usual, own_shape)
            return {name: tf.where(bypass, bypassing[name], usual[name]) for name in usual}

        # A loop that runs once or never, because XLA would copy a branch's buffers.
        start = (self._unusual(book, before, step), book, shaped, line)
        _, book, shaped, line = tf.while_loop(lambda due, *_: due, prepare, start)

        before = _reshaped(shaped, shape)
        head, registers = self._read(book, members)
        precise, bypass = self._scalars(step, head), head.bypassed > 0
        moving, factors = members.moving & ~bypass, self._factors(precise)

        def carry_out(moves: Sequence[Move], known: Book) -> None:
            for move in moves:
                register = registers[move.register]
                if isinstance(move, Scale):
                    factor = tf.where(moving, factors[move.register], number(1))
                    registers[move.register] = register._replace(scales=register.scales * factor)
                else:
                    increment = self._increment(move, registers, known, precise, step)
                    increment = tf.where(bypass, tf.zeros_like(increment), increment)
                    registers[move.register] = register.plus(increment, members)

        def shown(values: Values) -> Book:
            values = {name: members.select(value, before[name]) for name, value in values.items()}
            return settled(book, shaped, values)

        moves, slots = moves_on(self.rule, step.inputs), [slot.name for slot in self.rule.slots]
        carry_out(moves[: len(self.rule.slot_moves)], {WEIGHT: before[WEIGHT]})
        after = shown({name: registers[name].value(members, dtype) for name in slots})
        # The visible slots are fewer bytes to read than their registers, and hold the same values.
        known = {**before, **_reshaped(after, shape)}
        if self.keep_weight:
            values = {**_cast(precise, dtype), **step.inputs, **known}
            weight = floating.apply(self.rule.weight_moves, values)[WEIGHT]
        else:
            carry_out(self.rule.weight_moves, known)
            weight = registers[WEIGHT].value(members, dtype)
        after = {**after, **shown({WEIGHT: weight})}

        line = Line.read(line, members.moving.shape[0])._replace(witness=self._witness(step))
        book["log"] = adaptive.write_row(log, head.count, line.packed())
        head = head._replace(
            count=head.count + 1,
            top_count=tf.maximum(head.top_count, head.count + 1),
            mark=checksum(after),
            since=tf.where(moving, tf.minimum(head.since, head.count), head.since),
        )
        for name, tensor in {**book, **self._stored(head, registers)}.items():
            variables[name].assign(tensor)
        if not isinstance(visible[WEIGHT], tf.Variable):
            return after
        for name, variable in visible.items():
            variable.assign(after[name])
        return {}

    def _unusual(self, book: Book, before: Book, step: Step) -> tf.Tensor:
        """Whether the step needs `_prepare`. It takes one pass over the visible state."""
        head, registers = self._read(book, step.members)
        precise = self._scalars(step, head)
        unusual, pressed = tf.equal(head.count, head.start) | (head.bypassed > 0), None
        for name, peak in self._look_ahead(before, precise, step)[1].items():
            slot = self.slots[name]
            scale = registers[name].finest(step.members) * tf.abs(self._factors(precise)[name])
            tight = ~(peak < tf.cast(scale * adaptive.capacity(slot.wide), peak.dtype))
            pressed = tight if pressed is None else pressed | tight
            unusual |= scale < _quanta(slot, precise)[0] / 256
            if slot.wide:  # `_prepare` also carries.
                adds = sum(isinstance(m, Add) and m.register == name for m in self.rule.moves)
                unusual |= tf.equal(head.count % (fixed.ADDITIONS_PER_CARRY // max(adds, 1)), 0)
        return unusual | tf.not_equal(checksum(before, pressed), head.mark)

    def _prepare(self, book: Book, before: Book, step: Step) -> tuple[Book, Book, tf.Tensor]:
        """Starts a new history, makes room, or bypasses.

        Returns the book, the visible state after a floating-point step, and the packed `Line`.
        """
        members, book = step.members, dict(book)
        head, registers = self._read(book, members)
        precise, mark = self._scalars(step, head), checksum(before)
        factors = {name: tf.abs(factor) for name, factor in self._factors(precise).items()}
        changed = tf.not_equal(mark, head.mark) | tf.equal(head.count, head.start)
        renew = changed | (head.bypassed > 0)
        ahead, peaks = self._look_ahead(before, precise, step)
        demands, pushes, fits = {}, {}, tf.constant(True)
        for name, slot in self.slots.items():
            register, factor, peak = registers[name], factors[name], peaks[name]
            held = tf.abs(tf.cast(before[name], peak.dtype)) * tf.cast(factor, peak.dtype)
            sizes = tf.where(peak < held, held, peak)
            demand = demands[name] = Demand.of(sizes, _quanta(slot, precise), slot.wide)
            pushes[name] = adaptive.bytes_to_push(register, members, demand.finest / factor)
            most = tf.reduce_max(pushes[name])
            harmless = adaptive.coarsened(register.finest(members), most) * factor < demand.coarsest
            roomy = tf.math.is_finite(demand.finest) & (tf.equal(most, 0) | harmless)
            fits &= tf.where(renew, demand.possible(), roomy)

        afresh = changed | (renew & fits)
        stack, scales = Stack(book["stack"], head.position), []
        for name, slot in self.slots.items():
            scale = demands[name].fresh_scale() / factors[name]
            old, new = registers[name], fixed.encode(before[name], scale, slot.wide)
            limbs = tuple(tf.where(afresh, *pair) for pair in zip(new, old.limbs, strict=True))
            scales.append(tf.where(afresh, scale, old.scales))
            book[f"{name}_origin"] = tf.where(afresh, before[name], book[f"{name}_origin"])
            counts = tf.where(fits & ~afresh, pushes[name], number(0))
            register = Register(limbs, scales[-1])
            registers[name], stack = adaptive.push(register, counts, stack, members)
        line = Line(mark, head.position, number(0), tf.stack(scales) if scales else head.scales)
        head = head._replace(
            start=tf.where(afresh, head.count, head.start),
            bypassed=tf.where(fits, number(0), tf.where(afresh, number(0), head.bypassed) + 1),
            position=stack.position,
            top_count=tf.where(afresh, head.count, head.top_count),
            top_position=tf.maximum(tf.where(afresh, number(0), head.top_position), stack.position),
            since=tf.where(afresh, number("inf"), head.since),
        )
        ahead = {name: members.select(ahead[name], old) for name, old in before.items()}
        return {**book, **self._stored(head, registers), "stack": stack.ring}, ahead, line.packed()

    def _look_ahead(self, before: Book, precise: Values, step: Step) -> tuple[Values, Values]:
        """The step in floating point, and how large each register gets, in the units of its end."""
        dtype, factors = before[WEIGHT].dtype, self._factors(precise)
        values, kind = {**_cast(precise, dtype), **step.inputs, **before}, widened(dtype)
        peaks = {name: tf.zeros(before[WEIGHT].shape, kind) for name in self.slots}
        for move in moves_on(self.rule, step.inputs):
            values, name = floating.apply([move], values), move.register
            if name in peaks and isinstance(move, Scale):
                peaks[name] *= tf.cast(tf.abs(factors[name]), kind)
            elif name in peaks:
                peaks[name] += step.members.select(tf.abs(tf.cast(values[name], kind)), 0)
        return values, peaks

    def _undo_weight(self, book: Book, visible: Book, step: Step) -> tuple[Book, tf.Tensor]:
        """The first half of an undo: what changes in the book, and the earlier weight."""
        head, registers = self._read(book, step.members)
        if self.keep_weight:
            return {}, adaptive.read_row(book["kept"], head.count - 1)
        head, registers = self._undo(book, head, registers, [WEIGHT], visible, step)
        earlier = self._visible(book, WEIGHT, registers, head.since < head.count - 1, step.members)
        earlier = step.members.select(earlier, visible[WEIGHT])
        return self._stored(head, registers, [WEIGHT]), earlier

    def _undo_slots(self, book: Book, visible: Book, step: Step) -> tuple[Book, Book, tf.Tensor]:
        """The second half, given the earlier weight: changes, slots, and whether all is true."""
        members, names = step.members, [slot.name for slot in self.rule.slots]
        head, registers = self._read(book, members)
        line = self._line(book, head, members)
        head, registers = self._undo(book, head, registers, names, {WEIGHT: visible[WEIGHT]}, step)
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
        return self._stored(head, registers, names), {n: visible[n] for n in names}, true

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
        known: Book,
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
                increment = self._increment(move, registers, known, precise, step)
                registers[name] = registers[name].plus(increment, members, sign=-1)
        stack = Stack(book["stack"], head.position)
        for name in reversed(names):
            limbs, stack = adaptive.pop(registers[name].limbs, pushes[name], stack, members)
            registers[name] = Register(limbs, earlier[name])
        return head._replace(position=stack.position), registers

    def _increment(
        self, move: Move, registers: Registers, known: Book, precise: Values, step: Step
    ) -> tf.Tensor:
        """What an `Add` adds. It reads the registers that are not `known` as visible tensors."""
        read = set(move.reads) & set(self.rule.registers)
        # Float64 keeps `1 - beta` accurate, and costs nothing where no root or quotient is taken.
        dtype = known[WEIGHT].dtype if read else tf.float64
        values = {**_cast({**precise, **step.inputs}, dtype), **known}
        values.update({n: registers[n].value(step.members, dtype) for n in read - known.keys()})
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


def _reshaped(tensors: Book, shape: Any) -> Book:
    return {name: tf.reshape(tensor, shape) for name, tensor in tensors.items()}


def _cast(values: Mapping[str, Any], dtype: Any) -> dict[str, Any]:
    return {name: tf.cast(value, dtype) for name, value in values.items()}


def _quanta(slot: Slot, scalars: Values) -> adaptive.Quanta:
    if slot.quantum is None:
        return number(adaptive.WEIGHT_QUANTA[0]), number(adaptive.WEIGHT_QUANTA[1])
    epsilon = scalars.get("epsilon", number(1e-7))
    quantum = tf.convert_to_tensor(slot.quantum(tf.maximum(epsilon, 1e-20)), tf.float64)
    # Finer where there is room, since gradients far below epsilon still move the weights.
    return quantum * 2.0**-24, quantum * 2.0**20
