"""Undoing calls of `apply`, all or nothing.

The gradients of a step are had by running it again through Keras's own `apply` (unscaling,
accumulating, clipping, summing over devices) with the optimizer *replaying*: it then hands them
over instead of updating anything.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic.sparse import Inputs
from keras_revopt.optimizers import exact
from keras_revopt.optimizers.approximate import ADVICE, Approximate, State
from keras_revopt.optimizers.errors import IrreversibleError, WrongGradientError
from keras_revopt.rules import Overwrite


class WayBack:
    """What an optimizer remembers between undos. None of it is saved."""

    def __init__(self) -> None:
        self.replaying = False
        self.caught: dict[int, dict[str, tf.Variable]] = {}
        self.catches = 0
        self.functions: dict[Any, Any] = {}
        # The estimated errors that floating-point undos left, by the count of applies reached.
        self.gaps: dict[int, State] = {}

    def catch(self, index: int, inputs: Inputs) -> None:
        """Hands a replayed gradient over. Variables carry it out of any branch or replica."""
        self.catches += 1
        caught = self.caught.setdefault(index, {})
        for name, tensor in inputs.items():
            if name not in caught:
                with tf.init_scope():
                    zeros = tf.zeros(tensor.shape, tensor.dtype)
                    caught[name] = tf.Variable(zeros, trainable=False)
            caught[name].assign(tensor)


class Undo:
    """One journey back. Use `journey`, which makes it all or nothing."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.applies = self._taken = int(optimizer._iterations.numpy())
        self.cycle = optimizer.gradient_accumulation_steps or 1
        self._rows = optimizer._kept.journal.rows.numpy()
        self._accumulators = [a.value for a in getattr(optimizer, "_accumulated_gradients", [])]
        self._pending = [tf.convert_to_tensor(a) for a in self._accumulators]
        self._rate: float | None = None
        self.engine = exact.Exact(optimizer) if optimizer.history else Approximate(optimizer)
        self._inherit_error()

    def _inherit_error(self) -> None:
        """If an earlier undo ended here, its error is in this state, even if training went on."""
        gaps = self.optimizer._way_back.gaps.get(self.applies)
        if gaps and isinstance(self.engine, Approximate):
            self.engine.widen(gaps)

    @property
    def group(self) -> int:
        """How many applies the next undo takes: all since the accumulators were empty."""
        return self.applies % self.cycle or self.cycle

    def undo_group(self, ways: Sequence[Callable[[], None]]) -> int:
        """Undoes `group` applies. Each of `ways` repeats them. Returns the first that fits."""
        if not self.applies:
            raise IrreversibleError("There is no step to undo: the optimizer has taken none.")
        start, failure = self.engine.state, None
        for number, way in enumerate(ways):
            try:
                self._undo_group(way)
            except IrreversibleError as error:
                self.engine.state = start
                failure = failure or error
                if not isinstance(error, WrongGradientError):
                    break
            else:
                self.applies -= self.group
                self._inherit_error()
                return number
        raise failure or WrongGradientError()

    def reaches_update(self, way: Callable[[], None]) -> bool:
        """Whether `way`, run at the present weights, gets as far as this optimizer."""
        self.engine.show_weights()
        self._run(way, self.applies)
        return int(self.optimizer._iterations.numpy()) > self.applies

    def _undo_group(self, way: Callable[[], None]) -> None:
        optimizer, engine = self.optimizer, self.engine
        first = self.applies - self.group
        update = first // self.cycle
        frequency = optimizer.use_ema and optimizer.ema_overwrite_frequency
        if frequency and update and (update + 1) % frequency == 0:
            raise IrreversibleError(
                f"Step {update + 1} cannot be undone: ema_overwrite_frequency={frequency} replaced "
                "its weights with their moving average."
            )

        def undo_averages(count: int) -> None:
            for _ in range(count if optimizer.use_ema else 0):
                engine.undo_average(optimizer.ema_momentum if update else 0.0)

        if self.applies % self.cycle:
            engine.show_weights()
            self._run(way, first)
            for accumulator, pending in zip(self._accumulators, self._pending, strict=True):
                gap = tf.reduce_max(tf.abs(accumulator - pending))
                if not gap <= 1e-3 * max(tf.reduce_max(tf.abs(p)) for p in self._pending):
                    raise WrongGradientError
            undo_averages(self.group)
            return

        entry = optimizer._kept.journal.read(self._rows, update)
        if entry is None:
            held = f"history={optimizer.history}" if optimizer.history else "the optimizer"
            raise IrreversibleError(
                f"Step {update + 1} cannot be undone: {held} holds the last {len(self._rows)} "
                f"steps at most, and none from a file that another optimizer wrote.{ADVICE}"
            )
        self._check_variables(entry.moved)

        def replay() -> Mapping[int, Inputs]:
            self._set_rate(entry.scalars["learning_rate"])
            self._run(way, first)
            if int(optimizer._iterations.numpy()) != self.applies:
                raise WrongGradientError
            caught = optimizer._way_back.caught.items()
            return {key: {name: v.value() for name, v in named.items()} for key, named in caught}

        undo_averages(1)
        engine.undo_update(entry, replay)
        undo_averages(self.group - 1)

    def _check_variables(self, moved: Sequence[int]) -> None:
        for variable in map(self.optimizer._weights, moved):
            if variable.constraint is not None:
                raise IrreversibleError(
                    f"This step cannot be undone: the constraint on {_name(variable)} maps many "
                    "weights to one, so the earlier ones are lost."
                )

    def _run(self, way: Callable[[], None], applies: int) -> None:
        self._set_counters(applies)
        way()

    def _set_counters(self, applies: int) -> None:
        self.optimizer._iterations.value.assign(applies)
        for accumulator in self._accumulators:
            accumulator.assign(tf.zeros_like(accumulator))

    def _set_rate(self, rate: float) -> None:
        if rate != self._rate and isinstance(self.optimizer._learning_rate, keras.Variable):
            self.optimizer._learning_rate.assign(np.float64(rate))
            self._rate = rate

    def commit(self) -> None:
        for variable, value in self.engine.results():
            variable.assign(value)
        self._set_counters(self.applies)
        if self.applies == self._taken:  # Only steps that loss scaling skipped were undone.
            for accumulator, pending in zip(self._accumulators, self._pending, strict=True):
                accumulator.assign(pending)
        if isinstance(self.engine, Approximate):
            way_back = self.optimizer._way_back
            earlier = [(at, gaps) for at, gaps in way_back.gaps.items() if at < self.applies]
            way_back.gaps = dict([*earlier[-2:], (self.applies, self.engine.gaps())])


