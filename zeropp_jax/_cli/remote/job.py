"""Runs supervised tasks as one job, which ends everywhere when it fails anywhere."""

import math
import signal
from collections.abc import Sequence
from typing import NamedTuple

from zeropp_jax._cli.agent.protocol import INTERRUPT, KILL, START, STOP, Order
from zeropp_jax._cli.remote.group import Event, Fleet, Member, Task, describe

# What a host gets, beyond an order's own time, to say that it has ended.
_SLACK_SECONDS = 2
# Failures that are reported this soon after the first may have come before it.
_SETTLE_SECONDS = 1


class Trouble(NamedTuple):
    """Why a job was stopped, with the exit status for that."""

    status: int
    message: str
    cause: Event


def run(tasks: Sequence[Task], grace: int, patience: float = math.inf) -> Trouble | None:
    """Gives `None` if the job succeeds.

    Args:
      tasks: One for each host.
      grace: The seconds that it has to end after SIGTERM.
      patience: The seconds that may pass without news from any host.
    """
    with Fleet(tasks) as fleet:
        cause = _first_trouble(fleet, patience)
        if cause is None:
            return None
        if isinstance(cause, Member):
            cause = _culprit(fleet, cause)
        orders: dict[Event, Order] = {
            signal.SIGINT: INTERRUPT,
            signal.SIGTERM: Order(signal.SIGTERM, grace),
        }
        _stop(fleet, orders.get(cause, STOP))
    if isinstance(cause, Member):
        assert cause.failure is not None
        status, message = cause.failure.status, f"{cause.label} failed first: {cause.failure}"
    else:
        status, message = describe(cause)
    return Trouble(status, message, cause)


def _first_trouble(fleet: Fleet, patience: float) -> Event | None:
    waiting = set(fleet.members)
    for event in fleet.events(patience=patience):
        if not isinstance(event, Member) or event.failure:
            return event
        if event in waiting and not event.ready:  # Say, a login that runs a command of its own.
            raise ValueError(f"the shell on {event.label} ended without running what it was sent")
        if waiting == {event}:
            fleet.send(START)
        waiting.discard(event)
    return None


def _culprit(fleet: Fleet, first: Member) -> Member:
    """A process that dies makes its peers raise or abort, and their word may arrive sooner."""
    failed = [first]
    for event in fleet.events(_SETTLE_SECONDS):
        if isinstance(event, Member) and event.failure:
            failed.append(event)

    def innocence(member: Member) -> int:
        assert member.failure is not None
        if member.failure.raised:
            return 2
        return member.failure.status in (1, 128 + signal.SIGABRT)  # As JAX ends a survivor.

    return min(failed, key=innocence)


def _stop(fleet: Fleet, order: Order) -> None:
    """Gives the order, and waits for it to be carried out. Ctrl-C then kills at once."""
    fleet.send(order)
    for event in fleet.events(order.seconds + _SLACK_SECONDS):
        if event == signal.SIGINT and order != KILL:
            return _stop(fleet, KILL)
