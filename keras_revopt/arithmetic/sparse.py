"""Gradients as a rule's formulas read them, dense or sparse.

Keras squares a sparse gradient slice by slice, so a row that a batch looks up twice gets a sum of
squares and not the square of the sum. To give Keras's numbers, the slot increments that read only
the gradient are worked out on the slices, and travel beside the dense gradient as "terms".
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_revopt.rules import GRADIENT, Add, Move, Rule, Values

Inputs = Mapping[str, tf.Tensor]


def inputs_of(gradient: Any, variable: Any, rule: Rule, scalars: Values) -> Inputs:
    """The dense gradient and, if it came sparse, its terms: all shaped like `variable`."""
    gradient = tf.cast(gradient, variable.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        return {GRADIENT: gradient}

    def total(slices: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(slices, gradient.indices, variable.shape[0])

    inputs = {GRADIENT: tf.ensure_shape(total(gradient.values), variable.shape)}
    at_zero = terms_of(tf.zeros([], variable.dtype), rule, scalars)
    for name, term in terms_of(gradient.values, rule, scalars).items():
        inputs[name] = tf.ensure_shape(total(term - at_zero[name]) + at_zero[name], variable.shape)
    return inputs


def terms_of(gradient: tf.Tensor, rule: Rule, scalars: Values) -> Inputs:
    """The slot increments that read nothing but this dense gradient and the scalars."""
    return {
        f"term_{index}": move({**scalars, GRADIENT: gradient})
        for index, move in enumerate(rule.slot_moves)
        if isinstance(move, Add) and set(move.reads) & {GRADIENT, *rule.registers} == {GRADIENT}
    }


def moves_on(rule: Rule, inputs: Inputs) -> list[Move]:
    """The rule's moves, reading the terms that `inputs` holds."""
    return [
        _Term(move.register, _named(f"term_{index}")) if f"term_{index}" in inputs else move
        for index, move in enumerate(rule.moves)
    ]


class _Term(Add):
    def __call__(self, values: Values) -> Any:
        return self.formula(values)


def _named(name: str) -> Any:
    return lambda values: values[name]
