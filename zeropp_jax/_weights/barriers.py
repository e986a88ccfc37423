"""Barriers that order traffic among a computation's activations, in one pass or the other.

`inputs` is any tree, of which the arrays of numbers are tied. Unlike JAX's own barrier, these make
no derivative out of a constant and no array out of a zero, so an unused gradient is never sent.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from zeropp_jax._comm import coalescing
from zeropp_jax._comm.hops import exchange_across, leave_node, own_reach, sum_arrivals
from zeropp_jax._comm.route import Level
from zeropp_jax._compat import register_dce
from zeropp_jax._weights import ops

Arrays = list[jax.Array]


def tie(inputs: Any, values: Any) -> tuple[Any, Any]:
    """Forward, neither is used before both are there."""
    arrays, rebuild = _activations(inputs)
    arrays, values = _barrier((arrays, values))
    return rebuild(arrays), values


def tie_backward(inputs: Any, sinks: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Backward, neither's gradient is used before both are there. A sink may be `None`."""
    arrays, rebuild = _activations(inputs)
    sinks, tree = jax.tree.flatten(list(sinks))
    arrays, sinks = _hold((), arrays, sinks)
    return rebuild(arrays), jax.tree.unflatten(tree, sinks)


def hold(routes: ops.Routes, inputs: Any, sinks: Arrays) -> tuple[Any, Arrays]:
    """`inputs`, and a sink for each route, whose transpose sends its gradient on to `sinks`.

    All of them cross nodes in one collective, which ends when the gradients of `inputs` are there.
    """
    arrays, rebuild = _activations(inputs)
    arrays, holders = _hold(routes, arrays, sinks)
    return rebuild(arrays), holders


def _activations(inputs: Any) -> tuple[Arrays, Callable[[Arrays], Any]]:
    """The arrays of numbers in a tree, and a function that puts others in their place."""
    flat, tree = jax.tree.flatten(inputs)
    places = [
        i
        for i, x in enumerate(flat)
        if isinstance(x, jax.Array) and x.ndim and jnp.issubdtype(x.dtype, jnp.number)
    ]

    def rebuild(arrays: Arrays) -> Any:
        return jax.tree.unflatten(tree, _updated(flat, dict(zip(places, arrays, strict=True))))

    return [flat[i] for i in places], rebuild


def _updated(values: Sequence[Any], new: dict[int, jax.Array]) -> list[Any]:
    return [new.get(i, x) for i, x in enumerate(values)]


def _live(derivatives: Sequence[Any]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(derivatives) if not isinstance(x, ad.Zero)}


@jax.custom_jvp
def _barrier(tree: Any) -> Any:
    return lax.optimization_barrier(tree)


_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents), symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Hold:
    """A linear operation on some inputs and then some sinks, which leaves the inputs as they are.

    It is a primitive, since a `custom_vjp` would make derivatives out of constants, and a scan's
    gradient can lose the rule of a `custom_jvp`.

    Attributes:
      inputs: How many there are.
      routes: Those of the sinks. Without any, gradients pass as they are.
      mapped: How many leading dimensions `vmap` has given the sinks.
    """

    inputs: int
    routes: ops.Routes = ()
    mapped: int = 0

    def __call__(self, *operands: Any) -> Arrays:
        return _hold_p.bind(*operands, hold=self)

    def only(self, places: Collection[int]) -> Self:
        routes = tuple(x for i, x in enumerate(self.routes, self.inputs) if i in places)
        return type(self)(sum(i < self.inputs for i in places), routes, self.mapped)


def _hold(routes: ops.Routes, inputs: Arrays, sinks: Arrays) -> tuple[Arrays, Arrays]:
    results = _Hold(len(inputs), routes)(*inputs, *sinks)
    return results[: len(inputs)], results[len(inputs) :]


def _hold_impl(*operands: Any, hold: _Hold) -> Arrays:
    if not hold.routes:
        return list(operands)
    mapped = operands[-1].shape[: hold.mapped]
    return [*operands[: hold.inputs], *(lax.broadcast(x, mapped) for x in ops.zeros(hold.routes))]


