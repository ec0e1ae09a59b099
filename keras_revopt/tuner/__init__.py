"""keras-tuner's Oracle and Tuner, on top of a `Study`."""

from keras_revopt.tuner.bayesian import BayesianTuner
from keras_revopt.tuner.hypergradient import HypergradientTuner
from keras_revopt.tuner.oracle import BayesianOracle

__all__ = ["BayesianOracle", "BayesianTuner", "HypergradientTuner"]
