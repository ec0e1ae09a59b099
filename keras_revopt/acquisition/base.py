"""What an acquisition function is: a utility of posterior samples.

Lower is better for every sample, and higher for every utility.

Shapes: `b` batches scored at once, `q` points in a batch, `s` posterior draws, `m` objectives,
`a` anchors (the trials that may be the best so far, and the pending ones).
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_revopt.surrogates.backend import Tensor

MOST_DRAWS = 16384


class Baseline(NamedTuple):
    """Joint posterior draws at the anchors, as NumPy arrays in the units of the samples.

    For a `multi_objective` acquisition, `samples`, `observed`, `worst` and `reference` each gain
    a last axis of `m`.
    """

    samples: np.ndarray  # [a, s]
    feasible: np.ndarray  # [a, s] booleans
    pending: np.ndarray  # [a] booleans
    observed: np.ndarray  # [n]: the values told for the trials that were told to be feasible
    worst: Any  # a value worse than any seen
    reference: np.ndarray | None  # the hypervolume's reference point; NaN where none was given


class Incumbent(NamedTuple):
    """The value to beat in each draw, `[s]`. Pending trials count towards both."""

    best: Tensor  # the best noise-free value at a feasible trial
    best_observed: Tensor  # the best value told


class Acquisition:
    """Base class. A subclass is a frozen dataclass, so equal instances share a traced graph.

    Class attributes:
        log: the utility is the logarithm of a gain over the pending trials as well as the past.
        multi_objective: samples have a last axis of objectives, each scaled so that its observed
            values span [0, 1]. Otherwise they are warped and standardized, and several
            objectives are scalarized first.
        support: if not 0, a draw is a whole function, interpolated between this many points.
    """

    log: ClassVar[bool] = False
    multi_objective: ClassVar[bool] = False
    support: ClassVar[int] = 0
    draws: int = 128

    def check(self) -> None:
        """Refuses, before any trial runs, what the pipeline could not use."""
        if not isinstance(self, Hashable):
            raise TypeError(
                f"An acquisition must be hashable. Declare {type(self).__name__} with "
                "@dataclass(frozen=True)."
            )
        if not (isinstance(self.draws, int) and 1 <= self.draws <= MOST_DRAWS):
            raise ValueError(
                f"An acquisition's `draws` must be an integer from 1 to {MOST_DRAWS}. "
                f"Received: {self.draws!r}"
            )

    def prepare(self, baseline: Baseline, size: Callable[[int], int]) -> Any:
        """Computes, in NumPy and once per suggestion, the arrays that `utility` receives.

        Args:
            size: the length to pad an axis of varying length to, so that XLA rarely recompiles.
        """
        values = np.where(baseline.feasible, baseline.samples, np.inf)
        best_observed = baseline.observed.min(initial=baseline.worst)
        return Incumbent(
            best=values.min(0, initial=baseline.worst),
            best_observed=values[baseline.pending].min(0, initial=best_observed),
        )

    def utility(self, samples: Tensor, prepared: Any) -> Tensor:
        """Maps samples `[b, q, s]` to utilities `[b, q, s]`, in TensorFlow."""
        raise NotImplementedError


@dataclass(frozen=True)
class MonteCarlo(Acquisition):
    """An acquisition from a function `(samples, incumbent) -> utility`, both `[b, q, s]`.

    The search maximizes the mean over draws of the batch's highest utility. Constraints, pending
    trials and several objectives are handled round the function.

    Example:
        ```python
        def squared_improvement(samples, incumbent):
            return tf.nn.relu(incumbent.best - samples) ** 2

        kr.strategies.Bayesian(acquisition=MonteCarlo(squared_improvement))
        ```
    """

    function: Callable[[Tensor, Incumbent], Tensor]
    draws: int = 128

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return self.function(samples, prepared)
