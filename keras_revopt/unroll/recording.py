"""A `tf.data.Dataset`, read once and kept, so that each batch can be had again exactly.

Batches that repeat are kept once. Past `_IN_MEMORY` bytes they go to a temporary file, and only a
small window of them is on the device at a time.
"""

import functools
import hashlib
import tempfile
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.unroll.batches import Layout, Use
from keras_revopt.unroll.program import Nest, Tensor

_IN_MEMORY = 64 * 2**20
_WINDOW_BYTES = 4 * 2**20
_WINDOW_STEPS = 64
MOST_SHAPES = 8


class Windows:
    """Batches of a recording. A window holds a table for each shape that batches come in."""

    def __init__(self, layout: Layout, shapes: list[tuple], dtypes: list[Any]) -> None:
        self.layout, self.shapes, self.dtypes = layout, shapes, dtypes
        size = sum(
            int(np.prod(shape)) * dtype.size
            for kind in shapes
            for shape, dtype in zip(kind, dtypes, strict=True)
        )
        self.longest = int(np.clip(_WINDOW_BYTES // size, 1, _WINDOW_STEPS))

    def use(self, window: Nest, step: Tensor, use: Use) -> Nest:
        row = step - window["first"]

        def take(tables: list[Tensor]) -> Nest:
            return use([tf.gather(table, row) for table in tables], None)

        branches = [functools.partial(take, tables) for tables in window["tables"]]
        if len(branches) == 1:
            return branches[0]()
        return tf.switch_case(tf.gather(window["kinds"], row), branches)

    def example(self, window: Nest) -> list[Tensor]:
        return [table[0] for table in window["tables"][0]]


class Recording:
    """The batches of a run. The dataset starts again whenever it ends.

    Args:
        steps: How many batches to take, or `None` to take `epochs` whole passes.
    """

    def __init__(self, dataset: Any, steps: int | None, epochs: int | None, dtype: Any) -> None:
        layout, specs = layout_of(dataset)
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("An infinite dataset has no epochs. Give the trainer `steps` instead.")
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._dtypes = [dtype if spec.dtype.is_floating else spec.dtype for spec in specs]
        self._shapes: list[tuple] = []
        self._places: list[tuple[int, int]] = []  # each step's kind of shape, and file offset
        self.extremes: list[list] = [[] for _ in specs]  # of each tensor
        self._offsets: dict[tuple, int] = {}
        passes = 0
        while passes != epochs and len(self._places) != steps:
            before, passes = len(self._places), passes + 1
            for element in dataset if steps is None else dataset.take(steps - before):
                self._keep([t for t in tf.nest.flatten(element) if t is not None])
            if len(self._places) == before:
                raise ValueError(
                    "A dataset must yield batches on every pass. Received: one that was empty on "
                    f"pass {passes}, after {before} batches. If it reads a one-shot generator, "
                    "give `from_generator` a function that makes a new one."
                )
        self.steps = len(self._places)
        self.batches = Windows(layout, self._shapes, self._dtypes)

    def window(self, first: Tensor) -> Nest:
        """The batches from step `first` on."""
        length = self.batches.longest
        shapes = [(length,), *((length, *shape) for kind in self._shapes for shape in kind)]
        if tf.executing_eagerly():
            loaded = [tf.convert_to_tensor(array) for array in self._read(int(first))]
        else:
            dtypes = [tf.int32, *self._dtypes * len(self._shapes)]
            loaded = tf.numpy_function(self._read, [first], dtypes, stateful=False)
            loaded = [tf.ensure_shape(t, shape) for t, shape in zip(loaded, shapes, strict=True)]
        width = len(self._dtypes)
        tables = [loaded[start : start + width] for start in range(1, len(loaded), width)]
        return {"first": first, "kinds": loaded[0], "tables": tables}

    def _keep(self, tensors: list[Tensor]) -> None:
        pairs = zip(tensors, self._dtypes, strict=True)
        arrays = [np.asarray(tensor, dtype.as_numpy_dtype) for tensor, dtype in pairs]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._shapes:
            if len(self._shapes) == MOST_SHAPES:
                raise ValueError(
                    f"A dataset's batches may come in at most {MOST_SHAPES} shapes, since each is "
                    f"compiled. Received one more: {shapes}. Pad them to a few fixed lengths."
                )
            self._shapes.append(shapes)
        content = b"".join(array.tobytes() for array in arrays)
        key = (shapes, hashlib.sha256(content).digest())
        if key not in self._offsets:
            self._offsets[key] = self._file.tell()
            self._file.write(content)
            for extremes, array in zip(self.extremes, arrays, strict=True):
                seen = [*extremes, array.min(initial=0), array.max(initial=0)]
                extremes[:] = min(seen), max(seen)
        self._places.append((self._shapes.index(shapes), self._offsets[key]))

    def _read(self, first: int) -> list[np.ndarray]:
        length = self.batches.longest
        kinds = np.zeros(length, np.int32)
        tables = [
            [
                np.zeros((length, *shape), dtype.as_numpy_dtype)
                for shape, dtype in zip(kind, self._dtypes, strict=True)
            ]
            for kind in self._shapes
        ]
        for row, (kind, offset) in enumerate(self._places[first : first + length]):
            kinds[row] = kind
            self._file.seek(offset)
            for table in tables[kind]:
                self._file.readinto(table[row : row + 1].reshape(-1).view(np.uint8).data)
        return [kinds, *(table for kind in tables for table in kind)]


def layout_of(dataset: Any) -> tuple[Layout, list[Any]]:
    """The layout of a dataset's elements and their flat specs, which must be batches of numbers."""
    example = keras.utils.unpack_x_y_sample_weight(dataset.element_spec)
    specs = [spec for spec in tf.nest.flatten(example) if spec is not None]
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string or spec.shape.rank == 0:
            raise ValueError(
                f"A dataset must yield batches of dense numbers. Received: {spec}. Call "
                "`dataset.batch(size)`, and encode any text with `dataset.map`."
            )
    return Layout(example), specs
