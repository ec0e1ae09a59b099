"""Bayesian optimization: fit surrogates, then maximize an acquisition function."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from keras_revopt.acquisition import Acquisition, Beliefs, MonteCarlo, Scorer
from keras_revopt.acquisition.maximize import best_batch, best_point
from keras_revopt.records import Trial
from keras_revopt.strategies import fidelity, stopping, trust_region, warm_start
from keras_revopt.strategies.base import Request
from keras_revopt.strategies.default import default_acquisition, default_trust_region
from keras_revopt.strategies.domain import SpaceDomain
from keras_revopt.strategies.models import Models, modelled, sign_of, signs, violations
from keras_revopt.strategies.sampling import Sobol
from keras_revopt.surrogates import Backend, Fit, Surrogate
from keras_revopt.surrogates.backend import one_blas_thread

logger = logging.getLogger(__name__)

INITIAL_TRIALS = 3
INITIAL_TRIALS_WITH_GRADIENTS = 2
LARGEST_JOINT_BATCH = 512  # columns in all
MOST_PENDING = 128  # the latest, so that the time of a large batch grows only linearly


@dataclass(frozen=True)
class Bayesian:
    """The default strategy. Whatever is left as None is chosen from the study's features.

    Args:
        acquisition: an `Acquisition`, or a function `(samples, incumbent) -> utility`.
        surrogate: a `Surrogate`, fitted to each metric.
        initial_trials: how many trials, the centre and then Sobol points, precede the model.
        batch: "greedy" picks a batch point by point; "joint" then moves all of them together.
        trust_region: whether to search only a box round the best trial.
        jit_compile: whether to compile with XLA; "auto" does on a GPU or TPU.
        dtype: "float64" or "float32"; "auto" is float32 only on a TPU.

    Example:
        ```python
        strategy = kr.strategies.Bayesian(kr.acquisition.UpperConfidenceBound(beta=4.0))
        study = kr.Study(parameters, {"loss": "min"}, strategy=strategy)
        ```
    """

    acquisition: Acquisition | Callable | None = None
    surrogate: Surrogate | None = None
    initial_trials: int | None = None
    batch: str = "greedy"
    trust_region: bool | None = None
    jit_compile: bool | str = "auto"
    dtype: str = "auto"
    _memory: dict = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, allowed in (
            ("batch", ("greedy", "joint")),
            ("trust_region", (None, True, False)),
            ("jit_compile", ("auto", True, False)),
            ("dtype", ("auto", "float32", "float64")),
        ):
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"`{name}` must be one of {allowed}. Received: {getattr(self, name)!r}"
                )
        if self.initial_trials is not None and not (
            isinstance(self.initial_trials, int) and self.initial_trials >= 1
        ):
            raise ValueError(
                f"`initial_trials` must be a positive integer. Received: {self.initial_trials!r}"
            )
        if isinstance(self.acquisition, type) or not (
            isinstance(self.acquisition, Acquisition | None) or callable(self.acquisition)
        ):
            raise TypeError(
                "`acquisition` must be an instance such as kr.acquisition.ExpectedImprovement(), "
                f"or a function of (samples, incumbent). Received: {self.acquisition!r}"
            )
        if isinstance(self.acquisition, Acquisition):
            self.acquisition.check()
        if isinstance(self.surrogate, type) or not (
            self.surrogate is None or hasattr(self.surrogate, "fit")
        ):
            raise TypeError(
                "`surrogate` must be an instance such as kr.surrogates.GaussianProcess(). "
                f"Received: {self.surrogate!r}"
            )

    @one_blas_thread()
    def __call__(self, request: Request) -> np.ndarray:
        chosen = self._initial_design(request)
        if len(chosen) == request.count:
            return chosen
        try:
            return self._suggest(request, chosen)
        except np.linalg.LinAlgError as error:
            logger.warning("%s These trials come from a Sobol sequence instead.", error)
            return Sobol()(request)

    @one_blas_thread()
    def predict(
        self, request: Request, points: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The mean and standard deviation, `[n]` each, of every metric that has a result."""
        models, predictions = self._models(request), {}
        for metric in request.goals.metrics:
            if np.isfinite(request.values(metric)).any():
                mean, deviation = models.metric(metric).predict(points)
                predictions[metric] = sign_of(request, metric) * mean, deviation
        return predictions

    @one_blas_thread()
    def quantiles(self, request: Request, points: np.ndarray, metric: str) -> np.ndarray:
        """The 2.5%, 50% and 97.5% quantiles `[n, 3]` of the noise-free metric at `points`."""
        fit = self._models(request).metric(metric)
        return _quantiles(fit, *fit.marginals(points), sign_of(request, metric))

    @one_blas_thread()
    def cross_validate(self, request: Request, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """How each result is predicted from the others, with the hyperparameters of all.

        Returns:
            The trials' numbers `[n]`, and `quantiles` `[n, 3]` that include the noise. Both are
            empty with fewer than two results, or if the surrogate cannot leave one out.
        """
        numbers = modelled(request, request.values(metric))
        fit = self._models(request).metric(metric) if len(numbers) > 1 else None
        if fit is None or fit.held_out is None:
            return numbers[:0], np.empty((0, 3))
        return numbers, _quantiles(fit, *fit.held_out(), sign_of(request, metric))

    def should_stop(self, request: Request, trial: Trial) -> bool:
        """Whether the running trial's learning curve is unlikely to end among the best."""
        return stopping.should_stop(request, trial)

    @cached_property
    def _backend(self) -> Backend:
        return Backend.choose(self.jit_compile, self.dtype)

    def _models(self, request: Request) -> Models:
        return Models(request, self.surrogate, self._backend, self._memory)

    def _initial_count(self, request: Request) -> int:
        has_gradients = any(trial.gradients for trial in request.trials[:INITIAL_TRIALS])
        usual = INITIAL_TRIALS_WITH_GRADIENTS if has_gradients else INITIAL_TRIALS
        return self.initial_trials or usual * (2 if request.space.fidelity else 1)  # being cheap

    def _initial_design(self, request: Request) -> np.ndarray:
        """Those of the requested points, from the first, that no model should choose."""
        goals, space = request.goals, request.space
        results = [request.values(name) for name in signs(goals)]
        results = [values[np.isfinite(values)] for values in results]
        count, wanted, failures = request.count, self._initial_count(request), request.failed.sum()
        # Equal results give nothing to steer by, unless other trials have failed.
        informed = all(map(len, results)) and (
            failures >= wanted or any(v.min() < v.max() for v in results)
        )
        if informed and space.width:
            count = min(wanted - len(results[0]) - request.running.sum() - failures // 2, count)
        if count <= 0:
            return np.empty((0, space.width))
        points = Sobol()(request)[:count]
        centre = space.snap(np.full((1, space.width), 0.5))
        if not request.trials and space.feasible(centre)[0]:
            points[0] = centre[0]
        return warm_start.seeded(request, fidelity.cheapened(space, points))

    def _suggest(self, request: Request, chosen: np.ndarray) -> np.ndarray:
        """Extends `chosen` `[k, d]` towards `request.count` points."""
        space, rng = request.space, np.random.default_rng(request.seed)
        acquisition = self.acquisition or default_acquisition(request)
        if not isinstance(acquisition, Acquisition):
            acquisition = MonteCarlo(acquisition)
        joint = self._is_joint(request, acquisition, request.count - len(chosen))
        models = self._models(request)
        beliefs = models.beliefs()
        if not len(beliefs.points):  # the space was narrowed, and holds none of the results
            return Sobol()(request)
        scales = np.min([np.asarray(fit.length_scales) for fit in beliefs.objectives], axis=0)
        box = self._box(request, beliefs, scales)
        domain = SpaceDomain(space, np.r_[request.points, chosen], rng, box)
        hinted = fidelity.with_hints(request, beliefs) if space.fidelity else beliefs
        leaders = hinted.points[: 3 if len(beliefs.objectives) == 1 else 16]

        def scorer(
            others: np.ndarray, q: int = 1, support: np.ndarray | None = None, cheap: bool = False
        ) -> Scorer:
            pending = np.r_[request.points[request.running], others][-MOST_PENDING:]
            pending = fidelity.at_target(space, pending)
            aim = default_acquisition(request, cheap) if self.acquisition is None else acquisition
            return Scorer(aim, hinted if cheap else beliefs, pending, rng, q, support)

        first = len(chosen)
        while len(chosen) < request.count:
            earlier = np.r_[request.points[~request.failed], chosen]
            pools, support, point = domain.pools(leaders, scales), None, None
            if acquisition.support:
                support = rng.permutation(np.concatenate(pools))[: acquisition.support]
            if space.fidelity and not fidelity.is_due(space, earlier, models.log_cost()):
                hint = best_point(scorer(chosen, 1, support, cheap=True), domain, pools, scales)
                point = fidelity.cheaper(domain, hint, beliefs.objectives[0], models.log_cost())
            if point is None:
                point = best_point(scorer(chosen, support=support), domain, pools, scales)
            if point is None:
                break
            domain.close(point)
            chosen = np.r_[chosen, point[None]]

        if joint and len(chosen) - first > 1:
            greedy = chosen[first:]
            domain = SpaceDomain(space, np.r_[request.points, chosen[:first]], rng, box)
            # The greedy batch, and copies of it with one point swapped for a fresh candidate.
            starts = np.tile(greedy, (6, 1, 1))
            fresh = rng.permutation(np.concatenate(pools))[: len(starts) - 1]
            starts[1 + np.arange(len(fresh)), rng.integers(len(greedy), size=len(fresh))] = fresh
            chosen[first:] = best_batch(scorer(chosen[:first], len(greedy)), domain, starts, scales)
        return chosen

    def _is_joint(self, request: Request, acquisition: Acquisition, count: int) -> bool:
        if self.batch == "greedy" or count == 1:
            return False
        if acquisition.multi_objective or acquisition.support or request.space.fidelity:
            raise ValueError(
                "A joint batch is worth its best point, which does not hold for hypervolumes, "
                'Thompson sampling or fidelities. Use batch="greedy".'
            )
        if count * request.space.width > LARGEST_JOINT_BATCH:
            raise ValueError(
                f"A joint batch has at most {LARGEST_JOINT_BATCH} columns in all. Received: "
                f'{count} points of {request.space.width}. Ask for fewer, or use batch="greedy".'
            )
        return True

    def _box(
        self, request: Request, beliefs: Beliefs, scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        wanted = self.trust_region
        if not (default_trust_region(request.space, request.goals) if wanted is None else wanted):
            return None
        values = np.where(violations(request) > 0, np.nan, -request.scores[:, 0])[~request.running]
        values = np.where(np.isnan(values), np.inf, values)
        side = trust_region.side_length(values, self._initial_count(request))
        return trust_region.box(beliefs.points[0], scales, side)


def _quantiles(fit: Fit, mean: np.ndarray, variance: np.ndarray, sign: float) -> np.ndarray:
    warped = mean[:, None] + np.sqrt(variance)[:, None] * [-1.96, 0.0, 1.96]
    return np.sort(sign * fit.from_warped(warped), axis=1)
