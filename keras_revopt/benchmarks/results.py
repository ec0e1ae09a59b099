"""Finished runs, and the file that holds them: one line of JSON for each."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

FORMAT = 1


@dataclass(frozen=True)
class Run:
    """One method's search of one problem with one seed.

    Attributes:
        improvements: `[trials so far, regret]` for each new best, followed by its test loss where
            the problem reports one. Regret comes from the noise-free metrics.
        seconds: Wall time since the start, after each trial. Empty in an untimed run.
    """

    problem: str
    method: str
    seed: int
    trials: int
    batch_size: int = 1
    improvements: list[list[float]] = field(default_factory=list, repr=False)
    seconds: list[float] = field(default_factory=list, repr=False)

    @property
    def key(self) -> tuple[str, str, int, int, int]:
        """Equal for repeats of one run."""
        return self.problem, self.method, self.seed, self.trials, self.batch_size

    @property
    def regrets(self) -> np.ndarray:
        """`[trials]`: the lowest regret so far; infinite until a trial is feasible."""
        return self._so_far(1, math.inf)

    @property
    def test_losses(self) -> np.ndarray:
        """`[trials]`: the test loss of the best trial so far; NaN where there is none."""
        return self._so_far(2, math.nan)

    def _so_far(self, column: int, blank: float) -> np.ndarray:
        curve = np.full(self.trials, blank)
        for row in self.improvements:
            if column < len(row):
                curve[int(row[0]) - 1 :] = row[column]
        return curve


def load(*paths: str | os.PathLike[str]) -> list[Run]:
    """Reads results files. Of the runs of one seed, such as with two budgets, the last counts."""
    runs = {
        (run.problem, run.method, run.seed, run.batch_size): run
        for path in paths
        for run in _read(Path(path))
    }
    return list(runs.values())


def prepare(path: Path) -> list[Run]:
    """Returns all that a file holds, and makes sure that it can be added to before work begins."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Choose a file that you can write to."
        raise type(error)(message) from None
    return list(_read(path))


def _read(path: Path) -> Iterable[Run]:
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            version = record.pop("format")
            run = Run(**record) if version == FORMAT else None
        except (ValueError, TypeError, KeyError, AttributeError):
            if _is_torn(line):
                continue
            raise ValueError(
                f"Line {number} of {path} is not a benchmark run. Name another file."
            ) from None
        if run is None:
            raise ValueError(f"{path} has results of format {version}. Upgrade keras-revopt.")
        yield run


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a record whose writer was killed."""
    start, line = b'{"format":', line.strip()
    return start.startswith(line[: len(start)]) and not line.endswith(b"}")


def append(path: Path, run: Run) -> None:
    """Adds a run in a single write, so that several processes can share the file."""
    record = {"format": FORMAT, **asdict(run)}
    if not run.seconds:
        del record["seconds"]
    line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
    with path.open("a+b", buffering=0) as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = b"\n" + line
        file.write(line)
