"""The adjoint that runs training backwards, bit for bit, in fixed point.

A register's scale is its *quantum* times a *gain*, the product of its factors so far. Whenever the
gain would fall below 1/256 the register gives up its low byte, and that byte is all that is kept.
Gains depend on the hyperparameters alone, so they are tabulated once for both passes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_revopt.arithmetic import fixed
from keras_revopt.arithmetic.sparse import moves_on
from keras_revopt.rules import STEP, WEIGHT, Add
from keras_revopt.unroll.program import Nest, Program, Tensor
from keras_revopt.unroll.step import Adjoint, Constants, Given, Health, Step
from keras_revopt.unroll.update import Tensors, Update

# The weights' quantum is this many bits below the largest initial weight.
_BITS = {tf.float32: 38, tf.float64: 70}
# A slot's quantum follows epsilon up to here.
_COARSEST = {tf.float32: 1e-4, tf.float64: 1e-7}
# One quantum serves all variables, so none may be more than this many bits smaller.
_SPREAD = 14
# A slot whose largest value has fewer bits than this has been rounded too coarsely.
_LEAST_BITS = 16


class Scales(NamedTuple):
    """Row `t` of a table holds before step `t`'s push. Each has one column, or one per variable."""

    quanta: dict[str, Tensor]
    gains: dict[str, Tensor]
    pushes: dict[str, Tensor]  # how many bytes have been given up
    tape: Tensor  # [steps + 1], their size in all
    largest: Tensor  # initial weight


class State(NamedTuple):
    registers: dict[str, fixed.Limbs]
    moving: dict[int, Tensor]
    strides: dict[int, Tensor]  # by how much a step moves each seed
    health: Health


def limbs_of(update: Update) -> dict[str, int]:
    wide = {slot.name for slot in update.rule.slots if slot.wide}
    precise = update.network.dtype == tf.float64
    return {name: 2 if precise or name in wide else 1 for name in update.rule.registers}


def tabulate(update: Update, weights: Tensor, tables: Tensors, steps: int) -> tuple[Scales, Tensor]:
    """The scales of a run, and whether fixed point suits it."""
    network = update.network
    sizes = tf.stack([tf.reduce_max(piece) for piece in tf.split(tf.abs(weights), network.sizes)])
    sizes = tf.cast(sizes, tf.float64)
    largest = tf.reduce_max(sizes)
    suits = tf.reduce_all((sizes == 0) | (sizes > largest * 2.0**-_SPREAD))
    largest += tf.cast(largest == 0, tf.float64)
    bits = _BITS[network.dtype]
    values = {name: tf.cast(table, tf.float64) for name, table in update.masked(tables).items()}
    values[STEP] = tf.range(1, steps + 1, dtype=tf.float64)[:, None]
    quanta = dict.fromkeys(update.rule.registers, largest * 2.0**-bits)
    for slot in update.rule.slots:
        if slot.quantum is not None:
            epsilon = tf.reduce_min(values.get("epsilon", tf.constant(1e-7, tf.float64)))
            finer = 1.0 if slot.wide else 2.0 ** (_BITS[tf.float32] - bits)
            quanta[slot.name] = slot.quantum(tf.minimum(epsilon, _COARSEST[network.dtype])) * finer
    gains, pushes, tape = {}, {}, tf.zeros([steps + 1], tf.int64)
    for name, move in update.rule.scales.items():
        factors = tf.ones([steps, 1], tf.float64) * move.factor(values)
        suits &= tf.reduce_all((factors > 1 / 256) & (factors <= 1))
        lost = -tf.math.log(tf.clip_by_value(factors, 1 / 255, 1)) / math.log(256)
        lost = tf.pad(tf.cumsum(lost), [[1, 0], [0, 0]])
        gains[name] = tf.exp((tf.floor(lost) - lost) * math.log(256))
        pushes[name] = tf.cast(lost, tf.int32)
        tape += tf.reduce_sum(tf.cast(lost, tf.int64) * _widths(update, pushes[name]), 1)
    return Scales(quanta, gains, pushes, tape, largest), suits


def _widths(update: Update, table: Tensor) -> list[int]:
    return update.network.sizes if table.shape[1] > 1 else [update.network.size]


