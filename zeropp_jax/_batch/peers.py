"""Ends a job whose processes have different batches. No step waits for the comparison.

Each process writes a line for each batch to a connection with the first one, where threads compare
them. A collective could not carry that: `shard_batch` may run in a thread, and collectives from two
threads start in a different order in each process.
"""

import atexit
import contextlib
import functools
import hmac
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from zeropp_jax._batch.comparison import Batch, Comparison
from zeropp_jax._distributed import env, initialize
from zeropp_jax._errors import warn
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._sharding.multihost import from_each_process

_TICK_SECONDS = 5
_CONNECT_SECONDS = 10
_EXIT_SECONDS = 300  # As long as JAX waits for the other processes.
_reporters: dict[tuple[int, ...], Callable[[Batch], None]] = {}


def connect(mesh_info: MeshInfo) -> None:
    """Connects each process of a mesh to its first one. For a new mesh, all must call it."""
    if not (jax.distributed.is_initialized() and isinstance(mesh_info.mesh, jax.sharding.Mesh)):
        return
    initialize.avoid_the_cache_on_cpu()
    processes = _processes(mesh_info)
    is_real = mesh_info.mesh.devices.flat[0] in jax.devices()  # Others exist only to compile for.
    if processes in _reporters or jax.process_index() not in processes or not is_real:
        return
    if not multihost.can_compare(mesh_info):
        return
    is_one_host = len(set(from_each_process(mesh_info, socket.gethostname()).values())) == 1
    if jax.process_index() == processes[0]:
        server = _Server(processes, _own_names(is_one_host))
        from_each_process(mesh_info, server.address)
        _reporters[processes] = server.report
    else:
        _reporters[processes] = _Client(*from_each_process(mesh_info, None)[processes[0]]).report


def report(mesh_info: MeshInfo, leaves: dict[str, str], checksum: int | None) -> None:
    """Sends a description of this thread's next batch to be compared, and returns at once."""
    if reporter := _reporters.get(processes := _processes(mesh_info)):
        reporter(Batch.next(processes, leaves, checksum))


class _Server:
    """Runs in the first process, where it receives and compares every process's batches."""

    def __init__(self, processes: tuple[int, ...], names: list[str]) -> None:
        self._own, self._comparison = processes[0], Comparison(processes)
        self._clients: dict[int, socket.socket] = {}
        self._lock, self._stalls = threading.Lock(), _StallDetector()
        host = names[0] if env.is_loopback(names[0]) else ""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
        self._token = secrets.token_hex(16)
        self.address = names, listener.getsockname()[1], self._token
        _start(self._accept, listener)
        _start(self._watch)
        atexit.register(self._stalls.finish, lambda: self._end(self._own))

    def report(self, batch: Batch, process: int | None = None) -> None:
        with self._lock:
            process = self._own if process is None else process
            self._abort(self._comparison.add(process, batch, time.monotonic()))

    def _accept(self, listener: socket.socket) -> None:
        with listener:  # If this fails, no process is left writing to a full queue.
            while True:
                _start(self._serve, listener.accept()[0])

    def _serve(self, client: socket.socket) -> None:
        """Reads one process's lines: a token and its index, its batches, and `null` at its end."""
        client.settimeout(_EXIT_SECONDS)
        with client, client.makefile("rb") as lines:
            token, _, number = lines.readline(64).partition(b" ")
            if not hmac.compare_digest(token, self._token.encode()):
                return
            client.settimeout(None)
            with self._lock:
                self._clients[process := int(number)] = client
            for line in lines:
                if not line.endswith(b"\n"):  # The process was killed.
                    return
                if fields := json.loads(line):
                    self.report(Batch(*fields), process)
                else:
                    self._end(process)

    def _end(self, process: int) -> None:
        with self._lock:
            self._comparison.end(process)
            self._abort(self._comparison.overdue(time.monotonic()))

    def _watch(self) -> None:
        """Looks every few seconds for the faults that only the passing of time shows."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._abort(self._comparison.overdue(time.monotonic()))
                if missing := self._comparison.missing_batches(time.monotonic()):
                    process, message, has_ended = missing
                    if process == self._own:
                        self._stalls.check(message, has_ended)
                    elif process in self._clients:
                        _send(self._clients[process], [message, has_ended])

    def _abort(self, message: str | None) -> None:
        """Ends every process, if there is an error message."""
        if message:
            for client in self._clients.values():
                _send(client, message)
            _abort(message)


class _Client:
    """Runs in each other process, where it sends batches and receives the server's verdicts."""

    def __init__(self, names: list[str], port: int, token: str) -> None:
        self._lock, self._stalls = threading.Lock(), _StallDetector()
        self._server: socket.socket | None = None
        for name in names:
            with contextlib.suppress(OSError):
                self._server = socket.create_connection((name, port), _CONNECT_SECONDS)
                break
        if self._server is None:
            warn(
                f"Process {jax.process_index()} cannot reach port {port} of {' or '.join(names)}, "
                "so its batches are not compared with the others': let the hosts reach each other "
                "on any port."
            )
            return
        self._server.settimeout(None)
        self._server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server.sendall(f"{token} {jax.process_index()}\n".encode())
        _start(self._listen, self._server)
        atexit.register(self._stalls.finish, lambda: self.report(None))

    def report(self, batch: Batch | None) -> None:
        """Sends a batch, or `None` to say that there are no more."""
        if self._server:
            with self._lock:
                _send(self._server, batch)

    def _listen(self, server: socket.socket) -> None:
        for message in map(json.loads, server.makefile("rb")):
            if isinstance(message, str):
                _abort(message)
            self._stalls.check(*message)


