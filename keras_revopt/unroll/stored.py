"""The adjoint that keeps every state of a stretch of steps, in floating point."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_revopt.rules import WEIGHT
from keras_revopt.unroll.program import Nest, Tensor, bytes_of
from keras_revopt.unroll.step import Adjoint, Constants, Given, Health, Step


class State(NamedTuple):
    registers: dict[str, Tensor]
    moving: dict[int, Tensor]
    health: Health


class Stored:
    """An `Engine` whose record of a chunk is the state before each of its `length` steps."""

    def __init__(self, step: Step, length: int) -> None:
        self.step, self.length = step, length
        self._step_forward = step.core(self._one_forward)
        self._step_back = step.core(self._one_back)
        self.advance, self.retreat = step.chunk(self._advance), step.chunk(self._retreat)

    def record_specs(self, state: State) -> Nest:
        return tf.nest.map_structure(
            lambda tensor: tf.TensorSpec([self.length, *tensor.shape], tensor.dtype), state[:2]
        )

    def size(self, record: Nest) -> Tensor:
        return tf.constant(bytes_of(record), tf.int64)

    def pack(self, record: Nest, context: Nest, first: Tensor) -> Nest:
        return record

    unpack = pack

    def trail(self, state: State) -> tuple:
        return ()

    def arrived(self, trail: tuple, start: Callable[[], State]) -> Tensor:
        return tf.constant(True)

    def start(self, weights: Tensor, constants: Constants, context: Nest) -> State:
        slots = dict.fromkeys(self.step.update.registers, tf.zeros_like(weights))
        moving = {index: constants.others[index] for index in self.step.moving}
        health = Health(tf.zeros([], weights.dtype), tf.constant(-1))
        return State({**slots, WEIGHT: weights}, moving, health)

    def finish(self, state: State, context: Nest) -> tuple[Tensor, Tensor]:
        return state.registers[self.step.update.result], tf.constant(True)

    def _advance(
        self,
        state: State,
        constants: Constants,
        context: Nest,
        window: Nest,
        first: Tensor,
        limit: Tensor,
    ) -> tuple[State, Nest, Tensor]:
        def body(step: Tensor, state: State, arrays: list) -> tuple:
            pairs = zip(arrays, tf.nest.flatten(state[:2]), strict=True)
            arrays = [array.write(step - first, tensor) for array, tensor in pairs]
            state = self.step.forward(self._step_forward, state, constants, window, step)
            return step + 1, state, arrays

        arrays = [
            tf.TensorArray(tensor.dtype, self.length, element_shape=tensor.shape)
            for tensor in tf.nest.flatten(state[:2])
        ]
        last = tf.minimum(first + self.length, limit)
        _, state, arrays = tf.while_loop(
            lambda step, *_: step < last, body, (first, state, arrays), parallel_iterations=1
        )
        record = tf.nest.pack_sequence_as(state[:2], [array.stack() for array in arrays])
        finite = tf.reduce_all(tf.math.is_finite(state.registers[WEIGHT]))
        since = tf.where(finite | (state.health.since >= 0), state.health.since, last - 1)
        state = state._replace(health=state.health._replace(since=since))
        return state, record, tf.where(finite, last, limit)

    def _retreat(
        self,
        trail: tuple,
        record: Nest,
        adjoint: Adjoint,
        constants: Constants,
        context: Nest,
        window: Nest,
        first: Tensor,
        last: Tensor,
    ) -> tuple[tuple, Adjoint]:
        def body(step: Tensor, adjoint: Adjoint) -> tuple:
            before = tf.nest.map_structure(lambda rows: tf.gather(rows, step - first), record)
            back = self.step.backward(self._step_back, before, adjoint, constants, window, step)
            return step - 1, back[1]

        _, adjoint = tf.while_loop(
            lambda step, _: step >= first, body, (last - 1, adjoint), parallel_iterations=1
        )
        return trail, adjoint

    def _one_forward(self, state: State, given: Given) -> State:
        given = given.with_moving(state.moving)
        loss, inputs, moving = self.step.gradient(state.registers[WEIGHT], given)
        registers = self.step.update.apply(state.registers, inputs, given.settings, given.step)
        return State(registers, moving, state.health.after(loss, given.step))

    def _one_back(self, before: Nest, given: Given, cotangent: Nest) -> tuple[tuple, Adjoint]:
        registers, moving = before
        weights = registers[WEIGHT]
        return (), self.step.pull_back(weights, moving, given, lambda _: registers, cotangent)
