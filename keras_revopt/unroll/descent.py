"""Gradient descent on hyperparameters."""

import copy
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.progress import progress
from keras_revopt.unroll import arguments
from keras_revopt.unroll.batches import unpack
from keras_revopt.unroll.coordinates import Coordinates
from keras_revopt.unroll.hyperparameters import as_floats
from keras_revopt.unroll.results import TrainedState
from keras_revopt.unroll.schedule import LearnedSchedule
from keras_revopt.unroll.trainer import UnrolledTrainer
from keras_revopt.unroll.walk import FILE, Walk


@dataclass(frozen=True, repr=False)
class Descent:
    """The best run of a descent.

    Attributes:
        hyperparameters: As NumPy arrays, with the names and shapes that were given.
        loss: Its validation loss.
        state: Its trained weights.
        history: For each run, "step", "loss", "gradient_norm" and "status": "sound", "diverged"
            or "chaotic".
    """

    hyperparameters: dict[str, Any]
    loss: float
    state: TrainedState
    history: list[dict[str, Any]]
    _walk: Walk
    _rates: Any

    def schedule(self) -> LearnedSchedule:
        """The learning rates of the best run, for any Keras optimizer."""
        if self._rates is None:
            raise ValueError("This descent set no 'learning_rate', so it has no schedule.")
        return LearnedSchedule(np.atleast_1d(self._rates))

    def __repr__(self) -> str:
        return (
            f"Descent(loss={self.loss:.6g}, {len(self.history)} runs, {list(self.hyperparameters)})"
        )


def descend(
    trainer: UnrolledTrainer,
    training_data: Any,
    validation_data: Any,
    hyperparameters: Mapping[str, Any],
    steps: int = 20,
    optimizer: Any = None,
    *,
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] = dict,
    coordinates: Mapping[str, str] | None = None,
    metric: Any = None,
    reseed: bool = False,
    resume: Descent | None = None,
    directory: str | os.PathLike[str] | None = None,
    verbose: int = 1,
) -> Descent:
    """Lowers the validation loss by following its hypergradients. The model is left as it is.

    After a run that diverges or turns chaotic, it goes halfway back and takes shorter steps.

    Args:
        trainer, training_data, validation_data: As for `UnrolledTrainer.hypergradients`.
        hyperparameters: Where to start. All of them move.
        steps: How many training runs to make in all, those resumed included.
        optimizer: A Keras optimizer or its name; by default `Adam(0.1)`. A copy is used.
        transform: From these hyperparameters to the trainer's, by any TensorFlow expression. Use
            it to add values that stay fixed, or to make a schedule from a few numbers.
        coordinates: By name, "log", "logit" or "linear". By default momenta and decays are logit,
            data and initial weights linear, and all else log if it starts positive.
        metric: To lower in place of the compiled loss, as for `UnrolledTrainer.evaluate`.
        reseed: Give each run other batches and dropout masks, so that none are overfitted.
        resume: An earlier result for the same arguments, to go on from.
        directory: Where progress is saved after each run, and resumed from.
        verbose: 0 hides the progress bar.

    Example:
        >>> descent = descend(trainer, (x, y), (x_val, y_val), {"learning_rate": np.full(100, 0.1)})
        >>> model.compile(keras.optimizers.SGD(descent.schedule(), momentum=0.9), loss="mse")
    """
    steps = arguments.positive_integer("steps", steps)
    if not arguments.dictionary(hyperparameters):
        raise ValueError("`hyperparameters` must name at least one value to tune. Received: none.")
    unrolling = trainer._current()
    dtype = unrolling.network.dtype
    x, y, sample_weight = unrolling.checked(unpack(training_data, "training_data"))
    validation = unrolling.checked(unpack(validation_data, "validation_data"))
    start = {
        name: unrolling.as_tensors({name: value}, x)[name]
        if callable(value)
        else as_floats(value, dtype)
        for name, value in hyperparameters.items()
    }
    space = Coordinates(start, coordinates or {}, dtype)
    free = keras.Variable(space.start, dtype="float64")
    outer = keras.optimizers.get(optimizer or keras.optimizers.Adam(0.1))
    outer = type(outer).from_config(outer.get_config())
    outer.build([free])
    folder = None if directory is None else Path(directory)
    task = _described(trainer, ((x, y, sample_weight), validation), metric, reseed)
    walk = _opened(task, space, outer, resume, folder)

    def train(point: Any, index: int) -> TrainedState:
        seed = trainer.options.seed + index * reseed
        return trainer.train(x, y, transform(space.values(point)), sample_weight, seed=seed)

    best_state = None
    with progress("Descending", steps, verbose, len(walk.history)) as advance:
        for index in range(len(walk.history), steps):
            point = tf.constant(walk.next)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(point)
                state = train(point, index)
                loss = trainer.evaluate(state, *validation, metric=metric)
            gradient = tape.gradient(loss, point, unconnected_gradients="zero")
            status = walk.judge(float(loss), gradient.numpy(), ~space.where(kind="linear"))
            if status == "sound":
                best_state = state if walk.best is walk.next else best_state
                free.assign(point)
                outer.apply([gradient])
                walk.advance(free.numpy())
                walk.optimizer = [variable.numpy() for variable in outer.variables]
            elif walk.sound:
                walk.back_off()
            elif (rates := space.where("learning_rate", "log")).any():
                walk.next = walk.next - np.log(4) * rates
            else:
                break
            if folder:
                walk.save(folder)
            advance(f"loss {float(loss):.4g}" if status == "sound" else status)
    if not walk.sound:
        raise ValueError(
            f"Every run was unstable: {[entry['status'] for entry in walk.history]}. Start from a "
            "lower learning rate, train for fewer steps, or check the data for NaN."
        )
    best, point = min(walk.sound, key=lambda entry: entry["loss"]), tf.constant(walk.best)
    values, least = space.values(point), best["loss"]
    if best_state is None:  # since the best run came before resuming
        best_state = train(point, best["step"])
        least = float(trainer.evaluate(best_state, *validation, metric=metric))
    return Descent(
        tf.nest.map_structure(np.asarray, values),
        least,
        best_state,
        walk.history,
        walk,
        transform(values).get("learning_rate"),
    )


