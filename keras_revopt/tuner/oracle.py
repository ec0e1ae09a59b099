"""The Oracle: keras-tuner's protocol over a `Study`."""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial as TunerTrial
from keras_tuner.src.engine.objective import create_objective

from keras_revopt.loop import take_up_earlier_runs
from keras_revopt.records import Goals, Trial
from keras_revopt.records.failures import MAX_FAILURES, FailureWatch
from keras_revopt.records.settings import check_count
from keras_revopt.records.store import local_path
from keras_revopt.records.trial import RUNNING
from keras_revopt.strategies.base import Strategy
from keras_revopt.study import Study
from keras_revopt.tuner import project, workers
from keras_revopt.tuner.hyperparameters import Declarations, HyperParameters
from keras_revopt.tuner.opening import open_study
from keras_revopt.tuner.trials import record, to_tuner_trial

logger = logging.getLogger(__name__)


class BayesianOracle(keras_tuner.Oracle):
    """Bayesian search for any `keras_tuner.Tuner`. `oracle.study` is its `Study`.

    Args:
        objective: a metric's name or a `keras_tuner.Objective`. A list of them asks for their
            Pareto front; the first then picks each trial's epoch.
        max_trials: the budget, including the trials of earlier runs.
        num_initial_points: at least this many trials are quasi-random.
        max_consecutive_failed_trials: the search ends with the error if this many trials fail
            before any succeeds. Later failures never end it.
        fidelity: the name of a hyperparameter, such as the epochs, whose lower values give cheap
            hints of the result at its highest.
        worker_timeout: seconds of silence after which the chief gives a worker's trial to another.
        seed, constraints, strategy, reference_point, cost, related: as for `Study`.
        hyperparameters, tune_new_entries, allow_new_entries, max_retries_per_trial: as in
            keras-tuner.

    Example:
        >>> oracle = BayesianOracle(objective="val_loss", max_trials=40, seed=0)
        >>> tuner = keras_tuner.Tuner(oracle, build_model, directory="runs")
    """

    ongoing_trials: dict[str, TunerTrial]  # by tuner

    def __init__(
        self,
        objective: Any = None,
        max_trials: int | None = 10,
        num_initial_points: int | None = None,
        *,
        seed: int | None = None,
        hyperparameters: keras_tuner.HyperParameters | None = None,
        tune_new_entries: bool = True,
        allow_new_entries: bool = True,
        max_retries_per_trial: int = 0,
        max_consecutive_failed_trials: int = MAX_FAILURES,
        constraints: Iterable[str] = (),
        strategy: Strategy | None = None,
        reference_point: Mapping[str, float] | None = None,
        cost: str | None = None,
        fidelity: str | None = None,
        related: Iterable[Any] | None = None,
        worker_timeout: float = 60.0,
    ) -> None:
        listed = objective if isinstance(objective, list | tuple) else [objective]
        self.objectives = [create_objective(each) for each in listed]
        directions = {each.name: each.direction for each in self.objectives}
        Goals(directions, reference_point=reference_point, cost=cost)  # Fail before building.
        if not worker_timeout > 0:
            raise ValueError(f"`worker_timeout` must be above 0. Received: {worker_timeout!r}")
        super().__init__(
            self.objectives[0],
            None if max_trials is None else check_count("max_trials", max_trials),
            hyperparameters and HyperParameters.of(hyperparameters.space, hyperparameters.values),
            allow_new_entries,
            tune_new_entries,
            max_retries_per_trial=max_retries_per_trial,
            max_consecutive_failed_trials=max_consecutive_failed_trials,
        )
        self.seed = seed  # keras-tuner takes 0 for "unseeded"
        self.fidelity, self.worker_timeout = fidelity, worker_timeout
        self.failure: str | None = None  # why the search was ended early
        self._arguments: dict[str, Any] = {"objectives": directions, "constraints": constraints}
        self._arguments |= {"reference_point": reference_point, "cost": cost, "related": related}
        self._arguments |= {
            "strategy": strategy,
            "initial_points": num_initial_points,
            "seed": seed,
        }
        self._lock = threading.RLock()  # keras-tuner's stays locked after an exception
        self._project: Path | None = None
        self._study: Study | None = None
        self._watch: FailureWatch | None = None
        self._roster = workers.Roster(worker_timeout)
        self._standby: str | None = None
        self._under_way: dict[str, tuple[int, TunerTrial, dict[str, Any]]] = {}
        self._views: dict[int, tuple[Trial, TunerTrial]] = {}
        self._retries: Counter[int] = Counter()
        self._space_was_read = self._trust_stored_space = False

    def __repr__(self) -> str:
        return f"BayesianOracle({self._arguments['objectives']}, max_trials={self.max_trials})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A tuner cannot be pickled or copied. Its `directory` holds the search: make the same "
            "tuner again to open it."
        )

    @property
    def study(self) -> Study:
        """Opened on first use, since the Tuner may yet delete the directory, or be a worker."""
        with self._lock:
            if self._study is None:
                self._declarations = Declarations(self.hyperparameters.space, self.fidelity)
                inherit = "all" if self._trust_stored_space else "late"
                self._study = open_study(
                    self._project,
                    self._declarations,
                    inherit if self.tune_new_entries else "none",
                    **self._arguments,
                )
                notes = [trial.extras.get(project.NOTES, {}) for trial in self._study.trials]
                self._earlier_ids = {each.get("id") for each in notes}
            return self._study

    @property
    def trials(self) -> dict[str, TunerTrial]:
        with self._lock:
            return {view.trial_id: view for view in map(self._view, self.study.trials)}

    @trials.setter
    def trials(self, _: Any) -> None:
        """The base class assigns an empty dictionary."""

    def get_space(self) -> HyperParameters:
        space = HyperParameters.of(self.hyperparameters.space, self.hyperparameters.values)
        space.ensure_active_values()
        return space

    def update_space(self, hyperparameters: keras_tuner.HyperParameters) -> None:
        with self._lock:
            known = len(self.hyperparameters.space)
            super().update_space(hyperparameters)
            self._space_was_read = True
            if self._study and self._declarations.add(self.hyperparameters.space[known:]):
                self._study.update(parameters=self._declarations.parameters())

    def create_trial(self, tuner_id: str) -> TunerTrial:
        with self._lock:
            self._roster.hear(tuner_id)
            if tuner_id in self.ongoing_trials:  # It was interrupted, and begins anew.
                self._give_back(tuner_id)
            self.tuner_ids.add(tuner_id)
            start = time.monotonic()
            try:
                self._begin()
                asked = [] if self.failure else self.study.ask(1, total=self.max_trials)
            finally:
                self._roster.excuse(time.monotonic() - start)
            if asked:
                trial = self.ongoing_trials[tuner_id] = self._view(
                    self.study.trials[asked[0].number]
                )
                trial.hyperparameters.ensure_active_values()
                self._under_way[trial.trial_id] = asked[0].number, trial, {}
                self._display.on_trial_begin(trial)
                return trial
            if not self._is_worth_waiting(tuner_id):
                self.tuner_ids.discard(tuner_id)
                return TunerTrial(self.get_space(), "none", "STOPPED")
        time.sleep(0.05)  # A Tuner asks again at once.
        return TunerTrial(self.get_space(), "none", "IDLE")

    def update_trial(self, trial_id: str, metrics: Mapping[str, Any], step: int = 0) -> TunerTrial:
        with self._lock:
            if trial_id not in self._under_way:  # from a worker that was given up for dead
                return self.get_trial(trial_id)
            self._check_objective_found(metrics)
            trial = self._under_way[trial_id][1]
            directions = {objective.name: objective.direction for objective in self.objectives}
            for name, value in metrics.items():
                if not trial.metrics.exists(name):
                    trial.metrics.register(name, directions.get(name))
                trial.metrics.metrics[name].update(float(np.mean(value)), int(step))
            return trial

    def report(self, trial_id: str, metrics: Mapping[str, Any], may_stop: bool = True) -> bool:
        """Adds an epoch's metrics to a trial's curve, and returns whether to stop it there."""
        with self._lock:
            study = self.study
            wanted = {name: metrics[name] for name in study.goals.required if name in metrics}
            if trial_id not in self._under_way or self.objective.name not in wanted:
                return False
            number, _, details = self._under_way[trial_id]
            study.report(number, len(study.trials[number].curve) + 1, wanted)
            details["stop"] = details.get("stop") or (may_stop and study.should_stop(number))
            return details["stop"]

    def annotate(self, trial_id: str, **details: Any) -> None:
        """Adds `gradients`, `standard_errors`, `extras` or a `message` to a trial's result."""
        if unknown := set(details) - {"gradients", "standard_errors", "extras", "message"}:
            raise TypeError(f"annotate() got unexpected arguments {sorted(unknown)}")
        with self._lock:
            if trial_id in self._under_way:
                held = self._under_way[trial_id][2]
                held.update(details, extras=held.get("extras", {}) | details.get("extras", {}))

    def heartbeat(self, tuner_id: str) -> None:
        with self._lock:
            self._roster.hear(tuner_id, heartbeat=True)

    def end_trial(self, trial: TunerTrial) -> None:
        with self._lock:
            if trial.trial_id not in self._under_way:
                self.get_trial(trial.trial_id)  # An unknown id is an error, a late answer is not.
                return
            number, held, details = self._under_way[trial.trial_id]
            held.hyperparameters, held.message = trial.hyperparameters, trial.message
            held.status = trial.status
            self.update_space(trial.hyperparameters)
            if self._deserves_retry(number, held):
                self._retries[number] += 1
                self.study.release(number)
                self._forget(trial.trial_id)
                return
            result = record(self.study, number, held, details, self._declarations.late_names())
            self._forget(trial.trial_id)
            self._write_trial(self._view(result))
            self._display.on_trial_end(self._view(result))
            self._check_health(result)

    def get_trial(self, trial_id: str) -> TunerTrial:
        if trial_id.startswith(workers.MESSAGE):
            return TunerTrial(HyperParameters(), workers.answer(self, trial_id))
        with self._lock:
            if trial_id in self._under_way:
                return self._under_way[trial_id][1]
            if trial_id not in (trials := self.trials):
                raise KeyError(f"Unknown trial {trial_id!r}. The ids are those of `oracle.trials`.")
            return trials[trial_id]

    def get_best_trials(self, num_trials: int = 1) -> list[TunerTrial]:
        """Feasible completed trials only; with several objectives, the Pareto front first."""
        with self._lock:
            history = self.study.history()
            front = history.pareto_front() if len(self.objectives) > 1 else []
            ranked = dict.fromkeys([*front, *history.ranking(num_trials + len(front))])
            return [self._view(trial) for trial in list(ranked)[:num_trials]]

    def remaining_trials(self) -> int | None:
        asked = sum(trial.started is not None for trial in self.study.trials)
        return None if self.max_trials is None else max(self.max_trials - asked, 0)

    def save(self) -> None:
        if self._project and self._study:
            with self._lock:
                trials = self.trials
                self.start_order = list(trials)
                self.end_order = [name for name in trials if trials[name].status != "RUNNING"]
                project.write_json(self._project / "oracle.json", self.get_state())

    def reload(self) -> None:
        """There is nothing to read, as the study is always current."""
        self._trust_stored_space = not self._space_was_read
        if self._project and not project.tuner_file(self._project).exists():
            project.write_json(project.tuner_file(self._project), {})  # The Tuner reads it next.

    def _set_project_dir(self, directory: Any, project_name: str) -> None:
        self._project = local_path(os.path.join(directory, project_name))
        self._study, self._watch = None, None
        super()._set_project_dir(directory, project_name)
        project.discard_useless_tuner_file(self._project)
        if workers.is_worker():
            workers.start_heartbeat(self, self.worker_timeout / 6)
        elif workers.is_chief():
            workers.repeat(self, BayesianOracle._drop_silent_workers, self.worker_timeout / 6)

    def _begin(self) -> None:
        """Takes up what earlier runs left."""
        if self._watch is None:
            take_up_earlier_runs(self.study)
            for view in self.trials.values():
                if view.status != "RUNNING":
                    self._write_trial(view, only_if_missing=True)
            self._watch = FailureWatch(self.max_consecutive_failed_trials)

    def _view(self, trial: Trial) -> TunerTrial:
        if trial.number not in self._views or self._views[trial.number][0] != trial:
            trial_id = trial.extras.get(project.NOTES, {}).get("id") or self._new_id(trial)
            if trial.status == RUNNING and trial_id in self._under_way:
                return self._under_way[trial_id][1]
            view = to_tuner_trial(trial, trial_id, self.hyperparameters.space, self.study.goals)
            if trial.status == RUNNING:
                return view
            self._views[trial.number] = trial, view
        return self._views[trial.number][1]

    def _new_id(self, trial: Trial) -> str:
        """The trial's number, unless a trial that another oracle made has that id."""
        trial_id = str(trial.number).zfill(len(str(self.max_trials)))
        return f"{trial_id}b" if trial_id in self._earlier_ids else trial_id

    def _write_trial(self, trial: TunerTrial, only_if_missing: bool = False) -> None:
        if self._project:
            path = self._project / f"trial_{trial.trial_id}" / "trial.json"
            if not (only_if_missing and path.exists() and path.stat().st_size):
                project.write_json(path, trial.get_state())

    def _deserves_retry(self, number: int, trial: TunerTrial) -> bool:
        if self._retries[number] >= self.max_retries_per_trial or trial.status == "FAILED":
            return False
        _, metrics = project.best_metrics(
            trial, self.objective.name, self.study.goals.objectives[0].sign
        )
        return trial.status == "INVALID" or not math.isfinite(metrics.get(self.objective.name, 0))

    def _check_health(self, result: Trial) -> None:
        assert self._watch
        self._watch.note(result)
        spent = self._watch.count and self.remaining_trials() == 0 and not self._under_way
        if self._watch.hopeless or (spent and np.isnan(self.study.history().scores).all()):
            self.failure = (
                f"All {self._watch.count} trials of this run failed. Mend the cause and search "
                "again, or raise `max_consecutive_failed_trials` if most of the space is expected "
                f"to fail. The last error:\n{result.message}"
            )
        elif self.fidelity and result.metrics and not self.study.space.fidelity:
            self.failure = (
                f"`fidelity` must name a hyperparameter, one of {list(self.study.space.names)}. "
                f"Received: {self.fidelity!r}"
            )
        if self.failure and workers.is_chief():  # Raising would end one worker, not the search.
            logger.error("%s", self.failure)
        elif self.failure:
            message, self.failure, self._watch = self.failure, None, None
            raise RuntimeError(message)

    def _is_worth_waiting(self, tuner_id: str) -> bool:
        """Others' trials may yet widen the space. Else one worker stays, in case another dies."""
        if self.failure or not self.ongoing_trials:
            return False
        if self._standby not in self.tuner_ids or self._standby in self.ongoing_trials:
            self._standby = tuner_id
        return self.remaining_trials() != 0 or (workers.is_chief() and self._standby == tuner_id)

    def _drop_silent_workers(self) -> None:
        with self._lock:
            for tuner_id in self._roster.silent(self.tuner_ids):
                logger.warning("Worker %s has gone silent. Another will run its trial.", tuner_id)
                if tuner_id in self.ongoing_trials:
                    self._give_back(tuner_id)
                self.tuner_ids.discard(tuner_id)

    def _give_back(self, tuner_id: str) -> None:
        trial_id = self.ongoing_trials[tuner_id].trial_id
        self.study.release(self._under_way[trial_id][0])
        self._forget(trial_id)

    def _forget(self, trial_id: str) -> None:
        del self._under_way[trial_id]
        self.ongoing_trials = {
            n: t for n, t in self.ongoing_trials.items() if t.trial_id != trial_id
        }
