"""Ask and tell."""

import copy
import dataclasses
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_revopt import strategies
from keras_revopt.records import Goals, Space, Trial, results, settings, tables
from keras_revopt.records.custody import WAITING, Custody
from keras_revopt.records.ledger import Ledger
from keras_revopt.records.parameters import plain
from keras_revopt.records.prediction import Model, Prediction, Recommendation
from keras_revopt.records.store import Store, local_path
from keras_revopt.records.trial import FAILED, RUNNING, STOPPED
from keras_revopt.strategies.base import Request, Strategy
from keras_revopt.strategies.vetting import propose

logger = logging.getLogger(__name__)
Directory = str | os.PathLike[str]
MAX_BATCH, MAX_RELATED = 100_000, 20


class Study:
    """A search that suggests trials and records their results.

    Every call takes effect whole or not at all, and is on disk when it returns. Threads may share
    a study, and processes its directory.

    Args:
        parameters: dictionaries in Ax's classic form, or a `keras_tuner.HyperParameters`.
        objectives: "min" or "max" for each metric to improve.
        constraints: linear inequalities on parameters, or limits on single metrics.
        directory: where to keep the study; None for memory. An existing study is resumed, with
            its trials and with the arguments given here.
        seed: None draws one, or keeps that of an existing study.
        strategy: what to try next; by default chosen from the study's features.
        metrics: further metrics to record.
        reference_point: with several objectives, the worst value of interest for each.
        cost: the metric that says what a trial cost.
        related: studies, or their directories, on like tasks with the same parameters.

    Example:
        >>> study = Study([{"name": "x", "type": "range", "bounds": [0.0, 1.0]}], {"loss": "min"})
        >>> for trial in study.ask(4):
        ...     study.tell(trial, {"loss": (trial.parameters["x"] - 0.3) ** 2})
        >>> study.best().parameters
    """

    def __init__(
        self,
        parameters: Any,
        objectives: Mapping[str, str],
        constraints: Iterable[str] = (),
        directory: Directory | None = None,
        seed: int | None = None,
        *,
        strategy: Strategy | None = None,
        metrics: Iterable[str] = (),
        reference_point: Mapping[str, float] | None = None,
        cost: str | None = None,
        related: Iterable["Study | Directory"] | None = None,
    ) -> None:
        given = {"parameters": parameters, "objectives": objectives, "constraints": constraints}
        given |= {"metrics": metrics, "reference_point": reference_point, "cost": cost}
        checked = settings.revise({}, given | {"seed": seed})  # before any file is made
        others = None if related is None else _related_results(related, checked)
        self._open(directory, strategy, create=True)
        self._revise(checked | {"seed": seed}, others)

    @classmethod
    def load(
        cls, directory: Directory, *, strategy: Strategy | None = None, read_only: bool = False
    ) -> "Study":
        """Opens a study as it was stored, also while it runs. Imports no TensorFlow."""
        study = cls.__new__(cls)
        study._open(directory, strategy, create=False, read_only=read_only)
        with study._ledger.reading() as ledger:
            if not ledger.settings:
                raise ledger.store.absent()
        return study

    def _open(self, directory: Directory | None, strategy: Strategy | None, **mode: bool) -> None:
        if strategy is not None and (isinstance(strategy, type) or not callable(strategy)):
            raise TypeError(
                "`strategy` must be a function of a request, or an object such as "
                f"kr.strategies.Sobol(). Received: {strategy!r}"
            )
        self.directory = None if directory is None else local_path(os.path.expanduser(directory))
        self._strategy = strategy
        self._default: tuple[Space, Strategy] | None = None
        self._ledger = Ledger(Store(self.directory, **mode))
        self._custody = Custody(self._ledger, self.directory)

    def update(self, **changes: Any) -> None:
        """Changes the space or the goals, and keeps the trials.

        Takes `parameters`, `objectives`, `constraints`, `metrics`, `reference_point` and `cost`.
        """
        names = ["parameters", "objectives", "constraints", "metrics", "reference_point", "cost"]
        if unknown := [name for name in changes if name not in names]:
            raise TypeError(f"update() takes {names}. Received: {unknown}")
        self._revise(changes)

    def _revise(self, changes: dict[str, Any], related: list[Any] | None = None) -> None:
        with self._ledger.writing() as ledger:
            old, new = ledger.settings, settings.revise(ledger.settings, changes)
            before, after = ({p["name"] for p in s.get("parameters", ())} for s in (old, new))
            in_use = any(trial.status != FAILED for trial in ledger.trials)
            if in_use and before and after and not before & after:
                raise ValueError(
                    f"The study has trials of {sorted(before)}, which share no parameter with "
                    f"{sorted(after)}. Start a new study, in another directory."
                )
            if new != old or list(new["objectives"]) != list(old["objectives"]):
                ledger.store.append({"settings": new})
                if new | {"metrics": None} != old | {"metrics": None}:
                    ledger.store.write_state({})
            if related is not None and related != ledger.related:
                ledger.store.append({"related": related})

    def ask(self, count: int = 1, *, total: int | None = None) -> list[Trial]:
        """Returns `count` trials to run, or fewer once a finite space runs out.

        Trials that were released, or whose process crashed, come first. With `total`, no new trial
        is made once the study has asked for that many, over all the processes that share it.
        """
        count = settings.check_count("count", count, least=0)
        if count > MAX_BATCH:
            raise ValueError(f"Ask for at most {MAX_BATCH:,} trials at once. Received: {count}")
        with self._ledger.writing() as ledger:
            numbers, withdrawn = self._custody.reclaim(count)
            wanted = count - len(numbers)
            if total is not None:
                budget = settings.check_count("total", total, least=0)
                wanted = min(wanted, budget - ledger.asked + withdrawn)
            if wanted > 0:
                request = self._request(wanted)
                proposed = propose(self.strategy, request, ledger.tried())
                start = {"owner": self._custody.name(), "started": time.time()}
                for number, parameters in enumerate(proposed, len(ledger.trials)):
                    ledger.store.append({"trial": number, "parameters": parameters, **start})
                    numbers.append(number)
                ledger.store.write_state(request.state)
            self._custody.hold(numbers)
        return [self._snapshot(number) for number in numbers]

    def tell(
        self,
        trial: Trial | int,
        metrics: Any,
        gradients: Mapping[str, Any] | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> Trial:
        """Records a result. A required metric that is NaN or infinite fails the trial.

        Args:
            trial: a running trial, or its number.
            metrics: for each metric a value or `(mean, standard error)`.
            gradients: `{metric: {parameter: derivative}}` for any continuous parameters.
            extras: JSON data to keep with the trial.
        """
        with self._ledger.writing() as ledger:
            held = self._find(trial, RUNNING)
            space, goals = ledger.space, ledger.goals
            fields = results.parse_result(metrics, gradients, held.parameters, space, goals)
            self._finish(held, fields, extras)
        return self._snapshot(held.number)

    def fail(
        self, trial: Trial | int, message: object = None, *, extras: Mapping[str, Any] | None = None
    ) -> Trial:
        """Records that a trial gave no result. The search moves away from such places."""
        with self._ledger.writing():
            held = self._find(trial, RUNNING)
            self._finish(held, {"status": FAILED, "message": str(message or "") or None}, extras)
        return self._snapshot(held.number)

    def report(self, trial: Trial | int, step: float, metrics: Any) -> None:
        """Adds intermediate values, such as an epoch's, to a running trial's curve."""
        with self._ledger.writing() as ledger:
            held, step = self._find(trial, RUNNING), plain(step)
            last = held.curve[-1][0] if held.curve else -float("inf")
            if not results.to_float(step, "`step`") > last:
                raise ValueError(f"Steps must increase. Received {step} after {last}.")
            values, _ = results.parse_metrics(metrics, ledger.goals)
            ledger.store.append({"report": held.number, "step": step, "metrics": values})

    def should_stop(self, trial: Trial | int) -> bool:
        """Whether a running trial's curve shows that it is not worth finishing."""
        with self._ledger.reading():
            held = self._find(trial, RUNNING)
            return bool(held.curve and self._ability("should_stop")(self._request(), held))

    def stop(self, trial: Trial | int, *, extras: Mapping[str, Any] | None = None) -> Trial:
        """Ends a trial early. Its last report informs the model, but it is never the best.

        If that report was NaN or infinite, the trial fails.
        """
        with self._ledger.writing() as ledger:
            held = self._find(trial, RUNNING)
            metrics = held.curve[-1][1] if held.curve else {}
            fields = {"status": STOPPED, "metrics": metrics}
            self._finish(held, fields | results.failure(metrics, ledger.goals), extras)
        return self._snapshot(held.number)

    def release(self, trial: Trial | int | None = None) -> None:
        """Hands back a running or failed trial, for `ask` to return again.

        Without an argument, hands back all running trials that nobody else is at work on: this
        thread's, and those of threads and processes that have ended.
        """
        with self._ledger.writing() as ledger:
            held = None if trial is None else self._find(trial, RUNNING, FAILED)
            for number in [held.number] if held else self._custody.unattended():
                ledger.store.append({"trial": number, **WAITING})

    def amend(self, trial: Trial | int, parameters: Mapping[str, Any]) -> None:
        """Corrects a running trial's parameters to the ones that were really used."""
        with self._ledger.writing() as ledger:
            held = self._find(trial, RUNNING)
            kept = {n: v for n, v in held.parameters.items() if n in ledger.space.names}
            used = ledger.space.check({**kept, **parameters}, constrained=False, defaults=True)
            if used != held.parameters:
                ledger.store.append({"trial": held.number, "parameters": used})

    def attach(
        self, parameters: Any, metrics: Any = None, gradients: Mapping[str, Any] | None = None
    ) -> Any:
        """Adds a result obtained elsewhere, and returns its trial.

        Given only a DataFrame or a list of dictionaries, with an entry for each parameter and
        metric and optionally `<metric>_sem`, adds every row or none, and returns a list.
        """
        with self._ledger.writing() as ledger:
            space, goals, first = ledger.space, ledger.goals, len(ledger.trials)
            if metrics is None:
                if gradients is not None:
                    raise TypeError("With `gradients`, give `parameters` and `metrics` apart.")
                table = [parameters] if isinstance(parameters, Mapping) else parameters
                rows = list(tables.parse_rows(table, space, goals))
            else:
                checked = space.check(parameters, constrained=False)
                fields = results.parse_result(metrics, gradients, checked, space, goals)
                rows = [{"parameters": checked, **fields}]
            for number, row in enumerate(rows, first):
                ledger.store.append({"trial": number, **row, "finished": time.time()})
        added = [self._snapshot(number) for number in range(first, first + len(rows))]
        return added[0] if isinstance(parameters, Mapping) and added else added

    def restore(self, trials: Iterable[Trial]) -> None:
        """Fills a study that has no trials with finished ones from elsewhere, as they are."""
        with self._ledger.writing() as ledger:
            for number, trial in enumerate(() if ledger.trials else trials):
                fields = dataclasses.asdict(trial)
                del fields["number"]
                ledger.store.append({"trial": number, **fields})

    @property
    def trials(self) -> list[Trial]:
        """All trials, by number. Treat them as read-only."""
        with self._ledger.reading() as ledger:
            return list(ledger.trials)

    @property
    def space(self) -> Space:
        with self._ledger.reading() as ledger:
            return ledger.space

    @property
    def goals(self) -> Goals:
        with self._ledger.reading() as ledger:
            return ledger.goals

    @property
    def strategy(self) -> Strategy:
        """The strategy that was given, or the default for this study."""
        return self._default_strategy() if self._strategy is None else self._strategy

    def history(self) -> Request:
        """The trials so far as arrays, as a strategy sees them."""
        with self._ledger.reading():
            return self._request()

    def best(self) -> Trial | None:
        """The best feasible trial; with several objectives, the best in the first."""
        return next((self._snapshot(t.number) for t in self.history().ranking(1)), None)

    def pareto_front(self) -> list[Trial]:
        """The feasible trials that no other beats in every objective."""
        return [self._snapshot(trial.number) for trial in self.history().pareto_front()]

    def model(self) -> Model:
        """The model of the trials so far. It is fitted when first used."""
        return Model(self.history(), lambda *arguments: self._ability("predict")(*arguments))

    def predict(self, parameters: Sequence[Mapping[str, Any]]) -> dict[str, Prediction]:
        """`{metric: (mean [n], standard deviation [n])}` for `n` configurations."""
        return self.model().predict(parameters)

    def best_predicted(self) -> Recommendation | None:
        """The tried configuration that the model rates best, at full fidelity.

        With noisy results this is a better pick than `best`, which favours lucky trials.
        """
        return self.model().best()

    def to_dataframe(self) -> Any:
        """A pandas table with a row for each trial, which `attach` accepts."""
        with self._ledger.reading() as ledger:
            return tables.to_dataframe(ledger.trials, ledger.space, ledger.goals)

    def __repr__(self) -> str:
        goals = {objective.name: objective.direction for objective in self.goals.objectives}
        place = f", directory={str(self.directory)!r}" if self.directory else ""
        return f"Study({list(self.space.names)}, {goals}, {len(self.trials)} trials{place})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Study cannot be pickled or copied. Give it a `directory`, and open that with "
            "Study.load."
        )

    def _request(self, count: int = 1) -> Request:
        ledger = self._ledger
        return Request(
            *(ledger.space, ledger.goals, tuple(ledger.trials), ledger.points()),
            count=count,
            study_seed=ledger.settings["seed"],
            state=ledger.store.read_state(),
            related=ledger.related_histories(),
        )

    def _default_strategy(self) -> Strategy:
        with self._ledger.reading() as ledger:
            if self._default is None or self._default[0] is not ledger.space:
                self._default = (
                    ledger.space,
                    strategies.default_strategy(ledger.space, ledger.goals),
                )
            return self._default[1]

    def _ability(self, name: str) -> Any:
        return getattr(self._strategy, name, None) or getattr(self._default_strategy(), name)

    def _find(self, trial: Trial | int, *statuses: str) -> Trial:
        trials = self._ledger.trials
        number = trial.number if isinstance(trial, Trial) else plain(trial)
        if type(number) is not int or not 0 <= number < len(trials):
            raise ValueError(
                f"Unknown trial {trial!r}. Give one of the trials that ask() returned, or its "
                f"number; the study has {len(trials)} trials."
            )
        held = trials[number]
        if (
            isinstance(trial, Trial)
            and trial.started != held.started
            and (not trial.parameters.items() <= held.parameters.items())
        ):
            raise ValueError(f"{trial} belongs to another study. Here that number is {held}.")
        if held.status not in statuses:
            raise ValueError(
                f"Trial {number} has already ended ({held.status}). To add another result for "
                "its parameters, use attach()."
            )
        return held

    def _finish(
        self, trial: Trial, fields: dict[str, Any], extras: Mapping[str, Any] | None
    ) -> None:
        fields = fields | ({"extras": dict(extras)} if extras else {})
        self._ledger.store.append({"trial": trial.number, **fields, "finished": time.time()})
        outcome = fields.get("message") or fields.get("metrics")
        logger.info(
            "Trial %d %s: %s at %s", trial.number, fields["status"], outcome, trial.parameters
        )

    def _snapshot(self, number: int) -> Trial:
        return copy.deepcopy(self._ledger.trials[number])


def _related_results(related: Any, checked: dict[str, Any]) -> list[Any]:
    related = [related] if isinstance(related, Study | str | os.PathLike) else list(related)
    if len(related) > MAX_RELATED:
        raise ValueError(
            f"A study learns from at most {MAX_RELATED} related ones. Received: {len(related)}. "
            "Keep the most similar."
        )
    studies = [s if isinstance(s, Study) else Study.load(s, read_only=True) for s in related]
    return settings.related_results([study.history() for study in studies], checked)
