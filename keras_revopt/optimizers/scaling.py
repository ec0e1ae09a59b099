"""Dynamic loss scaling, which Keras keeps in a wrapper round the optimizer.

The wrapper skips steps and changes its scale, and its present state does not tell when it did. So
each `apply` that gets through notes the wrapper's state, and the skips between two follow from it.
"""

import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf


class Scaling(NamedTuple):
    """A wrapper's state: its scale, and the steps since that changed."""

    scale: float = 1.0
    steps: int = 0


def wrapper_building(optimizer: Any) -> Any:
    """The wrapper whose `build` is calling the optimizer's, if any. Keras gives no other link."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "build" else None
        if isinstance(caller, keras.optimizers.LossScaleOptimizer):
            return caller if caller.inner_optimizer is optimizer else None
    return None


def note(ring: Any, applies: Any, wrapper: Any) -> None:
    """Records the state that an `apply` found, in one device's copy of the ring."""
    row = [applies + 1, wrapper.dynamic_scale, wrapper.step_counter]
    row = tf.stack([tf.cast(number, tf.float64) for number in row])
    ring.scatter_update(tf.IndexedSlices(row, applies % ring.shape[0]))


class Scalings:
    """Walks back through a wrapper's states. Without a wrapper, no step was skipped."""

    def __init__(self, wrapper: Any, ring: np.ndarray) -> None:
        self._wrapper, self._ring = wrapper, ring

    def read(self) -> Scaling:
        if not self._wrapper:
            return Scaling()
        scale, steps = self._wrapper.dynamic_scale.numpy(), self._wrapper.step_counter.numpy()
        return Scaling(float(scale), int(steps))

    def assign(self, state: Scaling) -> None:
        if self._wrapper:
            self._wrapper.dynamic_scale.assign(state.scale)
            self._wrapper.step_counter.assign(state.steps)

    def before(self, state: Scaling, applies: int) -> tuple[Scaling, bool]:
        """The state a step earlier, and whether that step was skipped."""
        number, scale, steps = self._ring[(applies - 1) % len(self._ring)]
        if not self._wrapper or (applies and number != applies):
            return state, False
        noted = Scaling(float(scale), int(steps))
        if not applies:
            left = Scaling(float(np.float32(self._wrapper.initial_scale)), 0)
        elif noted.steps == self._wrapper.dynamic_growth_steps - 1:
            left = Scaling(noted.scale * 2, 0)
        else:
            left = Scaling(noted.scale, noted.steps + 1)
        if state.steps or not 0 < state.scale < left.scale:
            return noted, False
        return (left if state.scale * 2 == left.scale else Scaling(state.scale * 2, 0)), True
