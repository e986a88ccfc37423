"""Makes sure that all processes see one folder."""

import contextlib
import os
import time
import zlib
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from zeropp_jax import _checks

# A network file system may take this long to show one host what another has written.
_WAIT_SECONDS = 5


def shared_folder(path: str | os.PathLike[str]) -> str:
    """Makes a folder for checkpoints, checks that all processes share it, and returns its path.

    Every process writes its own shards, so a checkpoint is whole only in a folder that all of them
    see. Call this on every process. If one cannot write there, or has a folder of its own under
    that name, all of them raise `ValueError`.

    Args:
      path: A folder, which is returned as the absolute path that Orbax needs. A URL such as
        `gs://bucket/run` is returned as it is, once all processes have named the same one.

    Example:
      >>> import os, tempfile, zeropp_jax as zpp
      >>> with tempfile.TemporaryDirectory() as scratch:
      ...     os.listdir(zpp.shared_folder(f"{scratch}/checkpoints"))
      []
    """
    if not isinstance(path, str | os.PathLike):
        raise _checks.invalid("path", path, "a folder's path or a URL")
    if not (name := os.fspath(path)):
        raise ValueError("path='' names no folder: pass one, such as 'checkpoints'.")
    if "://" in name:
        checksums = _all_gather(zlib.crc32(name.encode()))
        if others := _processes(checksums != checksums[0]):
            raise ValueError(f"{others} named another folder than process 0: pass all the same.")
        return name
    folder = Path(name).expanduser().absolute()
    token = _all_gather(int.from_bytes(os.urandom(4)))[0]
    own, first = (folder / f".zeropp-probe-{token}-{i}" for i in (jax.process_index(), 0))
    try:
        _write(own)
        if blind := _processes(_all_gather(not _appears(first))):
            raise ValueError(
                f"The hosts do not share {folder}: {blind} cannot see a file that process 0 wrote "
                "there. Use a folder on a file system that all hosts mount, or a gs:// bucket."
            )
    finally:
        with contextlib.suppress(OSError):
            own.unlink()
    return str(folder)


def _write(probe: Path) -> None:
    """Creates this process's probe file. If any process cannot, all of them raise."""
    cause = None
    try:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except OSError as error:
        cause = error
    if failed := _processes(_all_gather(cause is not None)):
        raise ValueError(
            f"{probe.parent} is no folder that {failed} can write to"
            f"{f' ({cause.strerror})' if cause else ''}: choose another."
        )


def _appears(probe: Path) -> bool:
    """Returns whether a file exists, or appears within a few seconds."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return probe.exists()


def _all_gather(value: int) -> np.ndarray:
    """Returns every process's value. It is also a barrier."""
    return multihost_utils.process_allgather(np.array([value], np.uint32), tiled=True)


def _processes(chosen: np.ndarray) -> str:
    """Names the processes for which `chosen` is true, or returns "" if there are none."""
    numbers = [str(x) for x in np.flatnonzero(chosen)]
    noun = "processes" if len(numbers) > 1 else "process"
    return f"{noun} {', '.join(numbers)}" if numbers else ""