@contextmanager
def journey(optimizer: Any, others: Sequence[Any] = ()) -> Iterator[Undo]:
    """Yields an `Undo` to commit. On any exception, all is as it was, `others` included."""
    _check_possible(optimizer)
    undo = Undo(optimizer)
    touched = [*(variable for variable, _ in undo.engine.results()), *optimizer.variables, *others]
    saved = [tf.convert_to_tensor(variable) for variable in touched]
    optimizer._way_back.replaying = True
    try:
        yield undo
    except BaseException:
        for variable, value in zip(touched, saved, strict=True):
            variable.assign(value)
        raise
    finally:
        optimizer._way_back.replaying = False


def inverse(optimizer: Any, gradient_fn: Any, variables: Sequence[Any] | None) -> None:
    """See `RuleOptimizer.inverse`."""
    functions = list(gradient_fn) if isinstance(gradient_fn, list | tuple) else [gradient_fn]
    if not functions or not all(map(callable, functions)):
        raise TypeError(
            "Argument `gradient_fn` must be a function that returns the gradients, since they are "
            f"needed at the earlier weights. Received: a {type(gradient_fn).__name__}."
        )
    with journey(optimizer) as undo:
        variables = list(optimizer._trainable_variables if variables is None else variables)
        optimizer._check_variables_are_known(variables)
        if len(functions) != undo.group:
            raise IrreversibleError(
                f"The accumulators have summed {undo.group} gradients, which are undone together. "
                f"Received: {len(functions)}. Pass a list with a function for each, in order."
            )

        def apply(gradients: Any) -> None:
            optimizer._distribution_strategy.run(
                lambda gradients: optimizer.apply(gradients, variables), args=(gradients,)
            )

        def way(apply: Callable[[Any], None]) -> None:
            for function in functions:
                apply(_checked(function(), variables))

        # Clipping and unscaling round differently in a graph, and training may have used one.
        appliers = [apply]
        plain = ("clipnorm", "global_clipnorm", "loss_scale_factor", "gradient_accumulation_steps")
        if optimizer.history and any(getattr(optimizer, name) for name in plain):
            key = tuple(map(optimizer._var_key, variables))
            appliers += optimizer._way_back.functions.setdefault(
                key, [tf.function(apply, jit_compile=jit, autograph=False) for jit in (False, True)]
            )[: 1 if optimizer._distribution_strategy.num_replicas_in_sync > 1 else 2]
        undo.undo_group([functools.partial(way, applier) for applier in appliers])
        undo.commit()


