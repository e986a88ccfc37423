"""Prints a host's output a whole line at a time, behind the host's label."""

import os
import re
import select
import threading
from collections.abc import Callable, Iterator
from typing import IO

STDOUT, STDERR = 1, 2
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_ERASE = b"\x1b[K"  # Clears the rest of a terminal's line.
_LONGEST_LINE = 2**20
# One for each file, so that a stream that nobody reads does not hold up the other.
_locks: dict[int, threading.Lock] = {}


def read_lines(pipe: IO[bytes], ended: Callable[[], bool]) -> Iterator[list[bytes]]:
    """Yields lines as they arrive, with their ends. A progress bar's carriage return is one too.

    A process that was left in the background may hold the pipe open for ever, so reading also stops
    once the writer has `ended` and the pipe is empty.
    """
    poll, pending = select.poll(), b""
    poll.register(pipe, select.POLLIN)
    while True:
        has_ended = ended()
        has_data = poll.poll(0 if has_ended else 200)
        if not (has_data or has_ended):
            continue
        if not (has_data and (chunk := pipe.read(2**16))):
            break
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        lines, pending = _LINE.findall(pending, 0, end), pending[end:]
        if len(pending) > _LONGEST_LINE:
            lines, pending = [*lines, pending], b""
        yield lines
    yield [pending] if pending else []


def write_lines(label: str, lines: list[bytes], target: int) -> None:
    """Writes labelled lines to the file descriptor `target`, without mixing them with others.

    On a terminal a progress bar is redrawn in place. In a log each of its states is a line.
    """
    terminal, labelled = os.isatty(target), []
    for line in lines:
        text, ending = line.rstrip(b"\r\n"), b"\r" if line.endswith(b"\r") else b"\n"
        if text or line.endswith(b"\n"):
            end = _ERASE + ending if terminal else b"\n"
            labelled.append(b"[%s] %s%s" % (label.encode(), text, end))
    lock = _locks.setdefault(os.fstat(target).st_ino, threading.Lock())
    with lock, open(target, "wb", closefd=False) as stream:
        stream.write(b"".join(labelled))
