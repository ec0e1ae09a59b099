"""`rewind`: undoing the steps that a Keras model took, by replaying its own `train_step`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.optimizers.base import RuleOptimizer
from keras_revopt.optimizers.errors import IrreversibleError, WrongGradientError
from keras_revopt.optimizers.record import is_seed
from keras_revopt.optimizers.scaling import Scaling, Scalings
from keras_revopt.optimizers.undo import Undo, journey
from keras_revopt.progress import progress

# A rewind shorter than this shows no progress bar.
_LONG = 200
_DRAWN = " Nor can a step be replayed once a layer has drawn random numbers outside training."


def rewind(model: keras.Model, batches: Iterable[Any], verbose: int = 1) -> None:
    """Undoes the training steps that `model` last took, which were on `batches`.

    The weights, the optimizer and the random states of dropout go back, so the model trains on as
    it did from there. BatchNorm's moving statistics and the metrics stay as they are.

    Args:
        model: Compiled with an optimizer from `keras_revopt.optimizers`.
        batches: `(x, y)` or `(x, y, sample_weight)` batches in training order, as a list, a
            `tf.data.Dataset` or a `keras.utils.PyDataset`.
        verbose: 0 hides the progress bar of a long rewind.

    Raises:
        IrreversibleError: If any step cannot be undone accurately. Nothing has changed then.

    Example:
        >>> model.compile(optimizer=kr.optimizers.Adam(history=100), loss="mse")
        >>> for x, y in batches:
        ...     model.train_on_batch(x, y)
        >>> kr.rewind(model, batches[-20:])
    """
    optimizer = _optimizer_of(model)
    batches = _listed(batches, optimizer)
    if not batches:
        return
    scaler = optimizer._kept.scaler if model.optimizer is not optimizer else None
    resting = [*model.non_trainable_variables, *model.metrics_variables]
    scaling = [scaler.dynamic_scale, scaler.step_counter] if scaler else []
    with journey(optimizer, [*resting, *scaling]) as undo:
        resting = [(v, tf.convert_to_tensor(v)) for v in resting if not is_seed(v)]
        replay = _Replay(model, optimizer, scaler, batches[-1])
        try:
            with progress("Rewinding", len(batches), verbose and len(batches) >= _LONG) as advance:
                left = len(batches)
                while left:
                    done = replay.undo_last(undo, batches, left)
                    left -= done
                    for _ in range(done):
                        advance("")
            undo.commit()
        except BaseException:
            replay.set_seeds(replay.first_seeds)
            raise
        replay.finish()
        for variable, value in resting:
            variable.assign(value)


class _Replay:
    """Runs the model's training step as `fit` compiles it, at earlier seeds and loss scales."""

    def __init__(self, model: keras.Model, optimizer: Any, scaler: Any, example: Any) -> None:
        self._model, self._optimizer = model, optimizer
        # Tracing comes first: it finds the seeds, and gives them any that were loaded.
        self._compiled(self._tensors(example), any_size=False)
        found = [*optimizer._kept.seeds.variables, *(v.value for v in model.variables)]
        self._generators = list({id(v): v for v in found if is_seed(v)}.values())
        self.first_seeds = self._seeds = self._read_seeds()
        self._draws = np.zeros_like(self._seeds)
        self._scalings = Scalings(scaler, optimizer._kept.journal.scalings.numpy())
        self._scaling = self._scalings.read()
        # `fit` may have traced its step for this batch size or for any, which can round apart.
        self._sizes = [False, True] if optimizer.history and not model.run_eagerly else [False]

    def undo_last(self, undo: Undo, batches: Sequence[Any], left: int) -> int:
        """Undoes the last steps of `batches[:left]`, and returns how many: usually one."""
        scaling, skipped = self._scalings.before(self._scaling, undo.applies)
        count, applies = 1, undo.applies - 1
        while not skipped and applies > undo.applies - undo.group:
            scaling, passed = self._scalings.before(scaling, applies)
            count, applies = count + 1, applies - (not passed)
        try:
            if count > left:
                raise IrreversibleError(
                    f"With gradient_accumulation_steps={undo.cycle}, a rewind must end where the "
                    f"accumulators were empty. Give {count - left} more batches, or {left} fewer."
                )
            group = batches[left - count : left]
            ways = [functools.partial(self._run, group, scaling, size) for size in self._sizes]
            if not skipped:
                self._sizes.insert(0, self._sizes.pop(undo.undo_group(ways)))
            elif undo.reaches_update(ways[0]):
                raise WrongGradientError
        except IrreversibleError as error:
            drew = isinstance(error, WrongGradientError) and self._draws.any()
            hint = _DRAWN if drew else ""
            raise IrreversibleError(
                f"Cannot rewind batches[{left - 1}]; nothing was changed. {error}{hint}"
            ) from None
        self._seeds, self._scaling = self._tried, scaling
        return count

    def finish(self) -> None:
        self.set_seeds(self._seeds)
        self._scalings.assign(self._scaling)

    def set_seeds(self, seeds: np.ndarray) -> None:
        for generator, state in zip(self._generators, seeds, strict=True):
            generator.assign(tf.cast(state, generator.dtype))

    def _read_seeds(self) -> np.ndarray:
        return np.array([generator.numpy() for generator in self._generators], np.int64)

    def _run(self, group: Sequence[Any], scaling: Scaling, any_size: bool) -> None:
        """Runs the steps from seeds that they take to the present ones."""
        accumulators = getattr(self._optimizer, "_accumulated_gradients", [])
        counters = [self._optimizer._iterations, *accumulators]
        start = [tf.convert_to_tensor(counter) for counter in counters if self._generators]
        for _ in range(2):  # How far a step moves the seeds is learnt by taking it.
            earlier = self._seeds - self._draws
            self.set_seeds(earlier)
            self._scalings.assign(scaling)
            for batch in map(self._tensors, group):
                self._compiled(batch, any_size)(self._distributed(batch))
            self._tried = earlier
            draws = self._read_seeds() - earlier
            if np.array_equal(draws, self._draws):
                return
            self._draws = draws
            for counter, value in zip(counters, start, strict=True):
                counter.assign(value)

    def _tensors(self, batch: Any) -> Any:
        """The batch as `fit` would hand it to the step."""

        def convert(array: Any) -> Any:
            if array is None or tf.is_tensor(array):
                return array
            if hasattr(array, "tocoo"):
                matrix = array.tocoo()
                where = np.stack([matrix.row, matrix.col], 1).astype(np.int64)
                data = matrix.data.astype(keras.config.floatx())
                return tf.sparse.reorder(tf.SparseTensor(where, data, matrix.shape))
            values = np.asarray(array)
            if hasattr(array, "iloc") and values.ndim == 1:
                values = values[:, None]
            floats = values.dtype.kind == "f"
            return tf.convert_to_tensor(values.astype(keras.config.floatx()) if floats else values)

        return tf.nest.map_structure(convert, tuple(batch))

    def _distributed(self, batch: Any) -> Any:
        """The batch, split among the replicas as `fit` splits it."""
        strategy = self._model.distribute_strategy
        replicas = strategy.num_replicas_in_sync
        if replicas == 1:
            return batch
        size = -(-tf.nest.flatten(batch)[0].shape[0] // replicas)

        def share(context: Any) -> Any:
            start = context.replica_id_in_sync_group * size
            part = lambda tensor: None if tensor is None else tensor[start : start + size]  # noqa: E731
            return tf.nest.map_structure(part, batch)

        return strategy.experimental_distribute_values_from_function(share)

    def _compiled(self, batch: Any, any_size: bool) -> Callable[[Any], Any]:
        model, way_back = self._model, self._optimizer._way_back
        # A `train_step` that is itself a tf.function has the real update traced into it.
        train_step = getattr(model.train_step, "python_function", model.train_step)

        def step(data: Any) -> Any:
            # A graph with no outputs is not optimized as `fit`'s is, and rounds differently.
            return model.distribute_strategy.run(train_step, args=(data,))

        if model.run_eagerly:
            return step
        kinds = tf.nest.map_structure(lambda t: None if t is None else (t.shape, t.dtype), batch)
        # Compiling the model again makes a new `train_function`, and so calls for a new trace.
        key = (id(model), model.train_function, model.jit_compile, any_size, repr(kinds))
        if key not in way_back.functions:
            specs = tf.nest.map_structure(lambda t: _spec(t, any_size), self._distributed(batch))
            catches = way_back.catches
            function = tf.function(step, jit_compile=model.jit_compile, autograph=False)
            concrete = function.get_concrete_function(specs)
            if way_back.catches == catches:
                raise IrreversibleError(
                    "`rewind` must see `train_step` call the model's optimizer, and not from "
                    "inside a tf.function of its own. Use `optimizer.inverse` instead."
                )
            way_back.functions[key] = concrete
        return way_back.functions[key]


def _spec(value: Any, any_size: bool) -> Any:
    if value is None:
        return None
    spec = tf.type_spec_from_value(value)
    if isinstance(value, tf.distribute.DistributedValues) and any_size:
        return type(spec)(*(_spec(part, any_size) for part in value.values))
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank and any_size:
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
    return spec


def _optimizer_of(model: keras.Model) -> Any:
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, RuleOptimizer):
        kind = type(optimizer)
        got = "no optimizer" if optimizer is None else f"{kind.__module__}.{kind.__name__}"
        raise ValueError(
            "`rewind` needs a model that was compiled and trained with an optimizer from "
            f"`keras_revopt.optimizers`. Received: a {type(model).__name__} with {got}."
        )
    return optimizer


def _listed(batches: Any, optimizer: Any) -> list[Any]:
    if isinstance(batches, keras.utils.PyDataset):
        batches = map(batches.__getitem__, range(len(batches)))
    # An endless dataset must not be read to its end. Loss scaling may have skipped some batches.
    taken = int(optimizer._iterations.numpy())
    most = taken + taken // 10 + 200
    listed = list(itertools.islice(batches, most + 1))
    if len(listed) > most:
        raise IrreversibleError(
            f"`batches` must be those of the latest steps, and the optimizer has taken {taken}. "
            f"Received: more than {most}."
        )
    for index, batch in enumerate(listed):
        if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
            raise ValueError(
                "Each batch must be a tuple `(x, y)` or `(x, y, sample_weight)`. Received: "
                f"batches[{index}] of type {type(batch).__name__}. For one batch, pass `[(x, y)]`."
            )
    return listed
