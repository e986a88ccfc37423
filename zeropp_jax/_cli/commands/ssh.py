"""Run a command on all hosts at once, and show each one's output and status."""

import argparse
import shlex
import sys

from zeropp_jax._cli.agent.protocol import GRACE_SECONDS
from zeropp_jax._cli.arguments import Parser, rest
from zeropp_jax._cli.remote import hosts, openssh
from zeropp_jax._cli.remote.group import Fleet, Member, Task, describe

# It needs nothing but sh on the host. If the connection closes early, the watcher ends the session
# that sshd made for this command alone, which has this shell's id.
_WATCHER = (
    "while read -r _; do :; done; trap '' TERM; "
    f"for s in TERM KILL; do pkill -$s -s $$; kill -s $s -- -$$; sleep {GRACE_SECONDS}; done"
)


def _script(command: str) -> str:
    return (
        f"{{ exec 3<&0 </dev/null; ({_WATCHER}) <&3 >/dev/null 2>&1 & "
        f'"${{SHELL:-sh}}" -c {shlex.quote(command)} 3<&-; status=$?; kill $!; exit $status; }}'
    )


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] COMMAND [arguments ...]"
    hosts.add_options(parser)
    openssh.add_options(parser)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="one word is a line for the host's shell; several are a program and its arguments",
    )


def run(args: argparse.Namespace) -> int:
    words = rest(args.command, "command")
    if (listed := hosts.listed(args)) is None:
        raise ValueError(f"there is no {hosts.DEFAULT_HOSTFILE}: name a --hostfile")
    script = _script(words[0] if len(words) == 1 else shlex.join(words))
    chosen = hosts.choose(listed, args)
    tasks = [Task(host.name, openssh.shell_on(host, args), script) for host in chosen]
    if args.dry_run:
        for task in tasks:
            task.show()
        return 0
    with Fleet(tasks) as fleet:
        for event in fleet.events():
            if not isinstance(event, Member):
                status, message = describe(event)
                print(f"zeropp ssh: {message}", file=sys.stderr)
                return status
    for member in fleet.members:
        print(f"zeropp ssh: {member.label}: {member.failure or 'exit status 0'}", file=sys.stderr)
    return next((member.failure.status for member in fleet.members if member.failure), 0)
