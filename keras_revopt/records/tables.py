"""Trials as the rows of a table, and back."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from keras_revopt.records.goals import Goals
from keras_revopt.records.parameters import Parameter, Range, is_number, plain
from keras_revopt.records.results import parse_result
from keras_revopt.records.space import Space
from keras_revopt.records.trial import COMPLETED, FAILED, RUNNING, STOPPED, Trial

_BOOKKEEPING = ("number", "status", "duration", "message")


def to_dataframe(trials: Sequence[Trial], space: Space, goals: Goals) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("to_dataframe() needs pandas: pip install pandas") from None

    parameters = dict.fromkeys([*space.names, *(name for t in trials for name in t.parameters)])
    taken = {*parameters, *goals.metrics}
    rows = [space.restate(trial.parameters) | trial.parameters for trial in trials]
    columns = {name: [row.get(name) for row in rows] for name in parameters}
    for name in goals.metrics:
        label = f"{name}_metric" if name in parameters else name
        columns[label] = [trial.metrics.get(name, math.nan) for trial in trials]
        if any(name in trial.standard_errors for trial in trials):
            columns[f"{label}_sem"] = [t.standard_errors.get(name, math.nan) for t in trials]
    own = {_label(name, taken): [getattr(t, name) for t in trials] for name in _BOOKKEEPING}
    return pandas.DataFrame(dict(list(own.items())[:2]) | columns | own)


def parse_rows(table: Any, space: Space, goals: Goals) -> Iterator[dict[str, Any]]:
    """The fields of a finished trial for each row of a DataFrame or each of some dictionaries."""
    if isinstance(table, str | os.PathLike):
        raise TypeError(
            "Results come as a DataFrame or a list of dictionaries; read a file with pandas "
            f"first. Received: {table!r}"
        )
    rows: Iterable[tuple[Any, Any]] = enumerate(table)
    if hasattr(table, "columns"):
        headers = [str(header).strip() for header in table.columns]
        if repeated := sorted({h for h in headers if headers.count(h) > 1}):
            raise ValueError(f"The table has more than one column named {repeated}. Keep one.")
        cells = table.astype(object).where(table.notna(), None).itertuples(index=False)
        rows = zip(table.index, (dict(zip(headers, c, strict=True)) for c in cells), strict=True)
    for label, row in rows:
        try:
            if fields := _parse_row(row, space, goals):
                yield fields
        except (TypeError, ValueError) as error:
            raise type(error)(f"Row {label}: {error} Nothing was attached.") from None


def _label(name: str, taken: set[str]) -> str:
    return f"trial_{name}" if name in taken else name


def _is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _parse_row(row: Any, space: Space, goals: Goals) -> dict[str, Any] | None:
    if not isinstance(row, Mapping):
        raise TypeError(f"A row is a dictionary of parameters and metrics. Received: {row!r}.")
    row = {name: plain(cell) for name, cell in row.items()}
    taken = {*space.names, *goals.metrics}
    own = {name: row.pop(_label(name, taken), None) for name in _BOOKKEEPING}
    # pandas calls a column without a header, such as a saved index, "Unnamed: 0".
    row = {name: cell for name, cell in row.items() if not str(name).startswith("Unnamed: ")}
    labels = {name: f"{name}_metric" if name in space.names else name for name in goals.metrics}
    known = [*space.names, *labels.values(), *(f"{label}_sem" for label in labels.values())]
    if unknown := [name for name in row if name not in known]:
        raise ValueError(
            f"Unknown columns {unknown}. Rename or drop them: the study has the parameters "
            f"{list(space.names)} and the metrics {list(goals.metrics)}. If the table comes from "
            "a file, check the separator and which line holds the header."
        )
    status = COMPLETED if _is_empty(own["status"]) else str(own["status"]).strip().lower()
    if status not in (COMPLETED, FAILED, STOPPED, RUNNING):
        raise ValueError(f"The status must be completed, failed or stopped. Received: {status!r}.")
    if status == RUNNING or all(map(_is_empty, row.values())):
        return None

    values: dict[str, Any] = {}
    for parameter in space.parameters:
        name = parameter.name
        if name in row and (not parameter.when or _is_in_force(parameter, values, space)):
            if not _is_empty(row[name]):
                values[name] = match_value(row[name], parameter)
            elif blanks := [blank for blank in (None, "") if parameter.contains(blank)]:
                values[name] = blanks[0]
    metrics = {
        name: (_number(row[label], label), _number(row.get(f"{label}_sem"), f"{label}_sem"))
        for name, label in labels.items()
        if label in row and (name in goals.required or not _is_empty(row[label]))
    }
    metrics = {n: row[labels[n]] if isinstance(m[0], tuple) else m for n, m in metrics.items()}
    parameters = space.check(values, constrained=False)
    fields = {"parameters": parameters, **parse_result(metrics, None, parameters, space, goals)}
    if status != COMPLETED:
        fields |= {
            "status": status,
            "message": None if _is_empty(own["message"]) else own["message"],
        }
    return fields


def _is_in_force(parameter: Parameter, values: dict[str, Any], space: Space) -> bool:
    fixed = {p.name: p.value(0) for p in space.parameters if p.width == 0}
    return space.active_parameters(fixed | values).get(parameter.name) is parameter


def _number(cell: Any, column: str) -> Any:
    if _is_empty(cell):
        return math.nan
    try:
        return float(cell) if isinstance(cell, str) else cell
    except ValueError:
        raise ValueError(
            f"Column {column!r} must hold numbers. Received: {cell!r}. Correct the cell, or read "
            "the file with the right `decimal`, `thousands` and `na_values`."
        ) from None


def match_value(cell: Any, parameter: Parameter) -> Any:
    """Undoes what text or arithmetic does to a value: padding, a changed type, the last digits."""
    if parameter.contains(cell):
        return cell
    if isinstance(parameter, Range):
        cell, options = _number(cell, parameter.name), (parameter.low, parameter.high)
    else:
        options = parameter.values
    text = str(cell).strip()
    for option in options:
        if text == str(option) or (
            isinstance(option, bool) and text.lower() == str(option).lower()
        ):
            return option
    close = []
    for option in options:
        try:
            if math.isclose(float(cell), float(option), rel_tol=1e-7):
                close.append(option)
        except (TypeError, ValueError):
            continue
    keep = len(close) != 1 or (is_number(cell) and parameter.contains(cell))
    return cell if keep else close[0]
