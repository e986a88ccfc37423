"""Computes a checksum or another sum for each of many masters, in one all-reduce."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._plan import Plan
from zeropp_jax._sharding.mesh_info import axes_of


def sums(plan: Plan, trees: dict[str, Any], f: Callable[..., jax.Array]) -> dict[str, jax.Array]:
    """Sums `f(*shards)` over all shards of each master, and counts a replicated shard only once.

    Args:
      trees: By a master's path, the arguments of `f`: arrays that are split as that master is.
    """
    mesh_info, axes = plan.mesh_info, plan.mesh_info.mesh.axis_names
    specs = {path: plan.layout(path, arrays[0]).spec for path, arrays in trees.items()}

    def own(path: str, arrays: Any) -> jax.Array:
        copies = tuple(a for a in axes if a not in sum(axes_of(specs[path], 0, axes), ()))
        return jnp.where(lax.axis_index(copies) == 0, f(*arrays), 0) if copies else f(*arrays)

    @jax.named_scope("copy_checks")
    def total(shards: dict[str, Any]) -> jax.Array:
        return lax.psum(jnp.stack([own(path, shards[path]) for path in trees]), axes)

    return dict(zip(trees, mesh_info.per_device(total, (specs,), jax.P())(trees), strict=True))


def checksums(plan: Plan, masters: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Hashes each master. The hash depends on where each element is, but not on the sharding."""
    hashes = {path: [_hashed(x)] for path, x in masters.items()}
    return sums(plan, hashes, lambda x: jnp.sum(x, dtype=jnp.uint32))


def _hashed(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        # Not by way of float32: XLA would skip the rounding of a master that it has just computed.
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))
    bits = x.astype(jnp.uint32)
    if x.dtype.itemsize > 4:
        bits = _mixed(bits) ^ (x >> 32).astype(jnp.uint32)
    for dim in range(x.ndim):
        bits = _mixed(bits) ^ lax.broadcasted_iota(jnp.uint32, x.shape, dim)
    # After a single product, the changes of two elements that swap places would often cancel.
    return _mixed(_mixed(bits))


def _mixed(bits: jax.Array) -> jax.Array:
    return (bits ^ (bits >> 15)) * 0x2C1B3C6D
