"""Telling whether the process that asked for a trial is still there.

A process holds a lock on an empty file of its own, which the operating system frees however the
process ends. An orderly exit also deletes the file, so a file without a lock marks a crash. The
locks are SQLite's: they are portable, and forked children do not inherit them.

Call these only inside a store transaction, so that no two processes probe at once.
"""

import atexit
import os
import sqlite3
import sys
import threading
import uuid
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

ALIVE, CRASHED, GONE = "alive", "crashed", "gone"
_FOLDER = ".workers"


class Lease:
    def __init__(self, directory: Path) -> None:
        self.name, self.process = uuid.uuid4().hex, os.getpid()
        self.path = directory / _FOLDER / self.name
        self.threads: dict[int, threading.Thread] = {}  # who asked for each trial
        self.path.parent.mkdir(exist_ok=True)
        self.end = weakref.finalize(self, _end, _lock(self.path, "rwc"), self.path, self.process)
        self.end.atexit = False


_held: weakref.WeakValueDictionary[tuple[Path, int], Lease] = weakref.WeakValueDictionary()


def take(directory: Path, in_use: Collection[str | None]) -> Lease:
    """This process's lease on `directory`. A new one sweeps up after earlier crashes."""
    lease = _held.get((directory, os.getpid()))
    if lease is None or not lease.path.exists():
        lease = _held[directory, os.getpid()] = Lease(directory)
        for path in lease.path.parent.iterdir():
            if path.name not in in_use and probe(directory, path.name) == CRASHED:
                path.unlink(missing_ok=True)
    return lease


def probe(directory: Path, name: str) -> str:
    path = directory / _FOLDER / name
    try:
        _lock(path, "rw").close()
    except sqlite3.Error:
        return ALIVE if path.exists() else GONE
    return CRASHED if path.exists() else GONE


def _lock(path: Path, mode: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode={mode}", 0, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _end(connection: sqlite3.Connection, path: Path, process: int) -> None:
    if process == os.getpid():
        with suppress(OSError):  # Windows deletes only closed files.
            path.unlink()
        connection.close()
        path.unlink(missing_ok=True)


@atexit.register
def _end_all() -> None:
    # A script that ends in an uncaught exception, Ctrl-C included, has crashed.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for lease in list(_held.values()):
        ending = lease.end.detach()  # By now `weakref` may have disabled its finalizers.
        if ending and not crashed:
            _end(*ending[2])
