"""Fits surrogates to a study's results, and gathers what an acquisition needs to know."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from keras_revopt.acquisition import Beliefs, Limit
from keras_revopt.records import Goals, History, non_dominated
from keras_revopt.strategies import fidelity, stopping
from keras_revopt.strategies.base import Request
from keras_revopt.strategies.default import default_surrogate
from keras_revopt.surrogates import Backend, Fit, GaussianProcess, Observations, Surrogate

CONTENDERS = 48  # trials per objective that may turn out to be the best
LATEST_OUTCOMES = 1000  # trials from which the chance of failure is learned
REACH = 5.0  # from the centre, in widths of the space
RISK = 0.3  # the added chance of failure at which a region is left alone


def signs(goals: Goals) -> dict[str, float]:
    """What each objective and constrained metric is multiplied by to make lower better."""
    found = {objective.name: -objective.sign for objective in goals.objectives}
    return found | {c.name: -c.sign for c in goals.constraints if c.name not in found}


def sign_of(history: History, metric: str) -> float:
    return signs(history.goals).get(metric, 1.0)


def modelled(history: History, values: np.ndarray) -> np.ndarray:
    """Positions of the finite `values`, less those that a narrowed space has left far behind.

    Their range would flatten every difference within the space.
    """
    told = np.isfinite(values)
    near = told & (np.abs(history.points - 0.5) < REACH).all(1)
    return np.flatnonzero(near if near.any() else told)


def observations(history: History, metric: str, sign: float) -> Observations:
    """The finite results for `metric`, times `sign`."""
    values = stopping.final_values(history, metric)
    has_gradients = any(metric in trial.gradients for trial in history.trials)
    return Observations(
        points=history.points,
        values=sign * values + 0.0,  # no negative zero, so that f and -f give the same bits
        errors=history.standard_errors(metric),
        gradients=sign * history.gradients(metric) if has_gradients else None,
        groups=np.unique(history.space.owners, return_inverse=True)[1],
        fidelity=(history.space.fidelity_column or (None,))[0],
        metric=metric,
        sign=sign,
        traded=len(history.goals.objectives) > 1,
    ).take(modelled(history, values))


class Models:
    """The surrogates of one request, fitted on demand from the warm starts in its state.

    Args:
        memory: kept by the caller between requests; holds each metric's latest fit.
    """

    def __init__(
        self, request: Request, surrogate: Surrogate | None, backend: Backend, memory: dict
    ) -> None:
        self.request, self._surrogate, self._backend = request, surrogate, backend
        self._memory = memory
        self._fits: dict[str, Fit] = {}

    def metric(self, name: str) -> Fit:
        """The fit of a metric times `sign_of` it."""
        if name not in self._fits:
            data = observations(self.request, name, sign_of(self.request, name))
            self._fits[name] = self._fit(f"metric:{name}", data, self._surrogate)
        return self._fits[name]

    def log_cost(self) -> Fit | None:
        """The fit of the logarithm of the cost metric, if the study has one."""
        if self.request.goals.cost is None:
            return None
        data = observations(self.request, self.request.goals.cost, 1.0)
        if not (data.values > 0).any():
            return None
        logs = np.log(np.maximum(data.values, data.values[data.values > 0].min()))
        return self._fit("cost", Observations(data.points, logs, groups=data.groups), None)

    def beliefs(self) -> Beliefs:
        request, goals = self.request, self.request.goals
        limits = []
        for constraint in goals.constraints:
            sign = sign_of(request, constraint.name)
            fit = self.metric(constraint.name)
            limits.append(Limit(fit, sign * constraint.bound, -sign * constraint.sign))
        contenders, feasible = _contenders(request)
        if limits and request.stopped.any():
            # The best may yet be infeasible, but the repeat of a stopped trial would stop again.
            stopped = np.flatnonzero(request.stopped & request.allowed)[-CONTENDERS:]
            contenders = np.r_[contenders, np.setdiff1d(stopped, contenders)]
        references = [
            np.nan if o.reference is None else -o.sign * o.reference for o in goals.objectives
        ]
        return Beliefs(
            objectives=[self.metric(objective.name) for objective in goals.objectives],
            limits=limits,
            points=fidelity.at_target(request.space, request.points[contenders]),
            observed=-request.scores[feasible],
            reference=np.array(references),
            # With a fidelity, the cost decides the level rather than the configuration.
            log_cost=None if request.space.fidelity else self.log_cost(),
            barrier=self._failures() if request.failed.any() else None,
        )

    def _failures(self) -> Limit:
        """Keeps trials from where failures are commoner than they are among the successes.

        Failures that strike at random are fitted as noise, and then keep them from nowhere.
        """
        ended = np.flatnonzero(~self.request.running)[-LATEST_OUTCOMES:]
        points, failed = self.request.points[ended], self.request.failed[ended]
        groups = np.unique(self.request.space.owners, return_inverse=True)[1]
        data = Observations(points, failed.astype(float), groups=groups)
        fit = self._fit("failures", data, GaussianProcess(warp=False, noisy=True))
        succeeded = self.request.points[np.isfinite(self.request.scores).any(1)][-256:]
        usual = float(np.clip(np.median(fit.predict(succeeded)[0]), 0, 1))
        return Limit(fit, usual + RISK * (1 - usual))

    def _fit(self, key: str, data: Observations, surrogate: Surrogate | None) -> Fit:
        states = self.request.state.setdefault("fits", {})
        digest = hashlib.sha256(json.dumps([states.get(key), data.sign], sort_keys=True).encode())
        related = [history.points for history in self.request.related]
        for array in (data.points, data.values, data.errors, data.gradients, data.groups, *related):
            digest.update(b"|" if array is None else np.ascontiguousarray(array).data)
        remembered, fit = self._memory.get(key, (None, None))
        if remembered != digest.digest():
            surrogate = surrogate or default_surrogate(self.request, data)
            fit = surrogate.fit(data, states.get(key), self._backend)
            if fit.length_scales is None or len(fit.length_scales) != data.points.shape[1]:
                fit = replace(fit, length_scales=np.full(data.points.shape[1], 0.5))
            self._memory[key] = digest.digest(), fit
        states[key] = fit.state
        return fit


def violations(history: History) -> np.ndarray:
    """`[n]`: by how much each trial misses the outcome constraints, in ranks; 0 if by nothing."""
    total = np.zeros(len(history.trials))
    for constraint in history.goals.constraints:
        values = history.values(constraint.name)
        excess = np.nan_to_num(constraint.sign * (constraint.bound - values), nan=np.inf)
        total += np.searchsorted(np.sort(excess[excess > 0]), excess, side="right")
    return total


def _contenders(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the trials that may be the best, best first, and of those told as feasible."""
    scores, missed = history.scores, violations(history)
    told = np.isfinite(scores).all(1)
    final = told & history.completed & fidelity.is_at_target(history.space, history.points)
    left = np.flatnonzero(final if final.any() else told)
    wanted = CONTENDERS * min(scores.shape[1], 4)

    def still_allowed(order: np.ndarray, count: int) -> list[int]:
        found: list[int] = []
        for i in order:
            if len(found) < count and history.space.contains(history.trials[i].parameters):
                found.append(i)
        return found

    near_misses = left[missed[left] > 0]
    near_misses = near_misses[np.argsort(missed[near_misses], kind="stable")]
    feasible = still_allowed(_by_front(scores, left[missed[left] == 0], 4 * wanted), wanted)
    contenders = feasible + still_allowed(near_misses, CONTENDERS // 3)
    return np.array(contenders, int), np.array(feasible, int)


def _by_front(scores: np.ndarray, left: np.ndarray, enough: int) -> np.ndarray:
    """The positions `left`, with the best or the outer Pareto fronts first."""
    if scores.shape[1] == 1:
        return left[np.argsort(-scores[left, 0], kind="stable")]
    fronts = [left[:0]]
    while len(left) and sum(map(len, fronts)) < enough:
        outer = non_dominated(scores[left])
        fronts.append(left[outer])
        left = left[~outer]
    return np.concatenate([*fronts, left])
