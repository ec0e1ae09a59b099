"""The Tuner that replaces `keras_tuner.BayesianOptimization`."""

import inspect
import json
import logging
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial as TunerTrial
from keras_tuner.src.engine import tuner_utils
from keras_tuner.src.engine.tuner import maybe_compute_model_size, maybe_distribute

from keras_revopt.loop import search_progress
from keras_revopt.study import Study
from keras_revopt.tuner import project, workers
from keras_revopt.tuner.hurrying import Hurry, overrides
from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.tuner.oracle import BayesianOracle
from keras_revopt.tuner.overheads import KeepBestEpoch, Sweeper, expected_retracing

logger = logging.getLogger(__name__)
_ORACLE_ARGUMENTS = tuple(inspect.signature(BayesianOracle).parameters)


class BayesianTuner(keras_tuner.Tuner):
    """A `keras_tuner.Tuner` with a `BayesianOracle`. `tuner.study` is its `Study`.

    Beyond what the oracle does for any Tuner, it records learning curves, turns
    `executions_per_trial` into standard errors, and shows the time left.

    Args:
        hypermodel: a function of `hp` or a `keras_tuner.HyperModel`.
        early_stopping: whether to stop trials whose learning curves are hopeless.
        **kwargs: the arguments of `BayesianOracle` and of `keras_tuner.Tuner`.

    Example:
        >>> tuner = BayesianTuner(build_model, objective="val_loss", max_trials=40)
        >>> tuner.search(x, y, epochs=10, validation_data=(x_val, y_val))
        >>> model = tuner.get_best_models()[0]
    """

    def __init__(
        self,
        hypermodel: Any = None,
        objective: Any = None,
        max_trials: int | None = 10,
        num_initial_points: int | None = None,
        *,
        early_stopping: bool = False,
        **kwargs: Any,
    ) -> None:
        for name in ("alpha", "beta"):
            if kwargs.pop(name, None) is not None:
                logger.warning("`%s` is ignored: noise and exploration are inferred.", name)
        if workers.is_worker():  # It would delete what the chief and other workers have written.
            kwargs["overwrite"] = False
        self.early_stopping = early_stopping
        self._executions: list[Any] = []
        self._keeper: KeepBestEpoch | None = None
        self._sweeper = Sweeper()
        self._hurry: Hurry | None = None
        self._may_hurry = False
        self._stopped = self._is_waiting = False
        self._show_progress: Callable[[], None] = lambda: None
        own = {name: kwargs.pop(name) for name in _ORACLE_ARGUMENTS if name in kwargs}
        oracle = BayesianOracle(objective, max_trials, num_initial_points, **own)
        super().__init__(oracle, hypermodel, **kwargs)

    @property
    def study(self) -> Study:
        """On a worker, the chief's study for reading, if they share the directory."""
        if workers.is_worker():
            return Study.load(self.project_dir, read_only=True)
        return self.oracle.study

    def search(self, *fit_args: Any, **fit_kwargs: Any) -> None:
        """Runs the trials, passing the arguments on to `fit`.

        `verbose=0` is silent, 1 (the default) shows one bar for the whole search, and 2 shows
        keras-tuner's tables and a line for each epoch.
        """
        verbose, self._is_waiting = fit_kwargs.get("verbose", 1), False
        stock_fit = getattr(type(self.hypermodel), "fit", None) is keras_tuner.HyperModel.fit
        stock_trial = type(self).run_trial is keras_tuner.Tuner.run_trial
        if verbose != 2 and ("verbose" in fit_kwargs or (stock_fit and stock_trial)):
            fit_kwargs["verbose"] = 0
        hooks = ["on_batch_begin", "on_batch_end", "on_epoch_begin", "on_epoch_end"]
        watched = overrides(self, BayesianTuner, hooks) or self.distribution_strategy
        self._may_hurry = stock_fit and stock_trial and not watched
        if workers.is_worker():
            super().search(*fit_args, **fit_kwargs)
            return
        oracle = self.oracle
        oracle.verbose = int(verbose == 2)
        bar = bool(verbose) and verbose != 2
        with search_progress(self.study, oracle.max_trials or 0, bar) as self._show_progress:
            if workers.is_chief():
                workers.serve(oracle, self._show_progress)
                self.save()
            else:
                super().search(*fit_args, **fit_kwargs)
        if oracle.failure:
            raise RuntimeError(oracle.failure)

    def pre_create_trial(self) -> None:
        if self._is_waiting:  # The last answer was to try again.
            time.sleep(0.5)
        self._is_waiting = True

    def _try_run_and_update_trial(self, trial: TunerTrial, *args: Any, **kwargs: Any) -> None:
        self._executions, self._stopped, self._is_waiting = [], False, False
        hp = trial.hyperparameters
        trial.hyperparameters = HyperParameters.of(hp.space, hp.values)  # A worker gets stock ones.
        with expected_retracing():
            super()._try_run_and_update_trial(trial, *args, **kwargs)
        if trial.message:
            self._annotate(trial, message=trial.message)
        self._executions, self._keeper = [], None  # They hold the models.

    def _run_and_update_trial(self, trial: TunerTrial, *args: Any, **kwargs: Any) -> None:
        """keras-tuner's, which keeps only the mean of what `run_trial` returns."""
        results, objective = self.run_trial(trial, *args, **kwargs), self.oracle.objective
        if self.oracle.get_trial(trial.trial_id).metrics.exists(objective.name):
            return  # `run_trial` called `update_trial` itself.
        tuner_utils.validate_trial_results(results, objective, "Tuner.run_trial()")
        runs = [_metrics(r, objective) for r in (results if type(results) is list else [results])]
        self.oracle.update_trial(
            trial.trial_id,
            tuner_utils.average_metrics_dicts(runs),
            step=tuner_utils.get_best_step(results, objective),
        )
        if len(runs) > 1:
            extras = {"executions": len(runs)}
            self._annotate(trial, standard_errors=_standard_errors(runs), extras=extras)

    def _build_and_fit_model(self, trial: TunerTrial, *args: Any, **kwargs: Any) -> Any:
        if self._stopped:
            return self._executions[-1]
        callbacks = kwargs.get("callbacks") or [None]
        if type(callbacks[-1]) is tuner_utils.SaveBestEpoch and not self.distribution_strategy:
            self._keeper = self._keeper or KeepBestEpoch(
                callbacks[-1].objective, callbacks[-1].filepath
            )
            kwargs["callbacks"] = [*callbacks[:-1], self._keeper]
        self._executions.append(self._fit(trial, args, kwargs))
        if self._keeper:
            self._keeper.write()
        return self._executions[-1]

    def _fit(self, trial: TunerTrial, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._may_hurry:
            # The last two callbacks are keras-tuner's: the hooks of this class, and the checkpoint.
            self._hurry = hurry = Hurry(args, kwargs | {"callbacks": kwargs["callbacks"][:-2]})
            try:
                return super()._build_and_fit_model(trial, *args, **kwargs)
            except Exception:
                if not hurry.applied or self._hurry is None:
                    raise
                self._may_hurry = False  # Say, a layer that needs to know the batch size.
            finally:
                self._hurry = None
        return super()._build_and_fit_model(trial, *args, **kwargs)

    def _configure_tensorboard_dir(
        self, callbacks: list[Any], trial: TunerTrial, execution: int = 0
    ) -> None:
        view = TunerTrial(trial.hyperparameters.in_force(), trial.trial_id)
        super()._configure_tensorboard_dir(callbacks, view, execution)

    def _try_build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        keras.backend.clear_session(free_memory=False)
        self._sweeper.sweep()
        model = self._checked(self._build_hypermodel(hp))
        if self._hurry:
            self._hurry.prepare(model)
        return model

    def _checked(self, model: Any) -> keras.Model:
        if not isinstance(model, keras.Model):
            raise keras_tuner.errors.FatalTypeError(
                f"The hypermodel must return a keras.Model. Received: {model!r}"
            )
        self._sweeper.note(model)
        if self.max_model_size and (size := maybe_compute_model_size(model)) > self.max_model_size:
            raise keras_tuner.errors.FailedTrialError(
                f"The model has {size} weights, and `max_model_size` is {self.max_model_size}."
            )
        return model

    def load_model(self, trial: TunerTrial) -> keras.Model:
        with warnings.catch_warnings():  # It gets a fresh optimizer, as it does in keras-tuner.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model = super().load_model(trial)
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and not optimizer.built:  # Else its `.keras` file would not load.
            with maybe_distribute(self.distribution_strategy):
                optimizer.build(model.trainable_variables)
        return model

    def _annotate(self, trial: TunerTrial, **details: Any) -> None:
        if self.oracle.should_report:
            workers.send(self.oracle, "annotate", trial_id=trial.trial_id, **details)

    def on_epoch_end(self, trial: TunerTrial, model: Any, epoch: int, logs: Any = None) -> None:
        self._hurry = None  # Whatever fails from here on is not its fault.
        if self._executions or not logs or not self.oracle.should_report:
            return  # A trial's curve is that of its first execution.
        metrics = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
        # Replicas of one trial cannot be stopped together.
        may_stop = self.early_stopping and not self.oracle.multi_worker
        arguments = {"trial_id": trial.trial_id, "metrics": metrics, "may_stop": may_stop}
        if workers.send(self.oracle, "report", **arguments):
            model.stop_training = self._stopped = True

    def on_trial_end(self, trial: TunerTrial) -> None:
        super().on_trial_end(trial)
        self._show_progress()

    def _best_trials(self, count: int) -> list[TunerTrial]:
        if not (trials := self.oracle.get_best_trials(count)):  # An IndexError is likely to follow.
            logger.warning(
                "There is no best trial: none has completed within the present search space and "
                "constraints. See `tuner.study.trials`, or raise `max_trials` and search again."
            )
        return trials

    def get_best_hyperparameters(self, num_trials: int = 1) -> list[keras_tuner.HyperParameters]:
        return [trial.hyperparameters for trial in self._best_trials(num_trials)]

    def get_best_models(self, num_models: int = 1) -> list[Any]:
        """The best trials' models at their best epochs. Attached results have none."""
        attached = 0 if workers.is_worker() else sum(t.started is None for t in self.study.trials)
        trials = self._best_trials(num_models + attached)
        if attached:
            trials = [t for t in trials if Path(self._get_checkpoint_fname(t.trial_id)).exists()]
        return [self.load_model(trial) for trial in trials[:num_models]]

    def save(self) -> None:
        if not workers.is_worker():
            self.oracle.save()
        project.write_json(Path(self._get_tuner_fname()), self.get_state())

    def reload(self) -> None:
        if not hasattr(self, "executions_per_trial"):  # Tuner.__init__ calls one or the other.
            self._populate_initial_space()
        if (path := Path(self._get_tuner_fname())).exists():
            self.set_state(json.loads(path.read_bytes()))


def _metrics(result: Any, objective: keras_tuner.Objective) -> dict[str, Any]:
    """One execution's metrics, at its best epoch."""
    logged = result.history if isinstance(result, keras.callbacks.History) else {}
    if logged and objective.name not in logged:
        # A fatal error would end one worker, not the search.
        raise (ValueError if workers.is_worker() else keras_tuner.errors.FatalValueError)(
            f"The objective must be a metric that `fit` logs, one of {list(logged)}. Received: "
            f"{objective.name!r}. Compile the model with it; a name with 'val_' also needs "
            "`validation_data` or `validation_split`."
        )
    return tuner_utils.convert_to_metrics_dict(result, objective)


def _standard_errors(runs: list[dict[str, Any]]) -> dict[str, float]:
    samples = {name: [np.mean(run.get(name, np.nan)) for run in runs] for name in runs[0]}
    return {
        name: float(np.std(values, ddof=1) / math.sqrt(len(values)))
        for name, values in samples.items()
        if np.isfinite(values).all()
    }
