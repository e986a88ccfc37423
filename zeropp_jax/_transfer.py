"""Turns the arrays that each process holds into global ones."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._mesh import Grid


def is_own(grid: Grid, x: Any) -> bool:
    """Whether `x` is in this process alone, while the mesh spans several."""
    if not grid.mesh.is_multi_process or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def from_whole(x: Any, sharding: NamedSharding) -> jax.Array:
    """An array that every process has all of. Unlike `jax.device_put`, this sends none of it."""
    return _through_host(
        x, lambda host: jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
    )


def from_rows(x: Any, sharding: NamedSharding) -> jax.Array:
    """An array that every process has its own rows of."""
    return _through_host(x, lambda host: jax.make_array_from_process_local_data(sharding, host))


def differing(grid: Grid, arrays: Sequence[tuple[str, Any]]) -> list[str]:
    """The paths of the arrays that are not the same in all of the mesh's processes."""
    if not arrays:
        return []
    checksums = np.array([_checksum(_on_host(x)) for _, x in arrays], np.uint32)
    own = np.tile(checksums, (len(grid.mesh.local_devices), 1))
    differ = jax.jit(lambda rows: (rows != rows[0]).any(0), out_shardings=grid.sharding(jax.P()))
    flags = np.asarray(differ(from_rows(own, grid.sharding(grid.rows()))))
    return [path for (path, _), flag in zip(arrays, flags, strict=True) if flag]


def _checksum(host: np.ndarray) -> int:
    return zlib.crc32(host.ravel().view(np.uint8).data, zlib.crc32(str(host.shape).encode()))


def _on_host(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _through_host(x: Any, make: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    made = make(_on_host(x))
    return jax.random.wrap_key_data(made, impl=jax.random.key_impl(x)) if is_key(x) else made
