"""Traced functions, loops and stacks that work both eagerly and inside a graph.

Run eagerly, Python drives compiled chunks of steps, so nothing outside them is traced. Inside a
user's `tf.function` or an export, the same code becomes `tf.while_loop`s round the same chunks.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorflow as tf

Nest = Any
Tensor = Any

# Tracing swaps attributes of the model for a moment, so one thread traces at a time.
TRACING = threading.RLock()


class Program:
    """A function of nests of tensors, traced once for each set of shapes.

    Every call must pass the same structure and dtypes. That saves `tf.function`'s dispatch, which
    costs as much as several training steps of a small model.
    """

    def __init__(self, function: Callable[..., Nest], jit_compile: bool = False) -> None:
        self._function, self._jit_compile = function, jit_compile
        self._traces: dict[tuple, tuple[Any, Any]] = {}

    def __call__(self, *arguments: Nest) -> Nest:
        flat = tf.nest.flatten(arguments)
        concrete = self._trace(arguments, flat)[1]
        return concrete._call_flat(flat, concrete.captured_inputs)

    @property
    def traced(self) -> bool:
        return bool(self._traces)

    def prepare(self, *arguments: Nest) -> None:
        """Traces now, and compiles on another core by running these arguments there."""
        self.concrete(*arguments)
        device = default_device()

        def run() -> None:
            # Any error comes again in the call that matters.
            with suppress(tf.errors.OpError), tf.device(device):
                self(*arguments)

        threading.Thread(target=run, name="keras_revopt compile").start()

    def concrete(self, *arguments: Nest) -> Any:
        """The `ConcreteFunction` for these tensors. It takes them flattened."""
        return self._trace(arguments, tf.nest.flatten(arguments))[1]

    def function(self, *arguments: Nest) -> Any:
        """The `tf.function` for these tensors. It takes them flattened."""
        return self._trace(arguments, tf.nest.flatten(arguments))[0]

    def _trace(self, arguments: Nest, flat: list[Tensor]) -> tuple[Any, Any]:
        key = tuple(tensor._shape_tuple() for tensor in flat)
        if key not in self._traces:
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in flat]
            layout = tf.nest.pack_sequence_as(arguments, specs)
            with TRACING:
                if key not in self._traces:
                    self._traces[key] = trace(self._function, layout, self._jit_compile)
        return self._traces[key]


def trace(function: Callable[..., Nest], specs: Nest, jit_compile: bool) -> tuple[Any, Any]:
    """`function` as a `tf.function` of the flattened `specs`, and its one trace."""

    def flat_function(*flat: Tensor) -> Nest:
        # Inside a strategy's scope, Keras would divide each loss by the number of replicas.
        tf.compat.v1.get_default_graph()._distribution_strategy_stack = []
        return function(*tf.nest.pack_sequence_as(specs, flat))

    flat_function.__name__ = function.__name__.strip("_<>")
    wrapped = tf.function(flat_function, autograph=False, jit_compile=jit_compile or None)
    with TRACING:
        return wrapped, wrapped.get_concrete_function(*tf.nest.flatten(specs))


def loop(condition: Callable[..., Tensor], body: Callable[..., tuple], values: list) -> list:
    """`tf.while_loop`. Run eagerly it updates `values` in place, so that old ones are freed."""
    if not tf.executing_eagerly():
        return list(tf.while_loop(condition, body, tuple(values), parallel_iterations=1))
    while condition(*values):
        values[:] = body(*values)
    return values


class Stack:
    """Operations on a stack of nests that fit `specs`: a list eagerly, tensor lists in a graph."""

    def __init__(self, specs: Nest) -> None:
        self._layout, self._specs = specs, tf.nest.flatten(specs)

    def empty(self) -> list:
        if tf.executing_eagerly():
            return []
        return [
            tf.raw_ops.EmptyTensorList(
                element_shape=-1, max_num_elements=-1, element_dtype=spec.dtype
            )
            for spec in self._specs
        ]

    def push(self, stack: list, item: Nest) -> list:
        if tf.executing_eagerly():
            stack.append(item)
            return stack
        return [
            tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=tensor)
            for handle, tensor in zip(stack, tf.nest.flatten(item), strict=True)
        ]

    def pop(self, stack: list) -> tuple[list, Nest]:
        if tf.executing_eagerly():
            return stack, stack.pop()
        popped = [
            tf.raw_ops.TensorListPopBack(
                input_handle=handle, element_shape=-1, element_dtype=spec.dtype
            )
            for handle, spec in zip(stack, self._specs, strict=True)
        ]
        item = [tf.ensure_shape(p[1], s.shape) for p, s in zip(popped, self._specs, strict=True)]
        return [p[0] for p in popped], tf.nest.pack_sequence_as(self._layout, item)

    def top(self, stack: list) -> Nest:
        return stack[-1] if tf.executing_eagerly() else self.pop(stack)[1]


def default_device() -> str:
    """Where TensorFlow would run an operation now."""
    with tf.init_scope():
        return (tf.zeros([]) + 0).device


def specs_of(tensors: Nest) -> Nest:
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), tensors)


def zeros_like(tensors: Nest) -> Nest:
    return tf.nest.map_structure(lambda t: tf.zeros(t.shape, t.dtype), tensors)


def bytes_of(tensors: Nest) -> int:
    return sum(t.shape.num_elements() * t.dtype.size for t in tf.nest.flatten(tensors))
