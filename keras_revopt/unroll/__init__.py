"""Differentiating through a whole training run."""

from keras_revopt.unroll.descent import Descent, descend
from keras_revopt.unroll.results import Hypergradients, TrainedState
from keras_revopt.unroll.schedule import LearnedSchedule
from keras_revopt.unroll.trainer import UnrolledTrainer

__all__ = [
    "Descent",
    "Hypergradients",
    "LearnedSchedule",
    "TrainedState",
    "UnrolledTrainer",
    "descend",
]
