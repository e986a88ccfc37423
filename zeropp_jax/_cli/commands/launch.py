"""Run a script on this node, on the hosts of a hostfile, or on simulated nodes."""

import argparse
import sys

from zeropp_jax._cli.arguments import Parser, rest, whole_number
from zeropp_jax._cli.remote import job, tasks


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] script.py [arguments ...]"
    add = parser.add_argument
    tasks.add_options(parser)
    add("--module", action="store_true", help="run a module, as python -m does")
    add(
        "--grace",
        type=whole_number(0),
        default=25,
        metavar="SECONDS",
        help="to save and end after SIGTERM (default: %(default)s)",
    )
    add("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def run(args: argparse.Namespace) -> int:
    made = tasks.make(args, rest(args.script, "script"), module=args.module)
    if args.dry_run:
        for task in made:
            task.show()
    elif trouble := job.run(made, args.grace):
        print(f"zeropp launch: {trouble.message}", file=sys.stderr)
        return trouble.status
    return 0
