"""The messages between the launcher and a host's supervisor, sent on its standard streams.

A supervisor says that it is ready, and starts the script when it is told to. The launcher sends two
lines a second as a heartbeat: empty ones at first, and then its latest command. A command or a
failure is sent as the JSON list of its fields.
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
# After the mark, this starts a line of a failure's report, such as a traceback. All hosts may have
# the same, so the launcher decides which to print.
REPORT = b"report "
# What the runner is to run.
SCRIPT, MODULE, PROGRAM = "--", "-m", "-x"


class Command(NamedTuple):
    """Tells a supervisor to send the script a signal, and to kill what is left `seconds` later."""

    signal: int
    seconds: int

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"


START = Command(0, 0)
STOP = Command(signal.SIGTERM, GRACE_SECONDS)
INTERRUPT = Command(signal.SIGINT, GRACE_SECONDS)
KILL = Command(signal.SIGKILL, 0)


class Failure(NamedTuple):
    """Why a host failed. It is sent as a message before the process exits, which can be slow.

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
        """Describes a `subprocess` return code, which is negative after a signal."""
        if returncode > 0:
            return cls(returncode, "")
        names = {x.value: x.name for x in signal.Signals}
        return cls(128 - returncode, f"killed by {names.get(-returncode, f'signal {-returncode}')}")

    @property
    def is_short(self) -> bool:
        """Whether its message holds all of the cause."""
        return self.cause.strip() == self._cut

    @property
    def _cut(self) -> str:
        return " ".join(self.cause.split())[:300]

    def __str__(self) -> str:
        return f"exit status {self.status}" + (f" ({self.cause})" if self.cause else "")

    def encode(self) -> bytes:
        """Returns the message, cut short enough for one atomic write to a pipe."""
        return json.dumps(self._replace(cause=self._cut)).encode()
