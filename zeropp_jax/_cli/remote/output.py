"""Passes a host's output on, a whole line at a time, behind the host's label."""

import os
import re
import select
import threading
from collections.abc import Callable, Iterator
from typing import IO

STDOUT, STDERR = 1, 2
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE = 2**20
# One for each file, so that a stream that nobody reads does not hold up the other.
_locks: dict[int, threading.Lock] = {}


def read_lines(pipe: IO[bytes], ended: Callable[[], bool]) -> Iterator[list[bytes]]:
    """Lines as they come, with their ends. A progress bar's carriage return ends one too.

    A process that was left in the background may hold the pipe open for ever, so reading also stops
    once the writer has `ended` and the pipe is empty.
    """
    poll, pending = select.poll(), b""
    poll.register(pipe, select.POLLIN)
    while True:
        last_call = ended()
        if not poll.poll(0 if last_call else 200):
            if last_call:
                break
            continue
        if not (chunk := pipe.read(2**16)):
            break
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        lines, pending = _LINE.findall(pending, 0, end), pending[end:]
        if len(pending) > _LONGEST_LINE:
            lines, pending = [*lines, pending], b""
        yield lines
    yield [pending] if pending else []


def write_lines(label: str, lines: list[bytes], target: int) -> None:
    """On a terminal a progress bar is redrawn in place. In a log each of its states is a line."""
    terminal, labelled = os.isatty(target), []
    for line in lines:
        text, redraws = line.rstrip(b"\r\n"), line.endswith(b"\r")
        if text or line.endswith(b"\n"):
            end = b"\x1b[K" * terminal + (b"\r" if redraws and terminal else b"\n")
            labelled.append(b"[%s] %s%s" % (label.encode(), text, end))
    lock = _locks.setdefault(os.fstat(target).st_ino, threading.Lock())
    with lock, open(target, "wb", closefd=False) as stream:
        stream.write(b"".join(labelled))
