"""Where a learning curve will end, judged by the curves of the completed trials.

The gain still to come after a step is a Bayesian linear function of how far behind a curve is and
of how fast it is falling. The prior carries the first few trials, and the curves that are far
worse than any that was allowed to finish.
"""

import math
from collections import defaultdict

import numpy as np

from keras_revopt.records import History, Objective, Trial
from keras_revopt.strategies import fidelity

LEAST_REPORTS = 2
MOST_CURVES = 64  # the latest are used
HOPE = 0.5  # a trial goes on while an end this many deviations better than expected would count
# The gain's slopes for the distance behind, and for the recent fall continued in log(step).
SLOPES, SLOPE_DEVIATIONS = np.array([0.35, 0.25]), np.array([0.2, 0.3])
SCATTER = 0.2  # the prior deviation of the gain, as a share of the usual one
# Where the logarithm starts below the best end, in whole falls of a curve, and by what factor the
# misses of each count. The first suits most training runs.
ROOMS, HANDICAPS = np.array([0.25, 4.0]), np.array([1.0, 2.0])


def should_stop(history: History, trial: Trial) -> bool:
    """Whether a feasible completed trial, in each objective, was ahead of `trial` at this step
    and ended better than `trial` can hope to."""
    if len(trial.curve) < LEAST_REPORTS or not _at_target(history)[trial.number]:
        return False  # a cheap trial is run for its own value, not to win
    first = history.goals.objectives[0].name
    if not any(math.isfinite(metrics.get(first, 0.0)) for _, metrics in trial.curve):
        return True  # it diverged at once
    rivals = history.pareto_front()
    wins = np.ones(len(rivals), bool)
    for objective in history.goals.objectives:
        forecaster = Forecaster(history, objective)
        likely, slack = forecaster.forecast([trial], HOPE)[0]
        for place, rival in enumerate(rivals):
            ends_lower = -objective.sign * rival.metrics[objective.name] < likely - slack
            wins[place] &= ends_lower and not forecaster.is_ahead(trial, rival)
    return bool(wins.any())


def final_values(history: History, metric: str) -> np.ndarray:
    """The values `[n]` of `metric`, as if no trial had been stopped.

    A stopped trial's last report would make its configuration look worse than it is. Its forecast
    gets no standard error: the forecasts err together, so their order is far surer than each one,
    and a search that took them for vague would keep returning to the worst of them.
    """
    values = history.values(metric)
    objective = next((o for o in history.goals.objectives if o.name == metric), None)
    rows = np.flatnonzero(history.stopped & np.isfinite(values))
    if objective is None or not len(rows):
        return values
    values = values.copy()
    ends = Forecaster(history, objective).forecast([history.trials[row] for row in rows.tolist()])
    known = np.isfinite(ends).all(1)
    values[rows[known]] = -objective.sign * ends[known, 0]
    return values


