"""Runs functions of tensors as graphs that are traced once per process."""

import contextlib
import copy
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from threadpoolctl import ThreadpoolController

Tensor = Any  # a tf.Tensor inside a graph, often a NumPy array outside
_LIMITING_BLAS = threading.Lock()


@dataclass(frozen=True)
class Backend:
    """How the model's arithmetic runs.

    Without XLA a function is traced once, with every dimension unknown. With XLA, shapes are
    static, so callers pad to `size(n)` and a function compiles once per doubling.

    Args:
        jit_compile: whether to compile with XLA.
        dtype: "float64" or "float32".
    """

    jit_compile: bool = False
    dtype: str = "float64"

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f'dtype must be "float32" or "float64". Received: {self.dtype!r}')

    @classmethod
    def choose(cls, jit_compile: bool | str = "auto", dtype: str = "auto") -> "Backend":
        """Resolves "auto": XLA on a GPU or TPU, and float32 on a TPU."""
        devices = {device.device_type for device in tf.config.get_visible_devices()}
        if jit_compile == "auto":
            jit_compile = bool(devices & {"GPU", "TPU"})
        if dtype == "auto":
            dtype = "float32" if "TPU" in devices and jit_compile else "float64"
        return cls(bool(jit_compile), dtype)

    @property
    def jitter(self) -> float:
        """The smallest variance, relative to the signal's, that a Cholesky factor resolves."""
        return 1e-10 if self.dtype == "float64" else 2e-6

    def size(self, count: int, least: int = 32) -> int:
        """The length that an axis of `count` entries is padded to."""
        return max(least, 1 << (count - 1).bit_length()) if self.jit_compile else count

    def bind(self, function: Callable, *constants: Any) -> "Program":
        """Returns `x -> function(x, *constants)`, which takes and returns NumPy arrays.

        `constants` are nests of tuples, lists and dictionaries. Their arrays and tensors are
        inputs of the graph; every other leaf must be hashable, and a new value traces again.
        """
        return Program(self, function, constants)


class Program:
    """A function with all its arguments but the first already on the device."""

    def __init__(self, backend: Backend, function: Callable, constants: tuple) -> None:
        self.backend, self.function = backend, function
        self._tensors: list[Tensor] = []
        self._layout = self._flatten(constants)
        self._graphs: dict[tuple, Any] = {}

    def __call__(self, x: np.ndarray) -> Any:
        with self._settings():
            graph = self._graph(x)
            inputs = [tf.convert_to_tensor(np.asarray(x, self.backend.dtype)), *self._tensors]
            # The public call checks its arguments for longer than these small graphs run.
            outputs = graph._call_flat(inputs, graph.captured_inputs)
        return _to_numpy(outputs)

    def sibling(self, function: Callable) -> "Program":
        """Another function of the same constants, which are not copied again."""
        other = copy.copy(self)
        other.function, other._graphs = function, {}
        return other

    def export(self, x: np.ndarray) -> tuple[Any, list[Tensor]]:
        """The `tf.function` behind this program and its flat arguments, to inspect or time."""
        function = _function(self.function, self._layout, self.backend.jit_compile)
        return function, [tf.constant(x, self.backend.dtype), *self._tensors]

    def compiler_ir(self, x: np.ndarray, stage: str = "hlo") -> str:
        """What XLA is given for this program, as text."""
        function, arguments = self.export(x)
        with self._settings():
            return function.experimental_get_compiler_ir(*arguments)(stage=stage)

    def _graph(self, x: np.ndarray) -> Any:
        key = x.shape if self.backend.jit_compile else (None,) * x.ndim
        if key not in self._graphs:
            specs = [(key, tf.as_dtype(self.backend.dtype))]
            for tensor in self._tensors:
                shape = tuple(tensor.shape) if self.backend.jit_compile else (None,) * tensor.ndim
                specs.append((shape, tensor.dtype))
            self._graphs[key] = _trace(
                self.function, self._layout, tuple(specs), self.backend.jit_compile
            )
        return self._graphs[key]

    def _settings(self) -> contextlib.AbstractContextManager:
        if self.backend.jit_compile or _has_accelerator():
            return full_float32
        # Handing an operation to another thread takes longer than most of these run.
        return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")

    def _flatten(self, nest: Any) -> tuple:
        """Moves the arrays of `nest` to `_tensors` and returns a hashable plan of the rest."""
        if isinstance(nest, np.ndarray | np.generic | tf.Tensor):
            array = np.asarray(nest)
            dtype = self.backend.dtype if array.dtype.kind == "f" else None
            self._tensors.append(tf.convert_to_tensor(np.asarray(array, dtype)))
            return ("tensor", None)
        if isinstance(nest, dict):
            return (dict, tuple(self._flatten(item) for item in nest.items()))
        if isinstance(nest, tuple | list):
            return (type(nest), tuple(self._flatten(item) for item in nest))
        return ("static", nest)


def pad(array: np.ndarray, size: int, value: float = 0.0) -> np.ndarray:
    """Extends the first axis to `size` with `value`."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), value)])


def _rebuild(layout: tuple, tensors: Iterator[Tensor]) -> Any:
    kind, content = layout
    if kind == "tensor":
        return next(tensors)
    if kind == "static":
        return content
    items = [_rebuild(item, tensors) for item in content]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _to_numpy(nest: Any) -> Any:
    if isinstance(nest, tf.Tensor):
        return np.asarray(nest.numpy(), np.float64 if nest.dtype.is_floating else None)
    if isinstance(nest, tuple | list):
        items = [_to_numpy(item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return tf.nest.map_structure(_to_numpy, nest) if tf.nest.is_nested(nest) else nest


def _function(function: Callable, layout: tuple, jit_compile: bool) -> Any:
    def program(x: Tensor, *tensors: Tensor) -> Any:
        return function(x, *_rebuild(layout, iter(tensors)))

    return tf.function(program, autograph=False, jit_compile=jit_compile)


@functools.lru_cache(maxsize=128)
def _trace(function: Callable, layout: tuple, specs: tuple, jit_compile: bool) -> Any:
    signature = [tf.TensorSpec(shape, dtype) for shape, dtype in specs]
    with _no_collections:
        return _function(function, layout, jit_compile).get_concrete_function(*signature)


@functools.cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


class _ProcessWide:
    """A setting of the whole process, in force while any thread is inside a `with` block."""

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._setting, self._users = setting, 0
        self._lock, self._undo = threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@_ProcessWide
@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Accelerators round the operands of float32 products to 8 or 11 bits unless told not to."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(enabled)


@_ProcessWide
@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Tracing would set off a full collection, which takes as long once TensorFlow is loaded."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each small NumPy product OpenBLAS's threads spin, on the cores TensorFlow needs.

    The limit is process-wide, and only the thread that set it may lift it.
    """
    with contextlib.ExitStack() as stack:
        if _LIMITING_BLAS.acquire(blocking=False):
            stack.callback(_LIMITING_BLAS.release)
            stack.enter_context(_blas().limit(limits=1))
        yield


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
