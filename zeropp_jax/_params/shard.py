"""Puts parameters that exist already on the mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from zeropp_jax._plan import Plan
from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.nnx_graph import Graph, on_state
from zeropp_jax._pytree.trainable import NamedLeaf, roles
from zeropp_jax._pytree.tree import PyTree, is_on_host, named_arrays, split_arrays
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.explicit_axes import constrained
from zeropp_jax._sharding.mesh_info import MeshInfo


def examine(plan: Plan, params: PyTree, trainable: Any) -> tuple[Graph, list[NamedLeaf]]:
    """Parameters, taken apart."""
    graph = Graph(params)
    plan.accept(graph.pure)
    found = roles(params, graph.pure, trainable, plan.min_shard_size)
    pairs = zip(named_arrays(graph.pure), found, strict=True)
    return graph, [NamedLeaf(*leaf, role) for leaf, role in pairs]


def shard_params(plan: Plan, params: PyTree) -> PyTree:
    def sharded(pure: PyTree) -> PyTree:
        plan.accept(pure, new=True)
        check_same(plan.mesh_info, named_arrays(pure))
        return map_placed(
            plan, functools.partial(put, plan.mesh_info), flax_boxes.set_eager_sharding(pure)
        )

    return on_state(sharded, params)


def check_same(mesh_info: MeshInfo, leaves: Sequence[tuple[str, Any]]) -> None:
    """Raises unless the leaves that each process has all of are the same in all."""
    if not multihost.can_compare(mesh_info):
        return
    if paths := multihost.differing(
        mesh_info, [(p, x) for p, x in leaves if multihost.is_own(mesh_info, x)]
    ):
        raise ValueError(
            f"params differs between the processes in {len(paths)} of its leaves, such as "
            f"{paths[0] or 'its only one'}: give all of them the same values."
        )


def put(mesh_info: MeshInfo, x: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(x, jax.core.Tracer):
        return constrained(mesh_info, x, sharding.spec)
    own = multihost.is_own(mesh_info, x) and multihost.can_compare(mesh_info)
    return (multihost.from_whole if own else jax.device_put)(x, sharding)


def abstract(plan: Plan, tree: PyTree) -> PyTree:
    def describe(x: Any, to: NamedSharding) -> jax.ShapeDtypeStruct:
        to = plan.mesh_info.sharding(to.spec, on_host=is_on_host(x))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to)

    def described(pure: PyTree) -> PyTree:
        query = plan.for_query(pure)
        query.user_specs.keep_as_last_resort()  # A restored run may show the plan nothing else.
        return map_placed(query, describe, flax_boxes.set_eager_sharding(pure))

    return on_state(described, tree)


def map_placed(plan: Plan, f: Callable[[Any, Any], Any], tree: PyTree) -> PyTree:
    """Applies `f(array, its sharding)` to each array of a tree."""
    arrays, rebuild = split_arrays(tree)
    return rebuild(map(f, arrays, map(plan.mesh_info.sharding, plan.specs(tree))))
