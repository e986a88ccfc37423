"""Runs supervised tasks as one job, which ends everywhere when it fails anywhere."""

import signal
import sys
from collections.abc import Sequence

from zeropp_jax._cli.fleet import Fleet, Member, Task
from zeropp_jax._cli.protocol import INTERRUPT, KILL, STOP, Order

# What a host gets, beyond an order's own time, to say that it has ended.
_SLACK_SECONDS = 2


def run(tasks: Sequence[Task], grace: int) -> int:
    """The job's exit status. `grace` is the seconds that it has to end after SIGTERM."""
    with Fleet(tasks) as fleet:
        cause = next((x for x in fleet.events() if not isinstance(x, Member) or x.failure), None)
        if isinstance(cause, Member):
            _stop(fleet, STOP)
        elif cause is not None:
            orders = {signal.SIGINT: INTERRUPT, signal.SIGTERM: Order(signal.SIGTERM, grace)}
            _stop(fleet, orders.get(cause, STOP))
    if cause is None:
        return 0
    if isinstance(cause, Member):
        assert cause.failure is not None
        status, message = cause.failure.status, f"{cause.label} failed first: {cause.failure}"
    else:
        status, message = 128 + cause, f"stopped by {cause.name}"
    print(f"zeropp launch: {message}", file=sys.stderr)
    return status


def _stop(fleet: Fleet, order: Order) -> None:
    """Gives the order, and waits for it to be carried out. Ctrl-C then kills at once."""
    for member in fleet.members:
        member.send(order)
    for event in fleet.events(order.seconds + _SLACK_SECONDS):
        if event == signal.SIGINT and order != KILL:
            return _stop(fleet, KILL)
