"""Reversible optimizers, hypergradients and Bayesian search for Keras.

Names load on first use, so the command line starts without TensorFlow and the optimizers
without TensorFlow Probability or keras-tuner.
"""

import importlib
from typing import Any

from keras_revopt.registration import register_when_keras_loads

register_when_keras_loads()

__version__ = "0.2.0"

_SUBPACKAGES = (
    "acquisition",
    "analysis",
    "benchmarks",
    "optimizers",
    "rules",
    "strategies",
    "surrogates",
)
_HOMES = {
    "IrreversibleError": "optimizers",
    "rewind": "optimizers",
    "UnrolledTrainer": "unroll",
    "descend": "unroll",
    "LearnedSchedule": "unroll",
    "Study": "study",
    "optimize": "loop",
    "BayesianOracle": "tuner",
    "BayesianTuner": "tuner",
    "HypergradientTuner": "tuner",
    "report": "analysis",
}
__all__ = sorted([*_SUBPACKAGES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