def _hold_types(*avals: Any, hold: _Hold) -> list[Any]:
    results = jax.eval_shape(functools.partial(_hold_impl, hold=hold), *avals)
    return [
        x.update(shape=y.shape, dtype=y.dtype, sharding=x.sharding.update(spec=jax.P()))
        if hold.routes and i >= hold.inputs
        else x
        for i, (x, y) in enumerate(zip(avals, results, strict=True))
    ]


def _hold_jvp(primals: Arrays, tangents: Sequence[Any], *, hold: _Hold) -> tuple[Arrays, Any]:
    """Leaves out what is not differentiated, so that inputs alone keep their forward derivative."""
    results, live = hold(*primals), _live(tangents)
    if any(i >= hold.inputs for i in live):
        live = dict(zip(live, hold.only(live)(*live.values()), strict=True))
    return results, _updated([ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results], live)


def _hold_transpose(cotangents: Sequence[Any], *_: Any, hold: _Hold) -> list[Any]:
    live = _live(cotangents)
    inputs = {i: x for i, x in live.items() if i < hold.inputs}
    sinks = {i: x for i, x in live.items() if i >= hold.inputs}
    if sinks and hold.routes:
        cross = functools.partial(_cross, hold.only(sinks).routes)
        for _level in range(hold.mapped):
            cross = jax.vmap(cross, (None, 0), (None, 0))
        inputs, shards = cross(inputs, list(sinks.values()))
        sinks = dict(zip(sinks, shards, strict=True))
    elif sinks:
        inputs, sinks = lax.optimization_barrier((inputs, sinks))
    return _updated([None] * len(cotangents), inputs | sinks)


def _hold_batch(operands: Arrays, dims: Sequence[Any], *, hold: _Hold) -> tuple[Arrays, Any]:
    sinks = list(zip(operands, dims, strict=True))[hold.inputs :]
    size = next((x.shape[dim] for x, dim in sinks if dim is not None), None)
    if not hold.routes or size is None:
        return hold(*operands), dims
    operands = [*operands[: hold.inputs], *(batching.bdim_at_front(*x, size) for x in sinks)]
    results = dataclasses.replace(hold, mapped=hold.mapped + 1)(*operands)
    return results, [*dims[: hold.inputs], *[0] * len(sinks)]


def _hold_dce(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    places = [i for i, is_used in enumerate(used) if is_used]
    invars, outvars = [eqn.invars[i] for i in places], [eqn.outvars[i] for i in places]
    params = {"hold": eqn.params["hold"].only(places)}
    return used, eqn.replace(invars=invars, outvars=outvars, params=params) if places else None


_hold_p = core.Primitive("hold")
_hold_p.multiple_results = True
_hold_p.def_impl(_hold_impl)
_hold_p.def_abstract_eval(_hold_types)
mlir.register_lowering(_hold_p, mlir.lower_fun(_hold_impl))
ad.primitive_jvps[_hold_p] = _hold_jvp
ad.primitive_transposes[_hold_p] = _hold_transpose
batching.primitive_batchers[_hold_p] = _hold_batch
register_dce(_hold_p, _hold_dce)


@functools.partial(jax.jit, static_argnums=0)
def _cross(routes: ops.Routes, inputs: Any, partials: Arrays) -> tuple[Any, Arrays]:
    mesh_info = routes[0].mesh_info
    levels = [route.sink or Level.NODE for route in routes]

    def encode(partials: Arrays) -> tuple[Arrays, list[Any]]:
        each = partials, routes, levels
        return list(map(leave_node, *each)), list(map(own_reach, *each))

    def receive(parcels: coalescing.Parcels, wires: Arrays, reaches: list[Any]) -> Arrays:
        arrived = coalescing.unpack(parcels, wires)
        return [x[None] for x in map(sum_arrivals, arrived, routes, reaches)]

    own, specs = mesh_info.own_spec, [route.sink_spec for route in routes]
    send = functools.partial(
        coalescing.send, collective=functools.partial(exchange_across, mesh_info=mesh_info)
    )
    wires, reaches = mesh_info.per_device(encode, (specs,), own)(partials)
    inputs, parcels = lax.optimization_barrier(
        (inputs, mesh_info.per_device(send, own, own)(wires))
    )
    specs = [dataclasses.replace(route, sink=Level.SHARD).sink_spec for route in routes]
    return inputs, mesh_info.per_device(receive, own, specs)(parcels, wires, reaches)
