"""Starts the user's script on one host, and keeps track of every process that it starts."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from zeropp_jax._cli.agent.protocol import GRACE_SECONDS, Failure

_PR_SET_CHILD_SUBREAPER = 36


class Script:
    """The running script and its descendants.

    On Linux this process adopts the script's orphans, so that daemons can be killed too. Every
    other child is taken for such an orphan, so this process must start nothing else.
    """

    def __init__(self, target: list[str], lock: socket.socket) -> None:
        """Starts the script, which keeps `lock` open for as long as it lives."""
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._runner, theirs = socket.socketpair()
        with theirs:
            runner = ["-m", "zeropp_jax._cli.agent.runner", str(theirs.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", *runner, *target],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lock.fileno()],
                process_group=0,
            )

    def running(self) -> bool:
        """Returns whether the script is still running, and reaps the children that have ended."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])
        return self._process.returncode is None

    def failure(self) -> Failure | None:
        """Returns the failure that the runner has just reported, or that the exit status shows."""
        with contextlib.suppress(OSError):
            if message := self._runner.recv(4096, socket.MSG_DONTWAIT):
                return Failure(*json.loads(message))
        return Failure.of(self._process.returncode) if self._process.returncode else None

    def signal(self, number: int) -> None:
        """Signals the script but not its children: it may need its data loaders to save."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill_all(self) -> None:
        """Kills the script and all its descendants."""
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # Processes that left the group become this one's children as their parents die.
        deadline = time.monotonic() + GRACE_SECONDS
        while (children := _children()) and time.monotonic() < deadline:
            for pid in children:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
            self.running()


def _children() -> list[int]:
    """Returns the ids of this process's children, on Linux."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[1]) == os.getpid():
                found.append(int(pid))
    return found
