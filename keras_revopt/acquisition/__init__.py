"""How promising a batch of trials is, by Monte Carlo on the surrogates' posterior samples."""

from keras_revopt.acquisition.base import Acquisition, Baseline, Incumbent, MonteCarlo
from keras_revopt.acquisition.functions import (
    ExpectedImprovement,
    LogNoisyExpectedImprovement,
    NoisyExpectedImprovement,
    ProbabilityOfImprovement,
    ThompsonSampling,
    UpperConfidenceBound,
)
from keras_revopt.acquisition.hypervolume import LogNoisyExpectedHypervolumeImprovement
from keras_revopt.acquisition.scorer import Beliefs, Limit, Scorer

__all__ = [
    "Acquisition",
    "Baseline",
    "Beliefs",
    "ExpectedImprovement",
    "Incumbent",
    "Limit",
    "LogNoisyExpectedHypervolumeImprovement",
    "LogNoisyExpectedImprovement",
    "MonteCarlo",
    "NoisyExpectedImprovement",
    "ProbabilityOfImprovement",
    "Scorer",
    "ThompsonSampling",
    "UpperConfidenceBound",
]
