"""What passes between the launcher and a host's supervisor, on the latter's standard streams."""

import signal
from typing import NamedTuple, Self

# How long a process has to end once the job has failed.
GRACE_SECONDS = 5
_MARK = b"\x1ezeropp-failure "


class Order(NamedTuple):
    """Send the script a signal, and kill all that is left after some seconds.

    The launcher sends two lines a second, as a sign of life: empty, or its latest order.
    """

    signal: int
    seconds: int

    def encode(self) -> bytes:
        return b"%d %d\n" % self

    @classmethod
    def decode(cls, line: bytes) -> Self:
        return cls(*map(int, line.split()))


STOP = Order(signal.SIGTERM, GRACE_SECONDS)
INTERRUPT = Order(signal.SIGINT, GRACE_SECONDS)
KILL = Order(signal.SIGKILL, 0)


class Failure(NamedTuple):
    """An exit status and its cause. It goes ahead on standard error, since exiting can be slow."""

    status: int
    cause: str

    @classmethod
    def of(cls, returncode: int) -> Self:
        if returncode > 0:
            return cls(returncode, "")
        names = {member.value: member.name for member in signal.Signals}
        return cls(128 - returncode, f"killed by {names.get(-returncode, f'signal {-returncode}')}")

    def __str__(self) -> str:
        return f"exit status {self.status}" + f" ({self.cause})" * bool(self.cause)

    def encode(self) -> bytes:
        cause = " ".join(self.cause.split()).encode(errors="replace")[:400]  # One atomic write.
        return b"%s%d %s\n" % (_MARK, self.status, cause)

    @classmethod
    def split(cls, line: bytes) -> tuple[bytes, Self | None]:
        """The output in a line, and the failure that follows it, if there is one."""
        output, _, report = line.partition(_MARK)
        status, _, cause = report.strip().partition(b" ")
        if not status.isdigit():
            return line, None
        return output, cls(int(status), cause.decode(errors="replace"))
