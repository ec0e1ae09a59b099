"""What repeated measurements say about each configuration, or arm, of a finite space.

Arms are taken to come from one normal population whose mean and spread are unknown, so an arm
with little data is shrunk towards the others.

Shapes: `k` arms, `s` posterior draws, `t` candidate spreads.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_revopt.records import Choice, History, Space

MOST_ARMS = 1000
DRAWS = 4096
SPREADS = np.geomspace(1e-3, 30, 96)  # in units of the arms' observed scatter


class Measured(NamedTuple):
    """Each arm's pooled results, `[k]` each; the mean and the error are NaN without any."""

    trials: np.ndarray
    mean: np.ndarray
    error: np.ndarray


def check_arms(space: Space) -> None:
    if space.size > MOST_ARMS:
        raise ValueError(
            f"A bandit or A/B test takes at most {MOST_ARMS} arms: all combinations of the "
            f"parameters' values. Received: {space.size:g}. Use choices with fewer values, or "
            "search with the Bayesian strategy and no control."
        )


def has_control(space: Space) -> bool:
    return any(isinstance(p, Choice) and p.control is not None for p in space.parameters)


class Arms:
    """The arms of a study, at `points` `[k, d]`."""

    def __init__(self, history: History) -> None:
        check_arms(history.space)
        assert history.space.grid is not None
        self.history, self.points = history, history.space.grid
        self._places = {point.tobytes(): arm for arm, point in enumerate(self.points.round(9))}
        self.of_trials = self.find(history.points)

    def find(self, points: np.ndarray) -> np.ndarray:
        """The arm `[n]` at each point, or -1."""
        return np.array([self._places.get(p.tobytes(), -1) for p in points.round(9) + 0.0], int)

    def count(self, trials: np.ndarray) -> np.ndarray:
        """`[k]`: how many of the trials in the mask `[n]` each arm has."""
        return np.bincount(self.of_trials[trials] + 1, minlength=len(self.points) + 1)[1:]

    def measured(self, metric: str) -> Measured:
        """Pools each arm's results, weighting them by their precision."""
        history, size = self.history, len(self.points)
        values = history.values(metric)
        told = np.isfinite(values) & history.completed & (self.of_trials >= 0)
        arms, values, count = self.of_trials[told], values[told], self.count(told)
        if not len(values):
            return Measured(count, *np.full((2, size), np.nan))
        unit = float(np.ptp(values) or np.abs(values).max() or 1.0)
        variances = (history.standard_errors(metric)[told] / unit) ** 2
        # Beside noisy results, an error of zero means a small sample: no conversions in twenty.
        variances[variances == 0] = np.nanmax([*variances, 1e-24])
        if (unknown := np.isnan(variances)).any():
            variances[unknown] = _scatter(arms, values / unit, size)[arms[unknown]]
        precision = np.where(count > 0, np.bincount(arms, 1 / variances, size), np.nan)
        mean = np.bincount(arms, values / variances, size) / precision
        return Measured(count, mean, unit / np.sqrt(precision))

    def belief(self, metric: str) -> "Belief | None":
        """The posterior of the arms' true means; None before any result."""
        measured = self.measured(metric)
        return Belief(measured.mean, measured.error) if measured.trials.any() else None

    def weights(self, rng: np.random.Generator) -> np.ndarray:
        """`[k]`: the chance that each arm is the best one that meets the constraints.

        With several objectives, each draw weighs them at random. An arm that has only ever
        failed, three times or more, gets nothing.
        """
        history, goals = self.history, self.history.goals
        usable = (self.count(history.failed) < 3) | (self.count(history.completed) > 0)
        usable |= not usable.any()
        beliefs = {name: self.belief(name) for name in goals.required}
        if not all(beliefs.values()):
            return usable / usable.sum()
        drawn = {name: b.draw(rng)[:, usable] for name, b in beliefs.items() if b}
        losses = [_spanning_one(-o.sign * drawn[o.name]) for o in goals.objectives]
        tastes = rng.dirichlet(np.ones(len(losses)), DRAWS).T[..., None]
        loss = (tastes * losses).max(0) + 0.05 * (tastes * losses).sum(0)
        excess = np.zeros_like(loss)
        for limit in goals.constraints:
            missed = np.maximum(limit.sign * (limit.bound - drawn[limit.name]), 0)
            excess += missed / (missed.max() or 1.0)
        # A draw in which no arm is feasible goes to the one that misses least.
        winners = np.where(excess > 0, 2 + excess, loss).argmin(1)
        return np.bincount(np.flatnonzero(usable)[winners], minlength=len(usable)) / DRAWS


class Belief:
    """The posterior of the normal hierarchical model (Gelman et al., Bayesian Data Analysis, 5.4).

    The population's mean has a flat prior and its spread a half-Cauchy one, which is summed out
    on a grid.

    Args:
        means, errors: `[k]`, NaN for an arm without results.
    """

    def __init__(self, means: np.ndarray, errors: np.ndarray) -> None:
        known = np.isfinite(means)
        self._origin = means[known].mean()
        self._unit = np.ptp(means[known]) / 2 + np.median(errors[known])
        self._means = np.where(known, means - self._origin, 0.0) / self._unit
        self._noise = np.where(known, errors / self._unit, np.inf) ** 2
        precisions = 1 / (self._noise + SPREADS[:, None] ** 2)  # [t, k]
        self._centre_variance = 1 / precisions.sum(1)
        self._centre = precisions @ self._means * self._centre_variance
        misfit = (precisions * (self._means - self._centre[:, None]) ** 2).sum(1)
        evidence = np.log(precisions[:, known]).sum(1) + np.log(self._centre_variance) - misfit
        odds = np.exp((evidence - evidence.max()) / 2) * SPREADS / (1 + SPREADS**2)
        self._chances = odds / odds.sum()
        self._trust = precisions * SPREADS[:, None] ** 2  # in an arm's own mean
        self._variances = 1 / (1 / self._noise + SPREADS[:, None] ** -2)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, `[k]` each."""
        means = self._trust * self._means + (1 - self._trust) * self._centre[:, None]
        mean = self._chances @ means
        shared = (1 - self._trust) ** 2 * self._centre_variance[:, None]
        variance = self._chances @ (self._variances + shared + (means - mean) ** 2)
        return self._origin + self._unit * mean, self._unit * np.sqrt(variance)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """`[s, k]` joint draws."""
        spreads = rng.choice(len(SPREADS), DRAWS, p=self._chances)
        centres = rng.normal(self._centre[spreads], np.sqrt(self._centre_variance[spreads]))
        trust = self._trust[spreads]
        means = trust * self._means + (1 - trust) * centres[:, None]
        noise = np.sqrt(self._variances)[spreads] * rng.standard_normal(means.shape)
        return self._origin + self._unit * (means + noise)


def _scatter(arms: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """`[k]`: the variance of one result, with that of all results counted as further repeats.

    It fades as an arm's own repeats grow, but keeps a run of equal results from seeming certain.
    """
    counts = np.bincount(arms, minlength=size)
    means = np.bincount(arms, values, size) / np.maximum(counts, 1)
    squares = np.bincount(arms, (values - means[arms]) ** 2, size)
    freedom = np.maximum(counts - 1, 0)
    pooled = (squares.sum() + (values.var() or 1.0)) / (freedom.sum() + 1)
    return (squares + 10 * pooled) / (freedom + 10)


def _spanning_one(losses: np.ndarray) -> np.ndarray:
    return (losses - losses.min(1, keepdims=True)) / (np.ptp(losses, axis=1)[:, None] + 1e-300)
