"""Runs `zeropp` as a user does, and watches the processes that it starts."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from zeropp_jax._cli.main import main
from zeropp_jax._distributed import env

ZEROPP = [sys.executable, "-m", "zeropp_jax"]


def environment(home, **variables):
    """Nothing of the user's own launcher, env file or GPUs."""
    kept = ("PATH", "PYTHONPATH", "LANG", "LD_LIBRARY_PATH", "TMPDIR", "XLA_FLAGS")
    inherited = {name: os.environ[name] for name in kept if name in os.environ}
    quiet = dict(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    return inherited | quiet | {"HOME": str(home)} | variables


@contextlib.contextmanager
def started(folder, *args, prefix=(), **variables):
    """A running `zeropp`, with its standard error in a pipe and its output in the file `out`."""
    with (
        (folder / "out").open("wb") as out,
        subprocess.Popen(
            [*prefix, *ZEROPP, *map(str, args)],
            cwd=folder,
            env=environment(folder, **variables),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def zeropp(folder, *args, **options):
    with started(folder, *args, **options) as process:
        stderr = process.communicate(timeout=400)[1]
    stdout = (folder / "out").read_text()
    return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)


def refusal(capfd, *args):
    """The one line that bad input gets, with nothing else printed."""
    capfd.readouterr()
    try:
        status = main(list(map(str, args)))
    except SystemExit as exit:
        status = exit.code
    out, err = capfd.readouterr()
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


@functools.cache
def on_loopback():
    """Words that keep a JAX job on loopback: Gloo listens on what the host name resolves to."""
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(socket.gethostname(), None)
        if all(env.is_loopback(entry[4][0]) for entry in found):
            return []
    words = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname localhost && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*words, "sh", "true"]).returncode:
        pytest.skip("the host name is not on loopback, and unshare cannot give it another")
    return [*words, "sh"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def stat(pid):
    """A process's state, its parent's id, and more."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def alive(pid):
    try:
        return stat(pid)[0] != "Z"
    except OSError:
        return False
