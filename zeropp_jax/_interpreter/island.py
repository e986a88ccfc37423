"""Runs an operation on weights and activations as an island: a `shard_map` of its own.

Each device all-gathers the weights and computes on its part of the batch. In the backward pass its
partial gradient can then be sent to the weight's sink, before XLA would all-reduce it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from zeropp_jax._comm.route import Level, Route
from zeropp_jax._compat import open_jaxpr
from zeropp_jax._interpreter.actions import Action, Island
from zeropp_jax._interpreter.expression import Expression, ExpressionGraph, linearize
from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._interpreter.reachability import reachable
from zeropp_jax._jaxpr.primitives import shape_of
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import ops
from zeropp_jax._weights.barriers import island_barrier
from zeropp_jax._weights.weight import LayerOf, ReadyWeight, sliced


@dataclasses.dataclass(frozen=True)
class _Signature:
    """The static part of an island, so that `jit` traces equal islands once.

    Attributes:
      mesh_info: The devices.
      operation: What each device computes from its parts of the operands.
      in_specs: How the operands are split. A weight is split only after it has been all-gathered.
      out_specs: How the results are split.
      graph: Computes the operands that are expressions of weights.
      routes: For each input of the graph: its route, or `None` for a constant.
      refetch: Whether to free the gathered weights, and gather them again in the backward pass.
      is_ragged: Whether it is a ragged product, whose group sizes count the rows of all devices.
    """

    mesh_info: MeshInfo
    operation: Callable[..., Any]
    in_specs: tuple[PartitionSpec, ...]
    out_specs: Any
    graph: ExpressionGraph
    routes: tuple[Route | None, ...]
    refetch: bool
    is_ragged: bool


def run_island(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, action: Action, operands: list[Any], refetch: bool
) -> Sequence[jax.Array]:
    """Runs an equation split along the batch, or the user's own `shard_map`, as an island."""
    if isinstance(action, Island):
        rows = shape_of(eqn.outvars[0])[action.result_dim] // mesh_info.size
        operation: Any = Operation.of(eqn.primitive, eqn.params).resized(action.result_dim, rows)
        in_specs = tuple(map(mesh_info.batch_spec, action.operand_dims))
        out_specs = (mesh_info.batch_spec(action.result_dim),)
    else:
        operation = functools.partial(jax.core.eval_jaxpr, *open_jaxpr(eqn.params["jaxpr"]))
        in_specs, out_specs = tuple(eqn.params["in_specs"]), tuple(eqn.params["out_specs"])
    graph, inputs = linearize([x for x in operands if isinstance(x, Expression)])
    routes = tuple(x.route if isinstance(x, ReadyWeight) else None for x in inputs)
    values = [x.compute_weight if isinstance(x, ReadyWeight) else x for x in inputs]
    sinks = [x.grad_sink if isinstance(x, ReadyWeight) else None for x in inputs]
    activations = [None if isinstance(x, Expression) else x for x in operands]
    ragged = eqn.primitive.name == "ragged_dot_general"
    island = _Signature(mesh_info, operation, in_specs, out_specs, graph, routes, refetch, ragged)
    return _island(island, values, sinks, activations)


@functools.partial(jax.jit, static_argnums=0)
def _island(island: _Signature, values: list[Any], sinks: list[Any], activations: list[Any]) -> Any:
    """Runs the `shard_map`. `activations` has `None` for each operand that the graph computes."""
    mesh_info, routes, batch = island.mesh_info, island.routes, island.mesh_info.batch_spec()
    gathers = any(route and route.compute_level < Level.DEVICE for route in routes)
    body: Callable[..., Any] = functools.partial(_compute, island)
    if island.refetch:
        body = jax.checkpoint(body, prevent_cse=gathers)

    def per_device(values: Any, sinks: Any, activations: Any, part: Any) -> Any:
        if gathers and mesh_info.platform == "cpu":
            values, activations = island_barrier(values, activations)
        return body(values, sinks, activations, part)

    # XLA cannot always partition `lax.axis_index` along the user's own axes.
    pairs = zip(activations, island.in_specs, strict=True)
    numbered = island.is_ragged or any(x is None and any(spec) for x, spec in pairs)
    in_specs = list(map(_spec, routes, values)), batch, list(island.in_specs), batch
    run = mesh_info.per_batch_shard(per_device, in_specs, island.out_specs)
    return run(values, sinks, activations, jnp.arange(mesh_info.size) if numbered else None)


def _spec(route: Route | None, value: Any) -> Any:
    spec = route.compute_spec if route else jax.P()
    return LayerOf(jax.P(None, *spec), jax.P()) if isinstance(value, LayerOf) else spec


def _compute(island: _Signature, values: Any, sinks: Any, activations: Any, part: Any) -> Any:
    """Does one device's work. `part` numbers its part of the batch, where that is needed."""

    def own_rows(weight: jax.Array, spec: PartitionSpec) -> jax.Array:
        dim = next((dim for dim, axes in enumerate(spec) if axes), None)
        if dim is None:
            return weight
        rows = weight.shape[dim] // island.mesh_info.size
        return lax.dynamic_slice_in_dim(weight, part[0] * rows, rows, dim)

    inputs, routes = list(values), {i: route for i, route in enumerate(island.routes) if route}
    for i, route in routes.items():
        inputs[i] = ops.gather_in_island(route, sliced(values[i]))
    reached = reachable(island.graph, inputs, [i for i, route in routes.items() if route.masked])
    for i, route in routes.items():
        inputs[i] = ops.with_grad_sink(route, inputs[i], sinks[i], reached.get(i))
    weights, pairs = iter(island.graph(inputs)), zip(activations, island.in_specs, strict=True)
    operands = [own_rows(next(weights), spec) if x is None else x for x, spec in pairs]
    if island.is_ragged:
        operands[2] = _own_groups(operands[2], part[0], len(operands[0]))
    return tuple(jax.tree.leaves(island.operation(*operands)))


def _own_groups(sizes: jax.Array, part: jax.Array, rows: int) -> jax.Array:
    """Counts this device's rows in each of a ragged product's consecutive groups."""
    ends = jnp.clip(jnp.cumsum(sizes) - part * rows, 0, rows)
    return jnp.diff(ends, prepend=0).astype(sizes.dtype)
