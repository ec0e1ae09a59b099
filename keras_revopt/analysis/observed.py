"""Plots of what was observed. They fit no model and load no TensorFlow."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.axes import Axis, markers
from keras_revopt.analysis.style import Figure, text
from keras_revopt.analysis.view import Source, View
from keras_revopt.records import Trial, non_dominated

NO_RESULT = "No trial has completed yet."


def plot_progress(study: Source, metric: str | None = None) -> Figure:
    """Each trial's result and the best feasible one so far, for one of the objectives.

    Example:
        >>> plot_progress(study).write_html("progress.html")  # doctest: +SKIP
    """
    view = View.of(study)
    metric = view.metric(metric, view.objectives)
    title, history = f"Best {text(metric)} so far", view.history
    values, sign = history.values(metric), view.sign(metric)
    if not (np.isfinite(values) | history.failed).any():
        return style.blank(title, NO_RESULT)
    counts = np.zeros(len(values), bool)
    counts[[trial.number for trial in view.ranking]] = True
    best = sign * np.fmax.accumulate(np.where(counts, sign * values, np.nan))
    line = {"shape": "hv", "color": style.ORANGE, "width": 2.5}
    traces = [{"type": "scatter", "name": "best so far", "y": best, "mode": "lines", "line": line}]
    kinds: dict[str, Any] = {
        "completed": (counts, values, {"color": style.BLUE, "opacity": 0.7}),
        "cannot be best": (history.completed & ~counts, values, {"color": style.GREY}),
        "stopped early": (history.stopped, values, {"color": style.GREY, "symbol": "circle-open"}),
        "failed": (history.failed, np.full(len(values), 0.98), {"color": style.RED, "symbol": "x"}),
    }
    for name, (mask, heights, marker) in kinds.items():
        if (rows := np.flatnonzero(mask)).size:
            trace = markers(view, name, view.trials(rows), rows, heights[rows], **marker)
            traces.append({**trace, "yaxis": "y2" if name == "failed" else "y"})
    tick_step = 1 if len(values) < 10 else None
    return style.figure(
        title,
        traces,
        xaxis={"title": {"text": "trial"}, "zeroline": False, "dtick": tick_step},
        yaxis={"title": {"text": text(metric)}, "type": style.axis_type(values)},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        legend=style.LEGEND_BELOW,
    )


def plot_pareto_front(study: Source, x: str | None = None, y: str | None = None) -> Figure:
    """Two metrics against each other, with the Pareto front marked.

    By default they are the first two objectives, or the objective and the first other metric.
    The front of two objectives is the study's, which weighs any further objectives too.
    """
    view = View.of(study)
    x = view.metric(x)
    others = [name for name in view.goals.metrics if name != x]
    if not others:
        raise ValueError(f"A Pareto front needs two metrics, and this study has only {x!r}.")
    y = others[0] if y is None else view.metric(y, others)
    title, history = f"Pareto front: {text(y)} against {text(x)}", view.history
    across, up = history.values(x), history.values(y)
    shown = history.completed & np.isfinite(across + up)
    if not shown.any():
        return style.blank(title, NO_RESULT)
    front, feasible = np.zeros((2, len(shown)), bool)
    feasible[[trial.number for trial in view.ranking]] = True
    if {x, y} <= set(view.objectives):
        front[[trial.number for trial in history.pareto_front()]] = True
    else:
        scores = np.c_[view.sign(x) * across, view.sign(y) * up]
        front[feasible & shown] = non_dominated(scores[feasible & shown])
    kinds: dict[str, Any] = {
        "cannot be best": (~feasible, {"color": style.GREY}),
        "dominated": (feasible & ~front, {"color": style.BLUE, "opacity": 0.6}),
        "Pareto front": (front, {"color": style.ORANGE, "size": 11, "symbol": "diamond"}),
    }
    traces = [
        markers(view, name, view.trials(rows), across[rows], up[rows], **marker)
        for name, (mask, marker) in kinds.items()
        if (rows := np.flatnonzero(mask & shown)).size
    ]
    axes = {
        key: {"title": {"text": text(name)}, "type": style.axis_type(values)}
        for key, name, values in [("xaxis", x, across), ("yaxis", y, up)]
    }
    return style.figure(title, traces, showlegend=True, **axes)


def plot_parallel_coordinates(study: Source, metric: str | None = None) -> Figure:
    """A line through each completed trial's values; the better it is, the darker.

    Drag along an axis to keep the trials in that range.
    """
    view = View.of(study)
    metric = view.metric(metric)
    title, history = f"Parameters and {text(metric)}", view.history
    values = history.values(metric)
    rows = np.flatnonzero(history.completed & np.isfinite(values))
    if not rows.size:
        return style.blank(title, NO_RESULT)
    rows = rows[np.argsort(view.sign(metric) * values[rows])]
    trials = view.trials(rows)
    dimensions = [_dimension(view, name, trials) for name in view.searched]
    dimensions.append(_numeric(metric, values[rows], style.axis_type(values[rows]) == "log"))
    # Colours follow the rank, so that one diverged trial does not wash out the others.
    colours = {"color": np.arange(len(rows)), "cmin": -1, "cmax": len(rows) - 1}
    colours["colorscale"] = [[0, "#e6ebf0"], [0.85, "#a9cde6"], [1, "#08306b"]]
    trace: dict[str, Any] = {"type": "parcoords", "dimensions": dimensions, "line": colours}
    trace["labelangle"] = -30 if len(dimensions) > 8 else 0
    return style.figure(title, [trace], margin={"t": 120, "l": 80, "r": 80}, height=480)


def _dimension(view: View, name: str, trials: list[Trial]) -> dict[str, Any]:
    axis = Axis([p for p in view.space.parameters if p.name == name], trials)
    places = axis.of(trials)
    if axis.is_choice:
        ticks = axis.ticks
        dimension: dict[str, Any] = {"label": text(name), "values": places, **ticks}
        # Unlike all its other text, Plotly shows these labels just as they are.
        dimension["ticktext"] = [html.unescape(label) for label in ticks["ticktext"]]
        dimension["range"] = [0, len(ticks["tickvals"]) - 1]
    else:
        dimension = _numeric(name, places, axis.log, axis.bounds)
    if np.isnan(places).any():  # A line cannot skip an axis, so it gets a place underneath.
        low, high = dimension["range"]
        below = low - 0.15 * (high - low)
        dimension["values"] = np.nan_to_num(dimension["values"], nan=below)
        dimension["tickvals"] = [below, *dimension["tickvals"]]
        dimension["ticktext"] = ["inactive", *dimension["ticktext"]]
        dimension["range"] = [below, high]
    return dimension


def _numeric(
    name: str, values: np.ndarray, log: bool, bounds: Sequence[float] = ()
) -> dict[str, Any]:
    places = np.log10(values) if log else values
    known = np.unique([*places[np.isfinite(places)], *(np.log10(bounds) if log else bounds)])
    ticks = known if len(known) < 3 else np.linspace(known[0], known[-1], 5)
    if log and len(known) > 2 and np.ptp(known) >= 2:
        decades = np.arange(np.ceil(known[0] - 1e-9), known[-1] + 1e-9)
        ticks = decades[:: -(-len(decades) // 7)]
    labels = 10**ticks if log else ticks
    if np.isfinite(values).any() and (np.nan_to_num([*values, *bounds]) % 1 == 0).all():
        labels = np.unique(labels.round())
        ticks = np.log10(labels) if log else labels
    span = [known[0], known[-1]] if len(known) > 1 else [known.sum() - 1, known.sum() + 1]
    digits = next(
        (n for n in range(3, 12) if len({f"{v:.{n}g}" for v in labels}) == len(labels)), 12
    )
    return {
        "label": text(name),
        "values": places,
        "range": span,
        "tickvals": list(ticks),
        "ticktext": [f"{value:.{digits}g}" for value in labels],
    }
