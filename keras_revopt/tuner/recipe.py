"""From one trial's hyperparameters to a trained model, its loss and the loss's derivatives."""

import inspect
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.utils.naming import to_snake_case

from keras_revopt.records.settings import check_count
from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.tuner.watching import Watching, escaping, logging_reads
from keras_revopt.unroll import UnrolledTrainer, descend
from keras_revopt.unroll.arguments import check_model
from keras_revopt.unroll.results import TrainedState
from keras_revopt.unroll.update import hyperparameter_names, optimizer_of

LOSS = "val_loss"
KEPT_PROGRAMS = 16
MOST_REFINED = 100_000
STAND_IN_STEPS = 100  # for reading the space before the data are known

Count = int | Callable[[HyperParameters], int] | None
Build = Callable[[HyperParameters], keras.Model]


@dataclass(frozen=True)
class Result:
    """One training run.

    Attributes:
        model: has its initial weights; the trained ones are in `state`.
        withheld: the floats that have no entry in `gradients`, each with the reason.
        refined: the values that `descend` found.
        run: the arguments with which `Recipe.settings` gives this run's settings again.
    """

    model: keras.Model
    state: TrainedState
    metrics: dict[str, float]
    gradients: dict[str, float]
    withheld: dict[str, str]
    refined: dict[str, Any]
    run: dict[str, int]

    def save_weights(self, path: str) -> None:
        with _applied(self.state, self.model):
            self.model.save_weights(path)


class Recipe:
    """How `HypergradientTuner` trains, and the trainers of its latest architectures."""

    def __init__(
        self,
        training: Callable[..., Mapping[str, Any]],
        options: dict[str, Any],
        refine: Iterable[str],
        refine_steps: int,
    ) -> None:
        if not callable(training):
            raise TypeError(
                "`training` must be a function of `hp` that returns a dictionary, such as "
                "lambda hp: {'learning_rate': hp.Float('rate', 0.001, 1.0)}. "
                f"Received: {training!r}"
            )
        self._function, self._options = training, options
        self._wanted = {"weights", "steps"} & set(inspect.signature(training).parameters)
        self._refine = [refine] if isinstance(refine, str) else list(refine)
        self._refine_steps = check_count("refine_steps", refine_steps)
        self._sizes: dict[str, Count] = {}
        self._trainers: OrderedDict[str, UnrolledTrainer] = OrderedDict()

    def set_sizes(
        self, steps: Count, epochs: Count, batch_size: Count, required: bool = False
    ) -> None:
        given = {"steps": steps, "epochs": epochs, "batch_size": batch_size}
        sizes: dict[str, Count] = {
            name: size if callable(size) else check_count(name, size)
            for name, size in given.items()
            if size is not None
        }
        kept = ["batch_size"] if steps or epochs else given
        sizes = {name: size for name, size in self._sizes.items() if name in kept} | sizes
        if (steps and epochs) or (required and not {"steps", "epochs"} & set(sizes)):
            raise ValueError(
                f"Give either `steps` or `epochs`. Received: steps={steps}, epochs={epochs}"
            )
        self._sizes = sizes

    def settings(
        self, build: Build, hp: HyperParameters, seed: int, steps: int | None = None
    ) -> dict[str, Any]:
        """The trainer's hyperparameters, without training. Declares the whole space in `hp`."""
        model, sizes, _ = self._architecture(build, hp, seed)
        return self._bound(model, steps or sizes.get("steps", STAND_IN_STEPS))(Watching(hp))

    def run(
        self,
        build: Build,
        hp: HyperParameters,
        seeds: tuple[int, int],
        data: tuple,
        validation: tuple,
        refined: dict[str, Any] | None,
        is_worth_differentiating: Callable[[float], bool],
    ) -> Result:
        """`seeds` are the search's and this run's. `refined` is an earlier run's, or None."""
        fresh, sizes, read = self._architecture(build, hp, seeds[1])
        trainer = self._trainer(repr((sorted(read.items()), sizes)), fresh, sizes, seeds[0])
        steps = trainer.steps_for(data[0])
        training = self._bound(fresh, steps)
        if refined is None:
            refined = self._refined(trainer, training(Watching(hp)), steps, data, validation)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            # What refining makes of a float has no derivative, so then none is whole.
            watching = Watching(hp, None if self._refine else tape, unwatched=read)
            settings = training(watching) | refined
            state = trainer.train(data[0], data[1], settings, data[2], seed=seeds[1])
            loss = trainer.evaluate(state, *validation)
        metrics, gradients, withheld = {LOSS: float(loss)}, {}, {}
        if np.isfinite(loss):
            with _applied(state, trainer.model):
                metrics = _compiled_metrics(trainer, validation) | metrics
        if np.isfinite(loss) and not self._refine:
            reason = "the model or the run's size depends on it"
            withheld = dict.fromkeys(watching.ranges(read), reason)
            ranges = {name: span for name, span in watching.ranges().items() if name not in read}
            for name in escaping(training, hp, ranges) if ranges else ():
                withheld[name] = "`training` uses it outside TensorFlow, as float() or NumPy do"
            sources = {name: watching.tensors[name] for name in ranges if name not in withheld}
            if sources and is_worth_differentiating(metrics[LOSS]):
                found = tape.gradient(loss, sources)
                gradients = {name: float(d) for name, d in found.items() if d is not None}
        run = {"seed": seeds[1], "steps": steps}
        return Result(trainer.model, state, metrics, gradients, withheld, refined, run)

    def _architecture(
        self, build: Build, hp: HyperParameters, seed: int
    ) -> tuple[keras.Model, dict[str, Any], dict[str, Any]]:
        """A new model, the run's sizes, and the values on which they depend."""
        read: dict[str, Any] = {}
        view = logging_reads(hp, read)
        _restart_metric_names()
        with _seeded(seed):
            model = build(view)
        check_model(model)
        return model, {n: s(view) if callable(s) else s for n, s in self._sizes.items()}, read

    def _bound(self, model: keras.Model, steps: int) -> Callable[[HyperParameters], dict[str, Any]]:
        arguments: dict[str, Any] = {"steps": steps} if "steps" in self._wanted else {}
        if "weights" in self._wanted:
            arguments["weights"] = [tf.identity(v.value) for v in model.trainable_variables]

        def training(hp: HyperParameters) -> dict[str, Any]:
            settings = self._function(hp, **arguments)
            if not isinstance(settings, Mapping):
                raise TypeError(
                    "`training` must return a dictionary, such as {'learning_rate': rate}. "
                    f"Received: {settings!r}"
                )
            if missing := [name for name in self._refine if name not in settings]:
                raise ValueError(
                    f"`refine` names {missing}, so `training` must return their starting values. "
                    f"Received: {list(settings)}"
                )
            return {name: _tabulated(value, steps) for name, value in settings.items()}

        return training

    def _trainer(
        self, key: str, fresh: keras.Model, sizes: dict[str, Any], seed: int
    ) -> UnrolledTrainer:
        """The trainer of this architecture, with its model set to the weights of `fresh`."""
        trainer = self._trainers.pop(key, None)
        if trainer is None:
            trainer = UnrolledTrainer(fresh, seed=seed, **sizes, **self._options)
        else:
            for kind in ("trainable_variables", "non_trainable_variables"):
                for old, new in zip(
                    getattr(trainer.model, kind), getattr(fresh, kind), strict=True
                ):
                    old.assign(new.value)
        self._trainers[key] = trainer
        if len(self._trainers) > KEPT_PROGRAMS:
            self._trainers.popitem(last=False)
        return trainer

    def _refined(
        self,
        trainer: UnrolledTrainer,
        settings: dict[str, Any],
        steps: int,
        data: tuple,
        validation: tuple,
    ) -> dict[str, Any]:
        if not self._refine:
            return {}
        per_step = hyperparameter_names(optimizer_of(trainer.model))
        start = {name: settings[name] for name in self._refine}
        start |= {
            n: np.full(steps, v) for n, v in start.items() if n in per_step and not np.ndim(v)
        }
        count = sum(np.size(part) for part in tf.nest.flatten(start))
        if count > MOST_REFINED:
            raise ValueError(
                f"A trial keeps at most {MOST_REFINED:,} refined values. Received: {count:,}. "
                "Refine fewer, or call `descend` after the search."
            )
        try:
            return descend(
                trainer,
                data,
                validation,
                start,
                self._refine_steps,
                transform=settings.__or__,
                verbose=0,
            ).hyperparameters
        except ValueError as error:
            if "unstable" not in str(error):
                raise
            return start


