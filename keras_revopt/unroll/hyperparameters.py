"""Checking a caller's hyperparameters, and laying the optimizer's out as tables."""

import functools
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Nest, Tensor
from keras_revopt.unroll.update import CLIPS, Update, hyperparameter_names, optimizer_of

FRACTIONS = ("momentum", "beta_1", "beta_2", "rho", "ema_momentum")
_RULES: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(FRACTIONS, ("from 0 to 1", lambda values: (values >= 0) & (values <= 1))),
    **dict.fromkeys(
        ["beta_1", "beta_2"], ("in [0, 1)", lambda values: (values >= 0) & (values < 1))
    ),
    **dict.fromkeys([*CLIPS, "epsilon"], ("positive", lambda values: values > 0)),
}


def as_float(value: Any, dtype: Any) -> Tensor:
    """A differentiable tensor of `dtype`, which Python floats reach without rounding twice."""
    if isinstance(value, keras.Variable):
        value = value.value
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def as_floats(value: Any, dtype: Any) -> Nest:
    """Like `as_float`. A list of numbers is one tensor; a list of arrays stays a list."""
    if isinstance(value, Mapping):
        return {key: as_floats(item, dtype) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(np.ndim(v) for v in tf.nest.flatten(value)):
        return [as_floats(item, dtype) for item in value]
    return as_float(value, dtype)


def sort(
    given: Mapping[str, Any], network: Network, steps: int
) -> tuple[dict[str, Tensor], dict[str, Nest]]:
    """The optimizer's as tables, `[1 or steps, 1 or variables]`, and those of the user's losses."""
    optimizer = optimizer_of(network.model)
    own = hyperparameter_names(optimizer)
    for name in given:
        if name not in own and name not in network.names:
            raise ValueError(
                f"A hyperparameter must be one of {type(optimizer).__name__}'s or an argument of "
                f"`loss` or `penalty`: {[*own, *network.names]}. Received: {name!r}."
            )
    missing = [name for name, required in network.names.items() if required and name not in given]
    if missing:
        raise ValueError(
            f"`loss` and `penalty` take {list(network.names)}. Add {missing} to `hyperparameters`."
        )
    named = {n: as_floats(v, network.dtype) for n, v in given.items() if n in network.names}
    tables = {n: _table(n, v, network, steps) for n, v in given.items() if n not in named}
    for name, value in {**named, **tables}.items():
        for tensor in tf.nest.flatten(value):
            _check_values(name, tensor, name in tables)
    return tables, named


def defaults(update: Update, given: Collection[str], steps: int) -> dict[str, Tensor]:
    """Tables of the optimizer's own values, for the hyperparameters that were not given."""
    optimizer, tables = update.optimizer, {}
    for name in update.names:
        if name in given:
            continue
        value = optimizer._learning_rate if name == "learning_rate" else getattr(optimizer, name)
        if callable(value) and not isinstance(
            value, keras.optimizers.schedules.LearningRateSchedule
        ):
            value = value()
        tables[name] = _table(name, value, update.network, steps)
    return tables


@functools.lru_cache(maxsize=8)
def _tabulate(schedule: Any, attributes: str, steps: int) -> Tensor:
    @tf.function(autograph=False)
    def rates() -> Tensor:
        return tf.map_fn(
            lambda step: as_float(schedule(step), tf.float64),
            tf.range(steps, dtype=tf.int64),
            fn_output_signature=tf.TensorSpec([], tf.float64),
        )

    with tf.init_scope():
        return rates()


def as_given(name: str, value: Any, dtype: Any, steps: int | None) -> Tensor:
    """One of the optimizer's hyperparameters as a tensor. A Keras schedule becomes `[steps]`."""
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule) and steps:
        value = _tabulate(value, repr(vars(value)), steps)
    try:
        return as_float(value, dtype)
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise ValueError(
            f"Hyperparameter {name!r} must be a number or an array. Received: {value!r:.80}"
        ) from error


def _table(name: str, value: Any, network: Network, steps: int) -> Tensor:
    count = len(network.trainable)
    # Plain numbers stay known inside a graph, to be checked and planned for.
    plain = isinstance(value, float | int | np.ndarray | np.generic)
    with tf.init_scope() if plain else nullcontext():
        tensor = as_given(name, value, network.dtype, steps)
        shape = tensor.shape.as_list()
        rows, columns = (*shape, 1, 1)[:2]
        if len(shape) > 2 or rows not in (1, steps) or columns not in (1, count):
            hint = f" For one value per variable, use [1, {count}]." if shape == [count] else ""
            raise ValueError(
                f"Hyperparameter {name!r} must be a scalar, have shape [steps] = [{steps}], or "
                f"have rank 2 and broadcast to [steps, trainable variables] = [{steps}, {count}]. "
                f"Received: shape {shape}.{hint}"
            )
        return tf.reshape(tensor, [rows, columns])


def _check_values(name: str, tensor: Tensor, of_optimizer: bool) -> None:
    values = tf.get_static_value(tensor)
    if values is None:
        return
    values = np.asarray(values)
    rules: list[tuple[str, Any]] = [
        ("finite", np.isfinite),
        *([_RULES[name]] if of_optimizer and name in _RULES else []),
    ]
    for rule, holds in rules:
        if not holds(values).all():
            raise ValueError(
                f"Hyperparameter {name!r} must be {rule}. Received: {values[~holds(values)][0]}."
            )
