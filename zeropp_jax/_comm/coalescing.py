"""Coalesces the cross-node collectives of several leaves into one. It runs inside a `shard_map`.

A link carries one collective at a time, so only a single one can overlap all of a layer's compute.
Each leaf keeps its own wire format.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

FlatBuffers = dict[str, jax.Array]  # Payloads, concatenated along their last axis, by dtype name.


def communicate(
    payloads: Sequence[jax.Array], collective: Callable[[jax.Array], jax.Array]
) -> FlatBuffers:
    """Concatenates the payloads of each dtype, and runs `collective` once on each such buffer."""
    names = dict.fromkeys(x.dtype.name for x in payloads)
    return {
        name: collective(jnp.concatenate([x for x in payloads if x.dtype.name == name], axis=-1))
        for name in names
    }


def split(buffers: FlatBuffers, payloads: Sequence[jax.Array]) -> list[jax.Array]:
    """Splits the result of `communicate` into what was received for each of the sent `payloads`."""
    parts = {}
    for name, buffer in buffers.items():
        ends = itertools.accumulate(x.shape[-1] for x in payloads if x.dtype.name == name)
        parts[name] = iter(jnp.split(buffer, list(ends)[:-1], axis=-1))
    return [next(parts[x.dtype.name]) for x in payloads]
