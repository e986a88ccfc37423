"""Communicates many small leaves as one bucket, with one collective for each hop.

The leaves' shards are concatenated, and take the hops of a single leaf. Everything here runs per
device, inside a `shard_map`.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zeropp_jax._comm.hops import encode_copy, encode_shard, gather, reduce
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import Plain
from zeropp_jax._sharding.layout import Layout


def kind(route: Route) -> Hashable | None:
    """Returns a key that is equal for leaves that can share a bucket, or `None` if this cannot."""
    formats = route.weights, route.in_node, route.cross_node
    if not route.is_whole or route.layout.stack or not all(isinstance(x, Plain) for x in formats):
        return None
    return _bucket_route(route, size=1)


def gather_all(sources: Sequence[jax.Array], routes: Sequence[Route]) -> list[jax.Array]:
    """All-gathers a bucket's leaves, from this device's part of their masters or their copies."""
    layouts, start = [route.layout for route in routes], routes[0].copy_level or Level.SHARD
    bucket = _bucket_route(routes[0], sum(math.prod(x.shard_shape) for x in layouts))
    held = [x.node_part() if start == Level.NODE else x.shard() for x in layouts]
    joined = _concatenate([x.astype(bucket.dtype) for x in sources], held)
    encoded = (encode_copy if start == Level.NODE else encode_shard)(joined, bucket)
    return _split(gather(encoded, bucket, start, Level.DEVICE), layouts)


def reduce_all(gradients: Sequence[jax.Array], routes: Sequence[Route]) -> list[jax.Array]:
    """Reduce-scatters the partial gradients of a bucket's leaves into this device's shards."""
    joined = _concatenate(gradients, [route.layout for route in routes])
    bucket = _bucket_route(routes[0], joined.shape[2])
    shards = reduce(joined[None], bucket, Level.DEVICE, Level.SHARD)[0]
    return _split(shards, [route.layout.shard() for route in routes])


def _bucket_route(route: Route, size: int) -> Route:
    """Returns `route` for a leaf of shape `(*parts, size)`, whose shards the same devices hold."""
    layout, mesh_info = route.layout, route.mesh_info
    user_axes = tuple(x for x in mesh_info.user_axes if x not in layout.replicated_user_axes)
    local_dim = None if layout.local_dim is None else 0
    node_dim = None if layout.node_dim is None else 1
    joined = Layout(mesh_info, (*layout.parts, size), ((), (), user_axes), local_dim, node_dim)
    return dataclasses.replace(route, layout=joined)


def _concatenate(leaves: Sequence[jax.Array], layouts: Sequence[Layout]) -> jax.Array:
    """Joins the leaves' flat shards, into `(*parts, size)`."""
    rows = [layout.rows_in_leaf.take(x) for x, layout in zip(leaves, layouts, strict=True)]
    return jnp.concatenate(rows, axis=2)


def _split(joined: jax.Array, layouts: Sequence[Layout]) -> list[jax.Array]:
    """Undoes `_concatenate`, so that all layers of a model can share their compiled kernels.

    A slice that was fused into its users would make them differ by its offset, so a barrier keeps
    it apart. On a CPU each slice would still be a kernel to compile, so there the offsets are
    hidden behind the barrier instead, and become arguments.
    """
    sizes = [math.prod(x.shard_shape) for x in layouts]
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    if layouts[0].mesh_info.platform == "cpu":
        pairs = zip(lax.optimization_barrier(list(np.uint32(starts))), sizes, strict=True)
        parts = [lax.dynamic_slice_in_dim(joined, start, size, 2) for start, size in pairs]
    else:
        parts = lax.optimization_barrier(jnp.split(joined, starts[1:], axis=2))
    return [
        x.rows_in_leaf.put(part).reshape(x.shape) for x, part in zip(layouts, parts, strict=True)
    ]
