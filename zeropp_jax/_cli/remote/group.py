"""Runs a shell script on each host, prints its output, and reports its state as events."""

import contextlib
import dataclasses
import io
import json
import math
import os
import queue
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from zeropp_jax._cli.agent.protocol import DISCONNECTED, MARK, READY, REPORT, Command, Failure
from zeropp_jax._cli.remote import output


@dataclasses.dataclass(frozen=True)
class Task:
    """What to run on one host.

    Attributes:
      label: The host's name, which starts each line of its output.
      shell: The command for a shell on that host, which reads `script` from standard input.
      script: One line for that shell.
      listener: Gets the marked messages on standard output. All other output then goes to
        standard error.
      log: A file to which its output is added too.
    """

    label: str
    shell: list[str]
    script: str
    listener: Callable[[bytes], None] | None = None
    log: Path | None = None


def show(tasks: Sequence[Task]) -> int:
    """Prints each task instead of running it, for `--dry_run`, and returns the exit status."""
    for task in tasks:
        lines = [os.fsencode(f"{text}\n") for text in (shlex.join(task.shell), task.script)]
        output.write_lines(task.label, lines, output.STDOUT)
    return 0


class RemoteProcess:
    """A running task. It puts itself on `events` whenever its state changes.

    Attributes:
      ready: Whether its supervisor has said that it is ready to start the script.
      done: Whether it has ended, and all its output has been printed.
      report: The lines about its failure, such as a traceback. They have not been printed.
    """

    def __init__(self, task: Task, events: "queue.SimpleQueue[Event]") -> None:
        self.label = task.label
        self.ready = self.done = False
        self.report: list[bytes] = []
        self._events, self._listener, self._log = events, task.listener, task.log
        if self._log:
            self._log.parent.mkdir(parents=True, exist_ok=True)
        self._reported: Failure | None = None
        self._last_line = b""
        self._commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only this process, which passes it on.
        self._process = subprocess.Popen(
            task.shell, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
        )
        _start(self._feed, task.script)
        self._readers = [
            _start(self._forward, self._process.stdout, output.STDOUT),
            _start(self._forward, self._process.stderr, output.STDERR),
        ]
        self._waiter = _start(self._wait)

    @property
    def failure(self) -> Failure | None:
        """The failure that the supervisor reported, or else that the exit status shows."""
        if self._reported or not (returncode := self._process.returncode):
            return self._reported
        if returncode == DISCONNECTED:
            words = self._last_line.decode(errors="replace")[:400]
            return Failure(returncode, words or "perhaps from ssh itself")
        return Failure.of(returncode)

    def send(self, command: Command) -> None:
        self._commands.put(command.encode())

    def close(self) -> None:
        """Drops the connection, and waits until all that came over it has been printed."""
        self._commands.put(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._waiter.join()

    def _feed(self, script: str) -> None:
        """Writes the script to the shell, and then the latest command twice a second."""
        pipe: Any = self._process.stdin
        with contextlib.suppress(OSError), io.BufferedWriter(pipe) as stream:
            stream.write(os.fsencode(script))
            line = b"\n"
            while line:
                stream.write(line)
                stream.flush()
                with contextlib.suppress(queue.Empty):
                    line = self._commands.get(timeout=0.5)

    def _wait(self) -> None:
        self._process.wait()
        self._events.put(self)
        for reader in self._readers:
            reader.join()
        self.done = True
        self._events.put(self)

    def _forward(self, pipe: IO[bytes], source: int) -> None:
        """Prints one of the process's output streams, and takes the messages out of it."""
        target = output.STDERR if self._listener else source
        receive = self._on_status if source == output.STDERR else self._listener
        with pipe:
            for lines in output.read_lines(pipe, lambda: self._process.returncode is not None):
                for i, line in enumerate(lines):
                    text, marked, message = line.partition(MARK)
                    if source == output.STDERR:
                        self._last_line = text.strip() or self._last_line
                    if marked and receive:
                        # What cannot be read is the script's own output, or was cut short.
                        with contextlib.suppress(ValueError, TypeError):
                            receive(message)
                            lines[i] = text
                            self._events.put(self)
                try:
                    output.write_lines(self.label, lines, target)
                    self._add_to_log(lines)
                except OSError as error:
                    self._events.put(error)

    def _add_to_log(self, lines: list[bytes]) -> None:
        if self._log and lines:
            with self._log.open("ab") as file:
                file.write(b"".join(lines))

    def _on_status(self, message: bytes) -> None:
        if message.strip() == READY:
            self.ready = True
        elif message.startswith(REPORT):
            self.report.append(message.removeprefix(REPORT))
            with contextlib.suppress(OSError):  # Its other lines show that.
                self._add_to_log(self.report[-1:])
        else:
            self._reported = Failure(*json.loads(message))


# A process whose state has changed, a signal that the launcher got, a long silence
# (`TimeoutError`), or the reason why output could not be printed.
Event = RemoteProcess | signal.Signals | OSError


class ProcessGroup:
    """Tasks that run at once. Until it is closed, SIGINT and SIGTERM become events.

    Attributes:
      signals: Those that have come, whether or not their events were read.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.processes: list[RemoteProcess] = []
        self.signals: list[signal.Signals] = []
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with contextlib.ExitStack() as stack:
            stack.callback(self._disconnect)
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._on_signal)
                stack.callback(signal.signal, number, before)
            for task in tasks:
                self.processes.append(RemoteProcess(task, self._events))
            self._running = set(self.processes)
            self.close = stack.pop_all().close

    def send(self, command: Command) -> None:
        for process in self.processes:
            process.send(command)

    def events(self, seconds: float = math.inf, silence: float = math.inf) -> Iterator[Event]:
        """Yields events until all processes have ended, or for at most `seconds`.

        After `silence` seconds without any, it yields a `TimeoutError`.
        """
        heard = time.monotonic()
        deadline = heard + seconds
        while (self._running or not self._events.empty()) and time.monotonic() < deadline:
            try:
                # A signal that another thread catches is handled only when this one wakes.
                event = self._events.get(timeout=0.2)
            except queue.Empty:
                if time.monotonic() < heard + silence:
                    continue
                event = TimeoutError(f"nothing happened for {silence} s")
            if isinstance(event, RemoteProcess) and event.done:
                self._running.discard(event)
            heard = time.monotonic()
            yield event

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.append(signal.Signals(number))
        self._events.put(self.signals[-1])

    def _disconnect(self) -> None:
        for closing in [_start(process.close) for process in self.processes]:
            closing.join()


def _start(f: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=f, args=args, daemon=True)
    thread.start()
    return thread
