"""Moves some weights' cross-node traffic beside the computation before the one that uses them.

Both ends are tied to that computation's inputs. Forward, the weights set out once those are there.
Backward, their gradients have to arrive by the time that those inputs' gradients are complete.
XLA's scheduler would otherwise bunch the collectives, since it takes every link to be a fast one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from zeropp_jax._comm import coalescing
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._weights import ops
from zeropp_jax._weights.barriers import hold, tie, tie_backward
from zeropp_jax._weights.weight import Weight, own_value


@dataclasses.dataclass(frozen=True)
class PrefetchHandle:
    """Weights that are on their way.

    Attributes:
      weights: All of them.
      crossing: The routes of those that are in the parcels, by place. Their values are shards.
      parcels: What the cross-node collective brings.
    """

    weights: list[Weight]
    crossing: dict[int, Route]
    parcels: coalescing.Parcels

    def wait(self, inputs: Any) -> tuple[Any, list[Weight]]:
        """Returns `inputs`, and the weights for `finish_gather`, whose collectives end first."""
        values = {
            i: x.value
            for i, x in enumerate(self.weights)
            if x.route and not x.route.early and _in_transit(x.route).value == Level.DEVICE
        }
        inputs, (parcels, values) = tie(inputs, (self.parcels, values))
        inputs, sinks = tie_backward(inputs, [x.sink for x in self.weights])
        if self.crossing:
            sent = [self.weights[i].value for i in self.crossing]
            arrived = ops.unpack_convoy(tuple(self.crossing.values()), parcels, sent)
            values |= dict(zip(self.crossing, arrived, strict=True))
        return inputs, [
            dataclasses.replace(x, value=values.get(i, x.value), sink=sinks[i])
            for i, x in enumerate(self.weights)
        ]


def start_prefetch(inputs: Any, weights: Sequence[Weight]) -> tuple[Any, PrefetchHandle]:
    """Starts whole leaves or single layers on their way to the node, once `inputs` are there."""
    weights, crossing, parcels = list(weights), {}, {}
    routes = {i: x.route for i, x in enumerate(weights) if x.route}

    starts = {
        i: x.source if x.value is None else x.value
        for i, x in enumerate(weights)
        if x.value is None or (x.entry is None and routes[i].value < Level.DEVICE)
    }
    if starts:
        inputs, starts = tie(inputs, starts)
    for i, start in starts.items():
        if weights[i].value is not None:
            weights[i] = dataclasses.replace(weights[i], value=start)
            continue
        if routes[i].crosses_once:
            crossing[i] = dataclasses.replace(routes[i], value=Level.SHARD)
        weights[i] = _with_parts(weights[i], ops.make_value(crossing.get(i, routes[i]), start))
    if crossing:
        parcels = ops.send_convoy(tuple(crossing.values()), [weights[i].value for i in crossing])

    sinks = {i: x.sink for i, x in enumerate(weights) if x.sink is not None and _crosses(x.route)}
    if sinks:
        held = tuple(holding(routes[i]) for i in sinks)
        inputs, holders = hold(held, inputs, list(sinks.values()))
        for i, route, holder in zip(sinks, held, holders, strict=True):
            weights[i] = dataclasses.replace(weights[i], sink=holder, route=route)
    return inputs, PrefetchHandle(weights, crossing, parcels)


def finish_gather(weight: Weight) -> Weight:
    """A weight that was sent ahead, brought the rest of the way to its value's level."""
    route = weight.route
    if route is None or route.early or _in_transit(route) == route:
        return weight
    return dataclasses.replace(weight, value=ops.gather_whole(_in_transit(route), weight.value))


def gather_layer(weights: Sequence[Any]) -> dict[Weight, Weight]:
    """A scanned layer's leaves, from shards to the node, for `remat` to fetch again backward.

    One collective that depends on nothing but the turn's number is what XLA can run a turn early.
    """
    weights = [x for x in weights if x.entry is not None and not x.route.layout.stack]
    weights = [x for x in weights if x.route.layout.node_dim is not None]
    if not weights:
        return {}
    routes = tuple(x.route for x in weights)
    sent = [own_value(x.value, x.entry) for x in weights]
    values = ops.unpack_convoy(routes, ops.send_convoy(routes, sent), sent)
    return {
        x: dataclasses.replace(
            x, value=value, entry=None, route=dataclasses.replace(x.route, value=Level.NODE)
        )
        for x, value in zip(weights, values, strict=True)
    }


def is_refetched(x: Any) -> bool:
    """Whether it is a scanned layer that is gathered from shards in both passes."""
    route = x.route if isinstance(x, Weight) else None
    return route is not None and route.early and route.value == Level.SHARD


def holding(route: Route) -> Route:
    """The route of a leaf whose gradient waits in its node."""
    assert route.sink is not None
    return dataclasses.replace(route, sink=max(route.sink, Level.NODE))


def _with_parts(weight: Weight, value: jax.Array) -> Weight:
    """Across nodes the new sink is the shard's, since `hold` makes those above it."""
    route, sink = weight.route, None
    if route is not None and route.sink is not None:
        if route.mesh_info.nodes > 1:
            route = dataclasses.replace(route, sink=Level.SHARD)
        sink = ops.make_sink(route, weight.master)
    return dataclasses.replace(weight, value=value, sink=sink, route=route, copy=None)


def _in_transit(route: Route) -> Route:
    """Run back to back, the in-node hop would take up the time that the slow one needs."""
    return dataclasses.replace(route, value=Level.NODE) if route.crosses_once else route


def _crosses(route: Route | None) -> bool:
    return route is not None and route.sink == Level.SHARD and route.mesh_info.nodes > 1
