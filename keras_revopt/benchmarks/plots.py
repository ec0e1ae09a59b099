"""Regret against trials or time, with intervals."""

from collections.abc import Iterable
from itertools import cycle

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.style import Figure, text
from keras_revopt.benchmarks.comparison import curves, group, label, median_interval
from keras_revopt.benchmarks.results import Run

TITLE = "Median regret over the seeds, with 90% intervals"


def plot(runs: Iterable[Run], against: str = "trials") -> Figure:
    """A Plotly figure with a panel for each problem and a line for each method.

    Args:
        runs: As `run` or `load` returns them.
        against: "trials", or "seconds" of wall time, which include the suggestions.

    Example:
        >>> plot(load("results.jsonl")).write_html("results.html")  # doctest: +SKIP
    """
    runs = list(runs)
    if against not in ("trials", "seconds"):
        raise ValueError(f'`against` must be "trials" or "seconds". Received: {against!r}')
    if against == "seconds" and (untimed := [run for run in runs if not run.seconds]):
        raise ValueError(f"{untimed[0]} has no times. Run it with timed=True, or plot trials.")
    if not runs:
        return style.blank(TITLE, "No run has finished yet.")
    groups = group(runs)
    colours = dict(zip(dict.fromkeys(map(label, runs)), cycle(style.COLOURS)))
    suffixes, layout = style.panels(len(groups), columns=3, height=320)
    traces, in_legend = [], set()
    for suffix, (problem, methods) in zip(suffixes, groups.items(), strict=True):
        lows: list[float] = []
        for name, seeds in methods.items():
            x, regrets = _by_time(seeds) if against == "seconds" else _by_trial(seeds)
            median, low, high = median_interval(regrets)
            known = np.isfinite(high)
            place = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legendgroup": text(name)}
            shade = x[known].tolist(), low[known], high[known], colours[name]
            line = {"type": "scatter", "x": x, "y": median, "mode": "lines", **place}
            line |= {"name": text(name), "line": {"color": colours[name]}}
            traces.append(style.band(*shade, showlegend=False, **place))
            traces.append({**line, "showlegend": name not in in_legend})
            in_legend.add(name)
            lows.extend(low)
        layout[f"xaxis{suffix}"] = {"title": {"text": f"{against} of {text(problem)}"}}
        layout[f"yaxis{suffix}"] = {"type": "log" if min(lows) > 0 else "linear"}
    return style.figure(TITLE, traces, **layout)


def _by_trial(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    regrets = curves(runs)
    return np.arange(1, regrets.shape[1] + 1), regrets


def _by_time(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Times `[t]` and each run's regret then, `[seeds, t]`. A run that has ended keeps its last."""
    times = np.linspace(0, max(run.seconds[-1] for run in runs), 201)[1:]
    so_far = [np.r_[np.inf, r.regrets][np.searchsorted(r.seconds, times, "right")] for r in runs]
    return times, np.array(so_far)
