"""Where an outer descent stands, how it answers each run, and its file."""

import json
import os
import zipfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
FILE = "descent.npz"
# A run is chaotic if its hypergradient is this many times those of late, or this many times what
# would undo the whole loss in one unit of a log coordinate.
_JUMP, _IMPLAUSIBLE = 30.0, 1000.0


@dataclass
class Walk:
    """All that resuming takes. Points are free vectors, as `Coordinates` makes them.

    Attributes:
        next: The point to run next.
        good: The latest point whose run was sound; empty if there was none.
        best: The sound point of lowest loss; empty likewise.
        caution: The share of the optimizer's step that is taken.
    """

    problem: str
    next: np.ndarray
    good: np.ndarray = field(default_factory=lambda: np.empty(0))
    best: np.ndarray = field(default_factory=lambda: np.empty(0))
    caution: float = 1.0
    history: list[dict[str, Any]] = field(default_factory=list)
    optimizer: list[np.ndarray] = field(default_factory=list)

    @property
    def sound(self) -> list[dict[str, Any]]:
        return [entry for entry in self.history if entry["status"] == "sound"]

    def judge(self, loss: float, gradient: np.ndarray, scaled: np.ndarray) -> str:
        """Enters the run at `next` in the history. `scaled` marks the log and logit entries."""
        norm = float(np.linalg.norm(gradient))
        recent = [entry["gradient_norm"] for entry in self.sound[-5:]]
        jumped = any(recent) and norm > _JUMP * max(recent)
        implausible = loss > 0 and np.linalg.norm(gradient[scaled]) > _IMPLAUSIBLE * loss
        if not np.isfinite(loss):
            status = "diverged"
        elif not np.isfinite(norm) or jumped or implausible:
            status = "chaotic"
        else:
            status, self.good = "sound", self.next
            if all(loss < entry["loss"] for entry in self.sound):
                self.best = self.next
        entry = {"step": len(self.history), "loss": loss, "gradient_norm": norm, "status": status}
        self.history.append(entry)
        return status

    def advance(self, proposal: np.ndarray) -> None:
        self.next = self.good + self.caution * (proposal - self.good)
        self.caution = min(1.0, self.caution * 1.25)

    def back_off(self) -> None:
        """Goes halfway back, or after three failures in a row to the best point."""
        stuck = all(entry["status"] != "sound" for entry in self.history[-3:])
        self.next = self.best if stuck else (self.good + self.next) / 2
        self.caution /= 2

    def save(self, directory: Path) -> None:
        notes = {"format": FORMAT, "problem": self.problem, "caution": self.caution}
        notes["history"] = self.history
        partial = directory / f"{FILE}.partial"
        with partial.open("wb") as file:
            points: dict[str, Any] = {"next": self.next, "good": self.good, "best": self.best}
            np.savez(file, *self.optimizer, notes=json.dumps(notes), **points)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(directory / FILE)

    @classmethod
    def load(cls, directory: Path) -> "Walk":
        path = directory / FILE
        try:
            with np.load(path, allow_pickle=False) as file:
                stored = {**file, **json.loads(str(file["notes"]))}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged: {error}. Move it away to start anew.") from error
        if stored["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {stored['format']}, and this release reads up to {FORMAT}. "
                "Upgrade keras-revopt."
            )
        stored["optimizer"] = [array for name, array in stored.items() if name.startswith("arr_")]
        return cls(**{item.name: stored[item.name] for item in fields(cls)})
