"""Watches over the script on one host, and leaves none of its processes behind.

It stops them when the launcher says so, goes away or falls silent.

Usage: python -m zeropp_jax._cli.supervisor SILENCE (-m MODULE | -- SCRIPT) ARGUMENTS...
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from zeropp_jax import _contract
from zeropp_jax._cli.protocol import GRACE_SECONDS, INTERRUPT, STOP, Failure, Order

_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, target: list[str], silence: float) -> None:
        self._silence = silence
        self._heard = time.monotonic()
        self._unread: bytes | None = b""  # `None` once the launcher is gone.
        self._obeyed: set[Order] = set()
        self._deadline = math.inf
        self._failure: Failure | None = None
        self._reporter = threading.Thread(target=self._report, daemon=True)
        self._runner, theirs = socket.socketpair()
        with theirs:
            runner = ["-m", "zeropp_jax._cli.runner", str(theirs.fileno())]
            self._script = subprocess.Popen(
                [sys.executable, "-u", *runner, *target],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def run(self) -> int:
        # Whoever sends SIGTERM is taking the host away, and the script may want to save first.
        signal.signal(signal.SIGTERM, lambda *_: self._signal(signal.SIGTERM))
        signal.signal(signal.SIGINT, lambda *_: self._obey(INTERRUPT))
        signal.signal(signal.SIGHUP, lambda *_: self._obey(STOP))
        try:
            while self._reap():
                self._listen()
                if time.monotonic() > self._deadline:
                    self._signal(signal.SIGKILL)
            self._hear_runner()
            if self._script.returncode:
                self._fail(Failure.of(self._script.returncode))
        finally:
            self._kill_all()
        if self._failure is None:
            return 0
        self._reporter.join(1)
        return self._failure.status

    def _listen(self) -> None:
        streams = [] if self._unread is None else [0]
        if select.select(streams, [], [], 0.02)[0]:
            self._hear_launcher()
        elif time.monotonic() - self._heard > self._silence:
            self._lose_launcher()
        self._hear_runner()

    def _hear_launcher(self) -> None:
        try:
            data = os.read(0, 4096)
        except OSError:
            data = b""
        if not data:
            return self._lose_launcher()
        self._heard = time.monotonic()
        *lines, self._unread = ((self._unread or b"") + data).split(b"\n")
        for line in filter(None, lines):
            self._obey(Order.decode(line))

    def _lose_launcher(self) -> None:
        self._unread = None
        self._obey(STOP)

    def _hear_runner(self) -> None:
        with contextlib.suppress(OSError):
            if failure := Failure.split(self._runner.recv(4096, socket.MSG_DONTWAIT))[1]:
                self._fail(failure)

    def _obey(self, order: Order) -> None:
        if order not in self._obeyed:
            self._obeyed.add(order)
            self._deadline = min(self._deadline, time.monotonic() + order.seconds)
            if self._failure is None:  # Else it is on its way out, and may be cleaning up.
                self._signal(order.signal)

    def _fail(self, failure: Failure) -> None:
        if self._failure is None:
            self._failure = failure
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
            self._reporter.start()

    def _report(self) -> None:
        """Runs in a thread, since nobody may be reading."""
        assert self._failure is not None
        with contextlib.suppress(OSError):
            os.write(2, self._failure.encode())

    def _signal(self, number: int) -> None:
        if self._script.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._script.pid, number)

    def _reap(self) -> bool:
        """Collects the children that have ended, and says whether the script is still running."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._script.pid:
                    self._script.returncode = os.waitstatus_to_exitcode(ended[1])
        return self._script.returncode is None

    def _kill_all(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._script.pid, signal.SIGKILL)
        # Processes that left the group become this one's children as their parents die.
        deadline = time.monotonic() + GRACE_SECONDS
        while (children := _children()) and time.monotonic() < deadline:
            for pid in children:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
            self._reap()


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _use_slots(slots: list[int]) -> None:
    """Slots number the GPUs that this host shows, which a scheduler may have narrowed down."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))
    elif visible := _contract.listed_gpus(text):
        if max(slots) >= len(visible):
            sys.exit(f"slot {max(slots)} is out of range here, where CUDA_VISIBLE_DEVICES={text}")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[slot] for slot in slots)
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(len(slots)))


def main() -> int:
    if slots := os.environ.get(_contract.SLOTS):
        _use_slots([int(slot) for slot in slots.split(",")])
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):  # The script would inherit an ignored signal.
        signal.signal(number, signal.SIG_DFL)
    return Supervisor(sys.argv[2:], float(sys.argv[1])).run()


if __name__ == "__main__":
    sys.exit(main())
