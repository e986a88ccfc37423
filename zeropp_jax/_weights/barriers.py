"""Barriers that order collectives relative to activations, in the forward or the backward pass.

`inputs` is any tree, whose numeric arrays pass through the barrier. JAX's own barrier acts in both
passes, and turns symbolic zeros into arrays. These do not, so an unused gradient is never sent.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from zeropp_jax._comm import coalescing
from zeropp_jax._comm.hops import all_to_all_cross_node, encode_node_sum, sum_received
from zeropp_jax._comm.route import Level
from zeropp_jax._compat import register_dce
from zeropp_jax._weights.ops import Arrays, Routes, zeros
from zeropp_jax._weights.weight import LayerOf

Sinks = dict[int, jax.Array]


def forward_barrier(inputs: Any, values: Any) -> tuple[Any, Any]:
    """Returns both arguments. In the forward pass, neither can be used until both exist."""
    arrays, values = _barrier((_activations(inputs), values))
    return _with_activations(inputs, arrays), values


def backward_barrier(inputs: Any, sinks: Sinks) -> tuple[Any, Sinks]:
    """Returns both arguments. Neither's gradient can be used until both gradients exist."""
    return defer_reduce((), inputs, sinks)


def defer_reduce(routes: Routes, inputs: Any, sinks: Sinks) -> tuple[Any, Sinks]:
    """Delays the cross-node half of these weights' reduce-scatter, to overlap it with compute.

    `sinks` take gradient shards. The new sinks take sums at each route's level, which then cross
    nodes in one coalesced all-to-all. That has to end only when the gradients of `inputs` are
    complete, so it runs beside the backward pass of whatever uses `inputs`.

    Returns:
      `inputs`, and the new sinks.
    """
    arrays = _activations(inputs)
    results = _Deferral(len(arrays), routes)(*arrays, *sinks.values())
    return _with_activations(inputs, results), dict(zip(sinks, results[len(arrays) :], strict=True))


def island_barrier(compute_weights: list[Any], activations: list[Any]) -> tuple[Any, Any]:
    """Holds back an island's all-gathers until its activations exist.

    XLA's CPU back end would otherwise gather every layer before it computes the first. Of a
    `LayerOf`, only the index passes, or the backward pass would keep a stack for each iteration.
    """
    held = [x.layer if isinstance(x, LayerOf) else x for x in compute_weights]
    held, activations = lax.optimization_barrier((held, activations))
    pairs = zip(compute_weights, held, strict=True)
    return [LayerOf(x.stack, y) if isinstance(x, LayerOf) else y for x, y in pairs], activations


def _is_activation(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.number)


def _activations(inputs: Any) -> Arrays:
    return list(filter(_is_activation, jax.tree.leaves(inputs)))


def _with_activations(inputs: Any, arrays: Arrays) -> Any:
    """Replaces the activations in a tree with the first of `arrays`."""
    remaining = iter(arrays)
    return jax.tree.map(lambda x: next(remaining) if _is_activation(x) else x, inputs)


def _updated(values: Sequence[Any], new: dict[int, jax.Array]) -> list[Any]:
    return [new.get(i, x) for i, x in enumerate(values)]


def _live(derivatives: Sequence[Any]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(derivatives) if not isinstance(x, ad.Zero)}


@jax.custom_jvp
def _barrier(tree: Any) -> Any:
    return lax.optimization_barrier(tree)


_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents), symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Deferral:
    """The parameters of the primitive behind `defer_reduce`: it takes inputs, and then sinks.

    It is a primitive, since a `custom_vjp` would make derivatives out of constants, and a scan's
    gradient can lose the rule of a `custom_jvp`.

    Attributes:
      inputs: How many operands are inputs, which it returns unchanged.
      routes: Those of the new sinks. Without any, it is only a barrier on the gradients.
      mapped: How many leading dimensions `vmap` has given the sinks.
    """

    inputs: int
    routes: Routes = ()
    mapped: int = 0

    def __call__(self, *operands: Any) -> Arrays:
        return _defer_p.bind(*operands, op=self)

    def only(self, places: Collection[int]) -> Self:
        routes = tuple(x for i, x in enumerate(self.routes, self.inputs) if i in places)
        return type(self)(sum(i < self.inputs for i in places), routes, self.mapped)


def _defer_impl(*operands: Any, op: _Deferral) -> Arrays:
    if not op.routes:
        return list(operands)
    mapped = operands[-1].shape[: op.mapped]
    return [*operands[: op.inputs], *(lax.broadcast(x, mapped) for x in zeros(op.routes))]


