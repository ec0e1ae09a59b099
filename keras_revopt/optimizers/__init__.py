"""Keras optimizers that can undo training."""

from keras_revopt.optimizers.base import RuleOptimizer
from keras_revopt.optimizers.errors import IrreversibleError
from keras_revopt.optimizers.family import SGD, Adam, AdamW, RMSprop
from keras_revopt.optimizers.information import information_loss
from keras_revopt.optimizers.rewinding import rewind

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "IrreversibleError",
    "RMSprop",
    "RuleOptimizer",
    "information_loss",
    "rewind",
]
