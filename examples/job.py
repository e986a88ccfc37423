"""What a script needs to run alone, on simulated devices or under `zeropp launch`."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import zeropp_jax as zpp


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def new_folder(text: str) -> Path:
    path = Path(text).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise argparse.ArgumentTypeError(f"{path} exists, and is not an empty folder")
    return path


def say(text: object) -> None:
    """Prints on the first process only."""
    if jax.process_index() == 0:
        encoding = sys.stdout.encoding
        print(str(text).encode(encoding, errors="replace").decode(encoding), flush=True)


def own_rows(batch: np.ndarray) -> np.ndarray:
    """Returns this process's part of a batch.

    Every process draws the same batch, so that the data does not depend on the mesh.
    """
    if len(batch) % jax.process_count():
        raise ValueError(f"{jax.process_count()} processes cannot share {len(batch)} rows equally.")
    return np.split(batch, jax.process_count())[jax.process_index()]


def find_mesh(local_size: int | None) -> jax.sharding.Mesh:
    """Joins the job and returns its mesh. Alone on a CPU, it simulates 2 x 4 devices."""
    zpp.initialize()
    make_up = not jax.distributed.is_initialized() and "JAX_NUM_CPU_DEVICES" not in os.environ
    if make_up:
        jax.config.update("jax_num_cpu_devices", 8)  # Used only if there is no accelerator.
    simulated = jax.default_backend() == "cpu"
    mesh = zpp.make_mesh(local_size or (4 if simulated and make_up else None))
    kind = "simulated CPU" if simulated else jax.devices()[0].device_kind
    shape = " x ".join(map(str, mesh.devices.shape))
    note = "No accelerator found. " if simulated else ""
    say(f"{note}Training on {shape} {kind} devices.\n")
    return mesh


def run(main: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Calls `main`, and reports bad input in one line."""
    try:
        main(args)
    except zpp.Preempted as stop:
        say(f"\nPreempted: saved step {stop.step}. The same command resumes from there.")
        raise
    except (FloatingPointError, OSError, ValueError) as error:
        if jax.distributed.is_initialized():  # sys.exit would wait for the other processes.
            sys.tracebacklimit = 0
            raise
        sys.exit(f"error: {error}")
