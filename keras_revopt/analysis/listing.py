"""A study as rows and short phrases, for the report and the command line."""

from collections import Counter
from dataclasses import replace
from typing import Any

from keras_revopt.analysis.arms import has_arms
from keras_revopt.analysis.style import show
from keras_revopt.analysis.view import View
from keras_revopt.records import History, Trial


def rows(history: History) -> tuple[list[str], list[list[Any]]]:
    """A header, and a row for each trial with None where it has no value."""
    trials, metrics = history.trials, history.goals.metrics
    names = dict.fromkeys([*history.space.names, *(name for t in trials for name in t.parameters)])
    header = ["trial", "status", *metrics, *names]
    table = [
        [t.number, t.status, *map(t.metrics.get, metrics), *map(t.parameters.get, names)]
        for t in trials
    ]
    if any(trial.message for trial in trials):
        header.append("message")
        for row, trial in zip(table, trials, strict=True):
            row.append("".join((trial.message or "").strip().splitlines()[-1:]) or None)
    return header, table


def overview(history: History) -> str:
    """Such as "12 trials (11 completed, 1 failed). Minimize loss, with latency <= 20." """
    count, statuses = len(history.trials), Counter(trial.status for trial in history.trials)
    tally = ", ".join(f"{number:,} {status}" for status, number in sorted(statuses.items()))
    aims = " and ".join(f"{goal.direction}imize {goal.name}" for goal in history.goals.objectives)
    limits = [c.text for c in history.space.constraints] + [
        c.text for c in history.goals.constraints
    ]
    return (
        f"{count:,} trial{'s' * (count != 1)}{f' ({tally})' if count else ''}. "
        f"M{aims[1:]}{', with ' if limits else ''}{' and '.join(limits)}."
    )


def best(view: View) -> Trial | None:
    """The best trial. Among arms, a trial of the best arm, with that arm's estimates as metrics."""
    if not has_arms(view):
        return next(iter(view.history.ranking(1)), None)
    if (pick := view.study.best_predicted()) is None:
        return None
    means = {name: mean for name, (mean, _) in pick.metrics.items()}
    errors = {name: error for name, (_, error) in pick.metrics.items()}
    return replace(view.study.trials[pick.number], metrics=means, standard_errors=errors)


def result(trial: Trial) -> str:
    """Such as "loss = 0.31, latency = 18 ± 0.5"."""
    errors = {name: f" ± {error:.2g}" for name, error in trial.standard_errors.items() if error}
    return ", ".join(f"{k} = {show(v)}{errors.get(k, '')}" for k, v in trial.metrics.items())


def why_no_best(history: History) -> str:
    if history.completed.any():
        return "No completed trial is within the constraints and the present bounds."
    return "No trial has completed yet."
