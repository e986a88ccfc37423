"""The entry point of `zeropp`."""

import signal
import sys
from collections.abc import Sequence

from zeropp_jax._cli.arguments import Parser
from zeropp_jax._cli.commands import check, estimate, export, hostfile, launch, ssh


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gets one line and the status 2."""
    parser = Parser(prog="zeropp", description="Runs ZeRO++ jobs on many hosts.")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for module in (launch, check, ssh, hostfile, estimate, export):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (OSError, ValueError) as error:
        line = " ".join(map(str.strip, str(error).splitlines()))
        print(f"zeropp {args.name}: error: {line}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
