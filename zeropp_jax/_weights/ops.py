"""Values and sinks as global arrays: how they are made, and what their transposes send."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._comm import buckets, coalescing
from zeropp_jax._comm.hops import encode_copy, encode_shard, gather, gather_encoded, reduce
from zeropp_jax._comm.route import Level, Route

Routes = tuple[Route, ...]


@functools.partial(jax.jit, static_argnums=0)
def make_value(route: Route, source: jax.Array) -> jax.Array:
    """`source` is the master, or the lasting copy if the route has one."""
    if route.copy == Level.DEVICE:
        return route.mesh_info.constrain(source, route.value_spec)
    layout, start = route.layout, route.copy or Level.SHARD
    encode = encode_copy if route.copy else encode_shard

    def up(part: jax.Array) -> jax.Array:
        value, dim = encode(part, route), next(iter(layout.stack), None)
        if route.value < Level.DEVICE or layout.local_dim is None or dim in (None, layout.node_dim):
            return gather(value, route, start, route.value)
        return _layer_by_layer(gather(value, route, start, Level.NODE), route)

    return route.mesh_info.per_device(up, _source_spec(route), route.value_spec)(source)


@functools.partial(jax.jit, static_argnums=0)
def make_values(routes: Routes, sources: list[jax.Array]) -> list[jax.Array]:
    """The same for the leaves of one bucket."""
    if routes[0].copy == Level.DEVICE:
        return list(map(make_value, routes, sources))
    up = functools.partial(buckets.gather_all, routes=routes)
    specs = list(map(_source_spec, routes))
    return routes[0].mesh_info.per_device(up, (specs,), [x.value_spec for x in routes])(sources)


@functools.partial(jax.jit, static_argnums=0)
def send_convoy(routes: Routes, values: list[jax.Array]) -> coalescing.Parcels:
    """Values of single layers at the shard level, gathered across nodes in one collective."""
    mesh_info = routes[0].mesh_info
    up = functools.partial(gather_encoded, route=routes[0], start=Level.SHARD, stop=Level.NODE)
    send = functools.partial(coalescing.send, collective=up)
    return mesh_info.per_device(send, ([x.value_spec for x in routes],), mesh_info.own_spec)(values)


@functools.partial(jax.jit, static_argnums=0)
def unpack_convoy(routes: Routes, parcels: coalescing.Parcels, sent: list[Any]) -> list[jax.Array]:
    """The values that were `sent`, at the node level."""
    mesh_info, specs = routes[0].mesh_info, [x.value_spec for x in routes]
    arrived = [dataclasses.replace(x, value=Level.NODE).value_spec for x in routes]
    return mesh_info.per_device(coalescing.unpack, (mesh_info.own_spec, specs), arrived)(
        parcels, sent
    )


def _source_spec(route: Route) -> jax.sharding.PartitionSpec:
    return (dataclasses.replace(route.layout, node_dim=None) if route.copy else route.layout).spec


def _layer_by_layer(value: jax.Array, route: Route) -> jax.Array:
    """A stack's in-node gather. All at once, putting it in order would take a second copy."""
    dim = route.layout.stack[0]
    one = route.with_layout(route.layout.without(dim))

    def layer(i: jax.Array) -> jax.Array:
        return gather(lax.dynamic_index_in_dim(value, i, 2, False), one, Level.NODE, Level.DEVICE)

    return jnp.moveaxis(lax.map(layer, jnp.arange(value.shape[2])), 0, dim)


@functools.partial(jax.jit, static_argnums=0)
def gather_whole(route: Route, value: jax.Array) -> jax.Array:
    up = functools.partial(gather, route=route, start=route.value, stop=Level.DEVICE)
    return route.mesh_info.per_device(up, route.value_spec, route.layout.whole_spec)(value)


@functools.partial(jax.jit, static_argnums=0)
def make_sink(route: Route, master: jax.Array) -> jax.Array:
    level = route.sink
    assert level is not None

    def down(partials: list[jax.Array]) -> list[jax.Array]:
        return [reduce(partials[0], route, level, Level.SHARD)[0]]

    return _sinks((route,), down, [master])[0]


@functools.partial(jax.jit, static_argnums=0)
def make_sinks(routes: Routes, masters: list[jax.Array]) -> list[jax.Array]:
    """The same for the leaves of one bucket."""
    return _sinks(routes, lambda xs: buckets.reduce_all([x[0] for x in xs], routes), masters)


def zeros(routes: Routes) -> list[jax.Array]:
    """What the sinks of these routes hold in the forward pass."""

    def own() -> list[jax.Array]:
        return [jnp.zeros(route.sink_shape, route.sum_dtype) for route in routes]

    return routes[0].mesh_info.per_device(own, (), [route.sink_spec for route in routes])()


def _sinks(routes: Routes, down: Callable[..., Any], masters: list[jax.Array]) -> list[jax.Array]:
    """Zeros, whose cotangents `down` turns into those of the masters, per device."""
    dtypes = [master.dtype for master in masters]
    specs = [route.sink_spec for route in routes], [route.layout.spec for route in routes]

    def send(partials: list[jax.Array]) -> list[jax.Array]:
        return [x.astype(dtype) for x, dtype in zip(down(partials), dtypes, strict=True)]

    def forward(masters: list[jax.Array]) -> list[jax.Array]:
        # `vmap` over masters must map their sinks too, or it would add up all their gradients.
        nothing = sum(x[None][:0].sum() for x in masters)
        return [x + jnp.astype(nothing, x.dtype) for x in zeros(routes)]

    sinks = jax.custom_vjp(forward)
    sinks.defvjp(
        lambda masters: (forward(masters), None),
        lambda _, partials: (routes[0].mesh_info.per_device(send, specs[:1], specs[1])(partials),),
    )
    return sinks(masters)


def fetch(route: Route, value: jax.Array) -> jax.Array:
    """In an island: the whole weight."""
    up = functools.partial(gather, route=route, start=route.value, stop=Level.DEVICE)
    # Unless the hops are per device along the user's axes too, each device there sends it all.
    return route.mesh_info.per_user_shard(up, route.value_spec, route.layout.whole_spec)(value)


def with_sink(route: Route, whole: jax.Array, sink: Any, reach: jax.Array | None) -> jax.Array:
    """A fetched weight, whose transpose sends this device's gradient to the sink."""
    level = route.sink
    if level is None:
        return whole

    def down(terms: list[jax.Array]) -> jax.Array:
        return reduce(_final(jnp.stack(terms)), route, Level.DEVICE, level)

    def backward(reach: jax.Array | None, gradient: jax.Array) -> Any:
        send = route.mesh_info.per_user_shard(down, route.layout.whole_spec, route.sink_spec)
        terms = [gradient] if reach is None else [gradient, reach.astype(gradient.dtype)]
        return None, send(terms), None

    tapped = jax.custom_vjp(lambda whole, *_: whole)
    tapped.defvjp(lambda whole, _, reach: (whole, reach), backward)
    return tapped(whole, sink, reach)


def without_derivative(message: str) -> Callable[[jax.Array], jax.Array]:
    """The identity, which raises with this message if it is differentiated."""

    def refuse(*_: Any) -> Any:
        raise ValueError(f"{message} Take the inner derivative inside the function that you wrap.")

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity


# The bytes that the hops carry have no derivative.
_final = without_derivative(
    "A wrapped function's gradient with respect to its parameters cannot be differentiated again."
)
