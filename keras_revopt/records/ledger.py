"""A study's present state, kept up to date by replaying its store's events.

The events of format 1:

- `{"settings": {...}}` replaces the settings: the arguments of `Study`, as JSON.
- `{"related": [[{parameters, metrics, standard_errors}, ...], ...]}` replaces the related studies.
- `{"trial": number, ...}` adds a trial or replaces some of its fields. An `owner` says who runs
  it, and null that it waits to be handed out again; `extras` are merged.
- `{"report": number, "step": ..., "metrics": {...}}` extends a trial's curve.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from keras_revopt.records.constraints import parse_constraint
from keras_revopt.records.goals import Goals
from keras_revopt.records.history import History
from keras_revopt.records.space import Space
from keras_revopt.records.store import Store
from keras_revopt.records.trial import COMPLETED, RUNNING, Trial


def interpret(settings: dict[str, Any]) -> tuple[Space, Goals]:
    """Builds the space and the goals, giving each the constraints that name its members."""
    space = Space(settings["parameters"])
    names = [*space.names, *settings["objectives"], *settings["metrics"]]
    on_parameters: list[str] = []
    on_metrics: list[str] = []
    for text in settings["constraints"]:
        mentions_parameter = set(parse_constraint(text, names).weights) & set(space.names)
        (on_parameters if mentions_parameter else on_metrics).append(text)
    if on_parameters:
        space = Space(settings["parameters"], on_parameters)
    goals = Goals(
        settings["objectives"],
        on_metrics,
        settings["metrics"],
        settings["reference_point"],
        settings["cost"],
    )
    if shared := [name for name in goals.required if name in space.names]:
        raise ValueError(f"{shared} name both a parameter and a metric. Rename one of them.")
    return space, goals


class Ledger:
    """Attributes are current inside `reading()` and `writing()`; only events change them."""

    space: Space
    goals: Goals
    _points: np.ndarray
    _encoded: int
    _keyed: int
    _histories: list[History] | None

    def __init__(self, store: Store) -> None:
        self.store = store
        self.settings: dict[str, Any] = {}
        self.related: list[list[dict[str, Any]]] = []
        self.trials: list[Trial] = []
        self.owners: dict[int, str | None] = {}  # of the running trials
        self.crashes: Counter[int] = Counter()
        self.asked = 0  # trials that have a start: not attached or withdrawn ones
        self._lock = threading.RLock()
        self._writing = False
        self._forget_encodings()

    @contextmanager
    def reading(self) -> Iterator["Ledger"]:
        with self._lock:
            if not self._writing:  # Never apply events that may yet be rolled back.
                self._catch_up()
            yield self

    @contextmanager
    def writing(self) -> Iterator["Ledger"]:
        """What is appended to the store inside takes effect at the end, all of it or none."""
        with self._lock:
            if self._writing:
                raise RuntimeError("A strategy may read its study but not change it.")
            with self.store.transaction():
                self._catch_up()
                self._writing = True
                try:
                    yield self
                finally:
                    self._writing = False
            self._catch_up()

    def points(self) -> np.ndarray:
        """`[trials, columns]`, read-only. Only new trials are encoded."""
        count = len(self.trials)
        if self._encoded < count:
            if self._encoded == 0 or len(self._points) < count:
                kept = self._points[: self._encoded].reshape(self._encoded, self.space.width)
                self._points = np.pad(kept, [(0, 2 * count - self._encoded), (0, 0)])
            new = [trial.parameters for trial in self.trials[self._encoded :]]
            self._points[self._encoded : count] = self.space.encode(new)
            self._encoded = count
        points = self._points[:count].reshape(count, self.space.width)
        points.flags.writeable = False
        return points

    def tried(self) -> set[tuple[Any, ...]]:
        """The `Space.key` of every trial."""
        self._tried.update(self.space.key(t.parameters) for t in self.trials[self._keyed :])
        self._keyed = len(self.trials)
        return self._tried

    def related_histories(self) -> list[History]:
        if self._histories is None:
            self._histories = [
                History(
                    self.space,
                    self.goals,
                    [Trial(i, status=COMPLETED, **fields) for i, fields in enumerate(results)],
                )
                for results in self.related
            ]
        return self._histories

    def _forget_encodings(self) -> None:
        self._points = np.empty((0, 0))
        self._encoded = self._keyed = 0
        self._tried: set[tuple[Any, ...]] = set()
        self._histories = None

    def _catch_up(self) -> None:
        for event in self.store.unseen():
            if "trial" in event:
                self._change_trial(event)
            elif "report" in event:
                trial = self.trials[event["report"]]
                curve = [*trial.curve, (event["step"], event["metrics"])]
                self.trials[trial.number] = replace(trial, curve=curve)
            elif "related" in event:
                self.related, self._histories = event["related"], None
            else:
                self.space, self.goals = interpret(event["settings"])
                self.settings = event["settings"]
                self._forget_encodings()

    def _change_trial(self, fields: dict[str, Any]) -> None:
        number = fields.pop("trial")
        if "owner" in fields:
            self.owners[number] = fields.pop("owner")
        if "crashes" in fields:
            self.crashes[number] = fields.pop("crashes")
        if number == len(self.trials):
            self.trials.append(Trial(number, **fields))
        else:
            self.asked -= self.trials[number].started is not None
            if "parameters" in fields:
                self._forget_encodings()
            extras = self.trials[number].extras | fields.pop("extras", {})
            self.trials[number] = replace(self.trials[number], extras=extras, **fields)
        self.asked += self.trials[number].started is not None
        if self.trials[number].status != RUNNING:
            self.owners.pop(number, None)
