"""The trainer that users call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_revopt.unroll import arguments, export
from keras_revopt.unroll.batches import PARTS, unpack
from keras_revopt.unroll.program import Tensor
from keras_revopt.unroll.results import Hypergradients, TrainedState
from keras_revopt.unroll.unrolling import Unrolling, only_tape

INITIAL_WEIGHTS = "initial_weights"
# Inside a user's `tf.function`, AutoGraph would spend seconds rewriting this package.
_as_written = tf.autograph.experimental.do_not_convert


class UnrolledTrainer:
    """Trains a Keras model as one differentiable operation.

    Each run starts from the model's present weights and a fresh optimizer state, and leaves both
    as they were. New values, weights and data of the same shapes compile nothing again.

    Args:
        model: Built and compiled. Its optimizer is SGD, Adam, AdamW or RMSprop, from Keras or
            from this package, or a `RuleOptimizer`.
        steps: The number of batches to train on.
        batch_size: Of training arrays, and of validation arrays.
        shuffle: Take arrays in a new order each epoch. `False` takes them as
            `fit(shuffle=False)` does. A `Dataset` is taken as it comes.
        seed: Of that order.
        strategy: How to go back through the run: "auto", "reversible", "checkpointed" or "stored".
        memory_budget: The bytes that may be kept for going back. The default is 128 MiB or 16
            copies of the weights and slots, whichever is more.
        jit_compile: "auto", `True` or `False`.
        epochs: In place of `steps`.
        loss: `loss(y, prediction, ...)`, one value per example, to train on in place of the
            compiled loss. Its further arguments are hyperparameters, by name; one called `step`
            is the step's number, from 0.
        penalty: `penalty(weights, ...)`, added to the training loss. Its further arguments are as
            for `loss`.

    Example:
        >>> trainer = UnrolledTrainer(model, steps=100, batch_size=32)
        >>> rates = tf.fill([100], 0.1)
        >>> result = trainer.hypergradients((x, y), (x_val, y_val), {"learning_rate": rates})
        >>> result.gradients["learning_rate"].shape
        TensorShape([100])
    """

    def __init__(
        self,
        model: keras.Model,
        steps: int | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        strategy: str = "auto",
        memory_budget: int | None = None,
        jit_compile: bool | str = "auto",
        *,
        epochs: int | None = None,
        loss: Callable[..., Any] | None = None,
        penalty: Callable[..., Any] | None = None,
    ) -> None:
        self.model = model
        self.options = arguments.Options(
            steps,
            epochs,
            batch_size,
            shuffle,
            seed,
            strategy,
            memory_budget,
            jit_compile,
            loss,
            penalty,
        )
        self._unrolling = Unrolling(model, self.options)

    @property
    def steps(self) -> int | None:
        return self.options.steps

    def steps_for(self, x: Any) -> int:
        """How many steps a run on `x` takes: `steps`, or what `epochs` comes to."""
        return self._current().steps_for(x)

    @_as_written
    def train(
        self,
        x: Any,
        y: Any = None,
        hyperparameters: Mapping[str, Any] | None = None,
        sample_weight: Any = None,
        initial_weights: Sequence[Any] | None = None,
        *,
        seed: Any = None,
    ) -> TrainedState:
        """Runs the training. A `tf.GradientTape` can differentiate it for any of the arguments.

        Args:
            x, y, sample_weight: Arrays as `fit` takes them, or in `x` alone a `tf.data.Dataset`
                of batches.
            hyperparameters: By name. One of the optimizer's is a scalar, `[steps]`, or of rank 2
                and broadcastable to `[steps, len(model.trainable_variables)]`; left out, it keeps
                the optimizer's value or schedule. One of `loss` or `penalty` has any shape.
            initial_weights: In place of the values of `model.trainable_variables`.
            seed: In place of the trainer's, for other batches and other dropout masks.
        """
        data = (x, y, sample_weight)
        return self._current().train(*_merged(data, hyperparameters, initial_weights), seed)[0]

    @_as_written
    def evaluate(
        self,
        state: TrainedState,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        metric: Callable[..., Any] | str | None = None,
    ) -> Tensor:
        """The compiled loss of `state` in inference mode, without penalties: a scalar.

        Args:
            metric: In place of that loss, a Keras loss, the name of one, or
                `metric(y, prediction)` with one value per example.
        """
        return self._current().evaluate(state, (x, y, sample_weight), arguments.metric_of(metric))

    @_as_written
    def hypergradients(
        self,
        training_data: Any,
        validation_data: Any,
        hyperparameters: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        seed: Any = None,
    ) -> Hypergradients:
        """Trains, validates, and differentiates for each of the `hyperparameters`.

        Args:
            training_data, validation_data: `(x, y)`, `(x, y, sample_weight)` or a `Dataset`.
            hyperparameters: As for `train`. They may include "initial_weights", and "x", "y" and
                "sample_weight", which then replace those of `training_data`.
            metrics: By name, more to differentiate, each as for `evaluate`. Each costs another
                run.
            seed: As for `train`.
        """
        unrolling = self._current()
        data, validation = (
            unpack(training_data, "training_data"),
            unpack(validation_data, "validation_data"),
        )
        validation = unrolling.checked(validation)
        metrics = {name: arguments.metric_of(metric) for name, metric in (metrics or {}).items()}
        given = unrolling.as_tensors(hyperparameters, data[0])
        with only_tape(persistent=bool(metrics)) as tape:
            # Copies, so that two names for one tensor each get their own derivative.
            given = tf.nest.map_structure(tf.identity, given)
            tape.watch(given)
            state, run = unrolling.train(*_merged(data, given, None), seed)
            losses = [unrolling.evaluate(state, validation, m) for m in (None, *metrics.values())]

        def result(loss: Tensor) -> Hypergradients:
            gradients = tape.gradient(loss, given, unconnected_gradients="zero")
            kept = int(run.bytes_kept) if tf.executing_eagerly() else run.bytes_kept
            return Hypergradients(loss, gradients, run.strategy, kept, state)

        first, *others = map(result, losses)
        first.metrics.update(zip(metrics, others, strict=True))
        return first

    def export(
        self,
        path: str | os.PathLike[str],
        training_data: tuple,
        validation_data: tuple,
        hyperparameters: Mapping[str, Any],
    ) -> None:
        """Writes a SavedModel that needs TensorFlow alone, with the model's present weights.

        The arrays and hyperparameters only give the inputs' shapes. The signatures "loss" and
        "hypergradients" take `x`, `y`, `x_val`, `y_val` and each hyperparameter by name. They
        return "loss" and "diverged_at", and the second also a gradient under each such name.
        """
        export.write(self, path, training_data, validation_data, hyperparameters)

    def _current(self) -> Unrolling:
        if self._unrolling.is_stale():
            self._unrolling = Unrolling(self.model, self.options)
        return self._unrolling

    def __repr__(self) -> str:
        options = self.options
        length = f"steps={options.steps}" if options.steps else f"epochs={options.epochs}"
        return f"UnrolledTrainer({self.model.name!r}, {length}, batch_size={options.batch_size})"


def _merged(data: tuple, hyperparameters: Any, initial_weights: Any) -> tuple[tuple, Any, Any]:
    """Takes the data and initial weights out of the hyperparameters."""
    rest = dict(arguments.dictionary(hyperparameters))
    data = tuple(rest.pop(name, part) for name, part in zip(PARTS, data, strict=True))
    initial_weights = rest.pop(INITIAL_WEIGHTS, initial_weights)
    return data, rest, initial_weights
