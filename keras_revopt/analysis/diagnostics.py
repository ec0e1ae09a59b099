"""Whether the model can be trusted, which parameters matter, and which lie at a bound."""

from dataclasses import dataclass

import numpy as np

from keras_revopt.analysis.view import Source, View
from keras_revopt.records import Choice, Parameter

_IMPORTANCE_SAMPLES_LOG2 = 9
_NEAR_BOUND = 0.02  # of the range, on the parameter's own scale


@dataclass(frozen=True)
class CrossValidation:
    """Each result beside its prediction from all the others; `[n]` each.

    `low` and `high` enclose a 95% interval that includes the noise of a measurement.
    """

    numbers: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    predicted: np.ndarray
    high: np.ndarray

    @property
    def covered(self) -> np.ndarray:
        """Whether each result lies in its interval."""
        return (self.low <= self.observed) & (self.observed <= self.high)

    @property
    def rank_correlation(self) -> float:
        """Spearman's correlation of predictions and results: 1 if their order is the same."""
        ranks = np.array([_ranks(self.observed), _ranks(self.predicted)])
        return float(np.corrcoef(ranks)[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0


def cross_validate(study: Source, metric: str | None = None) -> CrossValidation | None:
    """Leave-one-out predictions of a metric, or None where there is no model to make them.

    The model's length scales and noise stay those that were fitted to all the results.

    Example:
        >>> cross_validate(study).rank_correlation  # doctest: +SKIP
        0.93
    """
    view = View.of(study)
    metric = view.metric(metric)
    if (held_out := view.leave_one_out(metric)) is None:
        return None
    numbers, quantiles = held_out
    return CrossValidation(numbers, view.history.values(metric)[numbers], *quantiles)


def importance(study: Source, metric: str | None = None) -> dict[str, float]:
    """Each parameter's share of the model's variation over the whole space, largest first.

    These are total Sobol indices (Jansen's estimator), scaled to add up to 1. They are taken of
    the predictions' ranks, so that a corner where training diverges does not hide all else.
    Empty where there is no model.
    """
    view = View.of(study)
    metric = view.metric(metric)
    if metric not in view.importances:
        view.importances[metric] = {} if view.obstacle(metric) else _sobol_shares(view, metric)
    return view.importances[metric]


def _sobol_shares(view: View, metric: str) -> dict[str, float]:
    from scipy.stats import qmc

    space = view.space
    sobol = qmc.Sobol(2 * len(space.parameters), seed=0)
    base, other = np.hsplit(sobol.random_base2(_IMPORTANCE_SAMPLES_LOG2), 2)
    redrawn = [[p.name == name for p in space.parameters] for name in view.searched]
    designs = [base, *(np.where(mask, other, base) for mask in redrawn)]
    medians = [view.interval(space.from_uniform(draws), metric)[1] for draws in designs]
    ranks = _ranks(np.concatenate(medians)).reshape(len(designs), -1)
    effects = np.mean((ranks[1:] - ranks[0]) ** 2, axis=1)
    shares = effects / (effects.sum() or 1.0)
    return {view.searched[i]: float(shares[i]) for i in np.argsort(-shares, kind="stable")}


def at_bounds(study: Source) -> dict[str, str]:
    """The best trial's numeric parameters that lie at a bound, each with "lower" or "upper"."""
    view = View.of(study)
    found = {}
    for best in view.history.ranking(1):
        for name, parameter in view.space.active_parameters(best.parameters).items():
            if name in best.parameters and (side := _side(parameter, best.parameters[name])):
                found[name] = side
    return found


def _side(parameter: Parameter, value: float) -> str | None:
    # With two levels either is a bound, and a fidelity is meant to end at one.
    if parameter.levels < 3 or parameter.target is not None:
        return None
    if isinstance(parameter, Choice):
        if not (parameter.ordered and parameter.numeric):
            return None
        return {min(parameter.values): "lower", max(parameter.values): "upper"}.get(value)
    ends = parameter.from_uniform(np.array([_NEAR_BOUND, 1 - _NEAR_BOUND]))
    low, high = map(parameter.value, ends)
    return "lower" if value <= low else "upper" if value >= high else None


def _ranks(values: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata  # slow to import, and many plots do without

    return rankdata(values)
