"""Plots of values that vary by training step and by layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.style import Figure, text

MOST_LINES = 1000


def plot_schedule(
    values: Any, name: str = "learning_rate", layers: Sequence[str] | None = None
) -> Figure:
    """A hyperparameter against the training step, with a line for each layer.

    Args:
        values: `[steps]` or `[steps, layers]`; an array or a tensor.
        name: The hyperparameter's name.
        layers: A name for each column, such as `[v.path for v in model.trainable_variables]`.

    Example:
        >>> plot_schedule(np.linspace(0.1, 0.0, 100)).write_html("rate.html")  # doctest: +SKIP
    """
    columns, names = _columns(values, name, layers)
    return _lines(f"Schedule of {text(name)}", text(name), columns, names)


def plot_hypergradients(
    gradients: Any, name: str = "learning_rate", layers: Sequence[str] | None = None
) -> Figure:
    """The loss's derivative for each step's value: a line, or a heat map over the layers.

    Where it is negative (blue), a larger value would have lowered the loss. The arguments are
    those of `plot_schedule`.
    """
    columns, names = _columns(gradients, name, layers)
    title = f"Hypergradient of {text(name)}"
    if len(columns) == 1:
        return _lines(title, "derivative of the loss", columns, names)
    # A few spikes would otherwise leave the rest of the map white.
    sizes = np.abs(columns[np.isfinite(columns)])
    limit = (np.quantile(sizes, 0.99) or sizes.max() or 1.0) if sizes.size else 1.0
    heat_map = {
        "type": "heatmap",
        "z": columns,
        "zmin": -limit,
        "zmax": limit,
        "colorscale": "RdBu_r",
        "colorbar": {"title": {"text": "derivative"}, "exponentformat": "e"},
    }
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "autorange": "reversed"}
    height = max(360, 120 + 18 * len(names))
    return style.figure(title, [heat_map], xaxis_title="step", yaxis=ticks, height=height)


def is_schedule(values: Any) -> bool:
    """Whether these are numbers of shape `[steps]` or `[steps, layers]`, for several steps."""
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        return False
    return array.ndim in (1, 2) and len(array) > 1 and 0 < array[0].size <= MOST_LINES


def _columns(values: Any, name: str, layers: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    array = np.asarray(values, dtype=float)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"The values of {name} must have shape [steps] or [steps, layers]. "
            f"Received: shape {list(array.shape)}"
        )
    columns = array.reshape(len(array), -1).T
    if len(columns) == 1:
        return columns, ["all layers"]
    if layers is None:
        return columns, [f"variable {index}" for index in range(len(columns))]
    if len(layers) != len(columns):
        raise ValueError(
            f"`layers` must name each of the {len(columns)} columns. Received: {len(layers)} names"
        )
    return columns, [text(layer) for layer in layers]


def _lines(title: str, axis: str, columns: np.ndarray, names: list[str]) -> Figure:
    mode = "lines" if columns.shape[1] > 1 else "markers"
    traces = [
        {"type": "scatter", "y": column, "name": layer, "mode": mode}
        for column, layer in zip(columns, names, strict=True)
    ]
    return style.figure(title, traces, xaxis_title="step", yaxis_title=axis)
