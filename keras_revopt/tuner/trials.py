"""A study's trials as keras-tuner's, and back."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keras_tuner.engine.trial import Trial as TunerTrial

from keras_revopt.records import Goals, Trial
from keras_revopt.records.trial import COMPLETED, RUNNING, STOPPED
from keras_revopt.study import Study
from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.tuner.project import NOTES, best_metrics


def to_tuner_trial(trial: Trial, trial_id: str, space: Iterable[Any], goals: Goals) -> TunerTrial:
    notes = trial.extras.get(NOTES, {})
    # A trial that is run again takes the code's present defaults.
    values = ({} if trial.status == RUNNING else notes.get("untuned", {})) | trial.parameters
    result = TunerTrial(HyperParameters.of(space, values), trial_id, trial.status.upper())
    result.message, result.best_step = trial.message, notes.get("step", 0)
    directions = {objective.name: objective.direction for objective in goals.objectives}
    for name, value in trial.metrics.items():
        if not math.isnan(value):
            # Without a direction keras-tuner guesses one, which takes a millisecond.
            result.metrics.register(name, directions.get(name))
            result.metrics.update(name, value, result.best_step)
    if trial.status in (COMPLETED, STOPPED):
        result.score = trial.metrics.get(goals.objectives[0].name)
    return result


def record(
    study: Study, number: int, ended: TunerTrial, details: dict[str, Any], late: list[str]
) -> Trial:
    """Tells the study how a trial ended. `details` are what `BayesianOracle.annotate` gathered."""
    space, objective = study.space, study.goals.objectives[0]
    values = ended.hyperparameters.values
    study.amend(number, {name: value for name, value in values.items() if name in space.names})
    tuned = study.trials[number].parameters
    inactive = set(space.names) - set(space.active_parameters(tuned))
    untuned = {n: v for n, v in values.items() if n not in tuned and n not in inactive}
    step, metrics = best_metrics(ended, objective.name, objective.sign)
    notes: dict[str, Any] = {"id": ended.trial_id, "step": step, "late": late}
    if untuned:
        notes["untuned"] = untuned
    extras = details.get("extras", {}) | {NOTES: notes}
    if ended.status != "COMPLETED":
        unsent = "The trial failed on a worker, whose output has the error."
        return study.fail(number, ended.message or details.get("message") or unsent, extras=extras)
    if details.get("stop"):
        return study.stop(number, extras=extras)
    if not set(metrics) <= set(study.goals.metrics):
        study.update(metrics=list(metrics))
    errors = details.get("standard_errors", {})
    results = {name: (value, errors.get(name)) for name, value in metrics.items()}
    gradients = _without(untuned, details.get("gradients"))
    return study.tell(number, results, gradients, extras=extras)


def _without(names: Collection[str], gradients: Any) -> Any:
    if not isinstance(gradients, Mapping):
        return gradients
    return {
        key: _without(names, value)
        for key, value in gradients.items()
        if key not in names or isinstance(value, Mapping)
    }
