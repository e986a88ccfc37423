"""Turns the arrays that each process holds into global ones."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._pytree.tree import is_key
from zeropp_jax._sharding.mesh_info import Grid


def can_compare(grid: Grid) -> bool:
    """Whether there are other processes, and this is not a trace, in which nothing runs."""
    return grid.mesh.is_multi_process and not isinstance(jax.device_put(0), jax.core.Tracer)


def is_own(grid: Grid, x: Any) -> bool:
    """Whether `x` is in this process alone, while the mesh spans several."""
    if not grid.mesh.is_multi_process or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def is_seed(grid: Grid, x: Any) -> bool:
    """Whether `x` is a PRNG key of this process alone, typed or raw."""
    return is_own(grid, x) and (is_key(x) or (x.dtype, x.shape) == ("uint32", (2,)))


def has_copies(x: Any) -> bool:
    """Whether several devices hold the same part of `x`."""
    return math.prod(x.sharding.shard_shape(x.shape)) * x.sharding.num_devices > x.size


def from_whole(x: Any, sharding: NamedSharding) -> jax.Array:
    """An array that every process has all of. Unlike `jax.device_put`, this sends none of it."""
    return _through_host(
        x, lambda host: jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
    )


def from_rows(x: Any, sharding: NamedSharding) -> jax.Array:
    """An array that every process has its own rows of."""
    return _through_host(x, lambda host: jax.make_array_from_process_local_data(sharding, host))


def differing(grid: Grid, arrays: Sequence[tuple[str, Any]]) -> list[str]:
    """The paths of the arrays that have a part whose copies are not all the same.

    An array is either global, or one that each process has all of. Only checksums travel.
    """
    if not arrays:
        return []
    devices = list(grid.mesh.devices.flat)
    own = [_checksums(grid, x) for _, x in arrays]
    table = gathered(grid, lambda device: np.array([sums[device] for sums in own], np.uint32))

    def agree(x: Any, checksums: np.ndarray) -> bool:
        held = {} if is_own(grid, x) else x.sharding.devices_indices_map(x.shape)
        parts = [str(held.get(device)) for device in devices]
        return len(set(zip(parts, checksums, strict=True))) == len(set(parts))

    return [path for (path, x), column in zip(arrays, table.T, strict=True) if not agree(x, column)]


def gathered(grid: Grid, row: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Each device's row, in the mesh's order. It returns once all processes have called it."""
    own = [jax.device_put(row(device)[None], device) for device in grid.mesh.local_devices]
    rows = jax.make_array_from_single_device_arrays(
        (grid.mesh.size, own[0].size), grid.sharding(jax.P(grid.mesh.axis_names)), own
    )
    return np.asarray(jax.device_put(rows, grid.sharding(jax.P())))


def checksum(x: Any) -> int:
    host = on_host(x)
    return zlib.crc32(host.ravel().view(np.uint8).data, zlib.crc32(str(host.shape).encode()))


def _checksums(grid: Grid, x: Any) -> dict[Any, int]:
    if is_own(grid, x):
        return dict.fromkeys(grid.mesh.local_devices, checksum(x))
    return {shard.device: checksum(shard.data) for shard in x.addressable_shards}


def on_host(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _through_host(x: Any, make: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    made = make(on_host(x))
    return jax.random.wrap_key_data(made, impl=jax.random.key_impl(x)) if is_key(x) else made
