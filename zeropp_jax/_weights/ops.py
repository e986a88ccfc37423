"""Makes compute weights and gradient sinks as global arrays, by running the hops on each device.

A sink is zeros in the forward pass. Its collectives are in its transpose.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._comm import buckets, coalescing
from zeropp_jax._comm.hops import encode_copy, encode_shard, gather, gather_encoded, reduce
from zeropp_jax._comm.route import Level, Route, Schedule, make_route
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._sharding.placement import place, unsplit

Routes = tuple[Route, ...]
Arrays = list[jax.Array]


@functools.partial(jax.jit, static_argnums=0)
def make_compute_weights(routes: Routes, sources: Arrays) -> Arrays:
    """Encodes one leaf, or the leaves of one bucket, and all-gathers them to their compute level.

    `sources` are the masters, or the persistent copies if the routes have a `copy_level`.
    """
    first, specs = routes[0], [route.compute_spec for route in routes]
    pairs = zip(sources, routes, strict=True)
    sources = [_in_each_node(x, route) if route.split_unknown else x for x, route in pairs]
    if first.copy_level == Level.DEVICE:
        return list(map(first.mesh_info.constrain, sources, specs))

    def all_gather(parts: Arrays) -> Arrays:
        if first.schedule is Schedule.BUCKETED:
            return buckets.gather_all(parts, routes)
        return [_gather_leaf(parts[0], first)]

    layouts = [route.layout for route in routes]
    if first.copy_level:  # A copy is not split across nodes.
        layouts = [dataclasses.replace(x, node_dim=None) for x in layouts]
    return first.mesh_info.per_device(all_gather, ([x.spec for x in layouts],), specs)(sources)


@jax.named_scope("weights_cross_node")
def _in_each_node(x: jax.Array, route: Route) -> jax.Array:
    """Has XLA all-gather an array across nodes if it is split there. Else that sends nothing."""
    # The CPU back end would widen bfloat16, also if it could send the array before its view.
    bits = lax.optimization_barrier(x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x)
    return route.mesh_info.constrain(bits, route.layout.spec).view(x.dtype)


def _gather_leaf(part: jax.Array, route: Route) -> jax.Array:
    layout, start, stop = route.layout, route.copy_level or Level.SHARD, route.compute_level
    encoded = encode_copy(part, route) if route.copy_level else encode_shard(part, route)
    dim = next(iter(layout.stack), None)
    if stop < Level.DEVICE or layout.local_dim is None or dim is None or dim == layout.node_dim:
        return gather(encoded, route, start, stop)

    # Gathered inside the node all at once, a stack would need a second copy to be put in order.
    in_node, one = gather(encoded, route, start, Level.NODE), route.with_layout(layout.without(dim))

    def layer(i: jax.Array) -> jax.Array:
        return gather(lax.dynamic_index_in_dim(in_node, i, 2, False), one, Level.NODE, stop)

    return jnp.moveaxis(lax.map(layer, jnp.arange(in_node.shape[2])), 0, dim)


@functools.partial(jax.jit, static_argnums=0)
def gather_coalesced(routes: Routes, shards: Arrays) -> coalescing.FlatBuffers:
    """All-gathers the encoded shards of one layer's leaves across nodes, in one collective."""
    mesh_info, specs = routes[0].mesh_info, [route.compute_spec for route in routes]
    across = functools.partial(gather_encoded, route=routes[0], start=Level.SHARD, stop=Level.NODE)
    send = functools.partial(coalescing.communicate, collective=across)
    return mesh_info.per_device(send, (specs,), mesh_info.own_spec)(shards)


@functools.partial(jax.jit, static_argnums=0)
def split_coalesced(routes: Routes, buffers: coalescing.FlatBuffers, shards: Arrays) -> Arrays:
    """Splits what `gather_coalesced` made of `shards` into node-level compute weights."""
    mesh_info, specs = routes[0].mesh_info, [route.compute_spec for route in routes]
    in_node = [route.with_compute_level(Level.NODE).compute_spec for route in routes]
    split = mesh_info.per_device(coalescing.split, (mesh_info.own_spec, specs), in_node)
    return split(buffers, shards)


@functools.partial(jax.jit, static_argnums=0)
def gather_whole(route: Route, compute_weight: jax.Array) -> jax.Array:
    """All-gathers a compute weight the rest of the way, so that each device has the whole leaf."""
    return _to_device(route.mesh_info.per_device, route, compute_weight)


def gather_in_island(route: Route, compute_weight: jax.Array) -> jax.Array:
    """Does what `gather_whole` does, inside an island's `shard_map`."""
    # Unless the hops are per device along the user's axes too, each device there sends it all.
    return _to_device(route.mesh_info.per_user_shard, route, compute_weight)


def _to_device(shard_map: Callable[..., Any], route: Route, x: jax.Array) -> jax.Array:
    rest = functools.partial(gather, route=route, start=route.compute_level, stop=Level.DEVICE)
    return shard_map(rest, route.compute_spec, route.layout.whole_spec)(x)


