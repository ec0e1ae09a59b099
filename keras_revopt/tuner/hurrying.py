"""Making a plain `fit` faster, with the same numbers.

Keras traces a training step twice if the optimizer and the metrics are not built yet, and goes
through Python for every batch. Neither is needed where nobody can see single batches.
"""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

STEPS_PER_EXECUTION = 32
WORTH_A_LOOP = 300  # steps, which repay the tracing of it
_BATCH_HOOKS = [name for name in vars(keras.callbacks.Callback) if "_batch_" in name]


def overrides(thing: Any, base: type, names: Iterable[str]) -> bool:
    return any(getattr(type(thing), name) is not getattr(base, name) for name in names)


def is_plain(model: keras.Model, given: dict[str, Any]) -> bool:
    """Whether `fit(**given)` is Keras's own loop over arrays, with nobody watching its batches."""
    data = [given.get(name) for name in ("x", "y", "sample_weight", "validation_data")]
    return (
        model.built
        and model.compiled
        and not model.run_eagerly
        and not overrides(model, keras.Model, ["fit", "evaluate", "train_step", "test_step"])
        and all(isinstance(array, np.ndarray | None) for array in tf.nest.flatten(data))
        and not any(map(given.get, ["verbose", "steps_per_epoch", "validation_steps"]))
        and all(
            type(callback).__module__.startswith("keras.")
            and not isinstance(callback, keras.callbacks.LambdaCallback)
            and not overrides(callback, keras.callbacks.Callback, _BATCH_HOOKS)
            for callback in given.get("callbacks", ())
        )
    )


class Hurry:
    """Prepares the model of one `fit(*args, **kwargs)`.

    Attributes:
        applied: whether it changed anything.
    """

    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        _, *names = inspect.signature(keras.Model.fit).parameters
        self._given = dict(zip(names, args, strict=False)) | kwargs
        self.applied = False

    def prepare(self, model: keras.Model) -> None:
        given = self._given
        if not is_plain(model, given):
            return
        self.applied = True
        size = given.get("batch_size") or 32
        steps = math.ceil(len(tf.nest.flatten(given.get("x"))[0]) / size) * given.get("epochs", 1)
        if model.steps_per_execution == 1 and steps >= WORTH_A_LOOP:
            model.steps_per_execution = STEPS_PER_EXECUTION
        batch = given.get("x"), given.get("y"), given.get("sample_weight")
        model._symbolic_build(data_batch=tf.nest.map_structure(lambda a: _sample(a, size), batch))


def _sample(array: np.ndarray | None, size: int) -> np.ndarray | None:
    if array is None:
        return None
    return array[:size].astype(keras.config.floatx()) if array.dtype.kind == "f" else array[:size]
