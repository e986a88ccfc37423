"""Run a script on this node, on the hosts of a hostfile, or on simulated nodes."""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator

from zeropp_jax._cli.agent.protocol import MODULE, PROGRAM, SCRIPT
from zeropp_jax._cli.arguments import Parser, rest, whole_number
from zeropp_jax._cli.remote import group, job, output, tasks
from zeropp_jax._distributed import env

_LONGEST_PAUSE_SECONDS = 60
_ENDINGS = signal.SIGINT, signal.SIGTERM


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] script.py [arguments ...]"
    add = parser.add_argument
    tasks.add_options(parser)
    add("--module", action="store_true", help="run a module, as python -m does")
    add("--no_python", action="store_true", help="run a program, such as a shell script")
    again = "start a failed job again, up to K times (default: 0)"
    add("--max_restarts", type=whole_number(0), default=0, metavar="K", help=again)
    parser.add_seconds("--grace", 25, "to save and end after SIGTERM", least=0)
    add("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def run(args: argparse.Namespace) -> int:
    script, name = rest(args.script, "script"), os.urandom(8).hex()
    if args.module and args.no_python:
        raise ValueError("--module and --no_python exclude each other: give one of them")
    if args.max_restarts and args.no_ssh:
        raise ValueError(
            "--max_restarts needs one launcher that sees all hosts: drop --no_ssh, or let what "
            "starts the launchers start all of them again"
        )
    mode = MODULE if args.module else PROGRAM if args.no_python else SCRIPT
    with _exit_on_signals():
        for restarts in itertools.count():
            made = tasks.make(args, script, mode, {env.RESTART_COUNT: str(restarts), env.JOB: name})
            if args.dry_run:
                return group.show(made)
            if not (abort := job.run(made, args.grace)):
                break
            _say(abort.message)
            if restarts == args.max_restarts or not _is_failure(abort):
                return abort.status
            pause = min(2**restarts, _LONGEST_PAUSE_SECONDS)
            _say(f"restart {restarts + 1} of {args.max_restarts} in {pause} s")
            time.sleep(pause)
    return 0


def _is_failure(abort: job.Abort) -> bool:
    """Returns whether a host failed, and nobody has asked the launcher or that host to stop."""
    was_asked = abort.signalled or abort.status - 128 in _ENDINGS
    return isinstance(abort.cause, group.RemoteProcess) and not was_asked


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Handles SIGINT and SIGTERM between two attempts, when there is no process to stop."""

    def stop(number: int, _: object) -> None:
        abort = job.Abort.of(signal.Signals(number))
        _say(abort.message)
        sys.exit(abort.status)

    with contextlib.ExitStack() as stack:
        for number in _ENDINGS:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # A signal's handler could not interrupt a `print`.
        os.write(output.STDERR, f"zeropp launch: {line}\n".encode(errors="replace"))