def _described(trainer: UnrolledTrainer, data: tuple, metric: Any, reseed: bool) -> str:
    """Enough to tell one task from another, in words that do not vary between machines."""

    def summary(part: Any) -> str:
        if isinstance(part, tf.data.Dataset) or part.dtype == tf.string:
            return "data"
        return f"{part.shape} of mean size {np.abs(part.numpy()).mean(dtype=float):.3g}"

    options, model = trainer.options, trainer.model
    metric = arguments.metric_of(metric)
    parts = [summary(part) for part in tf.nest.flatten(data) if part is not None]
    names = ("steps", "epochs", "batch_size", "shuffle", "seed")
    settings = ", ".join(f"{name}={getattr(options, name)}" for name in names)
    return (
        f"{[tuple(variable.shape) for variable in model.trainable_variables]} under "
        f"{type(model.optimizer).__name__}, {settings}, "
        f"{parts}, reseed={reseed}, metric={getattr(metric, '__name__', type(metric).__name__)}"
    )


def _opened(
    task: str, space: Coordinates, outer: Any, resume: Descent | None, folder: Path | None
) -> Walk:
    """A new walk, or the one to resume, with the outer optimizer set to match."""
    digest = hashlib.sha256(np.round(space.start, 4).tobytes()).hexdigest()[:12]
    problem = f"{type(outer).__name__} on {space} from start {digest}, for {task}"
    walk = Walk(problem, space.start)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    if resume is not None:
        walk = copy.deepcopy(resume._walk)
    elif folder and (folder / FILE).exists():
        walk = Walk.load(folder)
    if walk.problem != problem:
        raise ValueError(
            f"A descent resumes only with the arguments that started it: {walk.problem}. "
            f"Received: {problem}. Pass those again, or use another directory."
        )
    for variable, value in zip(outer.variables, walk.optimizer, strict=False):
        if variable.name != "learning_rate":  # which the caller may have changed
            variable.assign(value)
    return walk
