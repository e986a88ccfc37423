"""Hostfiles, and the options that choose hosts and slots from one."""

import argparse
import os
import re
from pathlib import Path
from typing import NamedTuple

from zeropp_jax._cli.arguments import Parser, limit
from zeropp_jax._cli.files import read_lines

DEFAULT_HOSTFILE = Path("/job/hostfile")
MOST_SLOTS = 1024
_NAME = re.compile(r"([\w.+@\\-]+@)?\w[\w.:%+-]*|::[\w:]+")


class Host(NamedTuple):
    """A line of a hostfile: what SSH connects to, and the numbers of the devices to use there."""

    destination: str
    slots: tuple[int, ...]

    @property
    def name(self) -> str:
        """The destination without its user."""
        return self.destination.rpartition("@")[2]


def add_options(parser: Parser) -> None:
    """Adds the options that name a hostfile and choose hosts from it."""
    add = parser.add_argument
    lines = f"lines of NAME slots=COUNT (default: {DEFAULT_HOSTFILE}, if it exists)"
    add("-H", "--hostfile", type=_path, metavar="FILE", help=lines)
    add("-i", "--include", metavar="HOSTS", help="use only these: HOST[:SLOT,SLOT]@HOST...")
    others = "use all but these, written the same way"
    add("-e", "--exclude", type=lambda text: text or None, metavar="HOSTS", help=others)
    add("--num_nodes", type=limit, metavar="N", help="use the first N hosts")


def _path(text: str) -> Path:
    """Parses a hostfile's name. Scripts pass an empty one to say that there is none."""
    return Path(text or os.devnull).expanduser()


def listed(args: argparse.Namespace) -> list[Host] | None:
    """Returns the hostfile's hosts, or `None` if the job has no hostfile."""
    if args.hostfile == Path(os.devnull) or not (args.hostfile or DEFAULT_HOSTFILE.exists()):
        return None
    return read_hostfile(args.hostfile or DEFAULT_HOSTFILE)


def read_hostfile(path: Path) -> list[Host]:
    """Reads DeepSpeed's format: a line of `NAME slots=COUNT` for each host, in rank order."""
    hosts: list[Host] = []
    lines: dict[str, int] = {}
    for number, line in read_lines(path, "the hostfile"):
        try:
            host = _parse(line)
            if (earlier := lines.setdefault(host.name.lower(), number)) != number:
                raise ValueError(f"{host.name} is on line {earlier} already: list each host once")
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        hosts.append(host)
    if not hosts:
        raise ValueError(f"the hostfile {path} lists no host: add lines of NAME slots=COUNT")
    return hosts


def _parse(line: str) -> Host:
    """Parses one line of a hostfile."""
    destination, *words = line.partition("#")[0].split()
    check_destination(destination)
    count = re.fullmatch(r"slots=([0-9]{1,9})", words[0]) if words else None
    if not count or any(word.startswith("slots=") for word in words[1:]):
        raise ValueError(f"{line[:80]!r} is not of the form NAME slots=COUNT")
    if not 1 <= int(count[1]) <= MOST_SLOTS:
        raise ValueError(f"{count[0]} is not a count of devices from 1 to {MOST_SLOTS}")
    return Host(destination, tuple(range(int(count[1]))))


def check_destination(destination: str) -> None:
    """Raises unless `destination` is safe to give to `ssh` as a host."""
    if destination.startswith("-") or "@-" in destination:
        raise ValueError(f"the host name {destination!r} starts with '-', like an option to ssh")
    if not _NAME.fullmatch(destination):
        raise ValueError(f"{destination[:80]!r} is no host name, SSH alias, address or user@host")


def choose(hosts: list[Host], args: argparse.Namespace, num_gpus: int | None = None) -> list[Host]:
    """Returns the hosts and slots that the options select, in the hostfile's order."""
    options = {"--include": args.include, "--exclude": args.exclude}
    options |= {"--num_nodes": args.num_nodes, "--num_gpus": num_gpus}
    given = [option for option, value in options.items() if value is not None]
    if given and given[0] in ("--include", "--exclude"):
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} exclude each other: give one of them")
        return _filtered(hosts, given[0], options[given[0]])
    if args.num_nodes and args.num_nodes > len(hosts):
        raise ValueError(f"--num_nodes {args.num_nodes} is more than the {len(hosts)} on offer")
    hosts = hosts[: args.num_nodes]
    for host in hosts:
        if num_gpus and num_gpus > len(host.slots):
            raise ValueError(f"--num_gpus {num_gpus} is out of range: {_slots_of(host)}")
    return [Host(host.destination, host.slots[:num_gpus]) for host in hosts]


def _filtered(hosts: list[Host], option: str, text: str) -> list[Host]:
    """Applies `--include` or `--exclude`."""
    try:
        named = _parse_filter(hosts, text)
    except ValueError as error:
        raise ValueError(f"{option} {text!r}: {error}") from None
    if option == "--exclude":
        named = {host: set(host.slots) - named.get(host, set()) for host in hosts}
    if not any(named.values()):
        raise ValueError(f"{option} {text!r} leaves no device to run on")
    return [Host(x.destination, tuple(sorted(named[x]))) for x in hosts if named.get(x)]


def _parse_filter(hosts: list[Host], text: str) -> dict[Host, set[int]]:
    """Returns the slots of each host that `HOST[:SLOT,SLOT]@HOST...` names."""
    by_name = {host.name.lower(): host for host in hosts}
    # `@` separates hosts, but also sets off a user, who is not needed to tell hosts apart.
    users = {host.destination.rpartition("@")[0].lower() for host in hosts} - {"", *by_name}
    named: dict[Host, set[int]] = {}
    for entry in (entry.strip() for entry in text.lower().split("@")):
        if entry in users:
            continue
        whole = entry in by_name or ":" not in entry  # An IPv6 address has colons of its own.
        name, numbers = (entry, None) if whole else entry.rsplit(":", 1)
        if (host := by_name.get(name)) is None:
            known = ", ".join(host.name for host in hosts[:8]) + (", ..." if hosts[8:] else "")
            raise ValueError(f"unknown host {name!r}: the hosts are {known}, separated by @")
        if host in named:
            raise ValueError(f"{host.name} is named twice: list its slots together, as in HOST:0,1")
        named[host] = set(host.slots) if numbers is None else _parse_slots(host, numbers)
    if not named:
        raise ValueError("it names no host")
    return named


def _parse_slots(host: Host, text: str) -> set[int]:
    slots: set[int] = set()
    for word in text.split(","):
        if not word.strip().isdecimal():
            raise ValueError(f"{word!r} is no slot: use numbers, as in {host.name}:0,1")
        if int(word) not in host.slots:
            raise ValueError(f"slot {int(word)} is out of range: {_slots_of(host)}")
        if int(word) in slots:
            raise ValueError(f"slot {int(word)} of {host.name} is named twice")
        slots.add(int(word))
    return slots


def _slots_of(host: Host) -> str:
    noun = "slot" if len(host.slots) == 1 else "slots"
    return f"{host.name} has {len(host.slots)} {noun}, numbered from 0"


def check_even(hosts: list[Host]) -> None:
    """Raises unless all hosts have the same number of slots, as a mesh needs."""
    for host in hosts:
        if len(host.slots) != len(hosts[0].slots):
            raise ValueError(
                f"the slot counts are uneven: {hosts[0].name} has {len(hosts[0].slots)} and "
                f"{host.name} has {len(host.slots)}, but a mesh needs the same number on each "
                "host: use --num_gpus, --include or --exclude"
            )
