"""Each update rule, once, as a list of moves."""

from keras_revopt.rules.family import adam, check_backend, rmsprop, rule_of, sgd
from keras_revopt.rules.moves import (
    GRADIENT,
    STEP,
    WEIGHT,
    Add,
    Move,
    Overwrite,
    Rule,
    Scale,
    Shrink,
    Slot,
    Values,
)

check_backend()

__all__ = [
    "GRADIENT",
    "STEP",
    "WEIGHT",
    "Add",
    "Move",
    "Overwrite",
    "Rule",
    "Scale",
    "Shrink",
    "Slot",
    "Values",
    "adam",
    "rmsprop",
    "rule_of",
    "sgd",
]
