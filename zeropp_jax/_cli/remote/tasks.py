"""Turns the options that say where a job runs into a task for each host."""

import argparse
import os
import re
import shlex
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from zeropp_jax._cli.arguments import Parser, limit, port, whole_number
from zeropp_jax._cli.remote import deepspeed_options, environment, hosts, openssh
from zeropp_jax._cli.remote.environment import Environment
from zeropp_jax._cli.remote.group import Task
from zeropp_jax._cli.remote.hosts import Host
from zeropp_jax._distributed import env

_LOOPBACK = "127.0.0.1"
_HOST_OPTIONS = "hostfile include exclude num_nodes num_gpus master_addr no_ssh ssh_port ssh_args"


def add_options(parser: Parser) -> None:
    """Adds the options that `launch` and `check` share."""
    add = parser.add_argument
    hosts.add_options(parser)
    num_gpus = "--num_gpus", "--num_accelerators"
    add(*num_gpus, type=limit, metavar="N", help="use the first N slots of each host")
    add("--master_addr", type=_address, metavar="ADDRESS", help="where all reach the first host")
    add("--master_port", type=port, metavar="PORT", help=f"default: {env.DEFAULT_PORT}")
    add("--no_ssh", action="store_true", help="start only this host's process; needs --node_rank")
    add("--node_rank", type=whole_number(0), metavar="RANK", help="this host's number, from 0")
    add("--simulate", type=_mesh_shape, metavar="NxL", help="run N processes of L CPU devices here")
    add("--env_file", type=Path, metavar="FILE", help="lines of NAME=value to set on each host")
    openssh.add_options(parser)
    deepspeed_options.add_options(parser)


def make(
    args: argparse.Namespace, script: list[str], mode: str, more: Mapping[str, str] | None = None
) -> list[Task]:
    """Returns a task for each host that this launcher starts, in rank order.

    Args:
      args: The options that `add_options` defines.
      script: What to run, and its arguments.
      mode: What kind of thing that is: `SCRIPT`, `MODULE` or `PROGRAM` of the protocol.
      more: Further variables for each host.
    """
    if args.no_ssh != (args.node_rank is not None):
        raise ValueError("--no_ssh and --node_rank go together: give both, or neither")
    users = environment.collect(args.env_file)
    chosen, is_remote = _hosts(args, users)
    if args.no_ssh and args.node_rank >= len(chosen):
        raise ValueError(
            f"--node_rank {args.node_rank} is out of range: the last rank is {len(chosen) - 1}"
        )
    variables = _coordinator(args, chosen, is_remote) | dict(more or {})
    variables |= {"WORLD_SIZE": str(len(chosen)), "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    if args.simulate:
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(args.simulate[1])}
    if args.no_ssh:
        variables[env.HEARTBEAT] = str(args.timeout)
    if args.bind_cores_to_rank and args.bind_core_list:
        variables[env.CORES] = args.bind_core_list
    # Without a network in between, a launcher that has gone cannot go unnoticed.
    silence = str(args.timeout) if is_remote else "inf"
    supervisor = [sys.executable, "-P", "-m", "zeropp_jax._cli.agent.supervisor", silence]

    def task(rank: int, host: Host) -> Task:
        own = variables | {"RANK": str(rank), env.SLOTS: ",".join(map(str, host.slots))}
        start = ["exec", *supervisor, mode, *script]
        commands = shlex.join(["cd", _working_folder()]), *users.commands(own), shlex.join(start)
        shell = openssh.shell_on(host, args) if is_remote else openssh.LOCAL_SHELL
        logs = args.enable_each_rank_log
        log = logs / f"rank{rank}.log" if logs else None
        return Task(host.name, shell, " && ".join(commands) + " || exit", log=log)

    return [task(rank, host) for rank, host in enumerate(chosen) if args.node_rank in (None, rank)]


def _hosts(args: argparse.Namespace, variables: Environment) -> tuple[list[Host], bool]:
    """Returns all of the job's hosts, and whether this launcher reaches them over SSH."""
    if args.simulate:
        if given := [option for option in _HOST_OPTIONS.split() if getattr(args, option)]:
            raise ValueError(f"--simulate makes its own nodes, on this machine: drop --{given[0]}")
        return [Host(f"node{rank}", ()) for rank in range(args.simulate[0])], False
    if listed := hosts.listed(args):
        is_here = [host.destination for host in listed] == ["localhost"] and not args.ssh_port
        return _chosen(listed, args), not (is_here or args.no_ssh)
    if not args.no_ssh:
        return [_this_machine(args, variables)], False
    if not (args.num_nodes and args.master_addr):
        raise ValueError("--no_ssh needs a --hostfile, or else --num_nodes and --master_addr")
    own = _this_machine(argparse.Namespace(**vars(args) | {"num_nodes": None}), variables)
    return [Host(f"node{rank}", own.slots) for rank in range(args.num_nodes)], False


def _coordinator(args: argparse.Namespace, chosen: list[Host], is_remote: bool) -> dict[str, str]:
    """Returns the variables that say where the first host's process listens for the others."""
    address, number = args.master_addr, args.master_port
    if not address and (is_remote or args.no_ssh):
        addresses = (openssh.address_of(x, args) if is_remote else x.name for x in chosen)
        address = next(addresses)
        if env.is_loopback(address) and not all(map(env.is_loopback, addresses)):
            raise ValueError(
                f"the other hosts cannot reach the first one as {address}: give its address on "
                "their network with --master_addr"
            )
    if args.simulate and not number:
        with socket.create_server((_LOOPBACK, 0)) as free:
            number = free.getsockname()[1]
    return {"MASTER_ADDR": address or _LOOPBACK, "MASTER_PORT": str(number or env.DEFAULT_PORT)}


def _chosen(listed: list[Host], args: argparse.Namespace) -> list[Host]:
    chosen = hosts.choose(listed, args, args.num_gpus)
    hosts.check_even(chosen)
    return chosen


def _this_machine(args: argparse.Namespace, variables: Environment) -> Host:
    """Returns this host. Unless options choose slots it has none, and JAX takes every device."""
    if (args.num_nodes or 1) > 1:
        raise ValueError(f"--num_nodes {args.num_nodes} needs a --hostfile")
    if (args.include, args.exclude, args.num_gpus) == (None, None, None):
        return Host("localhost", ())
    visible = variables.here("CUDA_VISIBLE_DEVICES")
    if not (gpus := len(env.gpu_drivers() if visible is None else env.listed_gpus(visible))):
        raise ValueError(
            "there is no hostfile, and no GPU here to choose from: name a --hostfile, or get CPU "
            "devices with --simulate"
        )
    return _chosen([Host("localhost", tuple(range(gpus)))], args)[0]


def _working_folder() -> str:
    """Returns the working folder with its symbolic links, whose targets may differ by host."""
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == os.getcwd() else os.getcwd()


def _address(text: str) -> str:
    if text and not re.fullmatch(r"\w[\w.-]*|\[?[\w.]*:[\w.]*:[\w.:%]*\]?", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no host name or address: a port goes in --master_port"
        )
    return text


def _mesh_shape(text: str) -> tuple[int, int]:
    if not (shape := re.fullmatch(r"([1-9][0-9]?)[xX]([1-9][0-9]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not nodes x devices from 1 to 99, as in 2x4")
    return int(shape[1]), int(shape[2])
