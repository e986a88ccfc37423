"""Measures the bandwidth inside a node and between nodes."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

_FIRST_WORDS = 2**14  # Of a device's shard, at four bytes each.
_MOST_WORDS = 2**27  # Of what it receives.
_MOST_WORDS_ON_CPU = 2**23
_ENOUGH_SECONDS = 0.2  # Beside this, latency and a link's burst allowance do not count.
_REPEATS = 5


def in_node(mesh: Mesh) -> float | None:
    """Measures the bytes a second that enter one device in an all-gather within its node."""
    peers = mesh.shape["local"] - 1
    return _rate(mesh, lambda x: jax.lax.all_gather(x, "local"), peers) if peers else None


def cross_node(mesh: Mesh) -> float | None:
    """Measures the bytes a second that enter a node from the one before it, on the slowest link.

    The even nodes send first, and then the odd ones. If all sent at once, Gloo would often
    alternate between the two directions of a link, and show half its rate.
    """
    nodes = mesh.shape["node"]
    if nodes == 1:
        return None
    ring = [(i, (i + 1) % nodes) for i in range(nodes - nodes % 2)]
    sends = (functools.partial(jax.lax.ppermute, axis_name="node", perm=ring[i::2]) for i in (0, 1))
    return mesh.shape["local"] * min(_rate(mesh, send, 1) for send in sends)


def _rate(mesh: Mesh, collective: Callable[[jax.Array], jax.Array], shards: int) -> float:
    """Measures the bytes a second of a collective in which each device receives `shards` shards.

    The shards grow until the collective takes long enough for latency not to matter.
    """
    split = jax.P(mesh.axis_names)
    run = jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=split, out_specs=split))

    def seconds(x: jax.Array) -> float:
        """Returns the slowest process's time. Its all-gather is also a barrier between calls."""
        start = time.perf_counter()
        run(x).block_until_ready()
        return float(process_allgather(np.float32(time.perf_counter() - start)).max())

    most = _MOST_WORDS_ON_CPU if mesh.devices.flat[0].platform == "cpu" else _MOST_WORDS
    words = _FIRST_WORDS
    while True:
        x = jnp.ones((mesh.size, words), jnp.uint32, device=jax.NamedSharding(mesh, split))
        seconds(x)  # It compiles, and connects.
        if min(seconds(x), seconds(x)) > _ENOUGH_SECONDS or 4 * words * shards > most:
            taken = statistics.median(seconds(x) for _ in range(_REPEATS))
            return shards * words * x.dtype.itemsize / taken
        words *= 4
