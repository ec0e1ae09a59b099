"""The validation loss of trained weights, a batch at a time, with its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.unroll import derivatives, indices, vetting
from keras_revopt.unroll.batches import Layout, as_arrays
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Nest, Tensor, loop, specs_of, trace, zeros_like
from keras_revopt.unroll.randomness import draw_as_plain_graphs_do
from keras_revopt.unroll.recording import layout_of
from keras_revopt.unroll.run import detached

_WHOLE = 2**30  # a batch size that leaves a dataset's batches as they are
_REPAYS_COMPILING = 16  # batches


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
    compiled: bool = False  # then every batch is full


class Evaluator:
    """Takes each batch's derivative as it goes, so that memory does not grow with the data.

    Attributes:
        worth_compiling: Whether a plain graph runs this model many times slower than XLA does.
    """

    def __init__(self, network: Network, batch_size: int) -> None:
        self._network, self._batch_size = network, batch_size
        self._traces: dict[tuple, tuple[Any, list[indices.Range]]] = {}
        self.worth_compiling = False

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
                sums = self._over_arrays(data[0], detached(data[1]), metric, state, sums)

            def backward(upstream: Tensor) -> list[Tensor]:
                share = upstream / sums.examples
                return [s * tf.cast(share, s.dtype) for s in tf.nest.flatten(sums.slopes)]

            return sums.loss / sums.examples, backward

        loss = evaluate(*(tf.nest.flatten(sources) if differentiate else []))
        if len(others) < len(network.others):
            return self(sources, others, data, metric, differentiate)
        return loss

    def _over_arrays(
        self, layout: Layout, tensors: list[Tensor], metric: Any, state: Nest, sums: Sums
    ) -> Sums:
        count, size, first = tensors[0].shape[0], self._batch_size, 0
        task = Task(layout, metric, size, several_batches=(count or _WHOLE) > size)
        if self.worth_compiling and (count or 0) >= _REPAYS_COMPILING * size:
            compiled = task._replace(compiled=True)
            if self._trace(compiled, state, sums, tensors)[0] is not None:
                sums, first = self._add(compiled, state, sums, tensors), count - count % size
        return sums if first == count else self._add(task, state, sums, tensors, first)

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

    def _add(
        self, task: Task, state: Nest, sums: Sums, tensors: list[Tensor], first: int = 0
    ) -> Sums:
        """Adds the examples from `first` on."""
        concrete, ranges = self._trace(task, state, sums, tensors)
        vetting.check_closure(self._network, concrete)
        indices.check(ranges, tensors)
        flat = tf.nest.flatten((state, sums, tensors, tf.constant(first)))
        return concrete._call_flat(flat, concrete.captured_inputs)

    def _trace(
        self, task: Task, state: Nest, sums: Sums, tensors: list[Tensor]
    ) -> tuple[Any, list[indices.Range]]:
        """The loop over batches, or `None` if XLA refuses it, and what the data must lie within."""
        length, size = tensors[0].shape[0] if task.compiled else None, task.batch_size
        data = [tf.TensorSpec([length, *t.shape[1:]], t.dtype) for t in tensors]
        specs = (*specs_of((state, sums)), data, tf.TensorSpec([], tf.int32))
        key = (repr(specs), task.layout.key, *task[1:])
        ranges: list[indices.Range] = []

        def validate(state: Nest, sums: Sums, tensors: list[Tensor], first: Tensor) -> Sums:
            def body(first: Tensor, sums: Sums) -> tuple:
                if task.compiled:
                    batch = [tf.gather(tensor, first + tf.range(size)) for tensor in tensors]
                else:
                    batch = [tensor[first : first + size] for tensor in tensors]
                sums = self._batch(task, state, sums, batch, first)
                ranges[:] = indices.ranges_of(self._network, sums.loss, batch)
                return first + size, sums

            count = length - length % size if length else tf.shape(tensors[0])[0]
            return loop(lambda first, _: first < count, body, [first, sums])[1]

        if key not in self._traces:
            function, concrete = trace(validate, specs, task.compiled)
            runs = not task.compiled or vetting.compiles(function, concrete)
            self._traces[key] = concrete if runs else None, ranges
        return self._traces[key]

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
        if task.compiled:
            draw_as_plain_graphs_do()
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
