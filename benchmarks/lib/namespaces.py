"""Hosts on one machine: network namespaces, joined through a switch by rate-limited veth pairs.

The namespaces have no names, and the machine's own network is never touched. Each is held open by a
process that ends when a pipe from this one closes, so even SIGKILL leaves nothing behind.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Self

_PACKAGES = {
    "ip": "iproute2",
    "tc": "iproute2",
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "hostname": "hostname",
}
_PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


def missing() -> str | None:
    """Returns what this machine lacks for network namespaces, or `None`."""
    for program, package in _PACKAGES.items():
        if not shutil.which(program, path=_PATH):
            return f"network namespaces need Linux and {program}: install {package}"
    try:
        with Network(1) as network:
            network.limit(100)
    except OSError as error:
        return (
            "network namespaces need CAP_SYS_ADMIN and CAP_NET_ADMIN, and a kernel with veth, "
            f"bridge and tbf: run this under `unshare --map-root-user`, or as root ({error})"
        )
    return None


class Network:
    """Hosts that each have one interface, `eth0`, and their address as their host name.

    Gloo listens on whatever the host name resolves to.
    """

    def __init__(self, hosts: int) -> None:
        self.addresses = [f"10.77.0.{host + 1}" for host in range(hosts)]
        with contextlib.ExitStack() as stack:
            self._switch, *self._hosts = [_hold(stack) for _ in range(hosts + 1)]
            _run(self._switch, "ip link add switch up type bridge")
            for i, (pid, address) in enumerate(zip(self._hosts, self.addresses, strict=True)):
                _run(self._switch, f"ip link add port{i} type veth peer name eth0 netns {pid}")
                _run(self._switch, f"ip link set port{i} master switch up")
                _run(pid, f"ip address add {address}/24 dev eth0")
                _run(pid, "ip link set eth0 up")
                _run(pid, "ip link set lo up")
                _run(pid, f"hostname {address}")
            self._holders = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._holders.close()

    def on(self, host: int) -> list[str]:
        """Returns the words to put before a command so that it runs on a host."""
        return _enter(self._hosts[host])

    def limit(self, megabits: float | None) -> None:
        """Limits what each host sends, and what it receives, a second. `None` lifts the limits."""
        queue = "pfifo limit 10000"
        if megabits is not None:
            # The bucket takes one 64 kB segment, or 1 ms of traffic. The queue drops nothing.
            burst = max(70_000, int(megabits * 125))
            queue = f"tbf rate {megabits}mbit burst {burst} limit 64mb"
        for i, pid in enumerate(self._hosts):
            _run(pid, f"tc qdisc replace dev eth0 root {queue}")
            _run(self._switch, f"tc qdisc replace dev port{i} root {queue}")

    def unplug(self, host: int) -> None:
        """Makes the switch drop whatever a host sends or is sent."""
        _run(self._switch, f"ip link set port{host} nomaster")

    def received(self, host: int) -> int:
        """Returns the bytes that have entered a host, with headers, by the kernel's counter."""
        counters = Path(f"/proc/{self._hosts[host]}/net/dev").read_text()
        return int(counters.split("eth0:")[1].split()[0])


def _hold(stack: contextlib.ExitStack) -> int:
    """Starts a process in new namespaces that lasts as long as the stack, and returns its id."""
    holder = stack.enter_context(
        subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    )
    assert holder.stdout is not None
    if (line := holder.stdout.readline()) != "\n":
        raise OSError(line.strip())
    return holder.pid


def _enter(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--net", "--uts", "--"]


def _run(pid: int, command: str) -> None:
    done = subprocess.run(
        [*_enter(pid), *command.split()], capture_output=True, text=True, env={"PATH": _PATH}
    )
    if done.returncode:
        raise OSError(f"{command}: {done.stderr.strip()}")
