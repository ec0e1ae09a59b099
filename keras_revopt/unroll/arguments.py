"""Checking the trainer's arguments before anything is traced."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from keras_revopt.unroll.plan import STRATEGIES

MOST_STEPS = 10_000_000


@dataclass(frozen=True)
class Options:
    """The arguments of `UnrolledTrainer`."""

    steps: int | None
    epochs: int | None
    batch_size: int
    shuffle: bool
    seed: int
    strategy: str
    memory_budget: int | None
    jit_compile: bool | str
    loss: Callable[..., Any] | None
    penalty: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(
                "Give either `steps` or `epochs`. "
                f"Received: steps={self.steps}, epochs={self.epochs}"
            )
        for name in ("steps", "epochs", "batch_size", "memory_budget"):
            value = getattr(self, name)
            if value is not None or name == "batch_size":
                whole = name == "memory_budget" and isinstance(value, float) and value.is_integer()
                object.__setattr__(
                    self, name, positive_integer(name, int(value) if whole else value)
                )
        check_steps(self.steps or 1)
        if not isinstance(self.seed, numbers.Integral):
            raise ValueError(f"`seed` must be an integer. Received: seed={self.seed!r}")
        for name, choices in [("strategy", STRATEGIES), ("jit_compile", ("auto", True, False))]:
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"`{name}` must be one of {choices}. Received: {name}={getattr(self, name)!r}"
                )
        for name in ("loss", "penalty"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ValueError(f"`{name}` must be a function. Received: {getattr(self, name)!r}")


def positive_integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def check_steps(steps: int) -> int:
    if steps > MOST_STEPS:
        raise ValueError(f"A run may have at most {MOST_STEPS:,} steps. Received: {steps:,}.")
    return steps


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}.")
    if not model.built:
        raise ValueError(
            f"The model must be built. Received: '{model.name}', which has no weights yet. Start "
            "it with a `keras.Input`, or call it once on a batch."
        )
    if not model.compiled or model.optimizer is None:
        raise ValueError(
            f"The model must be compiled with an optimizer. Received: '{model.name}', which is "
            "not. Call `model.compile(optimizer=..., loss=...)` first."
        )
    if not model.trainable_variables:
        raise ValueError(f"The model must have trainable variables. '{model.name}' has none.")
    if type(model).train_step is not keras.Model.train_step:
        raise ValueError(
            "The trainer takes Keras's own training step, so it would not train as `fit` does. "
            f"Received: {type(model).__name__}, which overrides `train_step`. Override "
            "`compute_loss` instead, or give the trainer `loss` and `penalty`."
        )


def dictionary(hyperparameters: Any) -> Mapping[str, Any]:
    if hyperparameters is not None and not isinstance(hyperparameters, Mapping):
        raise TypeError(
            "`hyperparameters` must be a dictionary, such as {'learning_rate': 0.1}. "
            f"Received: {type(hyperparameters).__name__}."
        )
    return hyperparameters or {}


def metric_of(metric: Any) -> Callable[..., Any] | None:
    if isinstance(metric, keras.metrics.Metric):
        raise ValueError(
            "A metric to differentiate must be a Keras loss, the name of one, or a function of "
            f"(y, prediction). Received: the stateful {type(metric).__name__}."
        )
    return None if metric is None else keras.losses.get(metric)
