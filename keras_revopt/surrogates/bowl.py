"""The shape of the prior mean: worse towards the ends of each range.

People choose ranges round what they expect to work. A flat prior mean does not know that, and
spends early trials in the corners, where it is least sure. The bowl's depth is fitted, so it
flattens where the results disagree, and the kernel can always outweigh it.
"""

import numpy as np
import tensorflow as tf

from keras_revopt.surrogates.backend import Tensor
from keras_revopt.surrogates.base import Observations

AVERAGE = 1 / 12  # of the squared distance from the centre of [0, 1]


def column_weights(data: Observations) -> np.ndarray:
    """`[d, 1]`, so that a bowl of depth 1 rises by at most 1 from the centre to a corner.

    Unordered choices have no ends, and a fidelity is best at one.
    """
    groups = data.parameter_numbers
    sizes = np.bincount(groups)
    weights = (sizes[groups] == 1) * 4 / len(sizes) / data.spans**2
    if data.fidelity is not None:
        weights[data.fidelity] = 0.0
    return weights[:, None]


def heights(points: Tensor, weights: Tensor) -> Tensor:
    """`[n, 1]` at `points` `[n, d]`, in NumPy or in a graph. They average zero over the cube."""
    square = tf.square if tf.is_tensor(points) else np.square
    return (square(points - 0.5) - AVERAGE) @ weights


def slopes(points: np.ndarray, directions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[n, 1]`: the derivative of `heights` along `directions` `[n, d]`."""
    return (2 * (points - 0.5) * directions) @ weights
