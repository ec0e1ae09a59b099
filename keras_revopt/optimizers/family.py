"""SGD, Adam, AdamW and RMSprop: Keras's arguments and variables, run by our rules."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_revopt import rules
from keras_revopt.optimizers.base import RuleOptimizer

# One object per rule, so that optimizers share their compiled programs.
_sgd = functools.cache(rules.sgd)
_adam = functools.cache(rules.adam)
_rmsprop = functools.cache(rules.rmsprop)

Slots = Mapping[str, Sequence[Any]]


def _namesake(cls: Any) -> Any:
    """Registers the class, and has `help` and editors show its namesake's arguments."""
    *arguments, rest = inspect.signature(cls.__bases__[-1]).parameters.values()
    history = inspect.Parameter("history", inspect.Parameter.KEYWORD_ONLY, default=None)
    cls.__signature__ = inspect.Signature([*arguments, history, rest])
    return keras.saving.register_keras_serializable("keras_revopt")(cls)


@_namesake
class SGD(RuleOptimizer, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, with `inverse` and `history`.

    With momentum, a step of history costs log2(1 / momentum) bits per weight. Plain SGD and
    Nesterov have no explicit inverse, so their history keeps every step's weights.

    Example:
        >>> model.compile(optimizer=SGD(0.01, momentum=0.9, history=1000), loss="mse")
    """

    @property
    def rule(self) -> rules.Rule:
        return _sgd(self.momentum != 0, bool(self.nesterov))

    def _build_slots(self, variables: list[Any]) -> Slots:
        keras.optimizers.SGD.build(self, variables)
        return {"velocity": self.momentums} if self.momentums else {}

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        stateless = not (self.history or self.momentums or self._decays(index))
        if not (stateless and isinstance(gradient, tf.IndexedSlices)):
            super().update_step(gradient, variable, learning_rate)
            return
        # Only the rows that were looked up move, however large the embedding.
        values = self._scalars(learning_rate, variable.dtype)
        values[rules.GRADIENT] = tf.cast(gradient.values, variable.dtype)
        (descent,) = self.rule.moves
        self.assign_add(variable, tf.IndexedSlices(descent(values), gradient.indices))


@_namesake
class Adam(RuleOptimizer, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, with `inverse` and `history`. AMSGrad cannot be undone.

    Example:
        >>> model.compile(optimizer=Adam(1e-3, history=5000), loss="mse")
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_rule()

    @property
    def rule(self) -> rules.Rule:
        return _adam(bool(self.amsgrad))

    def _build_slots(self, variables: list[Any]) -> Slots:
        keras.optimizers.Adam.build(self, variables)
        slots = {"mean": self._momentums, "square": self._velocities}
        return {**slots, "peak": self._velocity_hats} if self.amsgrad else slots


@_namesake
class AdamW(Adam, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, with `inverse` and `history`.

    Example:
        >>> model.compile(optimizer=AdamW(1e-3, weight_decay=0.01, history=5000), loss="mse")
    """


@_namesake
class RMSprop(RuleOptimizer, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop`, with `inverse` and `history`.

    Without momentum it has no explicit inverse, so its history keeps every step's weights.

    Example:
        >>> model.compile(optimizer=RMSprop(1e-3, momentum=0.9, history=1000), loss="mse")
    """

    @property
    def rule(self) -> rules.Rule:
        return _rmsprop(self.momentum > 0, bool(self.centered))

    def _build_slots(self, variables: list[Any]) -> Slots:
        keras.optimizers.RMSprop.build(self, variables)
        slots = {
            "square": self._velocities,
            "velocity": self._momentums,
            "mean": self._average_gradients,
        }
        return {name: slot for name, slot in slots.items() if slot}
