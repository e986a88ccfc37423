"""Reaches a shell on another host through the system's OpenSSH."""

import argparse
import shlex
import shutil
import subprocess

from zeropp_jax._cli.arguments import Parser, port
from zeropp_jax._cli.remote.hosts import Host

# The script comes on standard input. It thus meets no login shell's quoting, and no secret in it
# shows in `ps`.
LOCAL_SHELL = ["sh"]


def add_options(parser: Parser) -> None:
    """Adds the options that say how to connect."""
    add = parser.add_argument
    add("--ssh_port", type=port, metavar="PORT", help="default: that of your SSH configuration")
    add("--ssh_args", default="", metavar="ARGS", help="more for ssh, as in --ssh_args='-i KEY'")
    parser.add_seconds("--timeout", 15, "give a host up after this much silence")
    add("--dry_run", action="store_true", help="print each host's command, and contact nobody")


def shell_on(host: Host, args: argparse.Namespace) -> list[str]:
    """Returns the command for a shell on `host` that reads its script from standard input."""
    return [*_ssh(args), "--", host.destination, "exec", *LOCAL_SHELL]


def address_of(host: Host, args: argparse.Namespace) -> str:
    """Returns the address that the SSH configuration gives an alias, without connecting."""
    command = [*_ssh(args), "-G", "--", host.destination]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        complaint = done.stderr.strip().partition("\n")[0]
        raise ValueError(f"ssh refuses its options for {host.name}: {complaint}")
    settings = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    return settings.get("hostname", host.name)


def _ssh(args: argparse.Namespace) -> list[str]:
    """Returns `ssh` and its options, which make it fail instead of prompting or hanging."""
    if not shutil.which("ssh"):
        raise ValueError("there is no ssh on PATH: install OpenSSH's client")
    try:
        own = shlex.split(args.ssh_args)
    except ValueError as error:
        raise ValueError(f"--ssh_args {args.ssh_args!r} cannot be split: {error}") from None
    interval = -(-args.timeout // 5)
    settings = {
        "BatchMode": "yes",  # A prompt for a password would hang the job.
        "ConnectTimeout": args.timeout,
        "ServerAliveInterval": interval,
        "ServerAliveCountMax": max(1, args.timeout // interval - 1),
    }
    # For each setting, ssh takes the first value that it meets.
    ours = [f"-o{name}={value}" for name, value in settings.items()]
    return ["ssh", *own, *(["-p", str(args.ssh_port)] if args.ssh_port else []), "-T", *ours]
