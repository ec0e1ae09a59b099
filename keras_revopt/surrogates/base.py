"""What a surrogate is given and what it returns.

Shapes: `n` observations or query points, `d` columns of the encoded space.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from keras_revopt.surrogates.backend import Backend, Tensor, pad
from keras_revopt.surrogates.warp import Scale, Warp

CHUNK = 1024  # points predicted at once, which bounds the memory
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
_WEIGHTS /= _WEIGHTS.sum()


@dataclass(frozen=True)
class Observations:
    """The finite results for one metric, oriented so that lower is better.

    Attributes:
        points: `[n, d]`, in the unit cube.
        values: `[n]`, in the metric's units.
        errors: `[n]` standard errors, NaN where the noise is to be inferred.
        gradients: `[n, d]` derivatives of the value along each column, NaN where unknown.
        groups: `[d]` integers from 0; columns of one parameter share a number.
        fidelity: the column, if any, that only makes the result cheaper and rougher.
        metric: the metric's name.
        sign: -1 if the values are the metric's negatives, otherwise 1.
        traded: whether it is one of several objectives. Each alone is often best at a range's end.
    """

    points: np.ndarray
    values: np.ndarray
    errors: np.ndarray | None = None
    gradients: np.ndarray | None = None
    groups: np.ndarray | None = None
    fidelity: int | None = None
    metric: str = ""
    sign: float = 1.0
    traded: bool = False

    @property
    def parameter_numbers(self) -> np.ndarray:
        """`groups`, or a parameter for each column."""
        return np.arange(self.points.shape[1]) if self.groups is None else self.groups

    @property
    def spans(self) -> np.ndarray:
        """`[d]`: 1, or more where results from a once wider space lie outside the cube."""
        return self.points.max(0, initial=1.0) - self.points.min(0, initial=0.0)

    def take(self, index: np.ndarray) -> "Observations":
        """The observations at these positions."""
        arrays = {name: getattr(self, name) for name in ("points", "values", "errors", "gradients")}
        return replace(self, **{k: v[index] for k, v in arrays.items() if v is not None})


class Posterior(Protocol):
    """A Gaussian belief about the warped, noise-free metric.

    Make it a `NamedTuple` of arrays: they become inputs of the acquisition's graph, so a new fit
    traces nothing. The methods run inside that graph, where dimensions are unknown.
    """

    def embed(self, points: Tensor) -> Any:
        """The work that the other methods share: `[n, d]` to a tuple of `[n, ...]` tensors."""

    def mean(self, embedded: Any) -> Tensor:
        """`[n]`"""

    def variance(self, embedded: Any) -> Tensor:
        """`[n]`"""

    def covariance(self, left: Any, right: Any) -> Tensor:
        """`[n_left, n_right]`"""


@dataclass(frozen=True)
class Fit:
    """A fitted surrogate.

    Attributes:
        posterior: the belief about `warp.apply(scale.to_unit(metric))`.
        noise: the variance of a new observation, in those warped units.
        state: JSON values that the next `fit` receives, to start from.
        length_scales: `[d]`, if the model has them. They shape steps and trust regions.
        held_out: returns the warped leave-one-out mean and variance, `[n]` each, noise included.
    """

    posterior: Posterior
    scale: Scale
    warp: Warp
    backend: Backend
    noise: float
    state: dict[str, Any] = field(default_factory=dict)
    length_scales: np.ndarray | None = None
    held_out: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None

    def to_warped(self, values: Any) -> np.ndarray:
        return self.warp.apply(self.scale.to_unit(values))

    def from_warped(self, warped: np.ndarray) -> np.ndarray:
        return self.scale.from_unit(self.warp.invert(warped))

    def joint(self, points: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The embedding, warped mean `[n]` and covariance `[n, n]` at `points`."""
        count = len(points)
        padded = pad(points, self.backend.size(count, least=128))
        embedded, mean, covariance = self.backend.bind(_joint, self.posterior)(padded)
        return tuple(e[:count] for e in embedded), mean[:count], covariance[:count, :count]

    def marginals(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The warped mean and variance, `[n]` each."""
        program = self.backend.bind(_marginals, self.posterior)
        mean, variance = np.empty((2, len(points)))
        for start in range(0, len(points), CHUNK):
            chunk = points[start : start + CHUNK]
            moments = program(pad(chunk, self.backend.size(len(chunk), least=CHUNK)))
            mean[start : start + CHUNK], variance[start : start + CHUNK] = (
                moment[: len(chunk)] for moment in moments
            )
        return mean, np.maximum(variance, 0.0)

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the noise-free metric in its own units."""
        return self.unwarp_moments(*self.marginals(points))

    def unwarp_moments(
        self, mean: np.ndarray, variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A warped Gaussian's mean and standard deviation in the metric's units, by quadrature."""
        unit = self.warp.invert(mean[:, None] + np.sqrt(variance)[:, None] * _NODES)
        centre = unit @ _WEIGHTS
        deviation = np.sqrt((unit - centre[:, None]) ** 2 @ _WEIGHTS)
        return self.scale.from_unit(centre), deviation * self.scale.half_span * 2


class Surrogate(Protocol):
    """Anything that turns observations into a `Fit`."""

    def fit(self, data: Observations, state: dict[str, Any] | None, backend: Backend) -> Fit:
        """Fits `data`, from the `state` of an earlier fit if there is one.

        The result must depend on the arguments alone, so that a resumed search repeats it.
        """


def _joint(points: Tensor, posterior: Posterior) -> tuple:
    embedded = posterior.embed(points)
    return tuple(embedded), posterior.mean(embedded), posterior.covariance(embedded, embedded)


def _marginals(points: Tensor, posterior: Posterior) -> tuple:
    embedded = posterior.embed(points)
    return posterior.mean(embedded), posterior.variance(embedded)
