"""The progress bar of all long work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


@contextmanager
def progress(
    title: str, total: int, verbose: int = 1, completed: int = 0
) -> Iterator[Callable[[str], None]]:
    """Shows a bar with the time left on standard error; yields `advance(note)`."""
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        disable=not verbose,
        # Prints go above the bar, on standard error, which must not take them from a file or pipe.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        task = bar.add_task(title, total=total, completed=completed, note="")
        yield lambda note: bar.update(task, advance=1, note=note)
