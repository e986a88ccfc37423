"""Reads the lines of users' files, and writes files whole or not at all."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def read_lines(path: Path, what: str) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is neither blank nor a comment."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise ValueError(f"{what} {path} is not UTF-8 text ({error}): convert it") from None
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = line.lstrip("\ufeff").strip()  # Joining files leaves byte order marks inside.
        if line and not line.startswith("#"):
            yield number, line


def check_new(path: Path, overwrite: bool) -> None:
    """Raises unless a new file can be written at `path`, so that a command can fail early."""
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists: choose another name, or replace it with --force")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file: name the file to write")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


@contextlib.contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Opens a file for writing that appears at `path` only when it is complete and on disk.

    Where Linux allows, it has no name at all until then. So an export that is killed, say for lack
    of memory, leaves no hidden file of the size of a model.
    """
    check_new(path, overwrite)
    partial = path.with_name(f".zeropp-{os.urandom(4).hex()}.partial")
    try:
        nameless = _nameless(path.parent)
        with nameless or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # With a `src_dir_fd`, Python follows the link in /proc.
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        _publish(partial, path, overwrite)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _nameless(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Not every file system has such files.
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _publish(partial: Path, path: Path, overwrite: bool) -> None:
    """Gives the finished file its name, unless another file has taken that in the meantime."""
    if not overwrite:
        with contextlib.suppress(OSError):  # Not every file system has hard links.
            return os.link(partial, path)  # Unlike a rename, this fails if the name is taken.
        check_new(path, overwrite)
    os.replace(partial, path)
