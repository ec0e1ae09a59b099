"""Going back in floating point, for as long as that stays accurate.

Each undo magnifies the rounding errors of the steps before it. To see by how much, a *shadow* of
the state goes back too, nudged by one rounding error at each step: the gap between the two is an
estimate of the error. The journal's fingerprint of the gradient catches what no estimate can, such
as a wrong batch, or a second solution of an implicit step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.arithmetic.sparse import Inputs, moves_on
from keras_revopt.optimizers.account import AVERAGE, AVERAGE_RULE
from keras_revopt.optimizers.errors import IrreversibleError, WrongGradientError
from keras_revopt.optimizers.exact import Replay
from keras_revopt.optimizers.journal import Entry, as_dtype
from keras_revopt.rules import GRADIENT, STEP, WEIGHT

# The largest estimated errors, as shares of the largest weight and of a slot's largest value. They
# are a tenth of what is promised, since an estimate may fall short.
WEIGHT_TOLERANCE = 1e-5
SLOT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
NOISE_TOLERANCE = 1e-2  # of the fingerprint, beyond which a wrong one could pass
ADVICE = " Create the optimizer with `history=N` to undo its last N steps exactly."

_MOVING_AVERAGE = "moving average"
_ITERATIONS, _MEMORY, _PATIENCE = 100, 10, 10

State = Mapping[int, Mapping[str, tf.Tensor]]


class Approximate:
    """Undoes updates on tensors of its own, which `results` hands over."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._variables = {i: dict(named) for i, named in enumerate(optimizer._kept.registers)}
        if optimizer.use_ema:
            for index, average in enumerate(optimizer._model_variables_moving_average):
                self._variables[index][_MOVING_AVERAGE] = average.value
        main = tf.nest.map_structure(tf.convert_to_tensor, self._variables)
        self.state = (main, main)
        self._random = np.random.default_rng(optimizer._updates())

    def show_weights(self) -> None:
        """Gives the model's variables the weights reached so far."""
        self._show({index: named[WEIGHT] for index, named in self.state[0].items()})

    def _show(self, weights: Mapping[int, tf.Tensor]) -> None:
        for index, weight in weights.items():
            self._variables[index][WEIGHT].assign(weight)

    def widen(self, gaps: State) -> None:
        self.state = (self.state[0], tf.nest.map_structure(tf.add, self.state[1], gaps))

    def gaps(self) -> State:
        """The shadow minus the state."""
        return tf.nest.map_structure(tf.subtract, self.state[1], self.state[0])

    def results(self) -> list[tuple[Any, tf.Tensor]]:
        """Each variable to change, with its new value."""
        flat = tf.nest.flatten
        return list(zip(flat(self._variables), flat(self.state[0]), strict=True))

    def undo_update(self, entry: Entry, replay: Replay) -> None:
        after, shadow = self.state
        if not np.isfinite([*entry.fingerprint, _largest(after)]).all():
            raise IrreversibleError(
                "This step cannot be undone: its gradient or its result is not finite."
            )
        main, seen = self._step_back(after, entry, replay)
        shadow, seen_by_shadow = self._step_back(self._nudge(shadow), entry, replay)
        noise = np.linalg.norm(seen - seen_by_shadow)
        allowed = GRADIENT_TOLERANCE * np.linalg.norm(entry.fingerprint) + 4 * noise
        if np.linalg.norm(seen - entry.fingerprint) > allowed:
            raise WrongGradientError(
                " If they are the same, then the weights were changed from outside, or floating "
                f"point has not found the earlier ones.{ADVICE}"
            )
        if noise > NOISE_TOLERANCE * np.linalg.norm(entry.fingerprint):
            raise IrreversibleError(
                "Floating point cannot undo this step: rounding errors hide whether the gradient "
                f"is the one that it took.{ADVICE}"
            )
        for name in self._optimizer.rule.registers:
            size, later = _largest(main, name), _largest(after, name)
            if name == WEIGHT:
                # Weights that started at zero have no size of their own.
                _check(main, shadow, name, WEIGHT_TOLERANCE * max(size, 0.1 * min(later, 1)))
            elif entry.scalars[STEP] == 1 and not size > SLOT_TOLERANCE * later:
                main, shadow = _zeroed(main, name), _zeroed(shadow, name)
            else:
                _check(main, shadow, name, SLOT_TOLERANCE * size)
        self.state = (main, shadow)

    def undo_average(self, momentum: float) -> None:
        def back(state: State) -> State:
            result = {}
            for index, named in state.items():
                values = {WEIGHT: named[_MOVING_AVERAGE], GRADIENT: named[WEIGHT]}
                values = floating.undo(AVERAGE_RULE.moves, {**values, AVERAGE: momentum})
                result[index] = {**named, _MOVING_AVERAGE: values[WEIGHT]}
            return result

        main, shadow = self.state
        if momentum == 0:  # The next step reads nothing of the average.
            self.state = (_zeroed(main, _MOVING_AVERAGE), _zeroed(shadow, _MOVING_AVERAGE))
            return
        main, shadow = back(main), back(self._nudge(shadow, _MOVING_AVERAGE))
        _check(main, shadow, _MOVING_AVERAGE, SLOT_TOLERANCE * _largest(main, _MOVING_AVERAGE))
        self.state = (main, shadow)

    def _nudge(self, state: State, only: str | None = None) -> State:
        def nudged(value: tf.Tensor) -> tf.Tensor:
            signs = self._random.integers(0, 2, value.shape, np.int8) * 2 - 1
            return value + value * tf.cast(signs, value.dtype) * _epsilon(value.dtype)

        return {
            index: {name: nudged(v) if only in (None, name) else v for name, v in named.items()}
            for index, named in state.items()
        }

    def _step_back(self, after: State, entry: Entry, replay: Replay) -> tuple[State, np.ndarray]:
        """The state before the update, and the fingerprint of the gradient there."""
        rules = {index: self._optimizer._rule_for(index) for index in entry.moved}
        values = {}
        for index in entry.moved:
            dtype = after[index][WEIGHT].dtype
            scalars = {n: as_dtype(v, dtype, n == STEP) for n, v in entry.scalars.items()}
            values[index] = {**scalars, **after[index]}
        weights = {index: named[WEIGHT] for index, named in after.items()}

        def earlier(inputs: Mapping[int, Inputs]) -> dict[int, tf.Tensor]:
            return {
                i: floating.undo(rule.weight_moves, {**values[i], **inputs.get(i, {})})[WEIGHT]
                for i, rule in rules.items()
            }

        def inputs_at(weights: Mapping[int, tf.Tensor]) -> Mapping[int, Inputs]:
            self._show(weights)
            inputs = replay()
            if not inputs.keys() >= rules.keys():
                raise WrongGradientError
            return inputs

        if self._optimizer.rule.explicit:
            weights.update(earlier({}))
        else:
            start = {index: weights[index] for index in entry.moved}
            weights.update(_solve(lambda guess: earlier(inputs_at({**weights, **guess})), start))
        inputs = inputs_at(weights)
        before = dict(after)
        for index, rule in rules.items():
            moves = moves_on(rule, inputs[index])[: len(rule.slot_moves)]
            now = floating.undo(moves, {**values[index], **inputs[index], WEIGHT: weights[index]})
            for slot in rule.slots:
                # Cancellation must not leave a mean of squares negative, for a root to meet.
                if slot.wide and tf.reduce_all(after[index][slot.name] >= 0):
                    now[slot.name] = tf.maximum(now[slot.name], 0)
            before[index] = {name: now[name] for name in after[index]}
        gradients = {index: inputs[index][GRADIENT] for index in entry.moved}
        return before, self._optimizer._kept.journal.fingerprint(gradients, entry.broad).numpy()


