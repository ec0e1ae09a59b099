"""Diagnostics, interactive plots and the report.

Each `plot_*` function returns a Plotly figure, to `.show()` or `.write_html(path)`. Plotly and
TensorFlow load only when a function needs them.
"""

from keras_revopt.analysis.arms import arm_effects, plot_arm_effects
from keras_revopt.analysis.diagnostics import at_bounds, cross_validate, importance
from keras_revopt.analysis.modelled import (
    plot_contour,
    plot_cross_validation,
    plot_importance,
    plot_slice,
)
from keras_revopt.analysis.observed import (
    plot_parallel_coordinates,
    plot_pareto_front,
    plot_progress,
)
from keras_revopt.analysis.page import report
from keras_revopt.analysis.schedules import plot_hypergradients, plot_schedule

__all__ = [
    "arm_effects",
    "at_bounds",
    "cross_validate",
    "importance",
    "plot_arm_effects",
    "plot_contour",
    "plot_cross_validation",
    "plot_hypergradients",
    "plot_importance",
    "plot_parallel_coordinates",
    "plot_pareto_front",
    "plot_progress",
    "plot_schedule",
    "plot_slice",
    "report",
]
