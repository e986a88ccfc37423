"""Frozen weights that take less memory, or stay in each node."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._creation import create
from zeropp_jax._explicit import run_automatically, run_compiled
from zeropp_jax._graph import Graph
from zeropp_jax._grid import Grid
from zeropp_jax._int8 import Int8Weight
from zeropp_jax._layout import Layout
from zeropp_jax._plan import Plan
from zeropp_jax._roles import Role, roles
from zeropp_jax._tree import PyTree, named_arrays, split_arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightCopy:
    """Leaves in their compute dtype and own shapes, whole in each node.

    Attributes:
      values: The copies, by path.
      checksums: Of the masters that they were made from.
    """

    values: dict[str, Any]
    checksums: dict[str, Any]


def copy_layout(plan: Plan, layout: Layout) -> Layout:
    """How the copy of a leaf with this layout is split."""
    local_dim = layout.local_dim if plan.stage == 3 else None
    return dataclasses.replace(layout, local_dim=local_dim, node_dim=None)


def init_weight_copy(plan: Plan, params: PyTree, trainable: Any) -> WeightCopy:
    graph, found = _roles(plan, params, False if trainable is None else trainable)
    chosen = {
        path: (x, role)
        for (path, x), role in zip(named_arrays(graph.pure), found, strict=True)
        if can_copy(x, role)
    }
    if not chosen:
        raise ValueError(f"trainable={trainable!r} leaves no weight frozen, so none can be copied.")

    def copy(masters: dict[str, jax.Array]) -> WeightCopy:
        values = {p: x.astype(plan._compute_dtype_of(x, chosen[p][1])) for p, x in masters.items()}
        return WeightCopy(values, jax.tree.map(_checksum, masters))

    masters = {path: x for path, (x, _) in chosen.items()}
    specs = WeightCopy(
        {path: copy_layout(plan, plan._layout(path, x)).spec for path, x in masters.items()},
        dict.fromkeys(masters, jax.P()),
    )
    return run_compiled(plan._grid, copy, specs, masters)


def can_copy(x: Any, role: Role) -> bool:
    real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
    return real and role in (Role.FROZEN, Role.VERBATIM)


def read_copy(copy: Any, wanted: dict[str, tuple[tuple[int, ...], Any]]) -> dict[str, jax.Array]:
    """The copies of the frozen leaves with these paths, shapes and compute dtypes."""
    if not isinstance(copy, WeightCopy):
        raise ValueError(
            f"weight_copy is a {type(copy).__name__}: pass what Zero.init_weight_copy returned."
        )
    if not wanted:
        raise ValueError("weight_copy serves frozen leaves, but there are none: pass trainable=.")
    for path, (shape, dtype) in wanted.items():
        if path not in copy.values or (copy.values[path].shape, copy.values[path].dtype) != (
            shape,
            dtype,
        ):
            raise ValueError(
                f"weight_copy lacks the frozen leaf {path}, as {dtype}{list(shape)}: make it with "
                "this plan, from these parameters and with the same trainable=."
            )
    return {path: copy.values[path] for path in wanted}


def spoil_if_stale(
    grid: Grid, copy: WeightCopy, masters: dict[str, jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """`results`, or NaN and -1 if the masters have changed. A compiled step cannot raise."""

    def is_stale(masters: dict[str, jax.Array], checksums: dict[str, jax.Array]) -> jax.Array:
        return sum((_checksum(x) - checksums[p] for p, x in masters.items()), jnp.uint32(0)) != 0

    stale = run_automatically(grid, is_stale, lambda _: [jax.P()], masters, copy.checksums)

    def spoiled(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.inexact):  # A product, to reach the gradients too.
            return x * jnp.where(stale, jnp.nan, 1).astype(x.dtype)
        return x | -stale.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else x

    return [spoiled(x) for x in results]


def quantize_frozen(plan: Plan, params: PyTree, trainable: Any) -> PyTree:
    graph, found = _roles(plan, params, trainable)
    leaves = named_arrays(graph.pure)
    masters = {
        path: x
        for (path, x), role in zip(leaves, found, strict=True)
        if role is Role.FROZEN
        and jnp.issubdtype(x.dtype, jnp.floating)
        and x.size > 0
        and x.ndim > 1
        and plan._quantizes(path, small=x.size < plan.min_shard_size)
    }
    if not masters:
        raise ValueError(
            f"trainable={trainable!r} leaves no floating-point matrix of min_shard_size="
            f"{plan.min_shard_size} elements frozen, so there is nothing to quantize."
        )
    made = create(plan, functools.partial(jax.tree.map, Int8Weight._of), (masters,), {})
    return graph.merge(split_arrays(graph.pure)[1](made.get(path, x) for path, x in leaves))


def _roles(plan: Plan, params: PyTree, trainable: Any) -> tuple[Graph, list[Role]]:
    graph = Graph(params)
    plan._accept(graph.pure)
    return graph, roles(params, graph.pure, trainable, plan.min_shard_size)


def _checksum(x: jax.Array) -> jax.Array:
    """It is the same however `x` is split, and tells a transposed matrix from the original."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
    bits = x.astype(jnp.uint32)
    for dim in range(x.ndim):
        bits = (bits ^ (bits >> 15) ^ lax.broadcasted_iota(jnp.uint32, x.shape, dim)) * 0x2C1B3C6D
    return jnp.sum(bits, dtype=jnp.uint32)
