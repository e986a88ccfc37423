"""Chooses the command, and turns bad input into one line."""

import signal
import sys
from collections.abc import Sequence

from zeropp_jax._cli.arguments import Parser
from zeropp_jax._cli.commands import check, estimate, export, hostfile, launch, ssh

_COMMANDS = dict(
    launch=launch, check=check, ssh=ssh, hostfile=hostfile, estimate=estimate, export=export
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="zeropp", description="Runs ZeRO++ jobs on many hosts.")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.name].run(args)
    except (OSError, ValueError) as error:
        line = " ".join(map(str.strip, str(error).splitlines()))
        print(f"zeropp {args.name}: error: {line}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