class Reversible:
    """An `Engine` whose record of a chunk is the bytes given up just before it."""

    def __init__(self, step: Step) -> None:
        self.step, self.update, self.network = step, step.update, step.network
        self._limbs = limbs_of(step.update)
        additions = sum(isinstance(move, Add) for move in step.update.rule.moves)
        self.length = min(fixed.ADDITIONS_PER_CARRY // additions, step.batches.longest)
        self._step_forward = step.core(self._one_forward)
        self._step_back = step.core(self._one_back)
        self.pack, self.unpack = Program(self._pack), Program(self._unpack)
        self.advance, self.retreat = step.chunk(self._advance), step.chunk(self._retreat)

    def start(self, weights: Tensor, constants: Constants, scales: Scales) -> State:
        zeros = tf.zeros(weights.shape, tf.float64)
        registers = {name: (zeros,) * count for name, count in self._limbs.items()}
        wide = self._limbs[WEIGHT] > 1
        registers[WEIGHT] = fixed.carry(fixed.encode(weights, scales.quanta[WEIGHT], wide))
        moving = {index: constants.others[index] for index in self.step.moving}
        strides = {i: tf.zeros_like(seed) for i, seed in moving.items() if seed.dtype.is_integer}
        return State(
            registers, moving, strides, Health(tf.zeros([], weights.dtype), tf.constant(-1))
        )

    def finish(self, state: State, scales: Scales) -> tuple[Tensor, Tensor]:
        gain = {name: table[-1] for name, table in scales.gains.items()}
        weights = self._read(state.registers, self._spread(scales.quanta, gain), WEIGHT)
        size = tf.cast(tf.reduce_max(tf.abs(weights)), tf.float64)
        sound = _fits(state) & (size > scales.largest * 2.0**-_SPREAD)
        for slot in self.update.rule.slots:
            if slot.quantum is not None and not slot.wide:  # all gradients may be far below epsilon
                held = tf.reduce_max(
                    tf.abs(fixed.decode(state.registers[slot.name], 1.0, "float64"))
                )
                sound &= (held == 0) | (held > 2.0**_LEAST_BITS)
        return weights, sound

    def record_specs(self, state: State) -> Nest:
        return dict.fromkeys(self.update.rule.scales, tf.TensorSpec([None], tf.int8))

    def size(self, record: Nest) -> Tensor:
        return sum((tf.size(kept, tf.int64) for kept in record.values()), tf.constant(0, tf.int64))

    def trail(self, state: State) -> State:
        return state

    def arrived(self, trail: State, start: Callable[[], State]) -> Tensor:
        pairs = zip(*(tf.nest.flatten(s.registers) for s in (trail, start())), strict=True)
        return tf.reduce_all([tf.reduce_all(tf.equal(*pair)) for pair in pairs])

    def _pack(self, planes: Tensors, scales: Scales, first: Tensor) -> Nest:
        """Drops the bytes of the registers and variables that gave none up."""
        packed = {}
        for name, due in _due(scales, first).items():
            widths = _widths(self.update, scales.pushes[name])
            pieces = zip(tf.split(planes[name], widths), tf.unstack(due * widths), strict=True)
            packed[name] = tf.concat([piece[:length] for piece, length in pieces], 0)
        return packed

    def _unpack(self, record: Tensors, scales: Scales, first: Tensor) -> Nest:
        planes = {}
        for name, due in _due(scales, first).items():
            widths = _widths(self.update, scales.pushes[name])
            pieces = zip(tf.split(record[name], due * widths, num=len(widths)), widths, strict=True)
            padded = [tf.pad(piece, [[0, width - tf.size(piece)]]) for piece, width in pieces]
            planes[name] = tf.ensure_shape(tf.concat(padded, 0), [self.network.size])
        return planes

    def _advance(
        self,
        state: State,
        constants: Constants,
        scales: Scales,
        window: Nest,
        first: Tensor,
        limit: Tensor,
    ) -> tuple[State, Nest, Tensor]:
        registers, planes = dict(state.registers), {}
        for name, due in _due(scales, first).items():
            registers[name], planes[name] = fixed.push_byte(registers[name], self._where(due))

        def body(step: Tensor, state: State) -> tuple:
            def core(state: State, given: Given) -> State:
                return self._step_forward(state, given, scales.quanta, *_gains(scales, step))

            return step + 1, self.step.forward(core, state, constants, window, step)

        # The chunk ends where the next byte is due.
        ahead = tf.gather(scales.tape, tf.minimum(first + 1 + tf.range(self.length), limit))
        last = tf.minimum(first + tf.reduce_sum(tf.cast(ahead == ahead[0], tf.int32)), limit)
        state = state._replace(registers=registers)
        _, state = tf.while_loop(
            lambda step, _: step < last, body, (first, state), parallel_iterations=1
        )
        state = _carried(state)
        return state, planes, tf.where(_fits(state), last, limit)

    def _retreat(
        self,
        state: State,
        planes: Nest,
        adjoint: Adjoint,
        constants: Constants,
        scales: Scales,
        window: Nest,
        first: Tensor,
        last: Tensor,
    ) -> tuple[State, Adjoint]:
        def body(step: Tensor, state: State, adjoint: Adjoint) -> tuple:
            def core(state: State, given: Given, cotangent: Nest) -> tuple[State, Adjoint]:
                return self._step_back(
                    state, given, cotangent, scales.quanta, *_gains(scales, step)
                )

            return step - 1, *self.step.backward(core, state, adjoint, constants, window, step)

        _, state, adjoint = tf.while_loop(
            lambda step, *_: step >= first, body, (last - 1, state, adjoint), parallel_iterations=1
        )
        registers = dict(state.registers)
        for name, due in _due(scales, first).items():
            registers[name] = fixed.pop_byte(registers[name], self._where(due), planes[name])
        return _carried(state._replace(registers=registers)), adjoint

    def _one_forward(
        self, state: State, given: Given, quanta: Tensors, before: Tensors, after: Tensors
    ) -> State:
        before, after = self._spread(quanta, before), self._spread(quanta, after)
        given = given.with_moving(state.moving)
        loss, inputs, moving = self.step.gradient(
            self._read(state.registers, before, WEIGHT), given
        )
        values = {**self.update.values(given.settings, given.step), **inputs}
        moves = moves_on(self.update.rule, inputs)
        registers, _ = fixed.apply(
            moves, state.registers, before, after, values, self.network.dtype
        )
        strides = {index: moving[index] - state.moving[index] for index in state.strides}
        return State(registers, moving, strides, state.health.after(loss, given.step))

    def _one_back(
        self,
        state: State,
        given: Given,
        cotangent: Nest,
        quanta: Tensors,
        before: Tensors,
        after: Tensors,
    ) -> tuple[State, Adjoint]:
        rule, dtype = self.update.rule, self.network.dtype
        before, after = self._spread(quanta, before), self._spread(quanta, after)
        values = self.update.values(given.settings, given.step)
        registers, scales = fixed.apply(
            rule.weight_moves, state.registers, after, before, values, dtype, backwards=True
        )

        def slots_before(inputs: Tensors) -> Tensors:
            moves, read = moves_on(rule, inputs)[: len(rule.slot_moves)], {**values, **inputs}
            undone, _ = fixed.apply(moves, registers, scales, before, read, dtype, backwards=True)
            registers.update(undone)
            return {slot.name: self._read(registers, before, slot.name) for slot in rule.slots}

        # Moving statistics stay as they are: neither the gradient nor their own adjoint reads them.
        seeds = {index: state.moving[index] - stride for index, stride in state.strides.items()}
        moving = {**state.moving, **seeds}
        weights = self._read(registers, before, WEIGHT)
        adjoint = self.step.pull_back(weights, moving, given, slots_before, cotangent)
        return state._replace(registers=registers, moving=moving), adjoint

    def _spread(self, quanta: Tensors, gains: Tensors) -> dict[str, Tensor]:
        scaled = {name: self.network.spread(quanta[name] * gain) for name, gain in gains.items()}
        return {**quanta, **scaled}

    def _where(self, due: Tensor) -> Tensor:
        return self.network.spread(due > 0)

    def _read(self, registers: dict[str, fixed.Limbs], scales: Tensors, name: str) -> Tensor:
        return fixed.decode(registers[name], scales[name], self.network.dtype)


def _due(scales: Scales, step: Tensor) -> dict[str, Tensor]:
    """1 for each column that gives up a byte just before `step`, else 0."""
    return {n: tf.gather(t, step + 1) - tf.gather(t, step) for n, t in scales.pushes.items()}


def _gains(scales: Scales, step: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The gains before and after the step's `Scale` moves, with its push made."""
    before = {
        name: tf.gather(scales.gains[name], step) * tf.cast(255 * due + 1, tf.float64)
        for name, due in _due(scales, step).items()
    }
    return before, {name: tf.gather(table, step + 1) for name, table in scales.gains.items()}


def _carried(state: State) -> State:
    return state._replace(registers={n: fixed.carry(r) for n, r in state.registers.items()})


def _fits(state: State) -> Tensor:
    return tf.reduce_all([fixed.fits(limbs) for limbs in state.registers.values()])
