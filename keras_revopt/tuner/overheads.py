"""Sparing short trials the fixed costs and the noise that keras-tuner adds to each."""

import ctypes
import gc
import logging
import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch

SMALL = 2_000_000  # weights, of which a spare copy is no burden


def count_weights(model: Any) -> int:
    return sum(math.prod(variable.shape) for variable in model.weights)


@contextmanager
def expected_retracing() -> Iterator[None]:
    """TensorFlow takes the steps of successive models for one function that keeps retracing."""

    def is_news(record: logging.LogRecord) -> bool:
        return not re.search(r"<function \w*Trainer\..* tf.function retracing", record.getMessage())

    tf.get_logger().addFilter(is_news)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_news)


class Sweeper:
    """Frees the models of earlier trials, which only the garbage collector can.

    A collection takes about 0.2 s once TensorFlow is loaded, and keras-tuner runs two for each
    trial. This runs one, and only when it frees much or adds little to the time.
    """

    def __init__(self) -> None:
        self._weights = 0
        self._due = time.monotonic() + 5

    def note(self, model: Any) -> None:
        self._weights += count_weights(model) if model.built else SMALL

    def sweep(self) -> None:
        start = time.monotonic()
        if self._weights >= SMALL or start >= self._due:
            gc.collect()
            if sys.platform == "linux":  # glibc keeps freed pages, a few more with each model.
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            self._weights, self._due = 0, start + 20 * (time.monotonic() - start)


class KeepBestEpoch(SaveBestEpoch):
    """Holds a small model's best weights in memory, and writes the file once, on `write`."""

    _kept: tuple[Any, list[Any]] | None = None

    def _save_model(self) -> None:
        if count_weights(self.model) < SMALL:
            self._kept = self.model, self.model.get_weights()
        else:
            self._kept = None
            super()._save_model()

    def write(self) -> None:
        if self._kept:
            (model, best), self._kept = self._kept, None
            last = model.get_weights()
            model.set_weights(best)
            model.save_weights(self.filepath)
            model.set_weights(last)