class Forecaster:
    """Forecasts one objective, signed so that lower is better."""

    def __init__(self, history: History, objective: Objective) -> None:
        self._objective = objective
        finals = -objective.sign * history.values(objective.name)
        rows = np.flatnonzero(history.completed & np.isfinite(finals) & _at_target(history))
        curves = {row: self._curve(history.trials[row]) for row in rows[-MOST_CURVES:].tolist()}
        curves = {row: curve for row, curve in curves.items() if len(curve[0]) >= LEAST_REPORTS}
        self._curves, self._finals = list(curves.values()), finals[list(curves)]

    def forecast(self, trials: list[Trial], deviations: float = 1.0) -> np.ndarray:
        """`[n, 2]`: each trial's likely end, and how much better one `deviations` off would be.

        Both are NaN while no completed curve goes beyond the trial's.
        """
        ends = np.full((len(trials), 2), np.nan)
        by_step: dict[float, dict[int, tuple]] = defaultdict(dict)
        for position, trial in enumerate(trials):
            steps, bests = self._curve(trial)
            if len(steps) >= LEAST_REPORTS:
                by_step[steps[-1]][position] = steps, bests
        for step, curves in by_step.items():
            longer = [i for i, (steps, _) in enumerate(self._curves) if steps[0] < step < steps[-1]]
            if longer:
                with np.errstate(all="ignore"):
                    ends[list(curves)] = self._from(step, longer, [*curves.values()], deviations)
        return ends

    def is_ahead(self, trial: Trial, rival: Trial) -> bool:
        """Whether `trial` is at least as good as `rival` was at the same step."""
        (steps, bests), theirs = self._curve(trial), self._curve(rival)
        return bool(len(theirs[0]) and bests[-1] <= np.interp(steps[-1], *theirs))

    def _from(
        self, step: float, longer: list[int], curves: list[tuple], deviations: float
    ) -> np.ndarray:
        known, finals = [self._curves[i] for i in longer], self._finals[longer]
        # Time is counted in reports from the first, so that steps may start anywhere.
        steps = max((curve[0] for curve in known), key=len)
        elapsed = np.interp(step, steps, np.arange(1, len(steps) + 1))
        earlier = np.interp(elapsed / 2, np.arange(1, len(steps) + 1), steps)
        doublings = np.log2(len(steps) / elapsed)
        seen = np.array([np.interp([earlier, step], *curve) for curve in [*known, *curves]])

        # Gains shrink towards the best end, so they are compared in logarithms from below it. How
        # far below is chosen by the completed curves: from very far, they are parallel.
        lowest = min(finals.min(), seen[: len(known)].min())
        fall = np.median([bests[0] for _, bests in known]) - lowest
        weights = 1 / (1 + finals.argsort().argsort())  # it matters most to be right near the best
        forecasts, misses = [], []
        for room in np.maximum(ROOMS * fall, max(1e-3 * abs(lowest), 1e-12)):
            so_far, ended = (np.arcsinh((values - lowest) / room) for values in (seen, finals))
            ends = lowest + room * np.sinh(_ends(so_far, ended, weights, doublings, deviations))
            forecasts.append(ends[:, len(known) :])
            misses.append(np.sqrt(weights @ (ends[0, : len(known)] - finals) ** 2) + 1e-6 * fall)
        likely, hopeful = forecasts[np.argmin(misses * HANDICAPS)]
        return np.c_[likely, likely - hopeful]

    def _curve(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        """The steps that report the objective, and its best value up to each."""
        name, sign = self._objective.name, -self._objective.sign
        pairs = [(step, sign * metrics[name]) for step, metrics in trial.curve if name in metrics]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        bests = np.fmin.accumulate(np.where(np.isfinite(values), values, np.nan))
        return steps[np.isfinite(bests)], bests[np.isfinite(bests)]


def _ends(
    seen: np.ndarray, finals: np.ndarray, weights: np.ndarray, doublings: float, deviations: float
) -> np.ndarray:
    """The likely and hopeful ends `[2, n]` of curves `seen` `[n, 2]` at half the time and now.

    The first of them are completed, and ended at `finals`.
    """
    (before, now), count = seen.T, len(finals)
    gains = now[:count] - finals
    features = np.c_[now, (before - now) * doublings]
    features -= np.average(features[:count], 0, weights)
    mean, deviation = _regress(features[:count], gains, weights, features)
    likely = now - np.maximum(mean, min(gains.min(), 0.0))
    return np.array([likely, np.minimum(likely - deviations * deviation, now)])


def _regress(
    features: np.ndarray, gains: np.ndarray, weights: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The predictive mean and deviation of the gain; `features` `[n, 2]` are centred."""
    count, usual = weights.sum(), np.average(gains, weights=weights)
    surprises = gains - usual - features @ SLOPES
    prior_scatter = (SCATTER * np.abs(gains).mean()) ** 2 + 1e-6
    scatter, weighted = prior_scatter, features.T * weights
    for _ in range(3):  # the prior's scatter counts as two more curves
        covariance = np.linalg.inv(weighted @ features / scatter + np.diag(SLOPE_DEVIATIONS**-2))
        change = covariance @ weighted @ surprises / scatter
        scatter = (weights @ (surprises - features @ change) ** 2 + 2 * prior_scatter) / (count + 1)
    variance = scatter * (1 + 1 / count) + ((queries @ covariance) * queries).sum(1)
    return usual + queries @ (SLOPES + change), np.sqrt(variance)


def _at_target(history: History) -> np.ndarray:
    return fidelity.is_at_target(history.space, history.points)
