"""Lets Keras load a file that names our classes, once `keras_revopt` has been imported.

Importing them here would load TensorFlow for everyone, so Keras gets stand-ins that do it on use.
"""

import importlib
from typing import Any

import wrapt


class _StandIn:
    def __init__(self, module: str, name: str) -> None:
        self._module, self.__name__ = module, name

    def from_config(self, config: dict[str, Any]) -> Any:
        module = importlib.import_module(f"keras_revopt.{self._module}")
        return getattr(module, self.__name__).from_config(config)


def _register(keras: Any) -> None:
    optimizers = [("optimizers", name) for name in ("SGD", "Adam", "AdamW", "RMSprop")]
    for module, name in [*optimizers, ("unroll", "LearnedSchedule")]:
        keras.saving.get_custom_objects().setdefault(f"keras_revopt>{name}", _StandIn(module, name))


def register_when_keras_loads() -> None:
    wrapt.register_post_import_hook(_register, "keras")
