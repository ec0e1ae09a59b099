"""Writing a page whole, or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[tuple[Path, TextIO]]:
    """Yields the path and a file that takes its place at the end.

    An unwritable path is refused on entry, before any slow work.
    """
    target = Path(path).expanduser()
    # The suffix also keeps a slip of the hand from replacing a study or a results file.
    if target.suffix.lower() not in (".html", ".htm") or os.path.isdir(target):
        raise ValueError(f"The output must be a file whose name ends in .html. Received: {target}")
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    opened = False
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
            opened = True
            yield target, file
        draft.replace(target)
    except OSError as error:
        if error.strerror is None or (opened and error.filename not in (None, str(draft))):
            raise  # It is about another file.
        message = f"Cannot write {target}: {error.strerror}. Choose a path that you can write to."
        raise type(error)(message) from None
    finally:
        with suppress(OSError):
            draft.unlink()