class _StallDetector:
    """Tells a process that waits in a collective from one that has only prefetched batches."""

    def __init__(self) -> None:
        self._lock, self._finished = threading.Lock(), False
        self._before: set[tuple[str, int]] = set()
        self._said = ""

    def check(self, message: str, has_ended: bool) -> None:
        """Reports `message` if an array that was unfinished at the last call still is.

        If the process that it waits for `has_ended`, this one is ended too.
        """
        with self._lock:
            now = set() if self._finished else {(message, x) for x in _unfinished()}
            is_stuck, self._before = bool(now & self._before), now
        if is_stuck and has_ended:
            _abort(message)
        if is_stuck and message != self._said:
            print(f"zeropp_jax: {message}", file=sys.stderr, flush=True)
            self._said = message

    def finish(self, announce: Callable[[], None]) -> None:
        """Calls `announce` at exit, once the steps that are still running are done."""
        has_crashed = hasattr(sys, "last_value")
        deadline = time.monotonic() + (0 if has_crashed else _EXIT_SECONDS)
        while (left := _unfinished()) and time.monotonic() < deadline:
            time.sleep(0.05)
        with self._lock:  # JAX is about to drop its back end, and asking would start a new one.
            self._finished = True
        if not left:
            announce()


def _unfinished() -> set[int]:
    """Returns the ids of the global arrays that are still being computed."""
    found = set()
    for x in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It was donated meanwhile, or its step has failed.
            if not (x.is_fully_addressable or x.is_ready()):
                found.add(id(x))
    return found


@functools.cache
def _processes(mesh_info: MeshInfo) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in mesh_info.mesh.devices.flat}))


def _own_names(is_one_host: bool) -> list[str]:
    """Returns the addresses at which the others may reach this process.

    A job that is on loopback stays there.
    """
    coordinator = initialize.joined.get("coordinator_address", "").rpartition(":")[0].strip("[]")
    if env.is_loopback(coordinator):
        return [coordinator]
    if is_one_host and not coordinator:
        return ["127.0.0.1"]
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        names.insert(0, socket.gethostbyname(names[0]))
    if coordinator and initialize.joined.get("process_id") == 0:
        names.insert(0, coordinator)
    return [name for name in dict.fromkeys(names) if not env.is_loopback(name)] or names


def _start(f: Callable[..., None], *args: Any) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # JAX and the launcher report a process that is gone.
            f(*args)

    threading.Thread(target=run, name="zeropp-peers", daemon=True).start()


def _send(connection: socket.socket, value: Any) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(value).encode() + b"\n")


def _abort(message: str) -> NoReturn:
    """Ends this process with an error message, from any thread.

    An exception would not do: the main thread may be waiting in a collective, or about to save.
    """
    with contextlib.suppress(OSError):
        if not env.abort_listeners:
            os.write(2, f"zeropp_jax: error: {message}\n".encode())
        for listener in env.abort_listeners:
            listener(message)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