def _solve(
    step: Callable[[dict[int, tf.Tensor]], dict[int, tf.Tensor]], start: dict[int, tf.Tensor]
) -> dict[int, tf.Tensor]:
    """Weights with `step(weights) == weights`, to within rounding.

    Anderson's acceleration also converges in many cases where plain iteration would not, that is,
    where the rate times the curvature is above one.
    """
    ends = np.cumsum([tensor.shape.num_elements() for tensor in start.values()])

    def flat(tensors: dict[int, tf.Tensor]) -> np.ndarray:
        return np.concatenate([np.ravel(tensors[index]).astype(np.float64) for index in start])

    def shaped(vector: np.ndarray) -> dict[int, tf.Tensor]:
        parts = zip(start.items(), np.split(vector, ends[:-1]), strict=True)
        return {i: tf.cast(part.reshape(like.shape), like.dtype) for (i, like), part in parts}

    guess, best, least, stalled = start, start, np.inf, 0
    size = np.abs(flat(start)).max()
    epsilon = max(_epsilon(tensor.dtype) for tensor in start.values())
    images: list[np.ndarray] = []
    residuals: list[np.ndarray] = []
    for _ in range(_ITERATIONS):
        image = flat(step(guess))
        residual = image - flat(guess)
        error = np.abs(residual).max()
        stalled += 1
        if error < least:
            best, least, stalled = guess, error, 0
            size = max(size, np.abs(image).max())
        if not np.isfinite(error) or least <= epsilon * size / 4 or stalled == _PATIENCE:
            break
        images, residuals = [*images[-_MEMORY:], image], [*residuals[-_MEMORY:], residual]
        if len(images) > 1:
            mix = np.linalg.lstsq(np.diff(residuals, axis=0).T, residual, rcond=1e-6)[0]
            image = image - mix @ np.diff(images, axis=0)
        guess = shaped(image)
    if not least <= 8 * epsilon * size:
        raise WrongGradientError(
            " If they are the same, then the iteration for this implicit step has not converged: "
            f"the rate times the curvature is too large, or the loss has a kink here.{ADVICE}"
        )
    return best


def _check(main: State, shadow: State, name: str, allowed: float) -> None:
    gaps = {index: {name: shadow[index][name] - named[name]} for index, named in main.items()}
    error = _largest(gaps)
    if not error <= allowed:
        raise IrreversibleError(
            f"Floating point cannot undo this step accurately: the error in the {name} would be "
            f"about {error:.1e}, and {allowed:.1e} is allowed.{ADVICE}"
        )


def _largest(state: State, only: str | None = None) -> float:
    tensors = [v for named in state.values() for name, v in named.items() if only in (None, name)]
    return float(np.max([np.abs(np.asarray(v, np.float64)).max(initial=0) for v in tensors]))


def _zeroed(state: State, name: str) -> State:
    return {index: {**named, name: tf.zeros_like(named[name])} for index, named in state.items()}


def _epsilon(dtype: tf.DType) -> float:
    return 2.0**-7 if dtype == tf.bfloat16 else float(np.finfo(dtype.as_numpy_dtype).eps)
