"""Runs one operation per device, so that each device's gradient is seen before it is summed."""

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
from zeropp_jax._interpreter.expression import Expression, Recipe, linearize
from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._interpreter.reach import reach
from zeropp_jax._jaxpr.primitives import shape_of
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights.ops import fetch, with_sink
from zeropp_jax._weights.weight import Weight, own_value


@dataclasses.dataclass(frozen=True)
class _Work:
    """What each device does, and on which parts of the operands.

    Attributes:
      operation: Takes the operands, and returns the result or results.
      in_specs: How the operands are split. A weight is split only after it has been fetched.
      out_specs: How the results are split.
      is_ragged: Whether it is a ragged product, whose group sizes are those of all rows.
    """

    operation: Callable[..., Any]
    in_specs: tuple[PartitionSpec, ...]
    out_specs: Any
    is_ragged: bool = False


@dataclasses.dataclass(frozen=True)
class _Signature:
    """All of an island but its arrays.

    Attributes:
      mesh_info: The devices.
      work: What the island does.
      recipe: Makes the operands that are weights.
      routes: For each input of the recipe: its route, or `None` for a constant.
      lazy: Which operands are weights. The others are activations.
      refetch: Whether to drop the fetched weights, and fetch them again for the backward pass.
    """

    mesh_info: MeshInfo
    work: _Work
    recipe: Recipe
    routes: tuple[Route | None, ...]
    lazy: tuple[bool, ...]
    refetch: bool


def run_island(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, split: Island, operands: Sequence[Any], refetch: bool
) -> jax.Array:
    rows = shape_of(eqn.outvars[0])[split.result_dim] // mesh_info.size
    work = _Work(
        Operation.of(eqn.primitive, eqn.params).resized(split.result_dim, rows),
        tuple(map(mesh_info.batch_spec, split.operand_dims)),
        mesh_info.batch_spec(split.result_dim),
        is_ragged=eqn.primitive.name == "ragged_dot_general",
    )
    return _run(mesh_info, work, operands, refetch)


def run_own_island(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[Any], refetch: bool
) -> Sequence[jax.Array]:
    def body(*operands: Any) -> tuple[Any, ...]:
        return tuple(jax.core.eval_jaxpr(*open_jaxpr(eqn.params["jaxpr"]), *operands))

    work = _Work(body, tuple(eqn.params["in_specs"]), tuple(eqn.params["out_specs"]))
    return _run(mesh_info, work, operands, refetch)


def _run(mesh_info: MeshInfo, work: _Work, operands: Sequence[Any], refetch: bool) -> Any:
    recipe, inputs = linearize([x for x in operands if isinstance(x, Expression)])
    signature = _Signature(
        mesh_info,
        work,
        recipe,
        routes=tuple(x.route if isinstance(x, Weight) else None for x in inputs),
        lazy=tuple(isinstance(x, Expression) for x in operands),
        refetch=refetch,
    )
    values = [(x.value, x.entry) if isinstance(x, Weight) else (x, None) for x in inputs]
    sinks = [x.sink if isinstance(x, Weight) else None for x in inputs]
    activations = [x for x in operands if not isinstance(x, Expression)]
    return _island(signature, values, sinks, activations)


@functools.partial(jax.jit, static_argnums=0)
def _island(
    signature: _Signature, values: list[Any], sinks: list[Any], activations: list[Any]
) -> Any:
    mesh_info, routes, work = signature.mesh_info, signature.routes, signature.work
    travels = any(route and route.value < Level.DEVICE for route in routes)
    body: Callable[..., Any] = functools.partial(_compute, signature)
    if signature.refetch:
        body = jax.checkpoint(body, prevent_cse=travels)

    def per_device(values: Any, sinks: Any, activations: Any, part: Any) -> Any:
        if travels and mesh_info.platform == "cpu":
            # XLA's CPU back end would otherwise fetch every layer before it computes the first.
            # A whole stack stays out of it, or the backward pass would keep one for each turn.
            own = [value if entry is None else entry for value, entry in values]
            own, activations = lax.optimization_barrier((own, activations))
            pairs = zip(own, values, strict=True)
            values = [(x, None) if entry is None else (stack, x) for x, (stack, entry) in pairs]
        return body(values, sinks, activations, part)

    specs = list(zip(work.in_specs, signature.lazy, strict=True))
    in_specs = (
        [(_spec(route, entry), jax.P()) for route, (_, entry) in zip(routes, values, strict=True)],
        mesh_info.batch_spec(),
        [spec for spec, lazy in specs if not lazy],
        mesh_info.batch_spec(),
    )
    # XLA cannot always partition `lax.axis_index` along the user's own axes.
    numbered = work.is_ragged or any(lazy and any(spec) for spec, lazy in specs)
    run = mesh_info.per_batch_shard(per_device, in_specs, work.out_specs)
    return run(values, sinks, activations, jnp.arange(mesh_info.size) if numbered else None)


def _spec(route: Route | None, entry: jax.Array | None) -> PartitionSpec:
    return jax.P(*[None] * (entry is not None), *route.value_spec) if route else jax.P()


def _compute(
    signature: _Signature, values: list[Any], sinks: list[Any], activations: list[Any], part: Any
) -> Any:
    """`part` holds the number of this device's part of the batch, where that matters."""

    def own_rows(weight: jax.Array, spec: PartitionSpec) -> jax.Array:
        dim = next((dim for dim, axes in enumerate(spec) if axes), None)
        if dim is None:
            return weight
        rows = weight.shape[dim] // signature.mesh_info.size
        return lax.dynamic_slice_in_dim(weight, part[0] * rows, rows, dim)

    routes = {i: route for i, route in enumerate(signature.routes) if route}
    inputs = [
        fetch(routes[i], own_value(*x)) if i in routes else x[0] for i, x in enumerate(values)
    ]
    reached = reach(signature.recipe, inputs, [i for i, route in routes.items() if route.masked])
    for i, route in routes.items():
        inputs[i] = with_sink(route, inputs[i], sinks[i], reached.get(i))
    work, weights, others = signature.work, iter(signature.recipe(inputs)), iter(activations)
    operands = [
        own_rows(next(weights), spec) if lazy else next(others)
        for lazy, spec in zip(signature.lazy, work.in_specs, strict=True)
    ]
    if work.is_ragged:
        operands[2] = _own_groups(operands[2], part[0], len(operands[0]))
    return work.operation(*operands)


def _own_groups(sizes: jax.Array, part: jax.Array, rows: int) -> jax.Array:
    """How many of this device's rows are in each of a ragged product's consecutive groups."""
    ends = jnp.clip(jnp.cumsum(sizes) - part * rows, 0, rows)
    return jnp.diff(ends, prepend=0).astype(sizes.dtype)
