"""One training step: its gradient, its adjoint, and the loops that repeat them."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.rules import WEIGHT
from keras_revopt.unroll import derivatives, indices, vetting
from keras_revopt.unroll.batches import Batches
from keras_revopt.unroll.network import STEP
from keras_revopt.unroll.program import Nest, Program, Tensor, zeros_like
from keras_revopt.unroll.randomness import draw_as_plain_graphs_do
from keras_revopt.unroll.spot_check import check_second_derivatives
from keras_revopt.unroll.update import Tensors, Update

# A loss this many times the first, which stays there to the end, is a divergence.
_BLOW_UP = 1e6
_BLOW_UP_STEPS = 3


class Constants(NamedTuple):
    """What does not change during a run."""

    tables: dict[str, Tensor]  # [1 or steps, 1 or variables] for each hyperparameter
    named: dict[str, Nest]  # the hyperparameters of the user's losses
    others: list[Tensor]  # the starting values of `Network.others`


class Given(NamedTuple):
    """What one step reads, beside its state."""

    step: Tensor
    settings: dict[str, Tensor]
    named: dict[str, Nest]
    others: list[Tensor]
    batch: list[Tensor]

    def with_moving(self, moving: dict[int, Tensor]) -> "Given":
        return self._replace(others=[moving.get(i, start) for i, start in enumerate(self.others)])


class Health(NamedTuple):
    """Whether the run has diverged."""

    ceiling: Tensor
    since: Tensor  # the step from which the loss has been NaN or above the ceiling, or -1

    def after(self, loss: Tensor, step: Tensor) -> "Health":
        ceiling = tf.where(tf.equal(step, 0), _BLOW_UP * (tf.abs(loss) + 1), self.ceiling)
        since = tf.where(self.since < 0, step, self.since)
        return Health(ceiling, tf.where(tf.abs(loss) < ceiling, -1, since))

    def diverged_at(self, finite: Tensor, steps: int) -> Tensor:
        lasting = (self.since >= 0) & (self.since <= steps - _BLOW_UP_STEPS)
        since = tf.where(self.since < 0, steps - 1, self.since)
        return tf.where(lasting | ~finite, since, -1)


class Adjoint(NamedTuple):
    """The derivatives of the final loss: for the present state, and summed over later steps."""

    state: Nest
    tables: dict[str, Tensor]
    named: dict[str, Nest]
    data: dict[int, Tensor]


class Step:
    """The step of one model, optimizer and shape of data.

    Args:
        tuned: The tables to differentiate.
        watched: The positions of the data tensors to differentiate.

    Attributes:
        moving: The positions in `Network.others` of the variables that a step changes.
    """

    def __init__(
        self,
        update: Update,
        batches: Batches,
        steps: int,
        tuned: Collection[str],
        watched: Collection[int],
    ) -> None:
        self.update, self.network, self.batches, self.steps = update, update.network, batches, steps
        self.tuned, self.watched = tuned, watched
        # Loops inside a model are differentiated differently for XLA, the usual case.
        self.gradient = Program(self._gradient, jit_compile=True)
        self.moving: list[int] = []
        self.survey = vetting.Survey()
        self.mode = vetting.Mode.PLAIN

    def vet(self, weights: Tensor, given: Callable[[], Given], jit_compile: bool | str) -> None:
        """Traces the gradient, refuses what cannot be made right, and decides how to compile."""
        network = self.network
        while True:
            example = given()
            concrete = self.gradient.concrete(weights, example)
            independent = not (self.moving or network.couples_examples)
            devices = vetting.devices(network.model, shared=independent and jit_compile is not True)
            met_strangers = len(network.others) > len(example.others)
            if not met_strangers and len(devices) in (1, len(network.devices)):
                break
            network.devices, self.gradient = devices, Program(self._gradient, jit_compile=True)
        self.traced = concrete
        count = len(tf.nest.flatten((weights, example)))
        self.ranges = indices.ranges_of(
            network, concrete.outputs[0], concrete.inputs[:count][-len(example.batch) :]
        )
        self.survey = vetting.survey(network, concrete, (weights, example))
        if self.survey.unknown:
            check_second_derivatives(network, self.loss, weights, example, self.watched)
        compiles = functools.partial(
            vetting.compiles, self.gradient.function(weights, example), concrete
        )
        self.mode = self.survey.mode(jit_compile, devices, compiles)
        if self.mode is vetting.Mode.PLAIN:
            self.gradient = Program(self._gradient)

    def loss(self, weights: list[Tensor], given: Given) -> tuple[Tensor, dict[int, Tensor]]:
        batch = self.batches.layout.pack(given.batch)
        named = {**given.named, STEP: given.step}
        return self.network.training_loss(weights, given.others, batch, named)

    def _gradient(self, flat: Tensor, given: Given) -> tuple[Tensor, Tensors, dict[int, Tensor]]:
        weights = self.network.split(flat)
        loss, moving = self.loss(weights, given)
        if not self.network.model.jit_compile:
            draw_as_plain_graphs_do()
        self.moving = sorted(moving)
        with vetting.naming_the_layer(self.network):
            gradients = derivatives.training_gradients(loss, weights)
        return loss, self.update.inputs(gradients, given.settings, given.step), moving

    def pull_back(
        self,
        weights: Tensor,
        moving: dict[int, Tensor],
        given: Given,
        slots_before: Callable[[Tensors], Tensors],
        cotangent: Nest,
    ) -> Adjoint:
        """Takes the state's `cotangent` back through the step that started from `weights`.

        `slots_before` gets the gradient, so one evaluation serves both a reversal and the
        Hessian-vector product.
        """
        given = given.with_moving(moving)
        _, inputs, moved = self._gradient(weights, given)
        registers = {**slots_before(inputs), WEIGHT: weights}
        after = self.update.apply(registers, inputs, given.settings, given.step)
        sources = Adjoint(
            (registers, floats(moving)),
            {name: given.settings[name] for name in self.tuned},
            given.named,
            {index: given.batch[index] for index in self.watched},
        )
        with vetting.naming_the_layer(self.network):
            return derivatives.pull_back((after, floats(moved)), sources, cotangent)

    def given(self, constants: Constants, step: Tensor, batch: list[Tensor]) -> Given:
        settings = {name: row(table, step) for name, table in constants.tables.items()}
        return Given(step, settings, constants.named, constants.others, batch)

    def forward(
        self, core: Callable, state: Nest, constants: Constants, window: Nest, step: Tensor
    ) -> Nest:
        """`core(state, given)`."""
        return self.batches.use(
            window, step, lambda batch, _: core(state, self.given(constants, step, batch))
        )

    def backward(
        self,
        core: Callable,
        state: Nest,
        adjoint: Adjoint,
        constants: Constants,
        window: Nest,
        step: Tensor,
    ) -> tuple[Nest, Adjoint]:
        """`core(state, given, cotangent)`, with the step's derivatives added to the sums."""

        def back(batch: list[Tensor], rows: Tensor) -> tuple[Nest, Adjoint]:
            before, own = core(state, self.given(constants, step, batch), adjoint.state)
            tables = {
                name: total + own.tables[name]
                if total.shape[0] == 1
                else tf.tensor_scatter_nd_add(total, [[step]], own.tables[name][None])
                for name, total in adjoint.tables.items()
            }
            named = tf.nest.map_structure(tf.add, adjoint.named, own.named)
            data = {
                index: tf.tensor_scatter_nd_add(total, rows[:, None], own.data[index])
                for index, total in adjoint.data.items()
            }
            return before, Adjoint(own.state, tables, named, data)

        return self.batches.use(window, step, back)

    def chunk(self, function: Callable[..., Nest]) -> Program:
        """A loop over steps, compiled whole if that is the fast way."""
        return Program(function, jit_compile=self.mode is vetting.Mode.LOOP)

    def core(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """The body of such a loop, compiled by itself if that is the fast way."""
        if self.mode is not vetting.Mode.PLAIN and self.survey.has_loops:
            function = _without_constants(Program(function))
        return Program(function, jit_compile=self.mode is vetting.Mode.STEP)


def row(table: Tensor, step: Tensor) -> Tensor:
    # Not `table[step]`, for which XLA would compile once for each step.
    return table[0] if table.shape[0] == 1 else tf.gather(table, step)


def floats(moving: dict[int, Tensor]) -> dict[int, Tensor]:
    return {index: tensor for index, tensor in moving.items() if tensor.dtype.is_floating}


def _without_constants(program: Program) -> Callable[..., Nest]:
    """Runs `program` in a loop of one turn, which XLA removes.

    TensorFlow takes whatever feeds a recurrent layer's second derivative for a compile-time
    constant, and would compile again for each new value, unless it is a variable of a loop.
    """

    def core(*arguments: Any) -> Nest:
        outputs = zeros_like(program.concrete(*arguments).structured_outputs)
        return tf.while_loop(
            lambda turn, *_: turn < 1,
            lambda turn, values, _: (turn + 1, zeros_like(values), program(*values)),
            (0, arguments, outputs),
        )[2]

    return core
