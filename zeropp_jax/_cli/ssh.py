"""Run a command on all hosts at once, and show each one's output and status."""

import argparse
import shlex
import sys

from zeropp_jax._cli import hosts, transport
from zeropp_jax._cli.arguments import Parser, rest
from zeropp_jax._cli.fleet import Fleet, Member, Task

# It needs nothing but sh on the host. When the connection closes early, the watcher ends the
# session's process group, which sshd made for this command alone.
_SCRIPT = (
    "{{ exec 3<&0 </dev/null; (while read -r _; do :; done; kill 0) <&3 >/dev/null 2>&1 & "
    '"${{SHELL:-sh}}" -c {command} 3<&-; status=$?; kill $!; exit $status; }}'
)


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] COMMAND [arguments ...]"
    hosts.add_options(parser)
    transport.add_options(parser)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="one word is a line for the host's shell; several are a program and its arguments",
    )


def run(args: argparse.Namespace) -> int:
    words = rest(args.command, "command")
    if (listed := hosts.listed(args)) is None:
        raise ValueError(f"there is no {hosts.DEFAULT_HOSTFILE}: name a --hostfile")
    script = _SCRIPT.format(command=shlex.quote(words[0] if len(words) == 1 else shlex.join(words)))
    chosen = hosts.choose(listed, args)
    tasks = [Task(host.name, transport.shell_on(host, args), script) for host in chosen]
    if args.dry_run:
        for task in tasks:
            task.show()
        return 0
    with Fleet(tasks) as fleet:
        for event in fleet.events():
            if not isinstance(event, Member):
                return 128 + event
    for member in fleet.members:
        print(f"zeropp ssh: {member.label}: {member.failure or 'exit status 0'}", file=sys.stderr)
    return next((member.failure.status for member in fleet.members if member.failure), 0)
