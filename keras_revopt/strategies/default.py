"""The choices that are made from a study's features when the user makes none."""

from keras_revopt.acquisition import Acquisition, LogNoisyExpectedImprovement
from keras_revopt.records import Goals, Space
from keras_revopt.strategies.base import Request, Strategy
from keras_revopt.surrogates import GaussianProcess, Observations, Surrogate

TRUST_REGION_FROM = 25  # parameters


def default_strategy(space: Space, goals: Goals) -> Strategy:
    """The strategy of a study that names none."""
    from keras_revopt.strategies.bayesian import Bayesian  # which uses the choices below

    return Bayesian()


def default_acquisition(goals: Goals) -> Acquisition:
    return LogNoisyExpectedImprovement()


def default_surrogate(request: Request, data: Observations) -> Surrogate:
    return GaussianProcess()


def default_trust_region(space: Space, goals: Goals) -> bool:
    varying = len(set(space.owners))
    return varying >= TRUST_REGION_FROM and len(goals.objectives) == 1
