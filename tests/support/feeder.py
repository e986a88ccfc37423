"""A job of several processes whose batches agree, until the case that it is given breaks them.

Usage: feeder.py CASE [thread]
"""

import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import zeropp_jax as zpp
from zeropp_jax._batch import comparison, peers

STEPS, WIDTH = 6, 16
WEIGHTS = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)


def loss_fn(w, batch):
    return jnp.sum(jnp.tanh(jnp.tanh(batch["x"] @ w) @ w) ** 2) / batch["count"]


def batch(step, rank):
    """Lengths and scalars change from step to step, in all processes alike."""
    x = np.random.default_rng([step, rank]).standard_normal((2, 3 + step % 2, WIDTH))
    return {"x": x.astype(np.float32 if rank else np.float64), "count": np.float32(step)}


def batches(case, rank):
    is_odd_one = rank == jax.process_count() - 1
    for step in range(1, STEPS + 1):
        rows = batch(step, rank)
        if step == STEPS and is_odd_one:
            if case in ("early end", "stall"):
                return
            if case == "length":  # One that has been compiled for, so the step starts at once.
                rows["x"] = batch(step + 1, rank)["x"]
            if case == "scalar":
                rows["count"] += 1
        yield rows
    if case == "prefetched" and rank == 0:
        yield batch(STEPS + 1, rank)


def prefetched(sharded):
    ready = queue.Queue(2)

    def fill():
        for x in sharded:
            ready.put(x)
        ready.put(None)

    threading.Thread(target=fill, daemon=True).start()
    return iter(ready.get, None)


def shard_while_the_first_is_stopped(zero):
    """A call that waited for an answer from the first process, or its coordinator, would hang."""
    Path(f"ready{jax.process_index()}").write_text(str(os.getpid()))
    if jax.process_index() == 1:
        while not (Path("ready0").exists() and (first := Path("ready0").read_text())):
            time.sleep(0.01)
        os.kill(int(first), signal.SIGSTOP)
    for step in range(50):
        zero.shard_batch(batch(step, 0))
    if jax.process_index() == 1:
        os.kill(int(first), signal.SIGCONT)


def main(case, *options):
    peers._TICK_SECONDS, comparison._WAIT_SECONDS = 1, 2
    zpp.initialize()
    if case == "cached":
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rank, mesh = jax.process_index(), zpp.make_mesh()
    if case == "shared rows":
        mesh = jax.sharding.Mesh(mesh.devices[None], ("node", "model", "local"))
    zero = zpp.Zero(mesh)
    if case == "scalar":
        shard_while_the_first_is_stopped(zero)
    w, step = zero.shard_params(WEIGHTS), jax.jit(jax.value_and_grad(loss_fn))
    sharded = map(zero.shard_batch, batches(case, rank))
    for i, rows in enumerate(prefetched(sharded) if "thread" in options else sharded):
        if i < STEPS:
            print("loss", float(jax.block_until_ready(step(w, rows))[0]), flush=True)
    if case == "stall" or (case == "prefetched" and rank == 0):
        time.sleep(4 if case == "prefetched" else 100)
    if case in ("scalar", "length"):
        zpp.shared_folder("saved")


if __name__ == "__main__":
    main(*sys.argv[1:])
