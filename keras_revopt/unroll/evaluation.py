"""The validation loss of trained weights, a batch at a time, with its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.unroll import derivatives, vetting
from keras_revopt.unroll.batches import Layout, as_arrays
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Nest, Tensor, loop, specs_of, trace, zeros_like
from keras_revopt.unroll.recording import layout_of
from keras_revopt.unroll.run import detached

_WHOLE = 2**30  # a batch size that leaves a dataset's batches as they are


class Sources(NamedTuple):
    """What the validation loss is differentiated for."""

    weights: list[Tensor]
    statistics: dict[int, Tensor]
    data: dict[int, Tensor]


class Sums(NamedTuple):
    """Over the examples so far."""

    examples: Tensor
    loss: Tensor
    slopes: Any  # `Sources`, or nothing
    seeds: dict[int, Tensor]  # as they are now: a layer may draw in inference too


class Task(NamedTuple):
    layout: Layout
    metric: Callable | None
    batch_size: int
    several_batches: bool


class Evaluator:
    """Takes each batch's derivative as it goes, so that memory does not grow with the data."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self._network, self._batch_size = network, batch_size
        self._traces: dict[tuple, Any] = {}

    def __call__(
        self,
        sources: Sources,
        others: list[Tensor],
        data: Any,
        metric: Callable | None,
        differentiate: bool,
    ) -> Tensor:
        """The mean over `data`: a `Dataset`, or a layout and its tensors."""
        network = self._network
        # Training or an earlier trace may have met Keras variables from outside the model.
        others = others + [tf.convert_to_tensor(v.value) for v in network.others[len(others) :]]

        @tf.custom_gradient
        def evaluate(*flat: Tensor) -> tuple[Tensor, Callable[..., list[Tensor]]]:
            state, zero = detached((sources, others)), tf.zeros([], network.dtype)
            seeds = {i: other for i, other in enumerate(state[1]) if other.dtype.is_integer}
            sums = Sums(zero, zero, zeros_like(sources) if differentiate else (), seeds)
            if isinstance(data, tf.data.Dataset):
                sums = self._over_dataset(data, metric, state, sums)
            else:
                layout, tensors = data
                several = (tensors[0].shape[0] or _WHOLE) > self._batch_size
                task = Task(layout, metric, self._batch_size, several)
                sums = self._add(task, state, sums, detached(tensors))

            def backward(upstream: Tensor) -> list[Tensor]:
                share = upstream / sums.examples
                return [s * tf.cast(share, s.dtype) for s in tf.nest.flatten(sums.slopes)]

            return sums.loss / sums.examples, backward

        loss = evaluate(*(tf.nest.flatten(sources) if differentiate else []))
        if len(others) < len(network.others):
            return self(sources, others, data, metric, differentiate)
        return loss

    def _over_dataset(self, dataset: Any, metric: Any, state: Nest, sums: Sums) -> Sums:
        task = Task(layout_of(dataset)[0], metric, _WHOLE, several_batches=True)
        cardinality = tf.get_static_value(dataset.cardinality())
        if cardinality in (0, tf.data.INFINITE_CARDINALITY):
            raise ValueError(
                "A validation dataset must be finite and not empty. Received: "
                f"{'an infinite' if cardinality else 'an empty'} one. Use `dataset.take(count)`."
            )
        iterator = iter(dataset)

        def body(batch: Any, sums: Sums) -> tuple:
            flat = tuple(t for t in tf.nest.flatten(batch.get_value()) if t is not None)
            tensors = as_arrays((flat, None, None), self._network.dtype)[1]
            return iterator.get_next_as_optional(), self._add(task, state, sums, tensors)

        start = [iterator.get_next_as_optional(), sums]
        return loop(lambda batch, _: batch.has_value(), body, start)[1]

    def _add(self, task: Task, state: Nest, sums: Sums, tensors: list[Tensor]) -> Sums:
        any_length = [tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in tensors]
        specs = (*specs_of((state, sums)), any_length)
        key = (repr(specs), task.layout.key, *task[1:])
        if key not in self._traces:

            def validate(state: Nest, sums: Sums, tensors: list[Tensor]) -> Sums:
                def body(first: Tensor, sums: Sums) -> tuple:
                    batch = [tensor[first : first + task.batch_size] for tensor in tensors]
                    return first + task.batch_size, self._batch(task, state, sums, batch, first)

                count = tf.shape(tensors[0])[0]
                return loop(lambda first, _: first < count, body, [0, sums])[1]

            self._traces[key] = trace(validate, specs, jit_compile=False)[1]
        concrete = self._traces[key]
        vetting.check_closure(self._network, concrete)
        flat = tf.nest.flatten((state, sums, tensors))
        return concrete._call_flat(flat, concrete.captured_inputs)

    def _batch(
        self,
        task: Task,
        state: Nest,
        sums: Sums,
        batch: list[Tensor],
        first: Tensor,
    ) -> Sums:
        network, (sources, others) = self._network, state
        own = sources._replace(data={index: batch[index] for index in sources.data})
        current = {**own.statistics, **sums.seeds}
        others = [current.get(index, other) for index, other in enumerate(others)]
        loss, moved = network.validation_loss(
            own.weights, others, task.layout.pack(batch), task.metric
        )
        written = [network.others[i].path for i, t in moved.items() if t.dtype.is_floating]
        if written and task.several_batches:
            raise ValueError(
                "A model that carries state from one validation batch to the next must be "
                f"validated on a single batch. Received: one that writes {written} in inference. "
                "Pass arrays of at most `batch_size` examples."
            )
        count, slopes = tf.shape(batch[0])[0], sums.slopes
        weight = tf.cast(count, loss.dtype)
        if slopes:
            with vetting.naming_the_layer(network):
                more = derivatives.pull_back(loss, own, weight)
            rows = first + tf.range(count)[:, None]
            data = {
                index: tf.tensor_scatter_nd_add(total, rows, more.data[index])
                for index, total in slopes.data.items()
            }
            weights, statistics = tf.nest.map_structure(tf.add, slopes[:2], more[:2])
            slopes = Sources(weights, statistics, data)
        seeds = {index: moved.get(index, seed) for index, seed in sums.seeds.items()}
        return Sums(sums.examples + weight, sums.loss + weight * loss, slopes, seeds)
