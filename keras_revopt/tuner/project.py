"""keras-tuner's project directory, whose JSON files are only output: `study.db` is the truth."""

import json
import logging
import math
import os
import uuid
from pathlib import Path
from typing import Any

from keras_tuner.engine.trial import Trial as TunerTrial

from keras_revopt.records import Goals, Trial
from keras_revopt.records.keras_tuner_config import from_hyperparameter, unconditional
from keras_revopt.records.store import to_json
from keras_revopt.records.tables import match_value
from keras_revopt.records.trial import COMPLETED, FAILED

logger = logging.getLogger(__name__)
NOTES = "keras_tuner"  # the key of our entry in a trial's extras


def write_json(path: Path, data: Any) -> None:
    """Replaces the file in one step. keras-tuner's own way leaves it empty if it is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(to_json(data))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def tuner_file(project: Path) -> Path:
    return project / f"{os.environ.get('KERASTUNER_TUNER_ID', 'tuner0')}.json"


def discard_useless_tuner_file(project: Path) -> None:
    """Deletes a tuner's file that is broken or holds no state.

    A broken one would crash the Tuner, and any other stops it from reading the space from the code.
    """
    path = tuner_file(project)
    if path.is_file() and not _read_json(path):
        path.unlink(missing_ok=True)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return None


def read_foreign_trials(project: Path, goals: Goals) -> tuple[list[Trial], list[dict[str, Any]]]:
    """The finished trials that another oracle left in `project`, and their parameters."""
    trials: list[Trial] = []
    declarations: list[dict[str, Any]] = []
    for path in sorted(project.glob("trial_*/trial.json"), key=lambda p: (len(str(p)), p)):
        state = _read_json(path)
        if state is None:
            logger.warning("Skipping %s, which is damaged.", path)
            continue
        theirs = TunerTrial.from_state(state)
        if theirs.status not in ("COMPLETED", "FAILED", "INVALID"):
            continue
        step, metrics = best_metrics(theirs, goals.objectives[0].name, goals.objectives[0].sign)
        finite = all(math.isfinite(metrics.get(name, 0.0)) for name in goals.required)
        hp = theirs.hyperparameters
        space = [entry for entry in hp.space if not entry.name.startswith("tuner/")]
        values = {  # keras-tuner's steps are a little off, such as 9.999999999999999e-05.
            e.name: match_value(hp.values[e.name], unconditional(from_hyperparameter(e)))
            for e in space
            if e.name in hp.values and hp.is_active(e)
        }
        declarations += map(from_hyperparameter, space)
        notes = {"id": theirs.trial_id, "step": step, "late": [entry.name for entry in space]}
        trials.append(
            Trial(
                len(trials),
                values,
                COMPLETED if theirs.status == "COMPLETED" and finite else FAILED,
                metrics,
                message=theirs.message,
                extras={NOTES: notes},
                started=path.stat().st_mtime,
            )
        )
    return trials, declarations


def best_metrics(trial: TunerTrial, objective: str, sign: float) -> tuple[int, dict[str, float]]:
    """The step at which the objective was best, and each metric at that step or else its last."""
    histories = {
        name: {seen.step: float(seen.mean()) for seen in history.get_history()}
        for name, history in trial.metrics.metrics.items()
    }
    scores = histories.get(objective, {})
    step = max(scores, key=lambda s: (math.isfinite(scores[s]), sign * scores[s]), default=0)
    return int(step), {n: h.get(step, h[max(h)]) for n, h in histories.items() if h}
