"""The batch of each step, as a function of the step, so that it can be had again."""

from collections.abc import Callable
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.unroll.program import Nest, Tensor

PARTS = ("x", "y", "sample_weight")
_SHUFFLE_ROUNDS = 3

Use = Callable[[list[Tensor], Tensor | None], Nest]


class Layout:
    """Where the tensors of `(x, y, sample_weight)` lie in a flat list, without the `None`s."""

    def __init__(self, example: tuple) -> None:
        self._nest = tf.nest.map_structure(lambda leaf: leaf is not None, example)
        self.key = repr(self._nest)

    def pack(self, flat: list[Tensor]) -> tuple:
        tensors = iter(flat)
        return tf.nest.map_structure(lambda there: next(tensors) if there else None, self._nest)


class Batches(Protocol):
    """How compiled code picks a step's batch out of a window of data.

    Attributes:
        longest: The most steps that one window serves.
    """

    layout: Layout
    longest: int

    def use(self, window: Nest, step: Tensor, use: Use) -> Nest:
        """`use(batch, rows)`, where `rows` are the batch's positions in the data, if it has any."""

    def example(self, window: Nest) -> list[Tensor]:
        """A batch of the first step's shape."""


class Rows:
    """Batches of arrays. The window is all the data, and the order to take it in."""

    def __init__(self, layout: Layout, count: int, size: int, steps: int, shuffle: bool) -> None:
        self.layout, self.longest = layout, steps
        self._count, self._size, self._shuffle = count, min(size, count), shuffle

    def window(self, data: list[Tensor], seed: Tensor) -> Nest:
        if not self._shuffle:
            return {"data": data}
        epochs = self.longest * self._size // self._count + 1

        def draw(shape: list[int], stream: int, limit: int) -> Tensor:
            key = tf.stack([seed, stream])
            return tf.random.stateless_uniform(shape, key, 0, limit, tf.int32)

        with tf.device("CPU:0"):  # so that every device takes the same batches
            order = tf.argsort(draw([self._count], 0, tf.int32.max))
            turns = draw([epochs, _SHUFFLE_ROUNDS], 1, self._count)
        return {"data": data, "order": order, "turns": turns}

    def use(self, window: Nest, step: Tensor, use: Use) -> Nest:
        def take(rows: Tensor) -> Nest:
            return use([tf.gather(tensor, rows) for tensor in window["data"]], rows)

        count, size = self._count, self._size
        if self._shuffle:
            # Each epoch turns one random order by new amounts: a fresh permutation at no cost.
            position = tf.cast(step, tf.int64) * size + np.arange(size)
            rows = tf.cast(position % count, tf.int32)
            for turn in tf.unstack(tf.gather(window["turns"], position // count), axis=1):
                rows = tf.gather(window["order"], (rows + turn) % count)
            return take(rows)
        first = step % -(-count // size) * size
        if count % size == 0:
            return take(first + tf.range(size))
        return tf.cond(
            first + size <= count,
            lambda: take(first + tf.range(size)),
            lambda: take(first + tf.range(count % size)),
        )

    def example(self, window: Nest) -> list[Tensor]:
        return [tensor[: self._size] for tensor in window["data"]]


def unpack(data: Any, name: str) -> tuple:
    """`(x, y, sample_weight)` from a tuple of one to three of them, or from a `Dataset`."""
    if isinstance(data, tf.data.Dataset):
        return data, None, None
    if not isinstance(data, tuple | list) or not 1 <= len(data) <= 3:
        raise ValueError(
            f"`{name}` must be (x, y), (x, y, sample_weight) or a tf.data.Dataset. "
            f"Received: {type(data).__name__}."
        )
    return (*data, None, None)[:3]


def as_arrays(data: tuple, dtype: Any) -> tuple[Layout, list[Tensor]]:
    """`(x, y, sample_weight)` as tensors of one length. Floats take `dtype`, as in `fit`."""
    data = tuple(_as_tensors(part, dtype) for part in data)
    flat = [tensor for tensor in tf.nest.flatten(data) if tensor is not None]
    lengths = {tensor.shape[0] if tensor.shape.rank else 0 for tensor in flat}
    if data[0] is None or len(lengths) > 1 or 0 in lengths:
        x, y, weight = tf.nest.map_structure(lambda t: t if t is None else str(t.shape), data)
        raise ValueError(
            "`x`, `y` and `sample_weight` must have the same number of examples, at least one. "
            f"Received shapes: x={x}, y={y}, sample_weight={weight}."
        )
    return Layout(data), flat


def _as_tensors(part: Any, dtype: Any) -> Nest:
    if part is None:
        return None
    if isinstance(part, dict):
        return {key: _as_tensors(item, dtype) for key, item in part.items()}
    if isinstance(part, list | tuple) and all(hasattr(item, "shape") for item in part) and part:
        return tuple(_as_tensors(item, dtype) for item in part)
    if isinstance(part, keras.Variable):
        part = part.value
    if not isinstance(part, tf.Tensor | tf.Variable):
        if not isinstance(part, list | tuple) and not hasattr(part, "__array__"):
            raise TypeError(
                "Data must be dense arrays or a tf.data.Dataset, which can be replayed. "
                f"Received: {type(part).__name__}. Wrap a generator in "
                "`tf.data.Dataset.from_generator`."
            )
        part = np.asarray(part)
        # A table whose columns mix floats and booleans comes as objects.
        is_mixed = part.dtype == object and not any(isinstance(v, str | bytes) for v in part.flat)
        if part.dtype.kind == "f" or is_mixed:
            part = part.astype(dtype.as_numpy_dtype, copy=False)
        with tf.init_scope():  # or a graph would hold a copy as a constant
            return tf.convert_to_tensor(part)
    tensor = part if isinstance(part, tf.Tensor) else tf.convert_to_tensor(part)
    return tf.cast(tensor, dtype) if tensor.dtype.is_floating and tensor.dtype != dtype else tensor
