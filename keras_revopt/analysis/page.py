"""The report: one HTML page that needs nothing else."""

import html
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from keras_revopt.analysis import listing, modelled, observed, schedules, style
from keras_revopt.analysis.arms import has_arms, plot_arm_effects
from keras_revopt.analysis.diagnostics import importance
from keras_revopt.analysis.findings import findings
from keras_revopt.analysis.output import replacing
from keras_revopt.analysis.style import Figure, show
from keras_revopt.analysis.view import View
from keras_revopt.progress import progress
from keras_revopt.study import Study

MOST_SLICES = 24  # for each metric; the most important parameters get them
MOST_METRIC_PAIRS = 10
# The page may run its own scripts, and may reach nothing. Plotly's WebGL plots need `eval`.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)

# A card shows one plot, with a menu where it has several.
Card = list[tuple[str, Callable[[], Figure]]]


def report(
    study: Study, path: str | os.PathLike[str], verbose: int = 1, model: bool = True
) -> Path:
    """Writes the study as one HTML page that opens offline, and returns its path.

    The page leads with the best configuration and how far the model can be trusted. The plots
    and a table of all trials follow. An earlier page at `path` stays until the new one is whole.

    Args:
        study: Any study; it may be running.
        path: A file whose name ends in `.html`.
        verbose: 0 hides the progress bar.
        model: False shows only what was observed, which takes no fit and no TensorFlow.

    Example:
        >>> kr.report(study, "report.html")  # doctest: +SKIP
    """
    library = style.plotly("offline").get_plotlyjs()
    view = View(study, model)
    with replacing(path) as (target, file):
        _fit(view, verbose)
        layout = [[card for card in row if card] for row in _layout(view)]
        cards = [card for row in layout for card in row]
        figures: list[list[Any]] = [[] for _ in cards]
        with progress("Plots", sum(map(len, cards)), verbose) as advance:
            for card, drawn in zip(cards, figures, strict=True):
                for _, draw in card:
                    drawn.append(json.loads(draw().to_json()))
                    advance("")
        header, rows = listing.rows(view.history)
        hovers = _pool_hovers(itertools.chain(*figures))
        data = {
            "figures": figures,
            "hovers": hovers,
            "rows": [list(map(_cell, row)) for row in rows],
        }
        title = _quote(study.directory.name if study.directory else "Study")
        file.write(
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{title}</title><style>{_asset('report.css')}</style></head><body><main>"
            f"<header><h1>{title}</h1><p>{_quote(listing.overview(view.history))}</p></header>"
            f'<div class="pair">{_best(view)}{_findings(view)}</div>'
            f"{''.join(map(_row, layout))}{_table(header)}</main>\n"
            f'<script type="application/json" id="data">{_as_script_data(data)}</script>\n'
            f"<script>{library}</script>\n<script>{_asset('report.js')}</script></body></html>\n"
        )
    return target


def _fitted(view: View) -> list[str]:
    """The metrics whose model is shown."""
    return [] if has_arms(view) else [m for m in view.goal_metrics if not view.obstacle(m)]


def _fit(view: View, verbose: int) -> None:
    """Does the slow part ahead of the plots, so that it has a progress bar too."""
    metrics = _fitted(view)
    with progress("Models", len(metrics), verbose if metrics else 0) as advance:
        for metric in metrics:
            importance(view, metric)
            advance("")


