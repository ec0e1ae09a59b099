"""Moves in floating point: Keras's numbers forwards, and an approximate inverse."""

from collections.abc import Sequence
from typing import Any

from keras_revopt.rules import Add, Move, Scale, Shrink, Values


def apply(moves: Sequence[Move], values: Values) -> dict[str, Any]:
    """`values` (registers, gradient, step and hyperparameters, by name) after the moves."""
    values = dict(values)
    for move in moves:
        register = values[move.register]
        if isinstance(move, Add):
            values[move.register] = register + move(values)
        elif isinstance(move, Shrink):
            values[move.register] = register - move(values) * register
        elif isinstance(move, Scale):
            values[move.register] = register * move(values)
        else:
            values[move.register] = move(values)
    return values


def undo(moves: Sequence[Move], values: Values) -> dict[str, Any]:
    """`values` before the moves, none of which is an `Overwrite`."""
    values = dict(values)
    for move in reversed(moves):
        register = values[move.register]
        if isinstance(move, Shrink):
            rate = move(values)
            values[move.register] = register + rate / (1 - rate) * register
        elif isinstance(move, Scale):
            values[move.register] = register / move(values)
        else:
            values[move.register] = register - move(values)
    return values
