"""What passes between the launcher and a host's supervisor, on the latter's standard streams.

A supervisor says that it is ready, and starts the script when it is told to. The launcher sends two
lines a second, as a sign of life: empty at first, and then its latest order.
"""

import json
import signal
from typing import NamedTuple, Self

# How long a process has to end once the job has failed.
GRACE_SECONDS = 5
# What ssh exits with when its connection fails.
DISCONNECTED = 255
# On standard error, this sets a supervisor's message off from the script's output.
MARK = b"\x1ezeropp "
READY = b"ready"


class Order(NamedTuple):
    """Send the script a signal, and kill all that is left after some seconds."""

    signal: int
    seconds: int

    def encode(self) -> bytes:
        return b"%d %d\n" % self

    @classmethod
    def decode(cls, line: bytes) -> Self:
        return cls(*map(int, line.split()))


START = Order(0, 0)
STOP = Order(signal.SIGTERM, GRACE_SECONDS)
INTERRUPT = Order(signal.SIGINT, GRACE_SECONDS)
KILL = Order(signal.SIGKILL, 0)


class Failure(NamedTuple):
    """Why a host failed. It goes ahead as a message, since exiting can be slow.

    Attributes:
      status: The exit status.
      cause: What more is known, in a few words.
      raised: Whether the script raised or called `sys.exit`, so that its process is still there.
    """

    status: int
    cause: str
    raised: bool = False

    @classmethod
    def of(cls, returncode: int) -> Self:
        if returncode > 0:
            return cls(returncode, "")
        names = {member.value: member.name for member in signal.Signals}
        return cls(128 - returncode, f"killed by {names.get(-returncode, f'signal {-returncode}')}")

    def __str__(self) -> str:
        return f"exit status {self.status}" + f" ({self.cause})" * bool(self.cause)

    def encode(self) -> bytes:
        """Short enough for one atomic write to a pipe."""
        return json.dumps(self._replace(cause=" ".join(self.cause.split())[:300])).encode()

    @classmethod
    def decode(cls, message: bytes) -> Self:
        return cls(*json.loads(message))
