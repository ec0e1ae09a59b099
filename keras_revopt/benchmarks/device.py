"""Checking a machine's accelerator against its CPU."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.acquisition.examples import example_programs
from keras_revopt.surrogates import Backend
from keras_revopt.unroll import UnrolledTrainer

# TensorFlow multiplies float32 matrices with 10 bits on a recent GPU, and with 7 on a TPU.
_TOLERANCES = {"CPU": 1e-4, "GPU": 2e-2, "TPU": 1e-1}


class Check(NamedTuple):
    """One computation on the device: its distance from the CPU's, and the seconds of both."""

    name: str
    passed: bool
    error: float
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        return (
            f"{'ok' if self.passed else 'FAILED':6} {self.name:46} error {self.error:.0e}  "
            f"{self.seconds * 1000:8.1f} ms, reference on the CPU {self.cpu_seconds * 1000:.1f} ms"
        )


def default_device() -> str:
    found = [
        device for kind in ("TPU", "GPU", "CPU") for device in tf.config.list_logical_devices(kind)
    ]
    return found[0].name


def check_device(device: str | None = None, steps: int = 200) -> Iterator[Check]:
    """Runs the trainer, the likelihood and the acquisition on `device`, compiled by XLA.

    Example:
        >>> all(check.passed for check in check_device("GPU:0"))  # doctest: +SKIP
    """
    device = device or default_device()
    kind = tf.DeviceSpec.from_string(device).device_type
    known = [found.name for found in tf.config.list_logical_devices()]
    if not any(name.endswith(device.upper().split("DEVICE:")[-1].strip("/")) for name in known):
        raise ValueError(
            f"The device must be one that TensorFlow sees: {known}. Received: {device!r}."
        )
    tolerance = _TOLERANCES.get(kind.upper(), _TOLERANCES["TPU"])
    strategy = "checkpointed" if kind == "TPU" else "reversible"
    for optimizer in (keras.optimizers.SGD(0.02, momentum=0.9), keras.optimizers.Adam()):
        expected, cpu_seconds = _timed("CPU:0", _hypergradients, optimizer, steps, "stored")
        found, seconds = _timed(device, _hypergradients, optimizer, steps, strategy)
        error = _distance(found.gradients, expected.gradients)
        way = "reversed bit for bit" if found.strategy == "reversible" else found.strategy
        name = f"hypergradient, {type(optimizer).__name__}, {way}"
        yield Check(
            name, found.strategy == strategy and error < tolerance, error, seconds, cpu_seconds
        )
    backend = Backend(jit_compile=True, dtype="float32" if kind == "TPU" else "float64")
    for name in ("likelihood", "acquisition"):
        expected, cpu_seconds = _timed("CPU:0", _search_program, Backend(), name)
        found, seconds = _timed(device, _search_program, backend, name)
        error = _distance(found, expected)
        yield Check(f"{name} and its gradient", error < tolerance, error, seconds, cpu_seconds)


def _hypergradients(optimizer: Any, steps: int, strategy: str) -> Callable[[], Any]:
    x = np.random.default_rng(0).normal(size=(2000, 100)).astype("float32")
    data = tf.constant(x), tf.constant(x[:, :10].argmax(1))
    layers = [
        keras.layers.Dense(
            units, activation, kernel_initializer=keras.initializers.LecunNormal(seed)
        )
        for seed, (units, activation) in enumerate([(64, "tanh"), (64, "tanh"), (10, "softmax")])
    ]
    model = keras.Sequential([keras.Input((100,)), *layers])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    trainer = UnrolledTrainer(model, steps, 200, strategy=strategy)
    rates = {"learning_rate": tf.fill([steps], float(optimizer.learning_rate))}
    return lambda: trainer.hypergradients(data, data, rates)


def _search_program(backend: Backend, name: str) -> Callable[[], Any]:
    program, argument = example_programs(backend)[name]
    return lambda: program(argument)


def _timed(
    device: str, make: Callable[..., Callable[[], Any]], *arguments: Any
) -> tuple[Any, float]:
    with tf.device(device):
        run = make(*arguments)
        run()
        start = time.perf_counter()
        result = run()
        tf.test.experimental.sync_devices()
    return result, time.perf_counter() - start


def _distance(found: Any, expected: Any) -> float:
    # Compiled programs pad their results.
    pairs = zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
    return max(
        float(
            np.linalg.norm(np.ravel(own)[: np.size(other)] - np.ravel(other))
            / np.linalg.norm(other)
        )
        for own, other in pairs
    )
