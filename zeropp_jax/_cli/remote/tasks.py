"""The options that say where a job runs, and the task that they make for each host."""

import argparse
import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from zeropp_jax._cli.arguments import Parser, port, whole_number
from zeropp_jax._cli.remote import environment, hosts, openssh
from zeropp_jax._cli.remote.group import Task
from zeropp_jax._cli.remote.hosts import Host
from zeropp_jax._distributed import env

_LOOPBACK = "127.0.0.1"
_HOST_OPTIONS = "hostfile include exclude num_nodes num_gpus master_addr no_ssh ssh_port ssh_args"


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    hosts.add_options(parser)
    add(
        "--num_gpus",
        "--num_accelerators",
        type=whole_number(1),
        metavar="N",
        help="use the first N slots of each host",
    )
    add(
        "--master_addr",
        type=_address,
        metavar="ADDRESS",
        help="at which the others reach the first host",
    )
    add("--master_port", type=port, metavar="PORT", help=f"default: {env.DEFAULT_PORT}")
    add("--no_ssh", action="store_true", help="start only this host's process; needs --node_rank")
    add("--node_rank", type=whole_number(0), metavar="RANK", help="this host's number, from 0")
    add(
        "--simulate",
        type=_mesh_shape,
        metavar="NxL",
        help="run N processes here, each with L CPU devices",
    )
    add("--env_file", type=Path, metavar="FILE", help="lines of NAME=value to set on each host")
    openssh.add_options(parser)


def make(args: argparse.Namespace, script: list[str], *, module: bool) -> list[Task]:
    """`script` is a Python file or a module, and its arguments."""
    args = argparse.Namespace(**vars(args), target=["-m" if module else "--", *script])
    if args.no_ssh != (args.node_rank is not None):
        raise ValueError("--no_ssh and --node_rank go together: give both, or neither")
    args.variables = environment.from_files(args.env_file)
    if args.simulate:
        return _simulated(args)
    if args.no_ssh:
        return [_own_part(args)]
    if (listed := hosts.listed(args)) is None:
        return [_alone(args, _this_machine(args))]
    if [host.destination for host in listed] == ["localhost"] and not args.ssh_port:
        return [_alone(args, _chosen(listed, args)[0])]
    return _over_ssh(args, _chosen(listed, args))


def _alone(args: argparse.Namespace, host: Host) -> Task:
    return _task(args, host, _ranks(args, 0, 1, args.master_addr or _LOOPBACK))


def _simulated(args: argparse.Namespace) -> list[Task]:
    for option in _HOST_OPTIONS.split():
        if getattr(args, option):
            raise ValueError(f"--simulate makes its own nodes, on this machine: drop --{option}")
    nodes, local_size = args.simulate
    if args.master_port is None:
        with socket.create_server((_LOOPBACK, 0)) as free:
            args.master_port = free.getsockname()[1]
    cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(local_size)}
    return [
        _task(args, Host(f"node{rank}", ()), _ranks(args, rank, nodes, _LOOPBACK) | cpus)
        for rank in range(nodes)
    ]


def _own_part(args: argparse.Namespace) -> Task:
    if listed := hosts.listed(args):
        chosen = _chosen(listed, args)
    elif args.num_nodes and args.master_addr:
        own = _this_machine(argparse.Namespace(**vars(args) | {"num_nodes": None}))
        chosen = [Host(f"node{rank}", own.slots) for rank in range(args.num_nodes)]
    else:
        raise ValueError("--no_ssh needs a --hostfile, or else --num_nodes and --master_addr")
    if args.node_rank >= len(chosen):
        raise ValueError(
            f"--node_rank {args.node_rank} is out of range: the last rank is {len(chosen) - 1}"
        )
    master = args.master_addr or _reachable([host.name for host in chosen])
    variables = _ranks(args, args.node_rank, len(chosen), master)
    return _task(args, chosen[args.node_rank], variables | {env.HEARTBEAT: str(args.timeout)})


def _over_ssh(args: argparse.Namespace, chosen: list[Host]) -> list[Task]:
    master = args.master_addr or _reachable(openssh.address_of(host, args) for host in chosen)
    return [
        _task(args, host, _ranks(args, rank, len(chosen), master), remote=True)
        for rank, host in enumerate(chosen)
    ]


def _reachable(addresses: Iterable[str]) -> str:
    """The first host's address, unless the others would take it for their own."""
    first = next(others := iter(addresses))
    if env.is_loopback(first) and not all(map(env.is_loopback, others)):
        raise ValueError(
            f"the other hosts cannot reach the first one as {first}: give its address on their "
            "network with --master_addr"
        )
    return first


def _chosen(listed: list[Host], args: argparse.Namespace) -> list[Host]:
    chosen = hosts.choose(listed, args, args.num_gpus)
    hosts.check_even(chosen)
    return chosen


def _this_machine(args: argparse.Namespace) -> Host:
    """It has no slots unless options choose some, so that JAX takes the devices that it finds."""
    if (args.num_nodes or 1) > 1:
        raise ValueError(f"--num_nodes {args.num_nodes} needs a --hostfile")
    if (args.include, args.exclude, args.num_gpus) == (None, None, None):
        return Host("localhost", ())
    if not (gpus := _count_gpus(args.variables)):
        raise ValueError(
            "there is no hostfile, and no GPU here to choose from: name a --hostfile, or get CPU "
            "devices with --simulate"
        )
    return _chosen([Host("localhost", tuple(range(gpus)))], args)[0]


def _count_gpus(variables: dict[str, str]) -> int:
    if (visible := (os.environ | variables).get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(env.listed_gpus(visible))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    return len(re.findall(r"^GPU \d+:", listing, re.M))


def _ranks(args: argparse.Namespace, rank: int, size: int, master: str) -> dict[str, str]:
    return {
        "MASTER_ADDR": master,
        "MASTER_PORT": str(args.master_port or env.DEFAULT_PORT),
        "WORLD_SIZE": str(size),
        "RANK": str(rank),
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
    }


def _task(args: argparse.Namespace, host: Host, own: dict[str, str], remote: bool = False) -> Task:
    own = own | {env.SLOTS: ",".join(map(str, host.slots))}
    variables = environment.forwarded() | args.variables | own
    # Without a network in between, a launcher that has gone cannot go unnoticed.
    silence = str(args.timeout) if remote else "inf"
    supervisor = [sys.executable, "-P", "-m", "zeropp_jax._cli.agent.supervisor", silence]
    commands = [
        ["cd", _working_folder()],
        ["export", *(f"{name}={value}" for name, value in variables.items())],
        ["exec", *supervisor, *args.target],
    ]
    shell = openssh.shell_on(host, args) if remote else openssh.LOCAL_SHELL
    return Task(host.name, shell, " && ".join(map(shlex.join, commands)) + " || exit")


def _working_folder() -> str:
    """As the shell names it: where a symbolic link leads may differ from host to host."""
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == os.getcwd() else os.getcwd()


def _address(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*|\[?[\w.]*:[\w.]*:[\w.:%]*\]?", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no host name or address: a port goes in --master_port"
        )
    return text


def _mesh_shape(text: str) -> tuple[int, int]:
    shape = re.fullmatch(r"([1-9][0-9]?)[xX]([1-9][0-9]?)", text)
    if not shape:
        raise argparse.ArgumentTypeError(f"{text!r} is not nodes x devices from 1 to 99, as in 2x4")
    return int(shape[1]), int(shape[2])
