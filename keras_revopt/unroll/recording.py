"""A `tf.data.Dataset`, read once and kept, so that each batch can be had again exactly.

Batches that repeat are kept once. Up to `_ON_DEVICE` bytes they all go to the device. Beyond that,
only a small window of them is there at a time, and past `_IN_MEMORY` they are in a temporary file.
"""

import functools
import os
import tempfile
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.unroll.batches import Layout, Use
from keras_revopt.unroll.program import Nest, Tensor

_IN_MEMORY = 64 * 2**20
_ON_DEVICE = 32 * 2**20
_WINDOW_BYTES = 8 * 2**20
_WINDOW_STEPS = 64
_SAMPLED = 251  # bytes of each tensor, by which a batch is looked up
MOST_SHAPES = 8


class Windows:
    """Batches of a recording. A window holds a table for each shape that batches come in."""

    def __init__(self, layout: Layout, longest: int) -> None:
        self.layout, self.longest = layout, longest

    def use(self, window: Nest, step: Tensor, use: Use) -> Nest:
        kind, row = tf.unstack(tf.gather(window["places"], step - window["first"]))

        def take(tables: list[Tensor]) -> Nest:
            return use([tf.gather(table, row) for table in tables], None)

        branches = [functools.partial(take, tables) for tables in window["tables"]]
        if len(branches) == 1:
            return branches[0]()
        return tf.switch_case(kind, branches)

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
        self._offsets: dict[int, int] = {}  # of the latest batch with this hash of a sample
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
        self._whole = None
        if self._file.seek(0, os.SEEK_END) <= _ON_DEVICE:
            counts = np.bincount([kind for kind, _ in set(self._places)])
            # Powers of two, so that a chance repeat does not compile the run again.
            self._depths = [1 << int(count - 1).bit_length() for count in counts]
            self.batches = Windows(layout, self.steps)
            self._whole = self.window(tf.constant(0))
        else:
            size = sum(table.nbytes for kind in self._shapes for table in self._tables(kind, 1))
            length = int(np.clip(_WINDOW_BYTES // size, 1, _WINDOW_STEPS))
            self._depths, self.batches = [length] * len(self._shapes), Windows(layout, length)

    def window(self, first: Tensor) -> Nest:
        """The batches from step `first` on."""
        if self._whole:
            return self._whole
        if tf.executing_eagerly():
            loaded = [tf.convert_to_tensor(array) for array in self._read(int(first))]
        else:
            kinds = zip(self._depths, self._shapes, strict=True)
            shapes = [(self.batches.longest, 2), *((n, *s) for n, kind in kinds for s in kind)]
            dtypes = [tf.int32, *self._dtypes * len(self._shapes)]
            loaded = tf.numpy_function(self._read, [first], dtypes, stateful=False)
            loaded = [tf.ensure_shape(t, shape) for t, shape in zip(loaded, shapes, strict=True)]
        width = len(self._dtypes)
        tables = [loaded[start : start + width] for start in range(1, len(loaded), width)]
        return {"first": first, "places": loaded[0], "tables": tables}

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
        content = b"".join(map(_bytes, arrays))
        # Hashing all of a batch would take as long as training a small model on it.
        key = hash((shapes, *(_bytes(a)[:: a.nbytes // _SAMPLED | 1].tobytes() for a in arrays)))
        self._file.seek(self._offsets.get(key, 0))
        if key not in self._offsets or self._file.read(len(content)) != content:
            self._offsets[key] = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
            for extremes, array in zip(self.extremes, arrays, strict=True):
                seen = [*extremes, array.min(initial=0), array.max(initial=0)]
                extremes[:] = min(seen), max(seen)
        self._places.append((self._shapes.index(shapes), self._offsets[key]))

    def _read(self, first: int) -> list[np.ndarray]:
        """Each step's kind of shape and row `[longest, 2]`, followed by the tables."""
        places = np.zeros((self.batches.longest, 2), np.int32)
        tables = list(map(self._tables, self._shapes, self._depths))
        rows: list[dict[int, int]] = [{} for _ in tables]
        for step, (kind, offset) in enumerate(self._places[first : first + len(places)]):
            if offset not in rows[kind]:
                row = rows[kind][offset] = len(rows[kind])
                self._file.seek(offset)
                for table in tables[kind]:
                    self._file.readinto(_bytes(table[row : row + 1]))
            places[step] = kind, rows[kind][offset]
        return [places, *(table for kind in tables for table in kind)]

    def _tables(self, shapes: tuple, depth: int) -> list[np.ndarray]:
        pairs = zip(shapes, self._dtypes, strict=True)
        return [np.zeros((depth, *shape), dtype.as_numpy_dtype) for shape, dtype in pairs]


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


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
