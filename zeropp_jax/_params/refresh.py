"""Moves a weight copy towards its masters by quantized differences.

A difference is taken from the copy itself, so what one refresh rounds away is part of the next.
Every holder adds the same decoded bytes, the sender too, so all holders stay the same.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels._internal import DTYPES, add_to_base, subtract_base
from zeropp_jax._comm.codec import Codec, CodecLike, difference_codec
from zeropp_jax._comm.hops import encode_shard, gather, gather_encoded
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import Packed
from zeropp_jax._params import weight_copy
from zeropp_jax._params.checksums import checksums, sums
from zeropp_jax._params.rounding import rounded
from zeropp_jax._params.shard import examine
from zeropp_jax._params.weight_copy import WeightCopy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import NamedLeaf, Role
from zeropp_jax._pytree.tree import PyTree

# A leaf that its difference leaves further from its master than this fraction is sent exactly.
_TOLERANCE = 0.05


def choose_codec(plan: Plan, bits: CodecLike, codec: CodecLike) -> Codec:
    """Returns the codec that either argument of `refresh_weight_copy` names, or else the plan."""
    bits = plan.difference_codec if bits is None and codec is None else bits
    chosen = difference_codec("bits", bits) if codec is None else difference_codec("codec", codec)
    if bits is not None and difference_codec("bits", bits).bits != chosen.bits:
        raise ValueError(f"codec={codec!r} with bits={bits!r} is not valid: give only one of them.")
    return chosen


def refresh(plan: Plan, copy: WeightCopy, params: PyTree, codec: Codec) -> WeightCopy:
    """Implements `Zero.refresh_weight_copy`, which documents the arguments."""
    weight_copy.check_type("copy", copy)
    if not copy._refreshed:
        raise ValueError(
            "copy holds only frozen leaves, which need no refresh: to refresh trained ones, make "
            "it with include_trained=True."
        )
    given = {path: x for path, x, _ in examine(plan, params, None)[1]}
    if missing := [path for path in copy._refreshed if path not in given]:
        raise ValueError(f"params lacks the leaf {missing[0]} of the copy: pass the whole tree.")
    leaves = [NamedLeaf(path, given[path], Role.TRAINED) for path in copy._refreshed]
    masters = weight_copy.checked_masters(plan, "copy", copy, leaves)
    routes = {p: difference_route(plan, p, x, codec) for p, x in masters.items()}
    return weight_copy.updated(plan, functools.partial(_refreshed, plan, routes), copy, masters)


def difference_route(plan: Plan, path: str, master: Any, codec: Codec) -> Route:
    """Returns the route of a leaf's difference. A small or exempt leaf is sent unquantized."""
    quantize = master.size and plan.quantizes(path, small=master.size < plan.min_shard_size)
    dtype = plan.compute_dtype_of(master, Role.TRAINED, path)
    used = plan.implemented(codec) if quantize else None
    return weight_copy.copy_route(plan, path, master, dtype, used)


def _refreshed(plan: Plan, routes: dict[str, Route], copy: WeightCopy, masters: Any) -> WeightCopy:
    # XLA must not compute the masters again, nor skip their cast, for this function alone.
    masters = lax.optimization_barrier(masters)
    values, quantized = dict(copy.values), {}
    for path, master in masters.items():
        layout = plan.layout(path, master)
        whole = weight_copy.copy_layout(plan, layout).spec
        old = plan.mesh_info.constrain(copy.values[path], whole)
        if master.size:
            values[path] = _moved(routes[path], (layout.spec, whole), master, old)
        if isinstance(routes[path].weights, Packed):
            quantized[path] = master, values[path]
    known = copy._checksums | checksums(plan, masters)
    copy = dataclasses.replace(copy, values=values, _checksums=known)
    return _within_tolerance(plan, copy, quantized) if quantized else copy


def _within_tolerance(plan: Plan, copy: WeightCopy, pairs: dict[str, Any]) -> WeightCopy:
    """Heals each leaf that is too far from its master, and measures the error of the others.

    Args:
      pairs: The master and the refreshed copy of each leaf whose difference was quantized.
    """
    size, left = jnp.stack(list(sums(plan, pairs, _squares).values()), axis=1)
    far = ~jnp.isfinite(left) | (left > _TOLERANCE**2 * size)
    masters = {path: master for path, (master, _) in pairs.items()}
    copy = weight_copy.healed(plan, copy, masters, dict(zip(pairs, far, strict=True)))
    total = jnp.maximum(jnp.nansum(size), jnp.finfo(jnp.float32).tiny)
    error = jnp.sqrt(jnp.where(far, 0, left).sum() / total)
    return dataclasses.replace(copy, error=error, stale=far.any())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moved(route: Route, specs: Any, master: jax.Array, old: jax.Array) -> jax.Array:
    """Adds the quantized difference between `master` and `old`, its copy, to that copy.

    The master is first rounded to the compute dtype. Otherwise the part of it that the copy can
    never hold would set every block's scale.
    """
    in_place = not route.layout.replicated_user_axes and {master.dtype, old.dtype} <= DTYPES

    @jax.named_scope("weight_differences")
    def move(master: jax.Array, own: jax.Array, old: jax.Array) -> jax.Array:
        if isinstance(route.weights, Packed) and in_place:
            return _moved_by_kernels(route, route.weights, master, old)
        target = lax.optimization_barrier(master.astype(route.dtype))
        if not isinstance(route.weights, Packed):
            return weight_copy.fetched(route, target)
        wide = dataclasses.replace(route, dtype=jnp.dtype(jnp.float32))
        sent = encode_shard(subtract_base(target, own), wide)
        return add_to_base(old, gather(sent, wide, Level.SHARD, Level.DEVICE))

    shards, whole = specs
    return route.mesh_info.per_device(move, (shards, shards, whole), whole)(master, old, old)


def _moved_by_kernels(route: Route, form: Packed, master: jax.Array, old: jax.Array) -> jax.Array:
    """Does the same in fused kernels: one pass over the shard, and one over the copy."""
    layout, mesh_info = route.layout, route.mesh_info
    splits = (mesh_info.local, layout.local_dim), (mesh_info.node, layout.node_dim)
    axes = tuple(axis for axis, dim in splits if dim is not None)
    own = lax.axis_index(axes) if axes else jnp.int32(0)
    sent = form.encode_difference(master, old, layout.rows, own)[None, None]
    wire = gather_encoded(sent, route, Level.SHARD, Level.DEVICE)
    return form.add_difference(old, wire, layout.rows)


def _squares(master: jax.Array, copy: jax.Array) -> jax.Array:
    """Returns the squared norms of the rounded master, and of its distance from the copy."""
    target = rounded(master, copy.dtype).astype(jnp.float32)
    return jnp.stack([jnp.sum(jnp.square(x.astype(jnp.float32))) for x in (target, target - copy)])