def _tabulated(value: Any, steps: int) -> Any:
    """A Keras schedule as `[steps]`, computed where the tape sees it. Anything else as it is."""
    if not isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        return value
    with suppress(TypeError, ValueError, tf.errors.OpError):  # Most take all steps at once.
        table = value(tf.range(steps))
        ends = [value(tf.constant(step)) for step in (0, steps - 1)]
        if np.shape(table) == (steps,) and np.allclose([table[0], table[-1]], ends, atol=0):
            return table
    return tf.stack([value(tf.constant(step)) for step in range(steps)])


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds its initializers and dropout from Python's generator, which is put back."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def _restart_metric_names() -> None:
    """Else one trial has "auc" and the next "auc_1". `clear_session` would cost the programs."""
    counts, kinds = get_global_attribute("object_name_uids") or {}, [keras.metrics.Metric]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
        counts.pop(to_snake_case(kind.__name__), None)


@contextmanager
def _applied(state: TrainedState, model: keras.Model) -> Iterator[None]:
    """Trains `model` for a while only: later trials may share its layers, as a pretrained base."""
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    initial = [variable.numpy() for variable in variables]
    try:
        state.apply_to(model)
        yield
    finally:
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)


def _compiled_metrics(trainer: UnrolledTrainer, validation: tuple) -> dict[str, float]:
    if trainer.model._compile_metrics is None:
        return {}
    x, y, weight = validation
    size = None if isinstance(x, tf.data.Dataset) else max(trainer.options.batch_size, 256)
    logs = trainer.model.evaluate(x, y, size, 0, weight, return_dict=True)
    return {f"val_{name}": float(value) for name, value in logs.items() if np.ndim(value) == 0}
