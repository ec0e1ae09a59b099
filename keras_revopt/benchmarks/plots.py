"""Regret against trials, with intervals."""

from collections.abc import Iterable
from itertools import cycle

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.style import Figure, text
from keras_revopt.benchmarks.comparison import curves, group, label, median_interval
from keras_revopt.benchmarks.results import Run

TITLE = "Median regret over the seeds, with 90% intervals"


def plot(runs: Iterable[Run]) -> Figure:
    """A Plotly figure with a panel for each problem and a line for each method.

    Example:
        >>> plot(load("results.jsonl")).write_html("results.html")  # doctest: +SKIP
    """
    runs = list(runs)
    if not runs:
        return style.blank(TITLE, "No run has finished yet.")
    groups = group(runs)
    colours = dict(zip(dict.fromkeys(map(label, runs)), cycle(style.COLOURS)))
    suffixes, layout = style.panels(len(groups), columns=3, height=320)
    traces, in_legend = [], set()
    for suffix, (problem, methods) in zip(suffixes, groups.items(), strict=True):
        lows: list[float] = []
        for name, seeds in methods.items():
            median, low, high = median_interval(curves(seeds))
            trials, known = np.arange(1, len(median) + 1), np.isfinite(high)
            place = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legendgroup": text(name)}
            shade = trials[known].tolist(), low[known], high[known], colours[name]
            line = {"type": "scatter", "x": trials, "y": median, "mode": "lines", **place}
            line |= {"name": text(name), "line": {"color": colours[name]}}
            traces.append(style.band(*shade, showlegend=False, **place))
            traces.append({**line, "showlegend": name not in in_legend})
            in_legend.add(name)
            lows.extend(low)
        layout[f"xaxis{suffix}"] = {"title": {"text": f"trials of {text(problem)}"}}
        layout[f"yaxis{suffix}"] = {"type": "log" if min(lows) > 0 else "linear"}
    return style.figure(TITLE, traces, **layout)
