"""A whole search in one call."""

import logging
import os
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from keras_revopt.progress import progress
from keras_revopt.records import Trial
from keras_revopt.records.failures import MAX_FAILURES, FailureWatch
from keras_revopt.records.prediction import Model
from keras_revopt.records.settings import check_count
from keras_revopt.records.trial import COMPLETED, FAILED, RUNNING
from keras_revopt.study import Study

logger = logging.getLogger(__name__)
Values = tuple[dict[str, float], dict[str, dict[str, float]]]
# Each trial as it ends, with a call that returns its result or raises its error.
Outcomes = Generator[tuple[Trial, Callable[[], Any]], None, None]
_AX_NAMES = {
    "arms_per_trial": "batch_size",
    "experiment_name": "directory",
    "generation_strategy": "strategy",
    "outcome_constraints": "constraints",
    "parameter_constraints": "constraints",
    "random_seed": "seed",
}


def optimize(
    parameters: Any,
    evaluation_function: Callable[[dict[str, Any]], Any],
    *,
    minimize: bool | None = None,
    total_trials: int = 20,
    objective_name: str | None = None,
    executor: futures.Executor | None = None,
    batch_size: int | None = None,
    max_failures: int = MAX_FAILURES,
    verbose: int = 1,
    **study_arguments: Any,
) -> tuple[dict[str, Any] | None, Values | None, Study, Model]:
    """Searches for the parameters at which `evaluation_function` is best.

    Args:
        parameters: as for `Study`.
        evaluation_function: takes a dictionary of parameters. Returns metrics as `Study.tell`
            takes them, or a pair `(metrics, gradients)`. An exception fails the trial.
        minimize: the direction of the one objective; by default it is maximized, as in Ax.
        total_trials: the study's budget, including the trials of earlier runs.
        objective_name: by default "objective".
        executor: any `concurrent.futures` executor, to run trials side by side.
        batch_size: how many trials are under way at once; by default one for each worker.
        max_failures: the search ends with the real error if this many trials fail before any
            succeeds.
        verbose: 0 hides the progress bar.
        **study_arguments: `seed`, `directory`, `constraints`, `strategy` and the other arguments
            of `Study`. Give `objectives` in place of `minimize` for several.

    Returns:
        The best parameters, their `(means, covariances)` by metric, the study and its model.
        The first two are None if no trial met the constraints.

    Example:
        >>> best, values, study, model = optimize(
        ...     [{"name": "x", "type": "range", "bounds": [-5.0, 5.0]}],
        ...     lambda p: (p["x"] - 2) ** 2,
        ...     minimize=True,
        ... )
    """
    _check(evaluation_function, minimize, executor, study_arguments)
    if study_arguments.get("objectives") is None:
        study_arguments["objectives"] = {
            objective_name or "objective": "min" if minimize else "max"
        }
    elif minimize is not None or objective_name is not None:
        raise ValueError("Give either `objectives`, or `minimize` and `objective_name`, not both.")
    total = check_count("total_trials", total_trials)
    width = check_count("batch_size", _workers(executor) if batch_size is None else batch_size)
    watch = FailureWatch(check_count("max_failures", max_failures))
    study = Study(parameters, **study_arguments)
    take_up_earlier_runs(study)

    if executor is None:
        outcomes = _in_turn(study, evaluation_function, total, width)
    else:
        outcomes = _side_by_side(study, evaluation_function, total, width, executor)
    try:
        _record_all(study, outcomes, watch, total, verbose)
    finally:
        outcomes.close()
        with suppress(OSError):  # After Ctrl-C, the next run takes up what was under way.
            study.release()

    best = study.best()
    if best is None:
        return None, None, study, study.model()
    variances = {name: best.standard_errors.get(name, float("nan")) ** 2 for name in best.metrics}
    covariances = {name: {name: variance} for name, variance in variances.items()}
    return study.space.restate(best.parameters), (best.metrics, covariances), study, study.model()


def take_up_earlier_runs(study: Study) -> None:
    """Hands back unattended trials. Until there is a result, failed ones too: likely a bug's."""
    study.release()
    trials = study.trials
    if not any(trial.status == COMPLETED for trial in trials):
        for trial in trials:
            if trial.status == FAILED and trial.started:
                with suppress(ValueError):  # Another process may have been first.
                    study.release(trial)


