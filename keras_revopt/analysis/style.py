"""What all plots share: Plotly itself, colours, and the quoting of users' text."""

import html
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

Figure = Any  # plotly.graph_objects.Figure, which is optional

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
BLUE, ORANGE, GREEN, _, _, RED, _ = COLOURS
GREY = "#9aa3ad"
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
_GRID = {"gridcolor": "#e9ecef", "zerolinecolor": "#d0d5db", "automargin": True}
_AXIS = {**_GRID, "exponentformat": "e", "minorloglabels": "complete", "title": {"standoff": 10}}
_TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1f2933"},
        "colorway": COLOURS,
        "plot_bgcolor": "white",
        "paper_bgcolor": "white",
        "margin": {"l": 60, "r": 30, "t": 60, "b": 50},
        "title": {"x": 0.01, "font": {"size": 16}},
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def plotly(module: str = "graph_objects") -> Any:
    """Imports a part of Plotly, or says how to get it."""
    try:
        return importlib.import_module(f"plotly.{module}")
    except ImportError:
        raise ImportError(
            "Plots and reports need Plotly. Install it with: pip install 'keras-revopt[plots]'"
        ) from None


def text(value: object) -> str:
    """Quotes a value for Plotly, which would read tags as markup and dollar signs as TeX."""
    return html.escape(show(value), quote=False).replace("$", "&#36;")


def show(value: object) -> str:
    """A value as people read it: floats to five digits."""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def figure(title: str, traces: list[dict[str, Any]], **layout: Any) -> Figure:
    """A figure in the house style. `title` and the traces' text must be quoted already."""
    layout = {"template": _TEMPLATE, "title": {"text": title}, **layout}
    return plotly().Figure(data=traces, layout=layout)


def blank(title: str, reason: str) -> Figure:
    """A figure that says why there is nothing to draw."""
    note = {"text": text(reason), "showarrow": False, "xref": "paper", "yref": "paper"}
    hidden = {"visible": False}
    return figure(title, [], annotations=[note], xaxis=hidden, yaxis=hidden, height=180)


def translucent(colour: str, opacity: float) -> str:
    return "rgba({}, {}, {}, {})".format(*bytes.fromhex(colour[1:]), opacity)


def labelled(labels: Iterable[object]) -> dict[str, list]:
    """Ticks that name the places 0, 1, 2, ... of an axis."""
    quoted = [text(label) for label in labels]
    return {"tickvals": list(range(len(quoted))), "ticktext": quoted}


def band(x: Any, low: Any, high: Any, colour: str = BLUE, **trace: Any) -> dict[str, Any]:
    """The shaded area between two curves."""
    return {
        "type": "scatter",
        "x": [*x, *x[::-1]],
        "y": [*high, *low[::-1]],
        "mode": "none",
        "fill": "toself",
        "fillcolor": translucent(colour, 0.18),
        "hoverinfo": "skip",
        **trace,
    }


def axis_type(values: Any) -> str:
    """Logarithmic for positive values that span orders of magnitude, as losses often do."""
    values = np.asarray(values, dtype=float)
    values = values[np.isfinite(values)]
    return "log" if values.size and 0 < 20 * values.min() < values.max() else "linear"


def panels(count: int, columns: int, height: int) -> tuple[list[str], dict[str, Any]]:
    """The axis suffix of each of `count` panels, and the layout that sets them in a grid."""
    columns = min(columns, count)
    rows = -(-count // columns)
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "ygap": 0.36}
    suffixes = ["", *map(str, range(2, count + 1))]
    return suffixes, {"grid": grid, "height": 110 + height * rows}
