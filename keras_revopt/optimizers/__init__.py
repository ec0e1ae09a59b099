"""Keras optimizers that can undo training."""

from keras_revopt.optimizers.base import RuleOptimizer
from keras_revopt.optimizers.family import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "RuleOptimizer"]
