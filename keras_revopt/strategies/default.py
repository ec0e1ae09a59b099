"""The choices that are made from a study's features when the user makes none.

The Bayesian choices import TensorFlow, so each loads what it needs: a bandit runs without it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from keras_revopt.records import Goals, Space
from keras_revopt.strategies.arms import check_arms, has_control
from keras_revopt.strategies.bandit import Bandit
from keras_revopt.strategies.base import Request, Strategy

if TYPE_CHECKING:
    from keras_revopt.acquisition import Acquisition
    from keras_revopt.surrogates import Backend, Fit, Observations, Surrogate

TRUST_REGION_FROM = 25  # parameters
SPARSE_ABOVE = 1000  # results
RELATED_UP_TO = 300  # results, after which a study's own say enough
BOLDNESS = 4.0  # the power of the gain, once trials are being stopped
HINT_MARGIN = 0.01  # the least gain that a cheap trial can show, in deviations of the results


def default_strategy(space: Space, goals: Goals) -> Strategy:
    """The strategy of a study that names none: a bandit if it has a control arm."""
    if has_control(space):
        check_arms(space)
        return Bandit()
    from keras_revopt.strategies.bayesian import Bayesian

    return Bayesian()


def default_acquisition(request: Request, cheap: bool = False) -> "Acquisition":
    """Hypervolume for a few objectives. The pipeline scalarizes more at random.

    Args:
        cheap: whether the trial is meant to run at a low fidelity.
    """
    from keras_revopt.acquisition import LogNoisyExpectedImprovement, hypervolume
    from keras_revopt.acquisition.bold import BoldImprovement

    count = len(request.goals.objectives)
    if 1 < count <= hypervolume.MOST_OBJECTIVES:
        return hypervolume.LogNoisyExpectedHypervolumeImprovement(draws=64 if count == 2 else 32)
    if cheap:
        return BoldImprovement(margin=HINT_MARGIN)
    if request.stopped.any():
        # A miss now costs a few steps. The smallest gain, or a broken limit, costs a whole run.
        return BoldImprovement(power=BOLDNESS / 2 if request.goals.constraints else BOLDNESS)
    return LogNoisyExpectedImprovement()


def default_surrogate(request: Request, data: "Observations") -> "Surrogate":
    if request.related and data.metric and len(data.values) <= RELATED_UP_TO:
        return _WarmStart(request)
    return _for_size(data)


def default_trust_region(space: Space, goals: Goals) -> bool:
    varying = len(set(space.owners))
    return varying >= TRUST_REGION_FROM and len(goals.objectives) == 1


def _for_size(data: "Observations") -> "Surrogate":
    from keras_revopt.surrogates import GaussianProcess, SparseGaussianProcess

    return SparseGaussianProcess() if len(data.values) > SPARSE_ABOVE else GaussianProcess()


@dataclass(frozen=True)
class _WarmStart:
    """The multitask process over those related studies that have the metric."""

    request: Request

    def fit(self, data: "Observations", state: dict[str, Any] | None, backend: "Backend") -> "Fit":
        from keras_revopt.strategies.warm_start import related_fits
        from keras_revopt.surrogates import MultiTaskGaussianProcess

        tasks = related_fits(self.request, data, backend, _for_size)
        surrogate = MultiTaskGaussianProcess(tasks) if tasks else _for_size(data)
        return surrogate.fit(data, state, backend)
