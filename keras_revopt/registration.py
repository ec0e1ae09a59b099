"""Lets Keras load a file that names our optimizers, once `keras_revopt` has been imported.

Importing them here would load TensorFlow for everyone, so Keras gets stand-ins that do it on use.
"""

import importlib
from typing import Any

import wrapt


class _StandIn:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def from_config(self, config: dict[str, Any]) -> Any:
        optimizers = importlib.import_module("keras_revopt.optimizers")
        return getattr(optimizers, self.__name__).from_config(config)


def _register(keras: Any) -> None:
    for name in ("SGD", "Adam", "AdamW", "RMSprop"):
        keras.saving.get_custom_objects().setdefault(f"keras_revopt>{name}", _StandIn(name))


def register_when_keras_loads() -> None:
    wrapt.register_post_import_hook(_register, "keras")
