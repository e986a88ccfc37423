"""Run a command on all hosts at once, and show each one's output and status."""

import argparse
import contextlib
import shlex
import sys

from zeropp_jax._cli.agent.protocol import GRACE_SECONDS
from zeropp_jax._cli.arguments import Parser, rest
from zeropp_jax._cli.remote import hosts, job, openssh
from zeropp_jax._cli.remote.group import ProcessGroup, RemoteProcess, Task, show

# It needs nothing but sh on the host. If the connection closes early, the watcher ends the session
# that sshd made for this command alone, which has this shell's id.
_WATCHER = (
    "while read -r _; do :; done; trap '' TERM; "
    f"for s in TERM KILL; do pkill -$s -s $$; kill -s $s -- -$$; sleep {GRACE_SECONDS}; done"
)


def _script(command: str) -> str:
    """Returns a shell script that runs `command`, and ends it if the connection closes."""
    return (
        f"{{ exec 3<&0 </dev/null; ({_WATCHER}) <&3 >/dev/null 2>&1 & "
        f'"${{SHELL:-sh}}" -c {shlex.quote(command)} 3<&-; status=$?; kill $!; exit $status; }}'
    )


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] COMMAND [arguments ...]"
    hosts.add_options(parser)
    openssh.add_options(parser)
    words = "one word is a line for the host's shell; several are a program and its arguments"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=words)


def run(args: argparse.Namespace) -> int:
    words = rest(args.command, "command")
    if (listed := hosts.listed(args)) is None:
        raise ValueError(f"there is no {hosts.DEFAULT_HOSTFILE}: name a --hostfile")
    script = _script(words[0] if len(words) == 1 else shlex.join(words))
    chosen = hosts.choose(listed, args)
    tasks = [Task(host.name, openssh.shell_on(host, args), script) for host in chosen]
    if args.dry_run:
        return show(tasks)
    with contextlib.closing(ProcessGroup(tasks)) as group:
        for event in group.events():
            if not isinstance(event, RemoteProcess):
                status, message, *_ = job.Abort.of(event)
                print(f"zeropp ssh: {message}", file=sys.stderr)
                return status
    for process in group.processes:
        print(f"zeropp ssh: {process.label}: {process.failure or 'exit status 0'}", file=sys.stderr)
    return next((process.failure.status for process in group.processes if process.failure), 0)
