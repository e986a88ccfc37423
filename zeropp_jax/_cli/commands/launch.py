"""Run a script on this node, on the hosts of a hostfile, or on simulated nodes."""

import argparse
import sys

from zeropp_jax._cli.arguments import Parser, rest
from zeropp_jax._cli.remote import group, job, tasks


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] script.py [arguments ...]"
    add = parser.add_argument
    tasks.add_options(parser)
    add("--module", action="store_true", help="run a module, as python -m does")
    parser.add_seconds("--grace", 25, "to save and end after SIGTERM", least=0)
    add("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def run(args: argparse.Namespace) -> int:
    made = tasks.make(args, rest(args.script, "script"), module=args.module)
    if args.dry_run:
        return group.show(made)
    if abort := job.run(made, args.grace):
        print(f"zeropp launch: {abort.message}", file=sys.stderr)
        return abort.status
    return 0