def undoable_steps(optimizer: Any) -> int:
    if not optimizer._kept.accounts:
        return 0
    journal = optimizer._kept.journal
    entries = functools.partial(journal.read, journal.rows.numpy())
    return exact.undoable_steps(optimizer, entries, optimizer._updates())


def why_no_inverse(optimizer: Any) -> str:
    if getattr(optimizer, "amsgrad", False):
        return "AMSGrad keeps a running maximum, which forgets the value that it replaces."
    lost = [move.register for move in optimizer.rule.moves if isinstance(move, Overwrite)]
    return f"The rule overwrites {lost}, which forgets their earlier values."


def _check_possible(optimizer: Any) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "Undoing must run eagerly, since it may refuse. Call it outside `tf.function`; the "
            "gradient function itself may be compiled."
        )
    if not optimizer.rule.invertible:
        raise IrreversibleError(f"No step can be undone. {why_no_inverse(optimizer)}")
    if not optimizer.built:
        raise IrreversibleError(
            "There is no step to undo: the optimizer has taken none. To load its steps from a "
            "weights file or checkpoint, call `optimizer.build(model.trainable_variables)` first."
        )
    if not (optimizer._iterations.numpy() or optimizer._kept.scaler):
        raise IrreversibleError("There is no step to undo: the optimizer has taken none.")
    weights = optimizer._trainable_variables
    for weight in filter(optimizer._overwrite_variable_with_gradient, weights):
        raise IrreversibleError(
            f"No step can be undone: {_name(weight)} is overwritten by its gradient, as in float8 "
            "training, so its earlier value is lost."
        )
    if optimizer.use_ema and optimizer.ema_momentum and optimizer._updates() > 1:
        averages = optimizer._model_variables_moving_average
        same = all(np.array_equal(w, a) for w, a in zip(weights, averages, strict=True))
        if same:
            raise IrreversibleError(
                "This step cannot be undone: its weights were overwritten with their moving "
                "average (EMA), as `fit` does when it ends. Go back earlier, in a callback."
            )


def _checked(gradients: Any, variables: Sequence[Any]) -> list[Any]:
    if not isinstance(gradients, list | tuple) or len(gradients) != len(variables):
        got = len(gradients) if isinstance(gradients, list | tuple) else type(gradients).__name__
        raise ValueError(
            f"`gradient_fn` must return a list of {len(variables)} gradients, one for each "
            f"variable. Received: {got}."
        )
    return list(gradients)


def _name(variable: Any) -> str:
    return repr(getattr(variable, "path", variable.name))