@contextmanager
def search_progress(study: Study, total: int, verbose: int) -> Iterator[Callable[[], None]]:
    """A bar of the study's finished trials, whoever ran them. Yields a call that updates it."""
    if not verbose:
        yield lambda: None
        return

    def count() -> int:
        return sum(t.status != RUNNING and t.started is not None for t in study.trials)

    shown, due = count(), 0.0
    with progress("Searching", total, completed=min(shown, total)) as advance:

        def update(last: bool = False) -> None:
            nonlocal shown, due
            start = time.monotonic()
            if (last or start >= due) and (finished := count()) > shown:
                best, name = study.best(), study.goals.objectives[0].name
                for _ in range(finished - shown):
                    advance(f"best {name} {best.metrics[name]:.5g}" if best else "")
                # Counting reads every trial, so it gets a twentieth of the time at most.
                shown, due = finished, start + 20 * (time.monotonic() - start)

        yield update
        update(last=True)


def _check(function: Any, minimize: Any, executor: Any, study_arguments: dict[str, Any]) -> None:
    if not callable(function):
        raise TypeError(f"`evaluation_function` must be callable. Received: {function!r}")
    if minimize not in (None, True, False):
        raise TypeError(f"`minimize` must be True or False. Received: {minimize!r}")
    if executor is not None and not isinstance(executor, futures.Executor):
        raise TypeError(
            "`executor` must be a concurrent.futures executor, such as ProcessPoolExecutor(4) or "
            f"a Dask client's get_executor(). Received: {executor!r}"
        )
    for theirs, ours in _AX_NAMES.items():
        if theirs in study_arguments:
            raise TypeError(f"optimize() has no `{theirs}`. Use `{ours}`.")


def _workers(executor: Any) -> int:
    """`Executor` has no public word for its size, so this knows the common ones."""
    if executor is None:
        return 1
    if hasattr(executor, "_client"):  # Dask
        return sum(executor._client.nthreads().values()) or 1
    return getattr(executor, "_max_workers", None) or os.cpu_count() or 1


def _in_turn(study: Study, function: Callable[..., Any], total: int, width: int) -> Outcomes:
    # The rest of an interrupted batch is not topped up, so that later batches are as they would be.
    while trials := study.ask(width, total=0) or study.ask(width, total=total):
        for trial in trials:
            yield trial, partial(function, dict(trial.parameters))


def _side_by_side(
    study: Study, function: Callable[..., Any], total: int, width: int, executor: futures.Executor
) -> Outcomes:
    running: dict[futures.Future[Any], Trial] = {}
    try:
        while True:
            for trial in study.ask(width - len(running), total=total):
                running[executor.submit(function, dict(trial.parameters))] = trial
            if not running:
                return
            done, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            # Results first: a broken pool must not cost the ones that it delivered.
            for future in sorted(
                done, key=lambda f: (f.exception() is not None, running[f].number)
            ):
                yield running.pop(future), future.result
    finally:
        for future, trial in running.items():
            if not future.cancel() and future.done() and future.exception() is None:
                with suppress(TypeError, ValueError, OSError):
                    _tell(study, trial, future.result())


def _record_all(
    study: Study, outcomes: Outcomes, watch: FailureWatch, total: int, verbose: int
) -> None:
    last_error: Exception | None = None
    with search_progress(study, total, verbose) as show_progress:
        for trial, result in outcomes:
            try:
                outcome = result()
            except futures.BrokenExecutor:
                raise
            except Exception as error:
                trial = study.fail(trial, "".join(traceback.format_exception(error)))
                logger.warning("Trial %d failed: %r", trial.number, error)
                traceback.clear_frames(error.__traceback__)  # They may hold a whole model.
                last_error = error
            else:
                trial = _tell(study, trial, outcome)
            watch.note(trial)
            if watch.hopeless:
                break
            show_progress()
    if watch.hopeless or (watch.count and not study.history().completed.any()):
        failure = last_error or RuntimeError(f"No trial gave a finite result: {trial}")
        failure.add_note(
            f"All {watch.count} trials of this run failed. Mend the cause and run it again, or "
            "raise `max_failures` if most of the space is expected to fail."
        )
        raise failure


def _tell(study: Study, trial: Trial, outcome: Any) -> Trial:
    metrics, gradients = outcome, None
    if isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], Mapping):
        metrics, gradients = outcome
    if isinstance(metrics, Mapping):
        goals = study.goals
        if not set(metrics) <= set(goals.metrics):
            if missing := [name for name in goals.required if name not in metrics]:
                raise ValueError(
                    f"The evaluation function returned {list(metrics)}, without {missing}. Correct "
                    "the names there, or in `objective_name`, `objectives` or `constraints`."
                )
            study.update(metrics=list(metrics))
    return study.tell(trial, metrics, gradients)