def _layout(view: View) -> list[list[Card]]:
    """The rows of cards."""
    objectives, goals, fitted = view.objectives, view.goal_metrics, _fitted(view)

    def each(plot: Callable[..., Figure], metrics: list[str]) -> Card:
        return [(metric, partial(plot, view, metric)) for metric in metrics]

    if has_arms(view):  # Single results of arms are noise, so the plots of trials would mislead.
        return [[each(plot_arm_effects, goals)]]
    slices: Card = []
    contours: Card = []
    for metric in fitted:
        names = list(importance(view, metric))
        for name in names[:MOST_SLICES]:
            slices.append((f"{metric}: {name}", partial(modelled.plot_slice, view, name, metric)))
        for x, y in itertools.combinations(names[:3], 2):
            draw = partial(modelled.plot_contour, view, x, y, metric)
            contours.append((f"{metric}: {x} and {y}", draw))
    fronts: Card = [
        (f"{x} and {y}", partial(observed.plot_pareto_front, view, x, y))
        for x, y in itertools.islice(itertools.combinations(goals, 2), MOST_METRIC_PAIRS)
    ]
    return [
        [each(observed.plot_progress, objectives), each(modelled.plot_cross_validation, fitted)],
        [fronts],
        [_refined(view)],
        [each(modelled.plot_importance, fitted), slices],
        [contours],
        [each(observed.plot_parallel_coordinates, objectives)],
    ]


def _refined(view: View) -> Card:
    """The schedules that the best trial learned by gradient descent, if it did."""
    tables = view.ranking[0].extras.get("refined") if view.ranking else None
    if not isinstance(tables, dict):
        return []
    return [
        (name, partial(schedules.plot_schedule, table, name))
        for name, table in tables.items()
        if schedules.is_schedule(table)
    ]


def _best(view: View) -> str:
    best, objectives = listing.best(view), view.goals.objectives
    if best is None:
        reason = listing.why_no_best(view.history)
        return f'<section id="best"><h2>No best trial</h2><p>{reason}</p></section>'
    values = "".join(
        f'<div><dt>{_quote(name)}</dt><dd title="{_quote(value)}">{_quote(show(value))}</dd></div>'
        for name, value in best.parameters.items()
    )
    note = (
        "Estimated from all of this arm's results." if has_arms(view) else f"Trial {best.number}."
    )
    if len(objectives) > 1:
        front = len(view.history.pareto_front())
        note += f" It is the best in {objectives[0].name}, of {front} on the Pareto front."
    return (
        f'<section id="best"><h2>Best configuration</h2><p class="result">'
        f'{_quote(listing.result(best))}</p><p class="note">{_quote(note)}</p>'
        f'<dl class="values">{values}</dl></section>'
    )


def _findings(view: View) -> str:
    items = "".join(
        f'<li class="{"good" if good else "warning"}">'
        f"<b>{_quote(headline)}</b> {_quote(detail)}</li>"
        for headline, detail, good in findings(view)
    )
    return f'<section id="findings"><h2>How far to trust it</h2><ul>{items}</ul></section>'


def _row(cards: list[Card]) -> str:
    sections = []
    for card in cards:
        options = "".join(f"<option>{_quote(label)}</option>" for label, _ in card)
        menu = f'<select aria-label="Plot to show">{options}</select>' if len(card) > 1 else ""
        sections.append(f'<section>{menu}<div class="plot"></div></section>')
    return f'<div class="pair">{"".join(sections)}</div>' if sections else ""


def _table(header: list[str]) -> str:
    cells = "".join(f"<th><button>{_quote(name)}</button></th>" for name in header)
    return (
        f'<section><h2>Trials</h2><div class="scroll"><table><thead><tr>{cells}</tr></thead>'
        "<tbody></tbody></table></div>"
        "<nav><button>Previous</button> <button>Next</button> <span></span></nav></section>"
    )


def _pool_hovers(figures: Iterable[dict[str, Any]]) -> list[str]:
    """Swaps each trial's description, which most plots repeat, for its place in one list."""
    pool: dict[str, int] = {}
    for figure in figures:
        for trace in figure["data"]:
            if trace.get("hoverinfo") == "text":
                trace["text"] = [pool.setdefault(line, len(pool)) for line in trace["text"]]
    return list(pool)


def _cell(value: Any) -> Any:
    """Spells out what a JavaScript number cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value


def _as_script_data(data: Any) -> str:
    # Without "<", no text can end the script element or open a comment in it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _quote(value: object) -> str:
    return html.escape(str(value))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
