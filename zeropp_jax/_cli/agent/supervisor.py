"""Watches over the script on one host. It stops it when the launcher says so, or is gone.

Usage: python -P -m zeropp_jax._cli.supervisor SILENCE (-m MODULE | -- SCRIPT) ARGUMENTS...
"""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import threading
import time

from zeropp_jax._cli.agent import protocol
from zeropp_jax._cli.agent.process_tree import Script
from zeropp_jax._cli.agent.protocol import INTERRUPT, START, STOP, Failure, Order
from zeropp_jax._distributed import env

_TICK_SECONDS = 0.05


class Launcher:
    """The other end of this process's standard streams."""

    def __init__(self, silence: float) -> None:
        self.gone = False
        self._silence, self._heard, self._unread = silence, time.monotonic(), b""
        self._writers: list[threading.Thread] = []

    def listen(self) -> Order | None:
        """Waits a moment for the latest order. A launcher that is gone means STOP."""
        if select.select([] if self.gone else [0], [], [], _TICK_SECONDS)[0]:
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(0, 4096)
            self.gone, self._heard = not data, time.monotonic()
            *lines, self._unread = (self._unread + data).split(b"\n")
            if lines and lines[-1]:
                return Order.decode(lines[-1])
        self.gone = self.gone or time.monotonic() - self._heard > self._silence
        return STOP if self.gone else None

    def say(self, line: bytes) -> None:
        """Writes in a thread, since nobody may be reading."""

        def write() -> None:
            with contextlib.suppress(OSError):
                os.write(2, line + b"\n")

        self._writers.append(threading.Thread(target=write, daemon=True))
        self._writers[-1].start()

    def flush(self) -> None:
        for writer in self._writers:
            writer.join(1)


class Supervisor:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._failure: Failure | None = None
        self._obeyed = {START}
        self._deadline = math.inf

    def run(self, target: list[str]) -> int:
        """The exit status. No script starts until every host is ready for it."""
        try:
            _use_slots()
            with _claim_port():
                self._launcher.say(protocol.MARK + protocol.READY)
                while not (order := self._launcher.listen()):
                    pass
                if order == START:
                    self._watch(target)
        except ValueError as error:
            self._fail(Failure(2, str(error)))
        if self._launcher.gone:
            self._lose_launcher()
        self._launcher.flush()
        return self._failure.status if self._failure else 0

    def _watch(self, target: list[str]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # The script would inherit an ignored one.
            signal.signal(number, signal.SIG_DFL)
        self._script = script = Script(target)
        # Whoever sends SIGTERM is taking the host away, and the script may want to save first.
        signal.signal(signal.SIGTERM, lambda *_: script.signal(signal.SIGTERM))
        signal.signal(signal.SIGINT, lambda *_: self._obey(INTERRUPT))
        signal.signal(signal.SIGHUP, lambda *_: self._obey(STOP))
        try:
            while script.running():
                if time.monotonic() > self._deadline:
                    self._launcher.say(b"zeropp: the script did not end in time, and is killed")
                    return self._fail(Failure.of(-signal.SIGKILL))
                if order := self._launcher.listen():
                    self._obey(order)
                if self._launcher.gone:
                    self._lose_launcher()
                self._fail(script.failure())
            self._fail(script.failure())
        finally:
            script.kill_all()

    def _obey(self, order: Order) -> None:
        if order not in self._obeyed:
            self._obeyed.add(order)
            self._deadline = min(self._deadline, time.monotonic() + order.seconds)
            if self._failure is None:  # Else it is on its way out, and may be cleaning up.
                self._script.signal(order.signal)

    def _lose_launcher(self) -> None:
        """A launcher that was only suspended must not take the end for success."""
        self._fail(Failure(protocol.DISCONNECTED, "it heard nothing from the launcher in time"))

    def _fail(self, failure: Failure | None) -> None:
        """Reports the first failure. The launcher answers with an order, unless it is gone."""
        if failure and not self._failure:
            self._failure = failure
            self._launcher.say(protocol.MARK + failure.encode())


def _use_slots() -> None:
    """Slots number the GPUs that this host shows, which a scheduler may have narrowed down."""
    if not os.environ[env.SLOTS]:
        return
    slots = [int(slot) for slot in os.environ[env.SLOTS].split(",")]
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[env.SLOTS]
    elif visible := env.listed_gpus(text):
        if max(slots) >= len(visible):
            raise ValueError(f"slot {max(slots)} is out of range of CUDA_VISIBLE_DEVICES={text}")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[slot] for slot in slots)
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(len(slots)))


def _claim_port() -> socket.socket:
    """Keeps other jobs off the coordinator's port, where this job's processes would crash them.

    The script binds the TCP port only later, so the UDP port of that number serves as the lock.
    """
    lock = socket.socket(type=socket.SOCK_DGRAM)
    if os.environ["RANK"] == "0" and os.environ["WORLD_SIZE"] != "1":
        master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        env.claim(lock, "127.0.0.1", port)
        env.check_free(master if env.is_loopback(master) else "", port)
    return lock


if __name__ == "__main__":
    sys.exit(Supervisor(Launcher(float(sys.argv[1]))).run(sys.argv[2:]))
