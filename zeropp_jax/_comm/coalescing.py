"""One cross-node collective for several leaves, each in its own format. It runs per device.

A link carries one collective at a time, so only a single one can take up a whole layer's compute.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

Parcels = dict[str, jax.Array]  # Wires, joined along their last axis, by the name of their dtype.


def send(wires: Sequence[jax.Array], collective: Callable[[jax.Array], jax.Array]) -> Parcels:
    names = dict.fromkeys(wire.dtype.name for wire in wires)
    return {
        name: collective(jnp.concatenate([x for x in wires if x.dtype.name == name], axis=-1))
        for name in names
    }


def unpack(parcels: Parcels, wires: Sequence[jax.Array]) -> list[jax.Array]:
    """What arrived in place of each of `wires`."""
    parts = {}
    for name, parcel in parcels.items():
        ends = itertools.accumulate(x.shape[-1] for x in wires if x.dtype.name == name)
        parts[name] = iter(jnp.split(parcel, list(ends)[:-1], axis=-1))
    return [next(parts[wire.dtype.name]) for wire in wires]
