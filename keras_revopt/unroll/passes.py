"""The forward and backward passes over a run: snapshots, leaves and chunks, for either engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_revopt.unroll.plan import Plan
from keras_revopt.unroll.program import Nest, Stack, Tensor, bytes_of, loop, specs_of, zeros_like
from keras_revopt.unroll.step import Adjoint, Constants, Step, floats

# Past this many bytes of state, the memory of a spare step matters more than compiling.
_COMPILING_MATTERS = 32 * 2**20


class Engine(Protocol):
    """A way to run a chunk of steps forwards, and to come back through it.

    Attributes:
        advance: `(state, constants, context, window, first, limit) -> (state, record, last)`. It
            stops where it likes, and says `limit` if the run is past saving.
        retreat: `(trail, record, adjoint, constants, context, window, first, last)
            -> (trail, adjoint)`.
        pack, unpack: `(record, context, first)`, to and from the form in which it is kept.
    """

    step: Step
    advance: Any
    retreat: Any

    @property
    def pack(self) -> Callable[..., Nest]: ...

    @property
    def unpack(self) -> Callable[..., Nest]: ...

    def start(self, weights: Tensor, constants: Constants, context: Any) -> Any:
        """The state before the first step."""

    def finish(self, state: Any, context: Any) -> tuple[Tensor, Tensor]:
        """The trained weights, and whether the engine stands by them."""

    def record_specs(self, state: Any) -> Nest:
        """Of a packed record."""

    def size(self, record: Nest) -> Tensor:
        """The bytes of a packed record."""

    def trail(self, state: Any) -> Any:
        """What `retreat` needs of the state."""

    def arrived(self, trail: Any, start: Callable[[], Any]) -> Tensor:
        """Whether going back led to the state that the leaf started from."""


class Job(NamedTuple):
    """The inputs of one run."""

    weights: Tensor
    constants: Constants
    window: Callable[[Tensor], Nest]  # the data, from a given step on
    watched: dict[int, Tensor]  # the data to differentiate


class Outcome(NamedTuple):
    weights: Tensor
    moving: dict[int, Tensor]
    diverged_at: Tensor
    bytes_kept: Tensor


@dataclass
class Passes:
    """One plan, carried out on one job."""

    engine: Engine
    plan: Plan
    job: Job
    context: Nest = ()

    def __post_init__(self) -> None:
        self._actions = self.plan.actions()
        self._turn = int(np.argmax(self._actions[:, 2]))  # the action that starts the way back
        self._kept: list | None = None

    def forward(self, keep: bool = True) -> tuple[Outcome, Tensor]:
        """Trains. Also returns whether the engine stands by the outcome."""
        engine, actions, steps = self.engine, tf.constant(self._actions), self.plan.steps
        start = self._start()
        self._snapshots = Stack(specs_of(start))
        self._records = Stack((tf.TensorSpec([], tf.int32), engine.record_specs(start)))
        if keep and tf.executing_eagerly() and bytes_of(start) < _COMPILING_MATTERS:
            self._prepare(start)
        del start
        size = tf.constant(0, tf.int64)
        if keep:
            _, snapshots = loop(
                lambda index, _: index < self._turn,
                lambda index, held: (index + 1, self._snapshot(held, actions[index])),
                [0, self._snapshots.empty()],
            )
            state, records, size = self._record(snapshots, actions[self._turn])
            self._kept = [engine.trail(state), records, snapshots]
            size += bytes_of(engine.trail(state)) + self._turn * bytes_of(state)
        else:
            state = self._advance(self._start(), tf.constant(0), tf.constant(steps))
        weights, sound = engine.finish(state, self.context)
        finite = tf.reduce_all(tf.math.is_finite(weights))
        return Outcome(weights, state.moving, state.health.diverged_at(finite, steps), size), sound

    def backward(self, weights: Tensor, moving: dict[int, Tensor]) -> tuple[Adjoint, Tensor]:
        """From the cotangents of the outcome to those of the job, and whether the way back held."""
        if not self._kept:
            self.forward()
        assert self._kept
        # Run eagerly, the pass uses up what was kept, so that memory is freed as it goes.
        kept = self._kept if tf.executing_eagerly() else list(self._kept)
        actions = tf.constant(self._actions)

        def act(index: Tensor, snapshots: list, adjoint: Adjoint, held: Tensor) -> tuple:
            def reverse() -> tuple:
                state, records, _ = self._record(snapshots, actions[index])
                leaf = [self.engine.trail(state), records, snapshots]
                del state
                return self._reverse(leaf, adjoint, actions[index])

            def snapshot() -> tuple:
                return self._snapshot(snapshots, actions[index]), adjoint, held

            return index + 1, *tf.cond(actions[index][2] > 0, reverse, snapshot)

        values: list = [
            self._turn + 1,
            *self._reverse(
                kept, seeded(self.engine.step, self.job, weights, moving), actions[self._turn]
            ),
        ]
        if self.plan.leaves > 1:
            values = loop(lambda i, _, __, held: held & (i < len(self._actions)), act, values)
        return values[2], values[3]

    def _prepare(self, start: Any) -> None:
        """Overlaps the compiling of each pass with the work that comes before it."""
        engine, job = self.engine, self.job
        if engine.retreat.traced:
            return
        zero, one = tf.constant(0), tf.constant(1)
        shared = (job.constants, self.context, job.window(zero), zero, one)
        engine.advance.prepare(start, *shared)
        record = zeros_like(engine.advance.concrete(start, *shared).structured_outputs[1])
        adjoint = seeded(engine.step, job, *zeros_like((job.weights, start.moving)))
        engine.retreat.prepare(engine.trail(start), record, adjoint, *shared)

    def _start(self) -> Any:
        return self.engine.start(self.job.weights, self.job.constants, self.context)

    def _latest(self, snapshots: list, step: Tensor) -> Any:
        if self.plan.leaves == 1:
            return self._start()
        return tf.cond(step > 0, lambda: self._snapshots.top(snapshots), self._start)

    def _chunk(self, state: Any, first: Tensor, limit: Tensor) -> tuple[Any, Nest, Tensor]:
        window = self.job.window(first)
        return self.engine.advance(state, self.job.constants, self.context, window, first, limit)

    def _advance(self, state: Any, first: Tensor, limit: Tensor) -> Any:
        def body(first: Tensor, state: Any) -> tuple:
            state, _, last = self._chunk(state, first, limit)
            return last, state

        return loop(lambda first, _: first < limit, body, [first, state])[1]

    def _snapshot(self, snapshots: list, action: Tensor) -> list:
        first, limit, _ = tf.unstack(action)
        state = self._advance(self._latest(snapshots, first), first, limit)
        return self._snapshots.push(snapshots, state)

    def _record(self, snapshots: list, action: Tensor) -> tuple[Any, list, Tensor]:
        first, limit, _ = tf.unstack(action)

        def body(first: Tensor, state: Any, records: list, size: Tensor) -> tuple:
            state, record, last = self._chunk(state, first, limit)
            record = self.engine.pack(record, self.context, first)
            records = self._records.push(records, (first, record))
            return last, state, records, size + self.engine.size(record)

        values = [
            first,
            self._latest(snapshots, first),
            self._records.empty(),
            tf.constant(0, tf.int64),
        ]
        _, state, records, size = loop(lambda first, *_: first < limit, body, values)
        return state, records, size

    def _reverse(
        self, leaf: list, adjoint: Adjoint, action: Tensor
    ) -> tuple[list, Adjoint, Tensor]:
        """Goes back through a leaf, given as `[trail, records, snapshots]`, which it empties."""
        engine, job = self.engine, self.job
        start, stop, _ = tf.unstack(action)

        def body(last: Tensor, trail: Any, records: list, adjoint: Adjoint) -> tuple:
            records, (first, record) = self._records.pop(records)
            record, window = engine.unpack(record, self.context, first), job.window(first)
            trail, adjoint = engine.retreat(
                trail, record, adjoint, job.constants, self.context, window, first, last
            )
            return first, trail, records, adjoint

        values = [stop, leaf.pop(0), leaf.pop(0), adjoint]
        snapshots = leaf.pop()
        _, trail, _, adjoint = loop(lambda last, *_: last > start, body, values)
        arrived = engine.arrived(trail, lambda: self._latest(snapshots, start))
        if self.plan.leaves > 1:
            snapshots = tf.cond(
                start > 0, lambda: self._snapshots.pop(snapshots)[0], lambda: snapshots
            )
        return snapshots, adjoint, arrived


def seeded(step: Step, job: Job, weights: Tensor, moving: dict[int, Tensor]) -> Adjoint:
    """The adjoint at the end of the run."""
    registers = dict.fromkeys(step.update.registers, tf.zeros_like(weights))
    return Adjoint(
        ({**registers, step.update.result: weights}, floats(moving)),
        zeros_like({name: job.constants.tables[name] for name in step.tuned}),
        zeros_like(job.constants.named),
        zeros_like(job.watched),
    )
