"""A Keras model as pure functions of one flat vector of weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from keras_revopt.unroll.program import Nest, Tensor

STEP = "step"


class Network:
    """The model's losses, with every variable passed in and every update returned.

    Attributes:
        trainable: The variables that training moves.
        others: All else that the losses read: frozen weights, statistics, seeds, and any Keras
            variable from outside the model that a trace has met.
        names: The hyperparameters that the user's `loss` and `penalty` take.
        devices: Those that share each batch.
    """

    def __init__(self, model: Any, loss: Callable | None, penalty: Callable | None) -> None:
        self.model, self._loss, self._penalty = model, loss, penalty
        self.trainable = list(model.trainable_variables)
        self.others = list(model.non_trainable_variables)
        self.sizes = [variable.shape.num_elements() for variable in self.trainable]
        self.size = sum(self.sizes)
        wide = any(variable.dtype == "float64" for variable in self.trainable)
        self.dtype = tf.float64 if wide else tf.float32
        self._loss_reads, self._penalty_reads = _extras(loss, 2), _extras(penalty, 1)
        self.names = {**self._loss_reads, **self._penalty_reads}
        self.names.pop(STEP, None)
        self.devices: Sequence[str] = ()
        self.couples_examples = False

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each trainable variable, as a flat vector."""
        # As rows, here and below. On a CPU, XLA fuses a concatenation of vectors with whatever
        # makes them, which has run 100 times slower; one of rows is a plain copy.
        rows = [tf.reshape(tf.cast(tensor, self.dtype), [1, -1]) for tensor in tensors]
        return tf.reshape(tf.concat(rows, 1), [-1])

    def split(self, flat: Tensor) -> list[Tensor]:
        pieces = zip(
            tf.split(tf.reshape(flat, [1, -1]), self.sizes, 1), self.trainable, strict=True
        )
        return [tf.cast(tf.reshape(piece, v.shape), v.dtype) for piece, v in pieces]

    def spread(self, values: Tensor) -> Tensor:
        """`[1]` as a scalar, or `[variables]` with each repeated over its variable."""
        if values.shape[0] == 1:
            return tf.reshape(values, [])
        pieces = zip(tf.unstack(values), self.sizes, strict=True)
        rows = [tf.fill([1, size], value) for value, size in pieces]
        return tf.reshape(tf.concat(rows, 1), [-1])

    def training_loss(
        self, weights: list[Tensor], others: list[Tensor], batch: Nest, named: Mapping[str, Nest]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The loss that `fit` minimizes, and new values by position in `others`."""
        x, y, sample_weight = batch
        with self._scope(weights, others) as scope:
            prediction = self._predict(x, training=True)
            self.couples_examples |= bool(scope.losses)
            if self._loss is None:
                loss = self._compiled_loss(batch, prediction, training=True)
            else:
                own = _pick(named, self._loss_reads)
                loss = self._mean(self._loss, y, prediction, sample_weight, own)
                loss += self._total(self.model.losses)
            terms = [loss]
            if self._penalty is not None:
                terms.append(self._penalty(list(weights), **_pick(named, self._penalty_reads)))
        for variable in self.trainable:
            if id(variable) in scope.assigned:
                raise ValueError(
                    "Only the optimizer may change a trainable variable during an unrolled run. "
                    f"Received: a layer that assigns '{variable.path}' when it is called. Use a "
                    "constraint on that variable instead."
                )
        return self._total(terms), self._updates(scope)

    def validation_loss(
        self, weights: list[Tensor], others: list[Tensor], batch: Nest, metric: Callable | None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The compiled loss or the mean `metric`, in inference mode and without penalties."""
        x, y, sample_weight = batch
        model = self.model
        with self._scope(weights, others) as scope:
            prediction = self._call(x, training=False)
            if metric is not None:
                return self._mean(metric, y, prediction, sample_weight, {}), self._updates(scope)
            # A model with no compiled loss states its whole loss through `add_loss`.
            added = scope.losses if model._compile_loss is None else []
            nothing = [tf.zeros([], keras.config.floatx())]
            with _swapped(model, "_losses_override", added or nothing):
                loss = self._compiled_loss(batch, prediction, training=False)
            return tf.cast(tf.reduce_mean(loss), self.dtype), self._updates(scope)

    def _compiled_loss(self, batch: Nest, prediction: Nest, training: bool) -> Tensor:
        model, (x, y, sample_weight) = self.model, batch
        is_stock = type(model).compute_loss is keras.Model.compute_loss
        if y is None and model._compile_loss is not None and is_stock:
            raise ValueError(
                "The compiled loss needs targets. Received: "
                f"{'training' if training else 'validation'} data without `y`. Pass (x, y)."
            )
        return model._compute_loss(x, y, prediction, sample_weight, training=training)

    def _mean(
        self, function: Callable, y: Nest, prediction: Nest, sample_weight: Any, named: dict
    ) -> Tensor:
        if isinstance(function, keras.losses.Loss):
            return tf.cast(tf.reduce_mean(function(y, prediction, sample_weight)), self.dtype)
        values = function(*_aligned(y, prediction), **named)
        return _Mean(values, self.dtype.name)(0.0, prediction, sample_weight)

    def _updates(self, scope: "_Scope") -> dict[int, Tensor]:
        return {
            index: tf.ensure_shape(scope.get_current_value(variable), variable.shape)
            for index, variable in enumerate(self.others)
            if id(variable) in scope.assigned
        }

    def _total(self, terms: Nest) -> Tensor:
        sums = (tf.cast(tf.reduce_sum(term), self.dtype) for term in tf.nest.flatten(terms))
        return sum(sums, tf.zeros([], self.dtype))

    def _call(self, x: Nest, training: bool) -> Nest:
        model = self.model
        return model(x, training=training) if model._call_has_training_arg else model(x)

    def _predict(self, x: Nest, training: bool) -> Nest:
        rows, count = tf.nest.flatten(x)[0].shape[0], len(self.devices)
        if not 1 < count <= rows:
            return self._call(x, training)
        shards = []
        for index, device in enumerate(self.devices):
            share = slice(rows * index // count, rows * (index + 1) // count)
            shard = tf.nest.map_structure(lambda tensor, share=share: tensor[share], x)
            with tf.device(device):
                shards.append(self._call(shard, training))
        # The loss sees the whole batch, so that any reduction and mask match one device.
        return tf.nest.map_structure(_gathered, *shards)

    @contextmanager
    def _scope(self, weights: list[Tensor], others: list[Tensor]) -> Iterator["_Scope"]:
        pairs = [
            *zip(self.trainable, weights, strict=True),
            *zip(self.others, others, strict=False),
        ]
        with ExitStack() as stack:
            for layer in self.model._flatten_layers():
                if layer.compute_dtype in ("float16", "bfloat16"):
                    # Second derivatives do not survive 16 bits.
                    policy = keras.DTypePolicy("float32")
                    stack.enter_context(_swapped(layer, "_dtype_policy", policy))
                if getattr(layer, "use_cudnn", False):  # whose kernels have no second derivative
                    stack.enter_context(_swapped(layer, "use_cudnn", False))
                stack.enter_context(_swapped(layer, "_loss_ids", set()))
                stack.enter_context(_swapped(layer, "_losses", []))
            scope = stack.enter_context(_Scope(pairs))
            yield scope
        known = {id(v) for v in [*self.others, *self.model.metrics_variables]}
        self.others += [v for key, v in scope.strangers.items() if key not in known]


class _Scope(keras.StatelessScope):
    """Notes which variables are assigned, and which are read without having been passed in."""

    def __init__(self, pairs: list[tuple[Any, Tensor]]) -> None:
        super().__init__(pairs, collect_losses=True)
        self.assigned: set[int] = set()
        self.strangers: dict[int, Any] = {}

    def add_update(self, update: tuple[Any, Tensor]) -> None:
        self.assigned.add(id(update[0]))
        super().add_update(update)

    def get_current_value(self, variable: Any) -> Tensor:
        if id(variable) not in self.state_mapping:
            self.strangers[id(variable)] = variable
            self.state_mapping[id(variable)] = tf.zeros(variable.shape, variable.dtype)
        return super().get_current_value(variable)


class _Mean(keras.losses.Loss):
    """Reduces given per-example values as Keras reduces a loss: with masks and weights."""

    def __init__(self, values: Tensor, dtype: str) -> None:
        super().__init__(name="mean", dtype=dtype)
        self._values = values

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if sample_weight is not None and tf.convert_to_tensor(self._values).shape.rank == 0:
            raise ValueError(
                "With `sample_weight`, a loss or metric must return one value for each example. "
                "Received: a scalar. Leave the mean to the trainer."
            )
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        return tf.cast(self._values, self.dtype)


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    # Through `__dict__`, since Keras tracks and locks attributes that are set.
    before, owner.__dict__[name] = owner.__dict__[name], value
    try:
        yield
    finally:
        owner.__dict__[name] = before


def _aligned(y: Nest, prediction: Nest) -> tuple[Nest, Nest]:
    """As Keras hands them to a loss, so that `[n]` targets do not broadcast against `[n, 1]`.

    Class labels stay as they are.
    """
    targets, outputs = tf.nest.flatten(y), tf.nest.flatten(prediction)
    if y is None or len(targets) != len(outputs):
        return y, prediction
    for index, (target, output) in enumerate(zip(targets, outputs, strict=True)):
        if output.shape.rank == target.shape.rank + 1 and output.shape[-1] == 1:
            target = target[..., None]
        elif target.shape.rank == output.shape.rank + 1 and target.shape[-1] == 1:
            target = target[..., 0]
        alike = target.shape.is_compatible_with(output.shape)
        targets[index] = tf.cast(target, output.dtype) if alike else target
    return tf.nest.pack_sequence_as(y, targets), prediction


def _gathered(*shards: Tensor) -> Tensor:
    whole = tf.concat(shards, 0)
    for attribute in ("_keras_mask", "_keras_logits"):
        parts = [getattr(shard, attribute, None) for shard in shards]
        if parts[0] is not None:
            setattr(whole, attribute, tf.concat(parts, 0))
    return whole


def _extras(function: Callable | None, positional: int) -> dict[str, bool]:
    """The arguments after the first `positional`, and whether each is required."""
    if function is None or isinstance(function, keras.losses.Loss):
        return {}
    extras = list(inspect.signature(function).parameters.values())[positional:]
    return {
        extra.name: extra.default is extra.empty
        for extra in extras
        if extra.kind not in (extra.VAR_KEYWORD, extra.VAR_POSITIONAL)
    }


def _pick(named: Mapping[str, Nest], names: Mapping[str, bool]) -> dict[str, Nest]:
    return {name: named[name] for name in names if name in named}
