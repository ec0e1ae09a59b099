"""Arms: the few configurations of an A/B test or a bandit, each measured many times."""

from keras_revopt.analysis.style import Figure
from keras_revopt.analysis.view import Source, View


def has_arms(view: View) -> bool:
    return False


def plot_arm_effects(study: Source, metric: str | None = None) -> Figure:
    raise NotImplementedError
