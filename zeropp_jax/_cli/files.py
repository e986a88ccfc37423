"""Reads the lines of users' files, and writes files whole or not at all."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from zeropp_jax._text import read_text


def read_lines(path: Path, what: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped, with their numbers."""
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, what)), 1):
        line = line.lstrip("\ufeff").strip()  # Joining files leaves byte order marks inside.
        if line and not line.startswith("#"):
            yield number, line


def check_new(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists: choose another name, or replace it with --force")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file: name the file to write")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


@contextlib.contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that gets its name only when it is whole and on disk.

    Where Linux allows, it has no name at all until then, so that even SIGKILL leaves nothing.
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
    if not overwrite:
        try:
            return os.link(partial, path)  # Unlike a rename, this fails if the name is taken.
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
        check_new(path, overwrite)
    os.replace(partial, path)
