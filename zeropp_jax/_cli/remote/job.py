"""Runs supervised tasks as one job, which ends everywhere when it fails anywhere."""

import collections
import contextlib
import itertools
import math
import signal
from collections.abc import Sequence
from typing import NamedTuple, Self

from zeropp_jax._cli.agent.protocol import INTERRUPT, KILL, START, STOP, Command
from zeropp_jax._cli.remote import output
from zeropp_jax._cli.remote.group import Event, ProcessGroup, RemoteProcess, Task

# The time that a host gets, beyond a command's own, to say that it has ended.
_SLACK_SECONDS = 2
# Failures that are reported this soon after the first may have come before it.
_SETTLE_SECONDS = 1
# The peers of a lost process may each fail in other words.
_MOST_CAUSES = 3


class Abort(NamedTuple):
    """Why a job was stopped: the launcher's exit status and last line, and the event.

    Attributes:
      signalled: Whether the launcher has had SIGINT or SIGTERM, even after a failure.
    """

    status: int
    message: str
    cause: Event
    signalled: bool = False

    @classmethod
    def of(cls, cause: Event) -> Self:
        if isinstance(cause, RemoteProcess):
            assert cause.failure is not None
            return cls(cause.failure.status, f"{cause.label} failed first: {cause.failure}", cause)
        if isinstance(cause, signal.Signals):
            return cls(128 + cause, f"stopped by {cause.name}", cause)
        if isinstance(cause, TimeoutError):
            return cls(1, str(cause), cause)
        status = 128 + signal.SIGPIPE if isinstance(cause, BrokenPipeError) else 1
        return cls(status, f"stopped, since its output cannot be written: {cause.strerror}", cause)


def run(tasks: Sequence[Task], grace: int, silence: float = math.inf) -> Abort | None:
    """Runs a job to its end, and returns why it was stopped, or `None` if it succeeded.

    Args:
      tasks: One for each host.
      grace: The seconds that the scripts have to end after SIGTERM.
      silence: The seconds that may pass without a message from any host.
    """
    with contextlib.closing(ProcessGroup(tasks)) as group:
        if (cause := _first_problem(group, silence)) is None:
            return None
        if isinstance(cause, RemoteProcess):
            cause = _root_cause(group, cause)
            _print_reports(group, cause)
        if cause == signal.SIGTERM:
            _stop(group, Command(signal.SIGTERM, grace))
        else:
            _stop(group, INTERRUPT if cause == signal.SIGINT else STOP)
    if not isinstance(cause, RemoteProcess):
        _print_reports(group, None)
    return Abort.of(cause)._replace(signalled=bool(group.signals))


def _first_problem(group: ProcessGroup, silence: float) -> Event | None:
    """Starts the scripts once all hosts are ready, and waits until they end or something fails."""
    waiting = set(group.processes)
    for event in group.events(silence=silence):
        if not isinstance(event, RemoteProcess) or event.failure:
            return event
        if event in waiting and not event.ready:  # Say, a login that runs a command of its own.
            raise ValueError(f"the shell on {event.label} ended without running what it was sent")
        if waiting == {event}:
            group.send(START)
        waiting.discard(event)
    return None


def _root_cause(group: ProcessGroup, first: RemoteProcess) -> RemoteProcess:
    """Returns the process to blame, among those that fail at about the same time.

    A process that dies makes its peers raise or abort, and their messages may arrive before its
    own. JAX aborts a surviving process with the status 1 or with SIGABRT.
    """
    events = itertools.chain([first], group.events(_SETTLE_SECONDS))
    failures = {x: x.failure for x in events if isinstance(x, RemoteProcess) and x.failure}
    aborted = 1, 128 + signal.SIGABRT
    return min(failures, key=lambda x: 2 if failures[x].raised else failures[x].status in aborted)


def _print_reports(group: ProcessGroup, blamed: RemoteProcess | None) -> None:
    """Prints one host's traceback, and a line for each other cause, with the hosts that had it."""
    shown = blamed or next((x for x in group.processes if x.report), None)
    if shown is None:
        return
    others = collections.defaultdict(list)
    for x in group.processes:
        if x.failure and x.failure.raised and x.failure.cause and x.failure != shown.failure:
            others[x.failure].append(x.label)
    with contextlib.suppress(OSError):
        for failure, labels in list(others.items())[:_MOST_CAUSES]:
            label = labels[0] + (f" and {len(labels) - 1} more" if labels[1:] else "")
            output.write_lines(label, [f"also failed: {failure}\n".encode()], output.STDERR)
        output.write_lines(shown.label, shown.report, output.STDERR)


def _stop(group: ProcessGroup, command: Command) -> None:
    """Sends the command, and waits for the hosts to execute it. Ctrl-C then kills at once."""
    group.send(command)
    for event in group.events(command.seconds + _SLACK_SECONDS):
        if event == signal.SIGINT and command != KILL:
            return _stop(group, KILL)
