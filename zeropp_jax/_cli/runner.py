"""Runs the user's script in this process, as `python` would, and reports a failure at once.

A JAX process that fails does not exit: it waits five minutes for its peers to shut down with it,
while they wait for it in a collective.

Usage: python -m zeropp_jax._cli.runner SOCKET (-m MODULE | -- SCRIPT) ARGUMENTS...
"""

import contextlib
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

from zeropp_jax._cli.protocol import Failure


def main() -> None:
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    supervisor.set_inheritable(False)
    threading.Thread(target=_end_with, args=(supervisor,), daemon=True).start()
    as_module, sys.argv = sys.argv[2] == "-m", sys.argv[3:]
    pid = os.getpid()
    if failure := _run(as_module):
        if os.getpid() == pid:  # Not in a fork of the script.
            supervisor.sendall(failure.encode())
        sys.exit(failure.status)


def _run(as_module: bool) -> Failure | None:
    target = sys.argv[0]
    try:
        if as_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        elif not os.path.exists(target):
            return Failure(2, f"there is no script {target} in {os.getcwd()}")
        else:
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            status = (exit.code or 0) % 256
            return Failure(status, "") if status else None
        print(exit.code, file=sys.stderr)
        return Failure(1, str(exit.code))
    except BaseException as error:
        frames = error.__traceback__
        ours = id(globals()), id(vars(runpy))
        while frames and id(frames.tb_frame.f_globals) in ours:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        summary = traceback.format_exception_only(error)
        return Failure(status, next(line for line in summary if not line.startswith(" ")))
    return None


def _end_with(supervisor: socket.socket) -> None:
    """If the supervisor is killed, nobody else would stop the script."""
    with contextlib.suppress(OSError):
        supervisor.recv(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
