"""Plots of what the model believes, and of how well it predicts."""

import itertools
from typing import Any

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.axes import Axis, markers
from keras_revopt.analysis.diagnostics import cross_validate, importance
from keras_revopt.analysis.style import Figure, text
from keras_revopt.analysis.view import Source, View
from keras_revopt.records import Choice, Parameter, Trial

_SLICE_POINTS = 80
_CONTOUR_POINTS = 30
_INTERVAL = "median and 95% interval"


class _Section:
    """A grid over some parameters, through the best trial in which all of them are active."""

    def __init__(self, view: View, metric: str, names: list[str], points: int) -> None:
        space = view.space
        self.results = view.history.values(metric)
        told = np.flatnonzero(np.isfinite(self.results))
        by_result = told[np.argsort(-view.sign(metric) * self.results[told], kind="stable")]
        ranked = [*view.ranking, *view.trials(by_result)]
        self.anchor: Trial | None = next(
            (t for t in ranked if view.active[t.number].keys() >= set(names)), None
        )
        if self.anchor is None:
            return
        # A branch that the grid turns on takes its values from the best trial that had them.
        held: dict[str, Any] = {}
        for trial in [*ranked[::-1], self.anchor]:
            held |= trial.parameters
        active = view.active[self.anchor.number]
        self.trials = [
            trial
            for trial in view.trials(told)
            if all(view.active[trial.number].get(n) is active[n] for n in names)
        ]
        self.results = self.results[[trial.number for trial in self.trials]]
        self.axes = [Axis([active[name]], self.trials) for name in names]
        levels = [_levels(active[name], points) for name in names]
        self.places = [axis.place(values) for axis, values in zip(self.axes, levels, strict=True)]
        grid = [held | dict(zip(names, row, strict=True)) for row in itertools.product(*levels)]
        quantiles = view.interval(space.snap(space.encode(grid)), metric)
        self.low, self.median, self.high = np.reshape(quantiles, (3, *map(len, levels)))


def _levels(parameter: Parameter, count: int) -> list[Any]:
    if isinstance(parameter, Choice):
        return list(parameter.values)
    codes = np.unique(parameter.from_uniform(np.linspace(0, 1, count)))
    return [parameter.value(code) for code in codes]


