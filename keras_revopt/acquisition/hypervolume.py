"""Log noisy expected hypervolume improvement (Daulton et al. 2021; Ament et al. 2023).

Each posterior draw has its own Pareto front, of the finished and the pending trials. A batch that
is chosen point by point therefore gains each part of the volume once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.acquisition.base import Acquisition, Baseline
from keras_revopt.acquisition.boxes import undominated_boxes
from keras_revopt.records import non_dominated
from keras_revopt.surrogates.backend import Tensor

MOST_OBJECTIVES = 4
MOST_BOXES = 8192  # over all draws; past this the smallest are left out, which bounds the memory
IDEAL = -100.0  # below any sample, as the observed values span [0, 1]
MARGIN = 0.25  # of the front's extent, between its worst corner and an inferred reference point


class Boxes(NamedTuple):
    """What each draw's front leaves undominated: an array `[s, k]` for each objective."""

    upper: tuple[Tensor, ...]
    sides: tuple[Tensor, ...]  # 0 for padding


@dataclass(frozen=True)
class LogNoisyExpectedHypervolumeImprovement(Acquisition):
    """The default for two to four objectives: the volume that a trial adds to the Pareto front.

    Args:
        draws: how many posterior draws the expectation is taken over.
        tail: the width of the smoothing that keeps a gradient where no draw gains, in posterior
            standard deviations.

    Example:
        ```python
        acquisition = kr.acquisition.LogNoisyExpectedHypervolumeImprovement(draws=128)
        kr.Study(parameters, {"loss": "min", "size": "min"},
                 strategy=kr.strategies.Bayesian(acquisition))
        ```
    """

    log: ClassVar[bool] = True
    multi_objective: ClassVar[bool] = True
    draws: int = 64
    tail: float = 0.02

    def prepare(self, baseline: Baseline, size: Callable[[int], int]) -> Boxes:
        objectives = baseline.samples.shape[-1]
        if objectives > MOST_OBJECTIVES:
            raise ValueError(
                f"Hypervolume improvement takes at most {MOST_OBJECTIVES} objectives. Received: "
                f"{objectives}. Leave the acquisition to the study, which then scalarizes them."
            )
        points = np.where(baseline.feasible[..., None], baseline.samples, np.inf)
        lower, upper, draws = undominated_boxes(points, reference_point(baseline), IDEAL)

        within_reach = (upper - np.maximum(lower, np.minimum(upper, 0) - 0.1)).prod(1)
        order = np.lexsort((-within_reach, draws))
        places = np.arange(len(order)) - np.searchsorted(draws[order], draws[order])
        fits = places < max(MOST_BOXES // self.draws, 1)
        order, places = order[fits], places[fits]
        table = np.zeros((2, objectives, self.draws, size(int(places.max()) + 1)))
        table[:, :, draws[order], places] = upper[order].T, (upper - lower)[order].T
        return Boxes(tuple(table[0]), tuple(table[1]))

    def utility(self, samples: Tensor, prepared: Boxes) -> Tensor:
        """Maps samples `[b, q, s, m]` to the logarithm of the volume gained, `[b, q, s]`."""
        volumes = None
        columns = tf.split(samples, len(prepared.upper), axis=-1)
        for values, upper, sides in zip(columns, *prepared, strict=True):
            centred = values - tf.reduce_mean(values, -2, keepdims=True)
            softness = self.tail**2 * tf.reduce_mean(tf.square(centred), -2, keepdims=True)
            covered = tf.minimum(_smooth_relu(upper - values, softness + 1e-16), sides)
            volumes = covered if volumes is None else volumes * covered
        return tf.math.log(tf.reduce_sum(volumes, -1) + samples.dtype.as_numpy_dtype(1e-36))


def reference_point(baseline: Baseline) -> np.ndarray:
    """`[m]`: the given reference, and where none is, a little beyond the observed front."""
    assert baseline.reference is not None
    given, observed = np.maximum(baseline.reference, IDEAL / 2), baseline.observed
    # An objective without a reference need only reach as far as those with one allow.
    within = ~(observed > given).any(1)
    observed = observed[within] if within.any() else observed
    if not len(observed):
        return np.where(np.isnan(given), baseline.worst, given)
    front = observed[non_dominated(-observed)]
    margin = np.maximum(MARGIN * np.ptp(front, axis=0), 0.2 / len(front) ** 2)
    return np.where(np.isnan(given), front.max(0) + margin, given)


def _smooth_relu(x: Tensor, softness: Tensor) -> Tensor:
    """`(x + sqrt(x**2 + softness)) / 2`; in float32, in a form that does not cancel."""
    root = tf.sqrt(tf.square(x) + softness)
    if x.dtype == tf.float64:
        return (x + root) / 2
    return tf.nn.relu(x) + softness / 2 / (root + tf.abs(x))
