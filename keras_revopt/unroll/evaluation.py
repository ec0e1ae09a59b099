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


class Sources(NamedTuple):
    """What the validation loss is differentiated for."""

    weights: list[Tensor]
    statistics: dict[int, Tensor]
    data: dict[int, Tensor]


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

        @tf.custom_gradient
        def evaluate(*flat: Tensor) -> tuple[Tensor, Callable[..., list[Tensor]]]:
            def sums(layout: Layout, tensors: list[Tensor]) -> Nest:
                arguments = detached((sources, others, tensors))
                return self._sums(arguments, layout, metric, differentiate)

            if isinstance(data, tf.data.Dataset):
                zeros = zeros_like(sources) if differentiate else ()
                count, total, slopes = self._over_dataset(data, sums, zeros)
            else:
                count, total, slopes = sums(*data)

            def backward(upstream: Tensor) -> list[Tensor]:
                return [s * tf.cast(upstream / count, s.dtype) for s in tf.nest.flatten(slopes)]

            return total / count, backward

        flat = tf.nest.flatten(sources) if differentiate else []
        return evaluate(*flat)

    def _over_dataset(self, dataset: Any, sums: Callable, zeros: Nest) -> Nest:
        layout, dtype = layout_of(dataset)[0], self._network.dtype
        cardinality = tf.get_static_value(dataset.cardinality())
        if cardinality in (0, tf.data.INFINITE_CARDINALITY):
            raise ValueError(
                "A validation dataset must be finite and not empty. Received: "
                f"{'an infinite' if cardinality else 'an empty'} one. Use `dataset.take(count)`."
            )
        iterator = iter(dataset)

        def body(batch: Any, totals: Nest) -> tuple:
            flat = [t for t in tf.nest.flatten(batch.get_value()) if t is not None]
            more = sums(layout, as_arrays((tuple(flat), None, None), dtype)[1])
            return iterator.get_next_as_optional(), tf.nest.map_structure(tf.add, totals, more)

        zero = tf.zeros([], dtype)
        start = [iterator.get_next_as_optional(), (zero, zero, zeros)]
        return loop(lambda batch, _: batch.has_value(), body, start)[1]

    def _sums(self, arguments: Nest, layout: Layout, metric: Any, differentiate: bool) -> Nest:
        """The number of examples, and the sums over them of the loss and of its derivative."""
        network = self._network
        sources, others, tensors = arguments

        def any_length(tensor: Tensor) -> Any:
            return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)

        while True:
            # A trace may meet Keras variables that training did not read.
            others = others + [tf.convert_to_tensor(v.value) for v in network.others[len(others) :]]
            specs = (specs_of((sources, others)), [any_length(tensor) for tensor in tensors])
            key = (repr(specs), layout.key, metric, differentiate)
            if key not in self._traces:
                function = self._function(layout, metric, differentiate)
                self._traces[key] = trace(function, specs, jit_compile=False)[1]
            if len(others) == len(network.others):
                break
        concrete = self._traces[key]
        vetting.check_closure(network, concrete)
        flat = tf.nest.flatten((sources, others, tensors))
        return concrete._call_flat(flat, concrete.captured_inputs)

    def _function(self, layout: Layout, metric: Any, differentiate: bool) -> Callable[..., Nest]:
        network, size = self._network, self._batch_size

        def one_batch(sources: Sources, others: list[Tensor], batch: list[Tensor]) -> Nest:
            own = sources._replace(data={index: batch[index] for index in sources.data})
            others = [own.statistics.get(index, other) for index, other in enumerate(others)]
            loss = network.validation_loss(own.weights, others, layout.pack(batch), metric)
            count = tf.cast(tf.shape(batch[0])[0], loss.dtype)
            with vetting.naming_the_layer(network):
                slopes = derivatives.pull_back(loss, own, count) if differentiate else None
            return count * loss, slopes

        def validate(state: Nest, tensors: list[Tensor]) -> Nest:
            (sources, others), count = state, tf.shape(tensors[0])[0]

            def body(first: Tensor, total: Tensor, slopes: Nest) -> tuple:
                batch = [tensor[first : first + size] for tensor in tensors]
                loss, own = one_batch(sources, others, batch)
                if differentiate:
                    rows = tf.range(first, tf.minimum(first + size, count))[:, None]
                    data = {
                        index: tf.tensor_scatter_nd_add(total, rows, own.data[index])
                        for index, total in slopes.data.items()
                    }
                    weights, statistics = tf.nest.map_structure(tf.add, slopes[:2], own[:2])
                    slopes = Sources(weights, statistics, data)
                return first + size, total + loss, slopes

            start = (0, tf.zeros([], network.dtype), zeros_like(sources) if differentiate else ())
            _, total, slopes = tf.while_loop(
                lambda first, *_: first < count, body, start, parallel_iterations=1
            )
            return tf.cast(count, network.dtype), total, slopes

        return validate