def _defer_types(*avals: Any, op: _Deferral) -> list[Any]:
    if not op.routes:
        return list(avals)
    sinks = jax.eval_shape(functools.partial(_defer_impl, op=op), *avals)[op.inputs :]
    like = avals[-1].update(sharding=avals[-1].sharding.update(spec=jax.P()))
    return [*avals[: op.inputs], *(like.update(shape=x.shape, dtype=x.dtype) for x in sinks)]


def _defer_jvp(primals: Arrays, tangents: Sequence[Any], *, op: _Deferral) -> tuple[Arrays, Any]:
    """Leaves out what is not differentiated, so that inputs alone keep their forward derivative."""
    results, live = op(*primals), _live(tangents)
    if any(i >= op.inputs for i in live):
        live = dict(zip(live, op.only(live)(*live.values()), strict=True))
    return results, _updated([ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results], live)


def _defer_transpose(cotangents: Sequence[Any], *_: Any, op: _Deferral) -> list[Any]:
    live = _live(cotangents)
    inputs = {i: x for i, x in live.items() if i < op.inputs}
    sinks = {i: x for i, x in live.items() if i >= op.inputs}
    if sinks and op.routes:
        reduce = functools.partial(_reduce_across, op.only(sinks).routes)
        for _level in range(op.mapped):
            reduce = jax.vmap(reduce, (None, 0), (None, 0))
        inputs, shards = reduce(inputs, list(sinks.values()))
        sinks = dict(zip(sinks, shards, strict=True))
    elif sinks:
        inputs, sinks = lax.optimization_barrier((inputs, sinks))
    return _updated([None] * len(cotangents), inputs | sinks)


def _defer_batch(operands: Arrays, dims: Sequence[Any], *, op: _Deferral) -> tuple[Arrays, Any]:
    sinks = list(zip(operands, dims, strict=True))[op.inputs :]
    size = next((x.shape[dim] for x, dim in sinks if dim is not None), None)
    if not op.routes or size is None:
        return op(*operands), dims
    operands = [*operands[: op.inputs], *(batching.bdim_at_front(*x, size) for x in sinks)]
    results = dataclasses.replace(op, mapped=op.mapped + 1)(*operands)
    return results, [*dims[: op.inputs], *[0] * len(sinks)]


def _defer_dce(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    places = [i for i, is_used in enumerate(used) if is_used]
    invars, outvars = [eqn.invars[i] for i in places], [eqn.outvars[i] for i in places]
    params = {"op": eqn.params["op"].only(places)}
    return used, eqn.replace(invars=invars, outvars=outvars, params=params) if places else None


_defer_p = core.Primitive("defer_reduce")
_defer_p.multiple_results = True
_defer_p.def_impl(_defer_impl)
_defer_p.def_abstract_eval(_defer_types)
mlir.register_lowering(_defer_p, mlir.lower_fun(_defer_impl))
ad.primitive_jvps[_defer_p] = _defer_jvp
ad.primitive_transposes[_defer_p] = _defer_transpose
batching.primitive_batchers[_defer_p] = _defer_batch
register_dce(_defer_p, _defer_dce)


@functools.partial(jax.jit, static_argnums=0)
def _reduce_across(routes: Routes, inputs: Any, partials: Arrays) -> tuple[Any, Arrays]:
    """Reduce-scatters partial gradients across nodes, and ends that in a barrier with `inputs`."""
    mesh_info, own = routes[0].mesh_info, routes[0].mesh_info.own_spec
    levels = [route.grad_sink_level or Level.NODE for route in routes]

    def encode(partials: Arrays) -> tuple[Arrays, list[Any]]:
        pairs = list(map(encode_node_sum, partials, routes, levels))
        return [wire for wire, _ in pairs], [kept for _, kept in pairs]

    def send(payloads: Arrays) -> coalescing.FlatBuffers:
        return coalescing.communicate(payloads, lambda x: all_to_all_cross_node(x, mesh_info))

    def receive(buffers: coalescing.FlatBuffers, payloads: Arrays, kept: list[Any]) -> Arrays:
        received = coalescing.split(buffers, payloads)
        return [x[None] for x in map(sum_received, received, routes, kept)]

    specs = [route.sink_spec for route in routes]
    payloads, kept = mesh_info.per_device(encode, (specs,), own)(partials)
    buffers = mesh_info.per_device(send, own, own)(payloads)
    inputs, buffers = lax.optimization_barrier((inputs, buffers))
    specs = [route.with_sink_level(Level.SHARD).sink_spec for route in routes]
    return inputs, mesh_info.per_device(receive, own, specs)(buffers, payloads, kept)
