"""Sends many small leaves as one. As the hops do, this runs per device, inside a `shard_map`."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._comm.hops import encode_copy, encode_shard, gather, reduce
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import Plain
from zeropp_jax._sharding.layout import Layout


def kind(route: Route) -> Hashable | None:
    """What the leaves of one bucket have in common. `None` if this one has to travel alone."""
    formats = route.weights, route.in_node, route.cross_node
    if not route.is_whole or route.layout.stack or not all(isinstance(x, Plain) for x in formats):
        return None
    return _joined([route], size=1)


def gather_all(sources: Sequence[jax.Array], routes: Sequence[Route]) -> list[jax.Array]:
    """Whole leaves, from this device's part of their masters, or of their node's lasting copies."""
    layouts, start = [route.layout for route in routes], routes[0].copy or Level.SHARD
    bucket = _joined(routes, sum(map(_shard_size, layouts)))
    if start == Level.NODE:
        sources = [_cut(x, layout.node_part()) for x, layout in zip(sources, layouts, strict=True)]
    else:
        sources = [x.reshape(1, 1, -1) for x in sources]
    joined = jnp.concatenate([x.astype(bucket.dtype) for x in sources], axis=2)
    value = (encode_copy if start == Level.NODE else encode_shard)(joined, bucket)
    return list(map(_join, _parts(gather(value, bucket, start, Level.DEVICE), layouts), layouts))


def reduce_all(gradients: Sequence[jax.Array], routes: Sequence[Route]) -> list[jax.Array]:
    """This device's shards of the sums of whole, partial gradients."""
    layouts = [route.layout for route in routes]
    joined = jnp.concatenate(list(map(_cut, gradients, layouts)), axis=2)
    shards = reduce(joined[None], _joined(routes, joined.shape[2]), Level.DEVICE, Level.SHARD)[0]
    pairs = zip(_parts(shards, layouts), layouts, strict=True)
    return [shard.reshape(layout.shard_shape) for shard, layout in pairs]


def _joined(routes: Sequence[Route], size: int) -> Route:
    """The route of a leaf whose shards have `size` elements, and are held as these leaves' are."""
    layout = routes[0].layout
    kept = tuple(
        axis for axis in layout.mesh_info.user_axes if axis not in layout.replicated_user_axes
    )
    local_dim = None if layout.local_dim is None else 0
    node_dim = None if layout.node_dim is None else 1
    joined = Layout(layout.mesh_info, (*layout.parts, size), ((), (), kept), local_dim, node_dim)
    return dataclasses.replace(routes[0], layout=joined)


def _shard_size(layout: Layout) -> int:
    return math.prod(layout.shard_shape)


def _parts(joined: jax.Array, layouts: Sequence[Layout]) -> list[jax.Array]:
    """A slice that was fused into its users would make each layer's kernels different ones."""
    starts = list(itertools.accumulate(map(_shard_size, layouts[:-1])))
    return lax.optimization_barrier(jnp.split(joined, starts, axis=2))


def _cut(whole: jax.Array, layout: Layout) -> jax.Array:
    return layout.shards(whole).reshape(*layout.parts, -1)


def _join(rows: jax.Array, layout: Layout) -> jax.Array:
    return layout.merge(rows.reshape(*layout.parts, *layout.shard_shape))
