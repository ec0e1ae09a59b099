"""From a caller's arrays and dictionaries to a `Run`, and the programs kept between calls."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from keras_revopt.unroll import arguments, hyperparameters, indices, run, vetting
from keras_revopt.unroll.batches import PARTS, Batches, Rows, as_arrays
from keras_revopt.unroll.evaluation import Evaluator, Sources
from keras_revopt.unroll.hyperparameters import as_float, as_floats
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.passes import Job
from keras_revopt.unroll.program import Nest, Tensor, specs_of
from keras_revopt.unroll.recording import Recording
from keras_revopt.unroll.results import TrainedState
from keras_revopt.unroll.step import Constants, Step, floats
from keras_revopt.unroll.update import CLIPS, Update, optimizer_of

logger = logging.getLogger(__name__)
_own_tape = ContextVar("own_tape", default=False)


class Unrolling:
    """A trainer's work, for the model as it is now compiled and frozen."""

    def __init__(self, model: keras.Model, options: arguments.Options) -> None:
        arguments.check_model(model)
        self.options, self.network = options, Network(model, options.loss, options.penalty)
        self._made_for = self._parts()
        self._evaluator = Evaluator(self.network, options.batch_size)
        self._runners: dict[str, run.Runner] = {}
        # Floats in the data keep their precision if either the model or the loss has use for it.
        self._data_dtype = tf.float64 if keras.config.floatx() == "float64" else self.network.dtype
        self._check_plan(Update(self.network, ()))

    def is_stale(self) -> bool:
        now, then = (
            [part if isinstance(part, float | int) else id(part) for part in parts]
            for parts in (self._parts(), self._made_for)
        )
        return now != then

    def _parts(self) -> list[Any]:
        """What a trace takes as fixed, such as a dropout rate or a `Normalization`'s mean."""
        model = self.network.model
        arguments.check_model(model)
        optimizer = optimizer_of(model)
        switches = [bool(getattr(optimizer, name, 0)) for name in ("weight_decay", *CLIPS)]
        constants = [
            value
            for layer in model._flatten_layers()
            for value in vars(layer).values()
            if isinstance(value, float | tf.__internal__.EagerTensor)
        ]
        switches.append(getattr(optimizer, "momentum", 0) != 0)
        return [optimizer, model._compile_loss, *model.trainable_variables, *switches, *constants]

    def _check_plan(self, update: Update) -> None:
        options = self.options
        # A momentum may yet be given.
        with_momentum = Update(self.network, ["momentum"])
        run.check_reversible(options.strategy, with_momentum.why_not_reversible())
        if options.steps and options.memory_budget:
            exact = options.strategy in ("auto", "reversible") and not update.why_not_reversible()
            tape = run.likely_tape(update, options.steps, {}) if exact else None
            planner = run.planner_for(update, options.steps, options.steps)
            planner.choose(options.strategy, options.memory_budget, tape)

    def steps_for(self, x: Any) -> int:
        steps, epochs = self.options.steps, self.options.epochs
        if isinstance(x, tf.data.Dataset):  # which is recorded only if nothing else tells
            if steps:
                return steps
            if epochs and (count := int(x.cardinality())) > 0:
                return epochs * count
        return self._source((x, None, None))[1]

    def checked(self, data: tuple) -> tuple:
        """`(x, y, sample_weight)` as tensors, or with a `Dataset` as it is."""
        if _is_dataset(data):
            return data
        layout, flat = as_arrays(data, self._data_dtype)
        return layout.pack(flat)

    def as_tensors(self, given: Any, x: Any) -> dict[str, Nest]:
        def convert(name: str, value: Any) -> Nest:
            if name in PARTS:
                return tf.nest.map_structure(lambda part: as_float(part, self._data_dtype), value)
            if name == "initial_weights" or name in self.network.names:
                return as_floats(value, self.network.dtype)
            scheduled = isinstance(value, keras.optimizers.schedules.LearningRateSchedule)
            steps = self.options.steps or (self.steps_for(x) if scheduled else None)
            return hyperparameters.as_given(name, value, self.network.dtype, steps)

        return {name: convert(name, value) for name, value in arguments.dictionary(given).items()}

    def train(
        self, data: tuple, given: Any, initial: Any, seed: Any
    ) -> tuple[TrainedState, run.Run]:
        with tf.device(vetting.devices(self.network.model)[0]):
            return self._train(data, given, initial, self.options.seed if seed is None else seed)

    def _train(
        self, data: tuple, given: Any, initial: Any, seed: Any
    ) -> tuple[TrainedState, run.Run]:
        network, options = self.network, self.options
        batches, steps, source = self._source(data)
        tables, named = hyperparameters.sort(given, network, steps)
        weights = self._initial_weights(initial)
        seed = tf.cast(tf.convert_to_tensor(seed, dtype_hint=tf.int64), tf.int64)
        if isinstance(source, Recording):
            watched, window = {}, source.window
        else:
            assert isinstance(batches, Rows)
            whole = batches.window(run.detached(source), seed)
            watched, window = _watched(source), lambda first: whole
        first = window(tf.constant(0))
        key = repr((specs_of((tables, named, first)), list(watched), batches.layout.key, steps))
        runner = self._runners.get(key)
        step = (
            runner.step
            if runner
            else Step(Update(network, tables), batches, steps, list(tables), list(watched))
        )
        defaults = run.detached(hyperparameters.defaults(step.update, tables, steps))

        def constants() -> Constants:
            return Constants({**defaults, **tables}, named, self._others(seed - options.seed))

        if runner is None:
            example = batches.example(first)
            step.vet(
                weights,
                lambda: step.given(constants(), tf.constant(0), example),
                options.jit_compile,
            )
            logger.debug("XLA compiles %s.", step.mode.value)
            runner = self._runners[key] = run.Runner(step, options.strategy, options.memory_budget)
        job = Job(weights, constants(), window, watched)
        vetting.check_closure(network, step.traced)
        indices.check(step.ranges, source.extremes if isinstance(source, Recording) else source)
        self._evaluator.worth_compiling = step.survey.attends and step.mode is vetting.Mode.LOOP
        this_run = run.Run(runner, job, keep=_is_watched((weights, tables, named, watched)))
        outcome = this_run.differentiable()
        others = [outcome.moving.get(i, other) for i, other in enumerate(job.constants.others)]
        diverged_at = outcome.diverged_at
        if tf.executing_eagerly():
            diverged_at = int(diverged_at) if diverged_at >= 0 else None
            if diverged_at is not None:
                logger.info("The run diverged at step %d.", diverged_at)
        own = len(network.model.non_trainable_variables)
        statistics = tuple(index for index in floats(outcome.moving) if index < own)
        state = TrainedState(network.split(outcome.weights), others[:own], diverged_at, statistics)
        return state, this_run

    def evaluate(self, state: TrainedState, data: tuple, metric: Any) -> Tensor:
        if not isinstance(state, TrainedState):
            raise TypeError(
                f"`state` must be what `train` returned. Received: {type(state).__name__}."
            )
        arrays = None if _is_dataset(data) else as_arrays(data, self._data_dtype)
        statistics = {index: state.non_trainable[index] for index in state._statistics}
        sources = Sources(state.weights, statistics, _watched(arrays[1]) if arrays else {})
        loss = self._evaluator(
            sources, list(state.non_trainable), arrays or data[0], metric, _is_watched(sources)
        )
        diverged = state.diverged_at is not None and state.diverged_at >= 0
        return loss * tf.cast(tf.where(diverged, float("nan"), 1.0), loss.dtype)

    def _source(self, data: tuple) -> tuple[Batches, int, Any]:
        options = self.options
        if _is_dataset(data):
            if tf.is_symbolic_tensor(data[0]._variant_tensor):
                raise ValueError(
                    "A training dataset is recorded before the run, so it cannot be made inside "
                    "a `tf.function` or passed to one. Make it outside, and close over it."
                )
            with tf.init_scope():
                recording = Recording(data[0], options.steps, options.epochs, self._data_dtype)
            return recording.batches, recording.steps, recording
        layout, flat = as_arrays(data, self._data_dtype)
        count = flat[0].shape[0]
        if count is None:
            raise ValueError(
                "The number of training examples must be known when the trainer is traced. "
                f"Received: shape {flat[0].shape}. Fix it in the `input_signature`."
            )
        steps = options.steps or arguments.check_steps(
            options.epochs * -(-count // options.batch_size)
        )
        return Rows(layout, count, options.batch_size, steps, options.shuffle), steps, flat

    def _initial_weights(self, given: Any) -> Tensor:
        network = self.network
        if given is None:
            return network.join([variable.value for variable in network.trainable])
        weights = [as_float(value, network.dtype) for value in given]
        shapes = [[tuple(item.shape) for item in items] for items in (network.trainable, weights)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`initial_weights` must have the shapes of `model.trainable_variables`: "
                f"{shapes[0]}. Received: {shapes[1]}."
            )
        return network.join(weights)

    def _others(self, shift: Tensor) -> list[Tensor]:
        def value(variable: Any) -> Tensor:
            tensor = tf.stop_gradient(tf.convert_to_tensor(variable.value))
            if variable.name != "seed_generator_state":
                return tensor
            # The counter, and far, since the seeds of layers are often neighbours.
            moved = tf.cast(tensor, tf.int64) + shift * 1_000_003 * tf.constant([0, 1], tf.int64)
            return tf.cast(moved, tensor.dtype)

        return [value(variable) for variable in self.network.others]


def _is_dataset(data: tuple) -> bool:
    if isinstance(data[0], tf.data.Dataset) and any(part is not None for part in data[1:]):
        raise ValueError(
            "A dataset must hold its own targets and weights, and cannot be differentiated. "
            "Received: a dataset, and also `y` or `sample_weight`. Pass arrays instead."
        )
    return isinstance(data[0], tf.data.Dataset)


def _is_watched(tensors: Nest) -> bool:
    """Whether a gradient may be asked for. A graph may be differentiated later, from outside."""
    flat = tf.nest.flatten(tensors)
    unknown = not _own_tape.get() and any(map(tf.is_symbolic_tensor, flat))
    return unknown or record.should_record_backprop(flat)


def _watched(data: list[Tensor]) -> dict[int, Tensor]:
    return {i: t for i, t in enumerate(data) if t.dtype.is_floating and _is_watched(t)}


@contextmanager
def only_tape(persistent: bool = False) -> Iterator[tf.GradientTape]:
    """A tape that is known to be the only one, so that nothing else is differentiated."""
    token = _own_tape.set(True)
    try:
        with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
            yield tape
    finally:
        _own_tape.reset(token)
