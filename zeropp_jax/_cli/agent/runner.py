"""Runs the user's script in this process, as `python` would, and reports a failure at once.

A JAX process that fails does not exit: it waits five minutes for its peers to shut down with it,
while they wait for it in a collective.

Usage: python -P -m zeropp_jax._cli.agent.runner SOCKET (-- SCRIPT | -m MODULE | -x PROGRAM) ...
"""

import contextlib
import importlib.machinery
import importlib.util
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from typing import Any

from zeropp_jax._cli.agent.protocol import MARK, MODULE, PROGRAM, REPORT, Failure
from zeropp_jax._distributed import env


def main() -> None:
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    supervisor.set_inheritable(False)
    threading.Thread(target=_end_with, args=(supervisor,), daemon=True).start()
    mode, sys.argv, pid = sys.argv[2], sys.argv[3:], os.getpid()

    def fail(failure: Failure, report: str) -> None:
        if os.getpid() != pid:  # A fork of the script.
            print(report, end="", file=sys.stderr)
            return
        lines = report.encode(errors="backslashreplace").splitlines()
        with contextlib.suppress(OSError), open(2, "wb", 0, closefd=False) as stderr:
            stderr.writelines(MARK + REPORT + line + b"\n" for line in lines)
        supervisor.sendall(failure.encode())

    env.abort_listeners.append(lambda cause: fail(Failure(1, cause), _if_long(cause)))
    if failed := _run_program() if mode == PROGRAM else _run(mode == MODULE):
        fail(failed[0]._replace(raised=mode != PROGRAM), failed[1])
        sys.exit(failed[0].status)


def _if_long(cause: str) -> str:
    """Returns a report for a cause that the launcher's one line cannot hold."""
    return "" if Failure(1, cause).is_short else f"{cause}\n"


def _run_program() -> tuple[Failure, str] | None:
    """Runs the program in `sys.argv`, and passes signals on to it."""
    try:
        program = subprocess.Popen(sys.argv)
    except OSError as error:
        return Failure(2, f"cannot run {sys.argv[0]} in {os.getcwd()}: {error.strerror}"), ""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: program.send_signal(number))
    return (Failure.of(program.returncode), "") if program.wait() else None


def _run(as_module: bool) -> tuple[Failure, str] | None:
    """Runs the script or module in `sys.argv` as `__main__`, and returns any failure's report."""
    target = sys.argv[0]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(target)))
    try:
        spec: Any = _find_module(target) if as_module else _find_script(target)
        if spec is None:
            kind = "module" if as_module else "script"
            return Failure(2, f"there is no {kind} {target} in {os.getcwd()}"), ""
        # Unlike under runpy, the script stays `__main__` to the end, so that its classes pickle.
        sys.modules["__main__"] = script = importlib.util.module_from_spec(spec)
        script.__name__ = "__main__"
        if as_module:
            sys.argv[0], code = spec.origin, spec.loader.get_code(spec.name)
        else:  # Python caches no bytecode for a script.
            script.__spec__ = script.__package__ = None
            code = compile(spec.loader.get_data(spec.origin), spec.origin, "exec")
        exec(code, vars(script))
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            status = (exit.code or 0) % 256
            return (Failure(status, ""), "") if status else None
        return Failure(1, str(exit.code)), _if_long(str(exit.code))
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        with contextlib.redirect_stderr(io.StringIO()) as report:
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        summary = traceback.format_exception_only(error)
        cause = next(line for line in summary if not line.startswith(" "))
        return Failure(status, cause), report.getvalue()
    return None


def _find_module(name: str) -> importlib.machinery.ModuleSpec | None:
    spec = importlib.util.find_spec(name)
    is_package = spec and spec.submodule_search_locations is not None
    return importlib.util.find_spec(f"{name}.__main__") if is_package else spec


def _find_script(path: str) -> importlib.machinery.ModuleSpec | None:
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    return importlib.util.spec_from_loader("__main__", loader) if os.path.isfile(path) else None


def _end_with(supervisor: socket.socket) -> None:
    """Kills the script's process group if the supervisor dies, since nothing else would."""
    with contextlib.suppress(OSError):
        supervisor.recv(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