@functools.partial(jax.jit, static_argnums=0)
def make_grad_sinks(routes: Routes, masters: Arrays) -> list[Any]:
    """Makes the sink of one leaf, or those of one bucket. A frozen leaf gets `None`.

    In the backward pass, the sinks' cotangents are reduce-scattered into the masters' gradients.
    """
    first, dtypes = routes[0], [master.dtype for master in masters]
    if (level := first.grad_sink_level) is None:
        return [None] * len(routes)

    def to_masters(partials: Arrays) -> Arrays:
        if first.schedule is Schedule.BUCKETED:
            shards = buckets.reduce_all([x[0] for x in partials], routes)
        else:
            shards = [reduce(partials[0], first, level, Level.SHARD)[0]]
        return [x.astype(dtype) for x, dtype in zip(shards, dtypes, strict=True)]

    def forward(masters: Arrays) -> Arrays:
        # `vmap` over masters must map their sinks too, or it would add up all their gradients.
        nothing = sum(x[None][:0].sum() for x in masters)
        return [x + jnp.astype(nothing, x.dtype) for x in zeros(routes)]

    specs = ([route.sink_spec for route in routes],), [route.layout.spec for route in routes]
    sinks = jax.custom_vjp(forward)
    sinks.defvjp(
        lambda masters: (forward(masters), None),
        lambda _, partials: (first.mesh_info.per_device(to_masters, *specs)(partials),),
    )
    return sinks(masters)


def zeros(routes: Routes) -> Arrays:
    """Returns what the sinks of these routes hold in the forward pass."""

    def own() -> Arrays:
        return [jnp.zeros(route.sink_shape, route.sum_dtype) for route in routes]

    return routes[0].mesh_info.per_device(own, (), [route.sink_spec for route in routes])()


def with_grad_sink(route: Route, whole: jax.Array, sink: Any, mask: jax.Array | None) -> jax.Array:
    """Returns an island's gathered weight. Backward, this device's gradient goes to `sink`."""
    if (level := route.grad_sink_level) is None:
        return whole

    def to_sink(terms: Arrays) -> jax.Array:
        return reduce(_final_gradient(jnp.stack(terms)), route, Level.DEVICE, level)

    def backward(mask: jax.Array | None, gradient: jax.Array) -> Any:
        specs = route.layout.whole_spec, route.sink_spec
        terms = [gradient] if mask is None else [gradient, mask.astype(gradient.dtype)]
        return None, route.mesh_info.per_user_shard(to_sink, *specs)(terms), None

    tapped = jax.custom_vjp(lambda whole, *_: whole)
    tapped.defvjp(lambda whole, _, mask: (whole, mask), backward)
    return tapped(whole, sink, mask)


@functools.partial(jax.jit, static_argnums=0)
def reduce_to_sink(route: Route, terms: jax.Array) -> jax.Array:
    """Turns the devices' partial gradients, along a first axis, into the cotangent of a sink."""

    def own(term: jax.Array) -> jax.Array:
        assert route.grad_sink_level is not None
        term = jnp.concatenate([term, jnp.ones_like(term)]) if route.masked else term
        return reduce(_final_gradient(term), route, Level.DEVICE, route.grad_sink_level)

    spec = route.with_sink_level(Level.DEVICE).sink_spec
    return route.mesh_info.per_device(own, spec, route.sink_spec)(terms)


@functools.partial(jax.jit, static_argnums=0)
def reduce_scatter(mesh_info: MeshInfo, terms: jax.Array) -> jax.Array:
    """Sums such terms with no codec, into an array that is split as a master of its shape is."""
    layout = place(unsplit(mesh_info, terms.shape[1:], ((),) * (terms.ndim - 1)), (), "")
    route = make_route(layout, terms.dtype, terms.dtype, None, (None, None))

    def own(term: jax.Array) -> jax.Array:
        return reduce(_final_gradient(term), route, Level.DEVICE, Level.SHARD)[0].astype(term.dtype)

    return mesh_info.per_device(own, mesh_info.batch_spec(), layout.spec)(terms)


@jax.custom_vjp
def first_order(master: jax.Array) -> jax.Array:
    """Returns `master`, but refuses a second derivative, which would miss the compute weight."""
    return master


def _without_derivative(message: str) -> Callable[[jax.Array], jax.Array]:
    """Makes an identity function that raises with this message if it is differentiated."""

    def refuse(*_: Any) -> Any:
        raise ValueError(f"{message} Take the inner derivative inside the function that you wrap.")

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity


# The bytes that the hops carry have no derivative.
_final_gradient = _without_derivative(
    "A wrapped function's gradient with respect to its parameters cannot be differentiated again."
)
_final_master = _without_derivative(
    "A wrapped function can be differentiated only once with respect to its parameters."
)
first_order.defvjp(lambda master: (_final_master(master), None), lambda _, gradient: (gradient,))
