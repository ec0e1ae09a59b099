"""The Tuner whose trials report derivatives: where training and search meet."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from keras_tuner.engine.trial import Trial as TunerTrial
from keras_tuner.src.engine import tuner_utils

from keras_revopt.tuner import workers
from keras_revopt.tuner.bayesian import BayesianTuner
from keras_revopt.tuner.hurrying import overrides
from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.tuner.project import NOTES
from keras_revopt.tuner.recipe import LOSS, Count, Recipe, Result
from keras_revopt.tuner.thrift import worth_differentiating
from keras_revopt.unroll.batches import as_arrays, unpack

logger = logging.getLogger(__name__)


class HypergradientTuner(BayesianTuner):
    """Searches with the derivative of each trial's validation loss for its training settings.

    Args:
        hypermodel: a function of `hp` that returns a built and compiled model. Trials that agree
            on every value that it reads share one compiled program.
        training: a function of `hp` that returns the hyperparameters of `UnrolledTrainer`, by any
            TensorFlow expression. In it, `hp.Float` gives scalar tensors. It may also take
            `weights`, the model's initial trainable weights, and `steps`, the length of the run.
        steps, epochs, batch_size: each an integer, or a function of `hp` that returns one.
        refine: names of hyperparameters, such as "learning_rate", whose every value each trial
            improves by `descend`. A scalar of the optimizer's becomes one value for each step.
        refine_steps: how many steps of `descend` that takes.
        loss, penalty, shuffle, memory_budget, jit_compile: as for `UnrolledTrainer`.
        **kwargs: the arguments of `BayesianTuner`. One of the objectives must be "val_loss".

    Example:
        >>> tuner = HypergradientTuner(
        ...     build_model,
        ...     training=lambda hp: {"learning_rate": hp.Float("rate", 1e-4, 1.0, sampling="log")},
        ...     steps=500,
        ...     max_trials=20,
        ... )
        >>> tuner.search(x, y, validation_data=(x_val, y_val))
        >>> tuner.get_best_models()[0].export("saved_model")
    """

    hypermodel: keras_tuner.HyperModel

    def __init__(
        self,
        hypermodel: Any,
        training: Callable[..., Mapping[str, Any]],
        *,
        steps: Count = None,
        epochs: Count = None,
        batch_size: Count = 32,
        refine: Iterable[str] = (),
        refine_steps: int = 5,
        loss: Callable[..., Any] | None = None,
        penalty: Callable[..., Any] | None = None,
        shuffle: bool = True,
        memory_budget: int | None = None,
        jit_compile: bool | str = "auto",
        objective: Any = LOSS,
        **kwargs: Any,
    ) -> None:
        listed = objective if isinstance(objective, list | tuple) else [objective]
        if LOSS not in [getattr(each, "name", each) for each in listed]:
            raise ValueError(
                f"Hypergradients are those of {LOSS!r}, so that must be an objective. Received: "
                f"{objective}. Compile the model with the loss that matters, or use BayesianTuner."
            )
        if kwargs.get("early_stopping"):
            raise ValueError("An unrolled run cannot be stopped early. Remove `early_stopping`.")
        if isinstance(hypermodel, keras_tuner.HyperModel) and overrides(
            hypermodel, keras_tuner.HyperModel, ["fit"]
        ):
            raise ValueError(
                f"An unrolled run cannot follow {type(hypermodel).__name__}.fit. Pass its `build` "
                "method alone and move the settings to `training`, or use BayesianTuner."
            )
        options: dict[str, Any] = {"loss": loss, "penalty": penalty, "shuffle": shuffle}
        options |= {"memory_budget": memory_budget, "jit_compile": jit_compile}
        self._recipe = Recipe(training, options, refine, refine_steps)
        self._recipe.set_sizes(steps, epochs, batch_size)
        self._seed = kwargs.get("seed") or 0
        self._warned: set[str] = set()
        super().__init__(hypermodel, objective, **kwargs)

    def _populate_initial_space(self) -> None:
        theirs = self.hypermodel

        class Whole(keras_tuner.HyperModel):
            def declare_hyperparameters(_, hp: HyperParameters) -> None:
                theirs.declare_hyperparameters(hp)

            def build(_, hp: HyperParameters) -> None:
                self._recipe.settings(theirs.build, hp, self._seed)

        self.hypermodel = Whole()
        try:
            super()._populate_initial_space()
        finally:
            self.hypermodel = theirs

    def search(
        self,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        validation_split: float = 0.0,
        sample_weight: Any = None,
        steps: Count = None,
        epochs: Count = None,
        batch_size: Count = None,
        callbacks: Iterable[Any] | None = None,
        verbose: int = 1,
    ) -> None:
        """Runs the trials. The arguments are those of `fit`, and the only callback `TensorBoard`.

        `steps`, `epochs` and `batch_size` replace those that the tuner was made with.
        """
        self._recipe.set_sizes(steps, epochs, batch_size, required=True)
        callbacks = list(callbacks or ())
        if others := [c for c in callbacks if not isinstance(c, keras.callbacks.TensorBoard)]:
            raise ValueError(
                "An unrolled run is one compiled program, so it takes no callbacks but "
                f"TensorBoard. Received: {others}. Write a schedule in `training`."
            )
        data, validation = _split((x, y, sample_weight), validation_data, validation_split)
        super().search(data, validation, [board.log_dir for board in callbacks], verbose=verbose)

    def run_trial(
        self, trial: TunerTrial, data: tuple, validation: tuple, boards: list[str], **_: Any
    ) -> list[dict[str, float]]:
        hp, results = trial.hyperparameters, list[Result]()
        for execution in range(self.executions_per_trial):
            self._sweeper.sweep()
            seeds = self._seed, self._seed + execution
            refined = results[0].refined if results else None
            result = self._recipe.run(
                self._built, hp, seeds, data, validation, refined, self._is_worth_differentiating
            )
            if not math.isfinite(result.metrics[LOSS]):
                return [result.metrics]
            results.append(result)
            best = min(results, key=lambda each: each.metrics[LOSS])
            if best is result and self.oracle.should_report:
                result.save_weights(self._get_checkpoint_fname(trial.trial_id))
        self._warn(best.withheld)
        gradients = {
            name: float(np.mean([result.gradients[name] for result in results]))
            for name in best.gradients
            if all(name in result.gradients for result in results)
        }
        extras = {"run": best.run} | ({"refined": best.refined} if best.refined else {})
        self._annotate(trial, gradients={LOSS: gradients} if gradients else {}, extras=extras)
        runs = [result.metrics for result in results]
        for board in boards:
            self._log(board, trial, tuner_utils.average_metrics_dicts(runs))
        return runs

    def _built(self, hp: HyperParameters) -> keras.Model:
        return self._checked(self._build_hypermodel(hp))

    def _is_worth_differentiating(self, loss: float) -> bool:
        if workers.is_worker() or len(self.oracle.objectives) > 1:
            return True
        return worth_differentiating(self.study.history(), LOSS, loss)

    def _warn(self, withheld: Mapping[str, str]) -> None:
        for name in sorted(withheld.keys() - self._warned):
            logger.warning("%r is searched without a derivative, since %s.", name, withheld[name])
            self._warned.add(name)

    def _log(self, board: str, trial: TunerTrial, metrics: Mapping[str, float]) -> None:
        from tensorboard.plugins.hparams import api

        values = tuner_utils.convert_hyperparams_to_hparams(trial.hyperparameters.in_force(), api)
        writer = tf.summary.create_file_writer(self._get_tensorboard_dir(board, trial.trial_id, 0))
        with writer.as_default(step=0):
            api.hparams(values, trial.trial_id)
            for name, value in metrics.items():
                tf.summary.scalar(name, value)
        writer.close()

    def get_best_training(self) -> dict[str, Any]:
        """What the best trial gave `UnrolledTrainer`, with any refined values in place."""
        best = next((t for t in self.study.history().ranking() if "run" in t.extras), None)
        if best is None:
            raise ValueError("No trial has completed yet. Call `search` first.")
        values = best.extras[NOTES].get("untuned", {}) | best.parameters
        hp = HyperParameters.of(self.oracle.get_space().space, values)
        settings = self._recipe.settings(self._built, hp, **best.extras["run"])
        for name, stored in best.extras.get("refined", {}).items():
            ragged = isinstance(settings[name], list | tuple) and np.ndim(settings[name][0])
            settings[name] = list(map(np.array, stored)) if ragged else np.array(stored)
        return settings


def _split(data: tuple, validation_data: Any, share: float) -> tuple[tuple, tuple]:
    """Checked training and validation data, each as `(x, y, sample_weight)`."""
    if (validation_data is None) == (not share):
        raise ValueError(
            "The search minimizes a validation loss: give either `validation_data` or "
            "`validation_split`."
        )
    if share:
        if not 0 < share < 1 or isinstance(data[0], tf.data.Dataset):
            raise ValueError(
                "`validation_split` must be between 0 and 1, and needs arrays. Received: "
                f"{share}, with {type(data[0]).__name__}."
            )
        layout, flat = as_arrays(data, tf.as_dtype(keras.config.floatx()))
        cut = math.floor(len(flat[0]) * (1 - share))  # The last examples, as in `fit`.
        data, validation_data = (
            layout.pack([t[:cut] for t in flat]),
            layout.pack([t[cut:] for t in flat]),
        )
    parts = data, unpack(validation_data, "validation_data")
    for part in parts:
        if not isinstance(part[0], tf.data.Dataset):
            as_arrays(part, tf.float32)
    return parts
