"""The default surrogate: an exact Gaussian process with a learned warp, fitted by MAP."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize

from keras_revopt.surrogates import bowl
from keras_revopt.surrogates.additive import Waves
from keras_revopt.surrogates.backend import Backend, Program
from keras_revopt.surrogates.base import Fit, Observations
from keras_revopt.surrogates.likelihood import (
    Evidence,
    ExactPosterior,
    Rows,
    Scalars,
    evidence,
    evidence_without_gradient,
    surprise_and_gradient,
)
from keras_revopt.surrogates.priors import Prior
from keras_revopt.surrogates.rows import derivative_rows, usable_gradients, value_rows
from keras_revopt.surrogates.warp import Scale, Warp

logger = logging.getLogger(__name__)

MOST_RESULTS = 4000  # past this, the dense matrices take gigabytes
FITTED_VALUES = 256  # hyperparameters are learned from at most this many values
FITTED_DERIVATIVES = 256  # and this many derivatives
REFIT_GROWTH = 1.05
RESTART_GROWTH = 1.3
DISTRUST = 7.0  # nats by which gradients may worsen the prediction of values before they go


@dataclass(frozen=True)
class GaussianProcess:
    """Matérn 5/2 with a length scale per parameter, on warped values and their gradients.

    Args:
        warp: whether to learn a logarithmic warp of the values.
        trend: whether to add an additive kernel, and a prior mean that rises towards the ends of
            the ranges. The size of each is fitted.
        noisy: whether to expect a good part of the values' variance to be noise, rather than none.
        derivatives: how many derivative observations to condition on; 0 ignores gradients.

    Example:
        ```python
        fit = GaussianProcess().fit(Observations(points, values), None, Backend())
        mean, deviation = fit.predict(new_points)
        ```
    """

    warp: bool = True
    trend: bool = True
    noisy: bool = False
    derivatives: int = 768

    def __post_init__(self) -> None:
        if not (isinstance(self.derivatives, int) and 0 <= self.derivatives <= MOST_RESULTS):
            raise ValueError(
                f"`derivatives` must be an integer from 0 to {MOST_RESULTS}. "
                f"Received: {self.derivatives!r}"
            )

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        """Learns the hyperparameters, from `state` if given, and conditions on `data`."""
        count = len(data.values)
        if not 0 < count <= MOST_RESULTS:
            raise ValueError(
                f"An exact Gaussian process takes 1 to {MOST_RESULTS} results. Received: {count}. "
                "For more, leave the surrogate to the strategy, which then uses a sparse one."
            )
        state = state or {}
        scale = Scale.of(data.values)
        prior = Prior(data, scale, self.warp, self.trend, self.noisy)
        sample = data.take(_spread_sample(data.values))
        plain = _Model(prior, backend, value_rows(sample, scale, backend))
        state = {**state, "values": plain.learn(state.get("values"), count, scale)}
        model, learned = plain, state["values"]

        gradients = usable_gradients(sample, scale) if self.derivatives else None
        if gradients is not None:
            limit = min(self.derivatives, FITTED_DERIVATIVES)
            joint = _Model(
                prior, backend, derivative_rows(sample, scale, backend, gradients, limit)
            )
            state["gradients"] = joint.learn(state.get("gradients"), count, scale)
            # Gradients are worth keeping only if knowing them helps to predict the values.
            state["trust"] = plain.value_surprise(learned) - joint.value_surprise(
                state["gradients"]
            )
            if state["trust"] > -DISTRUST and (every := usable_gradients(data, scale)) is not None:
                rows = derivative_rows(data, scale, backend, every, self.derivatives)
                model, learned = _Model(prior, backend, rows), state["gradients"]
        if model is plain and count > FITTED_VALUES:
            model = _Model(prior, backend, value_rows(data, scale, backend))
        return model.condition(np.array(learned["parameters"]), data, scale, state)


class _Model:
    """The hyperparameters' posterior for one set of rows."""

    def __init__(self, prior: Prior, backend: Backend, rows: Rows) -> None:
        self.prior, self.backend, self.rows = prior, backend, rows

    @cached_property
    def _program(self) -> Program:
        # On a CPU one graph also serves to condition on few rows, which saves tracing a second.
        function = surprise_and_gradient if self.backend.jit_compile else evidence
        return self.backend.bind(function, self.rows)

    def learn(self, previous: dict | None, count: int, scale: Scale) -> dict[str, Any]:
        """Hyperparameters, with a record of when they were fitted. They change slowly with more
        data, so most calls continue from `previous`, or keep it."""
        prior = self.prior
        record = {"fitted": count, "restarted": count, "span": scale.half_span}
        if len(scale.knots) == 1:  # equal values say nothing about the hyperparameters
            return {**record, "restarted": 0, "fitted": 0, "parameters": prior.centre.tolist()}
        starts = [prior.start]
        if previous and len(previous["parameters"]) == len(prior.centre):
            warm = np.clip(previous["parameters"], prior.low, prior.high)
            if not 0.5 < scale.half_span / previous["span"] < 2:
                starts = [warm, prior.start]
            elif previous["fitted"] <= count < previous["fitted"] * REFIT_GROWTH:
                return {**previous, "parameters": warm.tolist()}
            elif count < previous["restarted"] * RESTART_GROWTH:
                starts, record["restarted"] = [warm], previous["restarted"]
            else:
                starts = [warm, prior.start]
        _, parameters = min((self._descend(start) for start in starts), key=lambda pair: pair[0])
        return {**record, "parameters": parameters.tolist()}

    def value_surprise(self, learned: dict) -> float:
        """`-log p(values | derivatives)`, as the derivative rows come first."""
        surprise = self._program(self.prior.expand(np.array(learned["parameters"])))[0]
        return float(np.nan_to_num(surprise[self.rows.share > 0].sum(), nan=1e30))

    def condition(
        self, parameters: np.ndarray, data: Observations, scale: Scale, state: dict[str, Any]
    ) -> Fit:
        parameters, found = self._factorize(parameters)
        expanded = self.prior.expand(parameters)
        columns = len(expanded) - len(Scalars._fields)
        length_scales = np.exp(expanded[:columns])
        scalars = Scalars._make([*np.exp(expanded[columns:-1]), expanded[-1]])
        posterior = ExactPosterior(
            self.rows.index_points,
            length_scales,
            scalars.variance + scalars.additive,
            scalars.variance,
            Waves.of(data, scalars.additive),
            self.rows.features * np.sqrt(scalars.additive),
            scalars.mean,
            scalars.depth * bowl.column_weights(data),
            found.whitener,
            found.whitened,
            has_derivatives=self.rows.derivative is not None,
        )
        warp = Warp(*found.warp)
        if len(data.values) == 1 and self.rows.derivative is None:
            # One value has no spread, and would claim certainty. Its size is the only scale known.
            straight = Warp.of(np.zeros(1))._replace(spread=1.0)
            warp = straight._replace(spread=np.float64(straight.slope(0.0)))
        is_value = self.rows.share > 0
        noise = (
            self.rows.known_variance * warp.slope(self.rows.unit) ** 2
            + self.rows.infers_noise * scalars.noise
        )
        return Fit(
            posterior,
            scale,
            warp,
            self.backend,
            noise=float(np.median(noise[is_value])),
            state=state,
            length_scales=length_scales,
            held_out=lambda: _held_out(found, self.rows),
        )

    def _factorize(self, parameters: np.ndarray) -> tuple[np.ndarray, Evidence]:
        """Falls back to more jitter, and then to the prior's hyperparameters."""
        is_small = len(self.rows.unit) <= FITTED_VALUES and not self.backend.jit_compile
        function = evidence if is_small else evidence_without_gradient
        for trying in (parameters, self.prior.centre):
            for boost in (1.0, 1e2, 1e4):
                rows = self.rows._replace(jitter=self.rows.jitter * boost)
                reusable = boost == 1 and is_small
                program = self._program if reusable else self.backend.bind(function, rows)
                found = program(self.prior.expand(trying))
                if np.isfinite(found.surprise).all():
                    return trying, found
                logger.debug("The covariance is singular at jitter %g.", rows.jitter)
        raise np.linalg.LinAlgError("The Gaussian process's covariance could not be factorized.")

    def _descend(self, start: np.ndarray) -> tuple[float, np.ndarray]:
        best = (math.inf, start)

        def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            surprise, gradient = self._program(self.prior.expand(parameters))[:2]
            penalty, pull = self.prior.penalty(parameters)
            value, gradient = surprise.sum() + penalty, self.prior.contract(gradient) + pull
            if not np.isfinite(value + gradient.sum()):  # a singular matrix: back the step off
                return min(best[0], 1e30) + 1e3, np.zeros_like(parameters)
            if value < best[0]:
                best = (value, parameters.copy())
            return value, gradient

        # L-BFGS-B's first step is the whole gradient, so it works in units that keep it short.
        step = self.prior.step(int(self.rows.is_real.sum()))

        def scaled(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = loss(x * step)
            return value, gradient * step

        evaluations = 50 if start is self.prior.start else 20
        minimize(
            scaled,
            start / step,
            jac=True,
            method="L-BFGS-B",
            bounds=np.c_[self.prior.low / step, self.prior.high / step],
            options={"maxfun": evaluations, "maxls": 6, "gtol": 0.03, "ftol": 1e-5},
        )
        return best


def _spread_sample(values: np.ndarray) -> np.ndarray:
    """Positions of at most `FITTED_VALUES` observations, evenly spread over their ranks."""
    if len(values) <= FITTED_VALUES:
        return np.arange(len(values))
    ranks = np.linspace(0, len(values) - 1, FITTED_VALUES).round().astype(int)
    return np.argsort(values, kind="stable")[ranks]


def _held_out(found: Evidence, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each value's mean and variance given the other trials, its own derivatives left out too."""
    weights = (found.whitener.T @ found.whitened)[:, 0]
    values = np.flatnonzero(rows.share > 0)
    if rows.derivative is None:
        variance = 1 / (found.whitener[:, values] ** 2).sum(0)
        return found.targets[values] - weights[values] * variance, variance
    locations = rows.index_points[:, : rows.index_points.shape[1] // 2]
    is_derivative = (rows.share == 0) & (rows.is_real > 0)
    mean, variance = np.empty((2, len(values)))
    for position, row in enumerate(values):
        own = np.r_[row, np.flatnonzero(is_derivative & (locations == locations[row]).all(1))]
        covariance = np.linalg.inv(found.whitener[:, own].T @ found.whitener[:, own])
        mean[position] = found.targets[row] - covariance[0] @ weights[own]
        variance[position] = covariance[0, 0]
    return mean, variance
