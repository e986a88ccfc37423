"""Shards parameters that exist already, or describes how they would be sharded."""

from collections.abc import Sequence
from typing import Any

import jax

from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import set_eager_sharding
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.trainable import NamedLeaf, classify
from zeropp_jax._pytree.tree import PyTree, is_on_host, map_arrays, named_arrays
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.explicit_axes import constrained
from zeropp_jax._sharding.mesh_info import MeshInfo


def examine(plan: Plan, params: PyTree, trainable: Any) -> tuple[Graph, list[NamedLeaf]]:
    """Checks the plan's rules against `params`, and finds the path and role of each array."""
    graph = Graph(params)
    plan.accept(graph.pure)
    return graph, classify(params, graph.pure, trainable, plan.min_shard_size)


def shard_params(plan: Plan, params: PyTree) -> PyTree:
    """Returns the same tree as sharded masters. NNX objects come back as new ones."""
    graph = Graph(params)
    plan.accept(graph.pure, new=True)
    check_same(plan.mesh_info, named_arrays(graph.pure))
    return graph.merge(map_arrays(lambda *x: put(plan, *x), set_eager_sharding(graph.pure)))


def check_same(mesh_info: MeshInfo, leaves: Sequence[tuple[str, Any]]) -> None:
    """Raises if a leaf of which every process has its own whole copy differs between them."""
    own = [(path, x) for path, x in leaves if multihost.is_own(mesh_info, x)]
    if multihost.can_compare(mesh_info) and (paths := multihost.differing(mesh_info, own)):
        raise ValueError(
            f"params differs between the processes in {len(paths)} of its leaves, such as "
            f"{paths[0] or 'its only one'}: give all of them the same values."
        )


def put(plan: Plan, path: str, x: Any) -> jax.Array:
    """Shards one array as the master at `path`. Under `jit`, that is a sharding constraint."""
    mesh_info, spec = plan.mesh_info, plan.layout(path, x).spec
    if isinstance(x, jax.core.Tracer):
        return constrained(mesh_info, x, spec)
    own = multihost.is_own(mesh_info, x) and multihost.can_compare(mesh_info)
    return (multihost.from_whole if own else jax.device_put)(x, mesh_info.sharding(spec))


def abstract(plan: Plan, tree: PyTree) -> PyTree:
    """Replaces each array by a `ShapeDtypeStruct` with its sharding under the plan."""
    graph = Graph(tree)
    query = plan.for_query(graph.pure)
    query.user_specs.keep_as_last_resort()  # A restored run may show the plan nothing else.

    def describe(path: str, x: Any) -> jax.ShapeDtypeStruct:
        sharding = plan.mesh_info.sharding(query.layout(path, x).spec, on_host=is_on_host(x))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return graph.merge(map_arrays(describe, set_eager_sharding(graph.pure)))
