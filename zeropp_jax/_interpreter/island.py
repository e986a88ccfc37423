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
from zeropp_jax._interpreter.actions import Island
from zeropp_jax._interpreter.expression import Expression, ExpressionGraph, linearize
from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._interpreter.reachability import reachable
from zeropp_jax._jaxpr.primitives import shape_of
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import ops
from zeropp_jax._weights.barriers import island_barrier
from zeropp_jax._weights.weight import LayerOf, ReadyWeight, sliced


@dataclasses.dataclass(frozen=True)
class _Work:
    """What each device does, and on which parts of the operands.

    Attributes:
      operation: Takes the operands, and returns the result or results.
      in_specs: How the operands are split. A weight is split only after it has been all-gathered.
      out_specs: How the results are split.
      is_ragged: Whether it is a ragged product, whose group sizes are those of all rows.
    """

    operation: Callable[..., Any]
    in_specs: tuple[PartitionSpec, ...]
    out_specs: Any
    is_ragged: bool = False


@dataclasses.dataclass(frozen=True)
class _Signature:
    """The static part of an island, so that `jit` traces equal islands once.

    Attributes:
      mesh_info: The devices.
      work: What the island does.
      graph: Computes the operands that are expressions of weights.
      routes: For each input of the graph: its route, or `None` for a constant.
      deferred: Which operands come from the graph. The others are activations.
      refetch: Whether to free the gathered weights, and gather them again in the backward pass.
    """

    mesh_info: MeshInfo
    work: _Work
    graph: ExpressionGraph
    routes: tuple[Route | None, ...]
    deferred: tuple[bool, ...]
    refetch: bool


def run_island(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, split: Island, operands: Sequence[Any], refetch: bool
) -> jax.Array:
    """Runs one equation as an island, split along the batch as analysis has decided."""
    rows = shape_of(eqn.outvars[0])[split.result_dim] // mesh_info.size
    work = _Work(
        Operation.of(eqn.primitive, eqn.params).resized(split.result_dim, rows),
        tuple(map(mesh_info.batch_spec, split.operand_dims)),
        mesh_info.batch_spec(split.result_dim),
        is_ragged=eqn.primitive.name == "ragged_dot_general",
    )
    return _run(mesh_info, work, operands, refetch)


def run_user_island(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[Any], refetch: bool
) -> Sequence[jax.Array]:
    """Runs the user's own `shard_map` as an island."""

    def body(*operands: Any) -> tuple[Any, ...]:
        return tuple(jax.core.eval_jaxpr(*open_jaxpr(eqn.params["jaxpr"]), *operands))

    work = _Work(body, tuple(eqn.params["in_specs"]), tuple(eqn.params["out_specs"]))
    return _run(mesh_info, work, operands, refetch)


def _run(mesh_info: MeshInfo, work: _Work, operands: Sequence[Any], refetch: bool) -> Any:
    graph, inputs = linearize([x for x in operands if isinstance(x, Expression)])
    signature = _Signature(
        mesh_info,
        work,
        graph,
        routes=tuple(x.route if isinstance(x, ReadyWeight) else None for x in inputs),
        deferred=tuple(isinstance(x, Expression) for x in operands),
        refetch=refetch,
    )
    values = [x.compute_weight if isinstance(x, ReadyWeight) else x for x in inputs]
    sinks = [x.grad_sink if isinstance(x, ReadyWeight) else None for x in inputs]
    activations = [x for x in operands if not isinstance(x, Expression)]
    return _island(signature, values, sinks, activations)


@functools.partial(jax.jit, static_argnums=0)
def _island(
    signature: _Signature, values: list[Any], sinks: list[Any], activations: list[Any]
) -> Any:
    mesh_info, routes, work = signature.mesh_info, signature.routes, signature.work
    gathers = any(route and route.compute_level < Level.DEVICE for route in routes)
    body: Callable[..., Any] = functools.partial(_compute, signature)
    if signature.refetch:
        body = jax.checkpoint(body, prevent_cse=gathers)

    def per_device(values: Any, sinks: Any, activations: Any, part: Any) -> Any:
        if gathers and mesh_info.platform == "cpu":
            values, activations = island_barrier(values, activations)
        return body(values, sinks, activations, part)

    specs = list(zip(work.in_specs, signature.deferred, strict=True))
    in_specs = (
        list(map(_spec, routes, values)),
        mesh_info.batch_spec(),
        [spec for spec, deferred in specs if not deferred],
        mesh_info.batch_spec(),
    )
    # XLA cannot always partition `lax.axis_index` along the user's own axes.
    numbered = work.is_ragged or any(deferred and any(spec) for spec, deferred in specs)
    run = mesh_info.per_batch_shard(per_device, in_specs, work.out_specs)
    return run(values, sinks, activations, jnp.arange(mesh_info.size) if numbered else None)


def _spec(route: Route | None, value: Any) -> Any:
    spec = route.compute_spec if route else jax.P()
    return LayerOf(jax.P(None, *spec), jax.P()) if isinstance(value, LayerOf) else spec


def _compute(
    signature: _Signature, values: list[Any], sinks: list[Any], activations: list[Any], part: Any
) -> Any:
    """Does one device's work. `part` numbers its part of the batch, where that is needed."""

    def own_rows(weight: jax.Array, spec: PartitionSpec) -> jax.Array:
        dim = next((dim for dim, axes in enumerate(spec) if axes), None)
        if dim is None:
            return weight
        rows = weight.shape[dim] // signature.mesh_info.size
        return lax.dynamic_slice_in_dim(weight, part[0] * rows, rows, dim)

    routes = {i: route for i, route in enumerate(signature.routes) if route}
    inputs = [
        ops.gather_in_island(routes[i], sliced(x)) if i in routes else x
        for i, x in enumerate(values)
    ]
    reached = reachable(signature.graph, inputs, [i for i, route in routes.items() if route.masked])
    for i, route in routes.items():
        inputs[i] = ops.with_grad_sink(route, inputs[i], sinks[i], reached.get(i))
    work, weights, others = signature.work, iter(signature.graph(inputs)), iter(activations)
    operands = [
        own_rows(next(weights), spec) if deferred else next(others)
        for deferred, spec in zip(signature.deferred, work.in_specs, strict=True)
    ]
    if work.is_ragged:
        operands[2] = _own_groups(operands[2], part[0], len(operands[0]))
    return work.operation(*operands)


def _own_groups(sizes: jax.Array, part: jax.Array, rows: int) -> jax.Array:
    """Counts this device's rows in each of a ragged product's consecutive groups."""
    ends = jnp.clip(jnp.cumsum(sizes) - part * rows, 0, rows)
    return jnp.diff(ends, prepend=0).astype(sizes.dtype)
