"""Starts a shell script on each host, keeps in touch with it, and tells what becomes of it."""

import contextlib
import dataclasses
import io
import math
import os
import queue
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Self

from zeropp_jax._cli.agent.protocol import DISCONNECTED, MARK, READY, Failure, Order
from zeropp_jax._cli.remote import output


@dataclasses.dataclass(frozen=True)
class Task:
    """A script, and the command for a shell that reads it from standard input.

    A `listener` gets the marked lines of standard output, and all others go to standard error.
    """

    label: str
    shell: list[str]
    script: str
    listener: Callable[[bytes], None] | None = None

    def show(self) -> None:
        lines = [os.fsencode(f"{text}\n") for text in (shlex.join(self.shell), self.script)]
        output.write_lines(self.label, lines, output.STDOUT)


class Member:
    """A running task. It puts itself on `events` whenever it has news.

    Attributes:
      ready: Whether its supervisor waits, or waited, for the order to start.
      done: Whether it has ended, and all its output has been passed on.
    """

    def __init__(self, task: Task, events: "queue.SimpleQueue[Event]") -> None:
        self.label = task.label
        self.ready = self.done = False
        self._events, self._listener = events, task.listener
        self._reported: Failure | None = None
        self._last_words = b""
        self._orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only this process, which passes it on.
        self._process = subprocess.Popen(
            task.shell, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
        )
        _start(self._feed, task.script)
        self._relays = [
            _start(self._relay, self._process.stdout, output.STDOUT),
            _start(self._relay, self._process.stderr, output.STDERR),
        ]
        self._waiter = _start(self._wait)

    def _ended(self) -> bool:
        return self._process.returncode is not None

    @property
    def failure(self) -> Failure | None:
        """What the supervisor reported, or else what the exit status and the last line say."""
        if self._reported or not (returncode := self._process.returncode):
            return self._reported
        if returncode == DISCONNECTED:
            words = self._last_words.decode(errors="replace")[:400]
            return Failure(returncode, words or "perhaps from ssh itself")
        return Failure.of(returncode)

    def send(self, order: Order) -> None:
        self._orders.put(order.encode())

    def close(self) -> None:
        """Drops the connection, and waits until all that came over it has been printed."""
        self._orders.put(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._waiter.join()

    def _feed(self, script: str) -> None:
        pipe: Any = self._process.stdin
        with contextlib.suppress(OSError), io.BufferedWriter(pipe) as stream:
            stream.write(os.fsencode(script))
            line = b"\n"
            while line:
                stream.write(line)
                stream.flush()
                with contextlib.suppress(queue.Empty):
                    line = self._orders.get(timeout=0.5)

    def _wait(self) -> None:
        self._process.wait()
        self._events.put(self)
        for relay in self._relays:
            relay.join()
        self.done = True
        self._events.put(self)

    def _relay(self, pipe: IO[bytes], target: int) -> None:
        shown_on = output.STDERR if self._listener else target
        with pipe:
            for lines in output.read_lines(pipe, self._ended):
                if target == output.STDERR:
                    lines = [self._hear(line) for line in lines]
                else:
                    lines = [self._tell_listener(line) for line in lines]
                try:
                    output.write_lines(self.label, lines, shown_on)
                except OSError as error:
                    self._events.put(error)

    def _tell_listener(self, line: bytes) -> bytes:
        text, marked, message = line.partition(MARK)
        if not (marked and self._listener):
            return line
        self._listener(message)
        self._events.put(self)
        return text

    def _hear(self, line: bytes) -> bytes:
        text, marked, message = line.partition(MARK)
        self._last_words = text.strip() or self._last_words
        if not marked:
            return line
        try:
            if message.strip() == READY:
                self.ready = True
            else:
                self._reported = Failure.decode(message)
        except (ValueError, TypeError):
            return line
        self._events.put(self)
        return text


# A member with news, a signal that this process got, a long silence (`TimeoutError`), or why output
# could not be passed on.
Event = Member | signal.Signals | OSError


def describe(event: signal.Signals | OSError) -> tuple[int, str]:
    """The exit status and the message of a command that this has stopped."""
    if not isinstance(event, OSError):
        return 128 + event, f"stopped by {event.name}"
    if isinstance(event, TimeoutError):
        return 1, str(event)
    status = 128 + signal.SIGPIPE if isinstance(event, BrokenPipeError) else 1
    return status, f"stopped, since its output cannot be written: {event.strerror}"


class Fleet:
    """Tasks that run at once, for the length of a `with` block."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.members: list[Member] = []
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda n, _: self._events.put(signal.Signals(n)))
                stack.callback(signal.signal, number, before)
            for task in tasks:
                self.members.append(Member(task, self._events))
            self._running = set(self.members)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def send(self, order: Order) -> None:
        for member in self.members:
            member.send(order)

    def events(self, seconds: float = math.inf, patience: float = math.inf) -> Iterator[Event]:
        """What happens until all members have ended, or time is up."""
        heard = time.monotonic()
        deadline = heard + seconds
        while (self._running or not self._events.empty()) and (
            left := deadline - time.monotonic()
        ) > 0:
            try:
                # A signal that another thread catches is handled only when this one wakes.
                event = self._events.get(timeout=min(left, 0.2))
            except queue.Empty:
                if time.monotonic() < heard + patience:
                    continue
                event = TimeoutError(f"nothing happened for {patience} s")
            if isinstance(event, Member) and event.done:
                self._running.discard(event)
            heard = time.monotonic()
            yield event

    def _close(self) -> None:
        for closing in [_start(member.close) for member in self.members]:
            closing.join()


def _start(f: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=f, args=args, daemon=True)
    thread.start()
    return thread
