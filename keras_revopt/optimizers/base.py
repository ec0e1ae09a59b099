"""The Keras optimizer that runs a rule."""

from typing import Any

import keras
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Rule


class RuleOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer whose step is its `rule`."""

    rule: Rule

    def build(self, variables: Any) -> None:
        if self.built:
            return
        keras.optimizers.Optimizer.build(self, variables)
        names = [slot.name for slot in self.rule.slots]
        self._slots = dict(zip(names, self.add_optimizer_variables(variables, names), strict=True))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        registers = {WEIGHT: variable, **{n: s[index].value for n, s in self._slots.items()}}
        values = {name: getattr(self, name) for name in self.rule.hyperparameters}
        values["learning_rate"] = tf.cast(learning_rate, variable.dtype)
        values[STEP] = tf.cast(self.iterations + 1, variable.dtype)
        values[GRADIENT] = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        values.update({name: tf.convert_to_tensor(v) for name, v in registers.items()})
        values = floating.apply(self.rule.moves, values)
        for name, register in registers.items():
            register.assign(values[name])
