"""Supervises the script on one host, and stops it when the launcher says so or disappears.

Usage: python -P -m zeropp_jax._cli.agent.supervisor SILENCE RUNNER'S ARGUMENTS...
"""

import contextlib
import json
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
from zeropp_jax._cli.agent.protocol import GRACE_SECONDS, INTERRUPT, START, STOP, Command, Failure
from zeropp_jax._distributed import env

_TICK_SECONDS = 0.05


class Launcher:
    """The connection to the launcher, on this process's standard streams.

    Attributes:
      silence: The seconds after which it counts as gone.
      gone: Whether the launcher has hung up, or has been silent for `silence` seconds.
    """

    def __init__(self, silence: float) -> None:
        self.gone = False
        self.silence, self._heard, self._unread = silence, time.monotonic(), b""
        self._writers: list[threading.Thread] = []

    def listen(self) -> Command | None:
        """Waits briefly, and returns the launcher's latest command: `STOP` if it is gone."""
        if select.select([] if self.gone else [0], [], [], _TICK_SECONDS)[0]:
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(0, 4096)
            self.gone, self._heard = not data, time.monotonic()
            *lines, self._unread = (self._unread + data).split(b"\n")
            if lines and lines[-1]:
                return Command(*json.loads(lines[-1]))
        self.gone = self.gone or time.monotonic() - self._heard > self.silence
        return STOP if self.gone else None

    def say(self, line: bytes) -> None:
        """Sends a line from a thread, since the write blocks if the launcher is not reading."""

        def write() -> None:
            with contextlib.suppress(OSError):
                os.write(2, line + b"\n")

        self._writers.append(threading.Thread(target=write, daemon=True))
        self._writers[-1].start()

    def flush(self) -> None:
        for writer in self._writers:
            writer.join(1)


class Supervisor:
    """Starts the script, executes the launcher's commands, and reports the first failure."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._failure: Failure | None = None
        self._executed = {START}
        self._deadline = math.inf

    def run(self, target: list[str]) -> int:
        """Runs the script once every host is ready, and returns the exit status."""
        try:
            if os.environ[env.SLOTS]:
                _use_slots()
            if env.CORES in os.environ:
                _use_cores()
            with self._outlive_last_attempt() as lock, _claim_port():
                self._launcher.say(protocol.MARK + protocol.READY)
                while not (command := self._launcher.listen()):
                    pass
                if command == START:
                    self._watch(target, lock)
        except ValueError as error:
            self._fail(Failure(2, str(error)))
        if self._launcher.gone:
            self._lose_launcher()
        self._launcher.flush()
        return self._failure.status if self._failure else 0

    def _outlive_last_attempt(self) -> socket.socket:
        """Waits until this rank's processes of the job's last attempt are gone.

        The launcher cannot know that of a host that it has lost. So they hold a name that Linux
        frees when the last of them ends. They end by themselves, once they miss the launcher.
        """
        lock, silence = socket.socket(socket.AF_UNIX), self._launcher.silence
        deadline = time.monotonic() + 3 * GRACE_SECONDS + (silence if silence < math.inf else 0)
        while sys.platform == "linux" and env.JOB in os.environ:
            with contextlib.suppress(OSError):
                lock.bind(f"\0zeropp-{os.environ[env.JOB]}-{os.environ['RANK']}")
                break
            if self._launcher.listen() or time.monotonic() > deadline:
                raise ValueError("a process of the last attempt is still running there")
        return lock

    def _watch(self, target: list[str], lock: socket.socket) -> None:
        """Starts the script and waits for it. Afterwards none of its processes is left."""
        for number in (signal.SIGINT, signal.SIGTERM):  # The script would inherit an ignored one.
            signal.signal(number, signal.SIG_DFL)
        self._script = script = Script(target, lock)
        # Whoever sends SIGTERM is taking the host away, and the script may want to save first.
        signal.signal(signal.SIGTERM, lambda *_: script.signal(signal.SIGTERM))
        signal.signal(signal.SIGINT, lambda *_: self._execute(INTERRUPT))
        signal.signal(signal.SIGHUP, lambda *_: self._execute(STOP))
        try:
            while script.running():
                if time.monotonic() > self._deadline:
                    self._launcher.say(b"zeropp: the script did not end in time, and is killed")
                    return self._fail(Failure.of(-signal.SIGKILL))
                if command := self._launcher.listen():
                    self._execute(command)
                if self._launcher.gone:
                    self._lose_launcher()
                self._fail(script.failure())
            self._fail(script.failure())
        finally:
            script.kill_all()

    def _execute(self, command: Command) -> None:
        """Executes a command once, although the heartbeat repeats it."""
        if command not in self._executed:
            self._executed.add(command)
            self._deadline = min(self._deadline, time.monotonic() + command.seconds)
            if self._failure is None:  # Else it is on its way out, and may be cleaning up.
                self._script.signal(command.signal)

    def _lose_launcher(self) -> None:
        """Reports a failure, so that a launcher that was only suspended sees no success later."""
        self._fail(Failure(protocol.DISCONNECTED, "it heard nothing from the launcher in time"))

    def _fail(self, failure: Failure | None) -> None:
        """Reports the first failure. The launcher answers with a command, unless it is gone."""
        if failure and not self._failure:
            self._failure = failure
            self._launcher.say(protocol.MARK + failure.encode())


def _use_slots() -> None:
    """Limits the script to its slots, which count within the GPUs that a scheduler left visible."""
    slots = [int(slot) for slot in os.environ[env.SLOTS].split(",")]
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[env.SLOTS]
    elif visible := env.listed_gpus(text):
        if max(slots) >= len(visible):
            raise ValueError(f"slot {max(slots)} is out of range of CUDA_VISIBLE_DEVICES={text}")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[slot] for slot in slots)
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(len(slots)))


def _use_cores() -> None:
    """Limits the script to the cores of `--bind_core_list`."""
    ranges = ([*map(int, x.split("-"))] for x in os.environ[env.CORES].split(","))
    cores = {core for x in ranges for core in range(x[0], x[-1] + 1)}
    usable = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    if not cores <= usable:
        raise ValueError(f"--bind_core_list has core {min(cores - usable)}, which is not on offer")
    os.sched_setaffinity(0, cores)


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