def _error_bars(low: np.ndarray, median: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    return {"array": high - median, "arrayminus": median - low, "symmetric": False}


def plot_slice(study: Source, parameter: str, metric: str | None = None) -> Figure:
    """The model along one parameter, with the others held at the best trial's values.

    Example:
        >>> plot_slice(study, "learning_rate").show()  # doctest: +SKIP
    """
    view = View.of(study)
    metric, parameter = view.metric(metric), view.parameter(parameter)
    title = f"{text(metric)} along {text(parameter)}"
    if obstacle := view.obstacle(metric):
        return style.blank(title, obstacle)
    cut = _Section(view, metric, [parameter], _SLICE_POINTS)
    if cut.anchor is None:
        return style.blank(title, "This parameter was active in no trial with a result.")
    (axis,), (places,) = cut.axes, cut.places
    faint = {"color": style.GREY, "opacity": 0.6}
    traces = [
        markers(
            view, "trials, wherever they lie", cut.trials, axis.of(cut.trials), cut.results, **faint
        )
    ]
    model = {"type": "scatter", "name": _INTERVAL, "x": places, "y": cut.median}
    model["line"] = {"color": style.BLUE}
    if axis.is_choice or len(places) < 10:
        bars = _error_bars(cut.low, cut.median, cut.high)
        traces.append({**model, "mode": "markers", "error_y": bars, "marker": {"size": 11}})
    else:
        traces.append(style.band(places, cut.low, cut.high, showlegend=False))
        traces.append({**model, "mode": "lines"})
    height = [cut.anchor.metrics.get(metric, np.nan)]
    traces.append(_star(view, cut.anchor, axis.of([cut.anchor]), height))
    scale = style.axis_type([*cut.results, *cut.median])
    yaxis = {"title": {"text": text(metric)}, "type": scale}
    title += f", through trial {cut.anchor.number}"
    return style.figure(title, traces, xaxis=axis.layout, yaxis=yaxis, legend=style.LEGEND_BELOW)


def _star(view: View, trial: Trial, x: Any, y: Any) -> dict[str, Any]:
    look = {"color": style.ORANGE, "size": 14, "symbol": "star", "line": {"width": 1}}
    return markers(view, f"trial {trial.number}", [trial], x, y, **look)


def plot_contour(study: Source, x: str, y: str, metric: str | None = None) -> Figure:
    """The model's median over two parameters, beside the width of its 95% interval."""
    view = View.of(study)
    metric, names = view.metric(metric), [view.parameter(x), view.parameter(y)]
    if x == y:
        raise ValueError(f"A contour needs two different parameters. Received {x!r} twice.")
    title = f"{text(metric)} over {text(x)} and {text(y)}"
    if obstacle := view.obstacle(metric):
        return style.blank(title, obstacle)
    cut = _Section(view, metric, names, _CONTOUR_POINTS)
    if cut.anchor is None:
        return style.blank(title, "These parameters were never active together in a result.")
    across, up = cut.axes
    smooth = not (across.is_choice or up.is_choice)
    maps = [
        ("median", cut.median, "Viridis" if view.sign(metric) > 0 else "Viridis_r", 0.0),
        ("width of 95% interval", cut.high - cut.low, "Purples", 0.56),
    ]
    traces, layout = [], {}
    for suffix, (label, values, colours, left) in zip(["", "2"], maps, strict=True):
        panel = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
        surface = _surface(values.T, label, colours, left + 0.37, smooth)
        dots = {"color": "white", "size": 5, "opacity": 0.8, "line": {"width": 1}}
        traces += [
            {**surface, "x": cut.places[0], "y": cut.places[1], **panel},
            markers(view, "trials", cut.trials, across.of(cut.trials), up.of(cut.trials), **dots)
            | panel,
            _star(view, cut.anchor, across.of([cut.anchor]), up.of([cut.anchor])) | panel,
        ]
        layout[f"xaxis{suffix}"] = across.layout | {"domain": [left, left + 0.37]}
        layout[f"yaxis{suffix}"] = up.layout | {"anchor": f"x{suffix}"}
    layout["xaxis2"] |= {"anchor": "y2"}
    title += f", through trial {cut.anchor.number}"
    return style.figure(title, traces, showlegend=False, height=440, **layout)


def _surface(values: np.ndarray, label: str, colours: str, bar: float, smooth: bool) -> dict:
    colour_bar = {"x": bar, "thickness": 12, "title": {"text": label, "side": "right"}}
    surface = {"type": "heatmap", "z": values, "colorscale": colours, "colorbar": colour_bar}
    surface |= {"customdata": values, "hovertemplate": "%{customdata:.4g}<extra></extra>"}
    if style.axis_type(values) == "log":
        surface["z"] = logs = np.log10(values)
        ticks = np.linspace(logs.min(), logs.max(), 5)
        colour_bar |= {"tickvals": ticks, "ticktext": [f"{10**tick:.2g}" for tick in ticks]}
    return surface | ({"type": "contour", "line": {"width": 0}, "ncontours": 20} if smooth else {})


def plot_cross_validation(study: Source, metric: str | None = None) -> Figure:
    """Each result against its prediction from the others. A good model keeps to the diagonal."""
    view = View.of(study)
    metric = view.metric(metric)
    title = f"Leave-one-out predictions of {text(metric)}"
    if (check := cross_validate(view, metric)) is None:
        return style.blank(title, view.obstacle(metric) or "This model cannot leave results out.")
    ends = [check.observed.min(), check.observed.max()]
    diagonal = {"type": "scatter", "x": ends, "y": ends, "mode": "lines", "showlegend": False}
    traces = [diagonal | {"line": {"color": style.GREY, "dash": "dot"}, "hoverinfo": "skip"}]
    for name, mask, colour in [
        ("in its 95% interval", check.covered, style.BLUE),
        ("outside it", ~check.covered, style.RED),
    ]:
        trials = view.trials(check.numbers[mask])
        bars = _error_bars(check.low[mask], check.predicted[mask], check.high[mask])
        bars |= {"width": 0, "thickness": 1, "color": style.translucent(colour, 0.3)}
        trace = markers(
            view, name, trials, check.observed[mask], check.predicted[mask], color=colour
        )
        traces.append(trace | {"error_y": bars})
    # The range follows the points: one wide interval should not flatten them.
    shown = np.r_[check.observed, check.predicted]
    scale = style.axis_type(shown)
    shown = np.log10(shown) if scale == "log" else shown
    limits = [shown.min() - 0.08 * np.ptp(shown), shown.max() + 0.08 * np.ptp(shown)]
    xaxis, yaxis = (
        {"title": {"text": label}, "type": scale, "range": limits, "zeroline": False}
        for label in ("observed", "predicted")
    )
    return style.figure(title, traces, xaxis=xaxis, yaxis=yaxis, legend=style.LEGEND_BELOW)


def plot_importance(study: Source, metric: str | None = None) -> Figure:
    """The shares that `importance` gives, as bars."""
    view = View.of(study)
    metric = view.metric(metric)
    title = f"What moves {text(metric)}"
    if obstacle := view.obstacle(metric):
        return style.blank(title, obstacle)
    shares = importance(view, metric)
    bars = {"type": "bar", "orientation": "h", "x": list(shares.values()), "hoverinfo": "x"}
    return style.figure(
        title,
        [bars],
        xaxis={"title": {"text": "share of the model's variation"}, "tickformat": ".0%"},
        yaxis=style.labelled(shares) | {"autorange": "reversed"},
        height=max(420, 120 + 17 * len(shares)),
    )
