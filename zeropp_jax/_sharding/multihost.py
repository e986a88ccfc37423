"""Makes global arrays from those of single processes, and compares arrays between processes."""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._pytree.tree import is_key, is_typed_or_raw_key
from zeropp_jax._sharding.mesh_info import MeshInfo


def can_compare(mesh_info: MeshInfo) -> bool:
    """Returns whether there are other processes, and this code is running and not being traced."""
    return mesh_info.mesh.is_multi_process and not isinstance(jax.device_put(0), jax.core.Tracer)


def is_own(mesh_info: MeshInfo, x: Any) -> bool:
    """Returns whether `x` is in this process alone, while the mesh spans several."""
    if not mesh_info.mesh.is_multi_process or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def is_seed(mesh_info: MeshInfo, x: Any) -> bool:
    """Returns whether `x` is a PRNG key of this process alone, typed or raw."""
    return is_own(mesh_info, x) and is_typed_or_raw_key(x)


def has_copies(x: Any) -> bool:
    """Returns whether several devices hold the same part of `x`."""
    return math.prod(x.sharding.shard_shape(x.shape)) * x.sharding.num_devices > x.size


def from_whole(x: Any, sharding: NamedSharding) -> jax.Array:
    """Shards an array that every process has all of. Unlike `device_put`, this sends nothing."""
    return _through_host(
        x, lambda host: jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
    )


def from_rows(x: Any, sharding: NamedSharding) -> jax.Array:
    """Joins the rows that each process has into one global array."""
    return _through_host(x, lambda host: jax.make_array_from_process_local_data(sharding, host))


def differing(mesh_info: MeshInfo, arrays: Sequence[tuple[str, Any]]) -> list[str]:
    """Returns the paths of the arrays whose replicas differ. All processes must call it.

    An array is either global, or one that each process has all of. Only checksums are sent.
    """
    if not arrays:
        return []
    devices = list(mesh_info.mesh.devices.flat)
    own = [_checksums(mesh_info, x) for _, x in arrays]
    table = gathered(mesh_info, lambda device: np.array([sums[device] for sums in own], np.uint32))

    def agree(x: Any, checksums: np.ndarray) -> bool:
        held = {} if is_own(mesh_info, x) else x.sharding.devices_indices_map(x.shape)
        parts = [str(held.get(device)) for device in devices]
        return len(set(zip(parts, checksums, strict=True))) == len(set(parts))

    return [path for (path, x), column in zip(arrays, table.T, strict=True) if not agree(x, column)]


def gathered(mesh_info: MeshInfo, row: Callable[[Any], np.ndarray]) -> np.ndarray:
    """All-gathers `row(device)` in the mesh's order. It blocks until all processes call it."""
    own = [jax.device_put(row(device)[None], device) for device in mesh_info.mesh.local_devices]
    shape, sharding = (mesh_info.mesh.size, own[0].size), mesh_info.sharding(mesh_info.own_spec)
    rows = jax.make_array_from_single_device_arrays(shape, sharding, own)
    return np.asarray(jax.device_put(rows, mesh_info.sharding(jax.P())))


def from_each_process(mesh_info: MeshInfo, value: Any) -> dict[int, Any]:
    """All-gathers a value that JSON can hold, by process. It blocks until all processes call it."""
    text = json.dumps(value).encode()
    if not mesh_info.mesh.is_multi_process:
        return {jax.process_index(): json.loads(text)}
    longest = gathered(mesh_info, lambda _: np.array([len(text)], np.int32)).max()
    row = np.frombuffer(text.ljust(1 << int(longest).bit_length()), np.uint8)  # Few sizes compile.
    processes = (device.process_index for device in mesh_info.mesh.devices.flat)
    rows = dict(zip(processes, gathered(mesh_info, lambda _: row), strict=True))
    return {process: json.loads(rows[process].tobytes()) for process in sorted(rows)}


def checksum(x: Any) -> int:
    """Returns the CRC-32 of the shape and the bytes of an array in this process."""
    host = on_host(x)
    return zlib.crc32(host.ravel().view(np.uint8).data, zlib.crc32(str(host.shape).encode()))


def _checksums(mesh_info: MeshInfo, x: Any) -> dict[Any, int]:
    if is_own(mesh_info, x):
        return dict.fromkeys(mesh_info.mesh.local_devices, checksum(x))
    return {shard.device: checksum(shard.data) for shard in x.addressable_shards}


def on_host(x: Any) -> np.ndarray:
    """Converts an array to NumPy, and typed PRNG keys to their data."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _through_host(x: Any, make: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    made = make(on_host(x))
    return jax.random.wrap_key_data(made, impl=jax.random.key_impl(x)) if is_key(x) else made
