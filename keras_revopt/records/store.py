"""The SQLite file that holds a study.

Format 1 has two tables. `events` is a log that only grows, so no write endangers an earlier one,
and a reader catches up by reading past the last row it saw (`ledger.py` gives the events their
meaning). `state` has one row, the strategy's memory. Each row is JSON with a CRC-32, as SQLite
itself does not notice a changed byte inside a value.

The file uses a rollback journal, not WAL: it is complete by itself, can be read from read-only
media, and needs no memory shared between the processes that use it.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

FILE_NAME = "study.db"
FORMAT_VERSION = 1
_APPLICATION_ID = 0x4B52564F  # "KRVO"
_PATIENCE = 3600.0  # seconds to wait for another process's suggestion


class StoreError(OSError):
    """A study's file cannot be read or written. What it held is left as it was."""


def local_path(directory: str | os.PathLike[str]) -> Path:
    if "://" in str(directory):
        raise ValueError(
            f"A study needs a `directory` on a mounted file system. Received: {directory!r}"
        )
    return Path(directory).resolve()


def to_json(data: Any) -> str:
    def as_list(value: Any) -> Any:
        if hasattr(value, "__array__"):
            return value.__array__().tolist()
        raise TypeError(f"A study keeps only JSON data and arrays. Received: {value!r}")

    return json.dumps(data, separators=(",", ":"), default=as_list)


class Store:
    """An event log in `directory`, or in memory if that is None."""

    _connection: sqlite3.Connection | None = None

    def __init__(self, directory: Path | None, create: bool, read_only: bool = False) -> None:
        self.path = directory and directory / FILE_NAME
        self._read_only = read_only
        self._seen = 0
        self._process = os.getpid()
        if self.path and not create and not self.path.is_file():
            raise self.absent()
        with self._explained():
            if directory and create:
                directory.mkdir(parents=True, exist_ok=True)
            self._connect(create)
            if not self._is_formatted():
                if not create:
                    raise self.absent()
                with self.transaction():
                    self._format()

    def __del__(self) -> None:
        if self._connection and self._process == os.getpid():
            self._connection.close()

    def absent(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"There is no study in {self.path and self.path.parent}. Give the directory that "
            f"holds {FILE_NAME}: a Study's `directory`, or a tuner's `directory`/`project_name`."
        )

    def _connect(self, create: bool) -> None:
        # Even a reader opens for writing where it may, to roll back what a killed writer began.
        target = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}" if self.path else ""
        self._connection = sqlite3.connect(
            target or ":memory:", _PATIENCE, isolation_level=None, check_same_thread=False, uri=True
        )
        self._process = os.getpid()
        self._run("PRAGMA synchronous = EXTRA")  # Else a power cut may undo the last commit.

    def _run(self, statement: str, *values: Any) -> list[Any]:
        if self.path and self._process != os.getpid():  # A connection must not cross a fork.
            self._connect(create=False)
        assert self._connection
        with self._explained():
            return self._connection.execute(statement, values).fetchall()

    def _is_formatted(self) -> bool:
        ((application, version, tables),) = self._run(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or tables):
            return False
        if application != _APPLICATION_ID:
            raise StoreError(f"{self.path} belongs to another program. Use another directory.")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format {version}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade keras-revopt. The file was not changed."
            )
        return True

    def _format(self) -> None:
        for table in ("events", "state"):
            self._run(
                f"CREATE TABLE IF NOT EXISTS {table}"
                " (id INTEGER PRIMARY KEY, body TEXT NOT NULL, checksum INTEGER NOT NULL)"
            )
        self._run(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._run(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keeps other writers out. All that is written inside is kept, or none of it."""
        if self._read_only:
            raise StoreError(f"{self.path} was opened with read_only=True. Load it without that.")
        if self.path and not self.path.exists():
            self._write_back(self.path)
        self._run("BEGIN IMMEDIATE")
        try:
            yield
            self._run("COMMIT")
        finally:
            if self._connection and self._connection.in_transaction:
                self._run("ROLLBACK")

    def _write_back(self, path: Path) -> None:
        """Saves a study whose file was deleted under it, as a worker's `overwrite=True` does."""
        deleted = self._connection
        assert deleted
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path)) as copy:
                deleted.backup(copy)
            self._connect(create=False)
            deleted.close()

    def append(self, event: dict[str, Any]) -> None:
        self._run("INSERT INTO events (body, checksum) VALUES (?, ?)", *self._seal(event))

    def unseen(self) -> Iterator[dict[str, Any]]:
        """The events that have not been taken from here yet, oldest first."""
        for number, body, checksum in self._run(
            "SELECT id, CAST(body AS BLOB), checksum FROM events WHERE id > ? ORDER BY id",
            self._seen,
        ):
            if number != self._seen + 1:
                raise self._damaged(f"record {self._seen + 1} is missing")
            yield self._open(body, checksum)
            self._seen = number

    def read_state(self) -> dict[str, Any]:
        rows = self._run("SELECT CAST(body AS BLOB), checksum FROM state")
        return self._open(*rows[0]) if rows else {}

    def write_state(self, state: dict[str, Any]) -> None:
        self._run("REPLACE INTO state VALUES (1, ?, ?)", *self._seal(state))

    def _seal(self, data: Any) -> tuple[str, int]:
        body = to_json(data)
        return body, zlib.crc32(body.encode())

    def _open(self, body: bytes | None, checksum: int) -> Any:
        if body is None or zlib.crc32(body) != checksum:
            raise self._damaged("a record does not match its checksum")
        return json.loads(body)

    def _damaged(self, cause: object) -> StoreError:
        return StoreError(
            f"{self.path} is damaged ({cause}) and was not changed. Restore it from a copy, or "
            "start the study in another directory."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (sqlite3.Error, PermissionError, FileExistsError, NotADirectoryError) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CANTOPEN) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(error) from error
            if code == sqlite3.SQLITE_BUSY:
                fix = "Another process has held it for an hour: end that process"
            elif code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                fix = "The disk may be full: free some space"
            else:
                fix = "Check that its directory exists and may be written to"
            raise StoreError(
                f"Cannot use {self.path} ({error}). {fix}, then repeat the call. "
                "Earlier results are safe."
            ) from error
