"""How trials and parameters appear in plots."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_revopt.analysis.style import labelled, text
from keras_revopt.analysis.view import View
from keras_revopt.records import Trial
from keras_revopt.records.parameters import Choice, Parameter, Range, is_number

_HOVER_LINES = 12
_MOST_SVG_MARKERS = 3000  # WebGL draws more, but needs a browser that has it


class Axis:
    """A parameter along an axis. Numbers stay numbers; the values of a choice are counted off."""

    def __init__(self, declarations: Sequence[Parameter], trials: Iterable[Trial] = ()) -> None:
        self.name = declarations[0].name
        ranges = [p for p in declarations if isinstance(p, Range)]
        self.is_choice = not ranges
        self.bounds = [bound for p in ranges for bound in (p.low, p.high)]
        self.log = len(ranges) == len(declarations) and all(p.scale == "log" for p in ranges)
        labels = [value for p in declarations if isinstance(p, Choice) for value in p.values]
        if self.is_choice:  # Trials may hold values that were dropped from the choice since.
            labels += [t.parameters[self.name] for t in trials if self.name in t.parameters]
        self._places = {value: place for place, value in enumerate(dict.fromkeys(labels))}

    def place(self, values: Iterable[Any]) -> np.ndarray:
        """The coordinate of each value; NaN where it has none."""
        if self.is_choice:
            return np.array([self._places.get(value, np.nan) for value in values], float)
        usable = (v if is_number(v) and (v > 0 or not self.log) else np.nan for v in values)
        return np.fromiter(usable, float)

    def of(self, trials: Iterable[Trial]) -> np.ndarray:
        """The coordinate of each trial; NaN where the parameter was inactive."""
        absent = object()
        return self.place(trial.parameters.get(self.name, absent) for trial in trials)

    @property
    def ticks(self) -> dict[str, list]:
        """The labels of a choice."""
        return labelled(self._places)

    @property
    def layout(self) -> dict[str, Any]:
        scale = {"type": "log" if self.log else "linear", "zeroline": False}
        return {
            "title": {"text": text(self.name)},
            **scale,
            **(self.ticks if self.is_choice else {}),
        }


def _hover(view: View, trial: Trial) -> str:
    if trial.number not in view.hovers:
        values = [*trial.metrics.items(), *trial.parameters.items()]
        lines = [f"{text(name)} = {text(value)}" for name, value in values[:_HOVER_LINES]]
        lines += ["..."] * (len(values) > _HOVER_LINES)
        heading = f"<b>Trial {trial.number}</b>, {trial.status}"
        view.hovers[trial.number] = "<br>".join([heading, *lines])
    return view.hovers[trial.number]


def markers(
    view: View, name: str, trials: Sequence[Trial], x: Any, y: Any, **marker: Any
) -> dict[str, Any]:
    """A trace with a marker for each trial, which describes the trial when pointed at."""
    return {
        "type": "scatter" if len(trials) <= _MOST_SVG_MARKERS else "scattergl",
        "mode": "markers",
        "name": name,
        "x": np.asarray(x, float),
        "y": np.asarray(y, float),
        "text": np.array([_hover(view, trial) for trial in trials], object),
        "hoverinfo": "text",
        "marker": {"size": 8 if len(trials) < 200 else 5, **marker},
    }
