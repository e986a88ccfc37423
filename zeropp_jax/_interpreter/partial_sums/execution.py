"""Carries out the analysis's decisions. A value is an ordinary global array, or `Terms`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._interpreter.partial_sums.analysis import Action, Enter, PerDevice, Whole
from zeropp_jax._interpreter.partial_sums.shard_maps import Unsummed, run_unsummed
from zeropp_jax._jaxpr.higher_order import Form, solve_of
from zeropp_jax._jaxpr.interpret import interpret, source_of
from zeropp_jax._jaxpr.primitives import Tag, has_tag
from zeropp_jax._sharding.explicit_axes import bind_typed, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import ops

# A smaller sum is left to XLA's all-reduce, which sends more bytes, but in one collective.
_REDUCE_SCATTER_SIZE = 2**14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """The sum of `array` over its first dimension, along which each device has one entry."""

    array: jax.Array

    def __post_init__(self) -> None:
        vars(self)["sums"] = []  # With the trace that each was made in, so that uses share one.


def run(
    mesh_info: MeshInfo, jaxpr: Any, actions: Sequence[Action], inputs: Sequence[Any]
) -> list[Any]:
    """Evaluates a jaxpr, whose inputs are `Terms` where its analysis took them to be partial."""
    remaining = iter(actions)

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        action = next(remaining)
        with source_of(eqn):
            if isinstance(action, Whole):
                return bind_typed(mesh_info, eqn, [summed(mesh_info, x) for x in operands])
            if isinstance(action, Unsummed):
                wholes = [summed(mesh_info, x) for x in operands]
                results = enumerate(run_unsummed(mesh_info, eqn, action, wholes))
                return [Terms(x) if i in action.partial else x for i, x in results]
            operands = [untyped(mesh_info, x) for x in operands]
            if isinstance(action, Enter):
                return _enter(mesh_info, eqn, action, operands)
            return _terms_of(mesh_info, eqn, action, operands)

    return [untyped(mesh_info, x) for x in interpret(jaxpr, inputs, apply)]


def summed(mesh_info: MeshInfo, x: Any) -> Any:
    """Returns a value as an ordinary array. A large sum is reduce-scattered, with no codec."""
    if not isinstance(x, Terms):
        return x
    terms, sums, trace = x.array, vars(x)["sums"], core.get_opaque_trace_state()
    if not (sums and sums[-1][0] == trace):
        is_large = terms.size >= _REDUCE_SCATTER_SIZE * len(terms)
        if is_large and jnp.issubdtype(terms.dtype, jnp.floating):
            sums.append((trace, ops.reduce_scatter(mesh_info, terms)))
        else:
            sums.append((trace, terms.sum(0).astype(terms.dtype)))
    return sums[-1][1]


def as_terms(mesh_info: MeshInfo, x: Any) -> Terms:
    """Returns a value as terms. An ordinary array becomes the first device's, beside zeros."""
    if isinstance(x, Terms):
        return x
    x = jnp.asarray(x)
    is_first = jnp.expand_dims(jnp.arange(mesh_info.size) == 0, range(1, 1 + x.ndim))
    return Terms(jnp.where(is_first, x, jnp.zeros((), x.dtype)))


def _held(mesh_info: MeshInfo, values: Sequence[Any], partial: Sequence[bool]) -> list[Any]:
    pairs = zip(values, partial, strict=False)
    return [(as_terms if is_partial else summed)(mesh_info, x) for x, is_partial in pairs]


def _terms_of(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, action: PerDevice, operands: list[Any]
) -> list[Terms]:
    operands = _held(mesh_info, operands, [i in action.terms for i in range(len(operands))])
    if has_tag(eqn, Tag.IDENTITY):
        return operands
    return _per_device(mesh_info, Operation.of(eqn.primitive, eqn.params), action, operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _per_device(
    mesh_info: MeshInfo, operation: Operation, action: PerDevice, operands: list[Any]
) -> list[Terms]:
    def own(operands: list[Any]) -> list[Terms]:
        results = operation(*(x.array[0] if isinstance(x, Terms) else x for x in operands))
        return [Terms(x[None]) for x in jax.tree.leaves(results)]

    specs = [mesh_info.batch_spec(0 if i in action.terms else d) for i, d in enumerate(action.dims)]
    return mesh_info.per_batch_shard(own, (specs,), mesh_info.batch_spec())(operands)


def _enter(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, action: Enter, operands: list[Any]
) -> list[Any]:
    nested, params = action.nested, eqn.params
    if solver := solve_of(eqn):
        operands = [operands[i] for i in solver[1]]
    control, consts, carry, stacks = nested.split(operands)
    control = [summed(mesh_info, x) for x in control]
    carry = _held(mesh_info, carry, action.partial)

    def body(inputs: Sequence[Any] = (), branch: int = 0) -> list[Any]:
        results = run(mesh_info, nested.bodies[branch], action.bodies[branch], [*consts, *inputs])
        return _held(mesh_info, results, action.partial)

    def goes_on(carry: list[Any]) -> jax.Array:
        wholes = [Whole()] * len(nested.test.eqns)
        return run(mesh_info, nested.test, wholes, [*control, *carry])[0]

    def iteration(carry: list[Any], layers: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body([*carry, *layers])
        return results[: len(carry)], results[len(carry) :]

    match nested.form:
        case Form.COND:
            branches = [functools.partial(body, (), i) for i in range(len(nested.bodies))]
            return lax.switch(control[0], branches)
        case Form.WHILE:
            return lax.while_loop(goes_on, body, carry)
        case Form.SCAN:
            options = {name: params[name] for name in ("length", "reverse", "unroll")}
            carry, stacked = lax.scan(iteration, carry, list(map(_swapped, stacks)), **options)
            return [*carry, *map(_swapped, stacked)]
        case Form.REMAT if params["differentiated"]:  # XLA must not merge it with the first pass.
            consts = lax.optimization_barrier(consts)
    return body()


def _swapped(stack: Any) -> Any:
    """Swaps the axis of devices with that of a scan's iterations."""
    return Terms(jnp.swapaxes(stack.array, 0, 1)) if isinstance(stack, Terms) else stack
