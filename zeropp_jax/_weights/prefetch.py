"""Overlaps a layer's cross-node collectives with the compute of the layer before it.

Barriers on that layer's input activations fix both ends. Forward, the all-gather starts once those
inputs exist. Backward, the gradients must have crossed nodes by the time that the inputs' gradients
are complete. Without barriers XLA would bunch the collectives: it takes every link to be fast.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from zeropp_jax._comm.route import Level, Route, Schedule
from zeropp_jax._weights import ops
from zeropp_jax._weights.barriers import backward_barrier, defer_reduce, forward_barrier
from zeropp_jax._weights.weight import LayerOf, PendingWeight, ReadyWeight, grad_sinks


@dataclasses.dataclass(frozen=True)
class PrefetchHandle:
    """Weights whose all-gather has been started.

    Attributes:
      weights: All of them.
      crossing: By position, the shard-level routes of those in the cross-node collective. Their
        compute weights are still the shards that were sent.
      buffers: The result of that collective.
    """

    weights: list[ReadyWeight]
    crossing: dict[int, Route]
    buffers: Any

    def wait(self, inputs: Any) -> tuple[Any, list[ReadyWeight]]:
        """Ends the prefetch before `inputs` are used. Returns them, and weights to finish."""
        weights = dict(enumerate(self.weights))
        gathered = {
            i: x.compute_weight
            for i, x in weights.items()
            if _is_prefetched_whole(x.route) and not x.route.crosses_once
        }
        inputs, (buffers, gathered) = forward_barrier(inputs, (self.buffers, gathered))
        inputs, sinks = backward_barrier(inputs, grad_sinks(self.weights))
        if self.crossing:
            shards = [weights[i].compute_weight for i in self.crossing]
            in_node = ops.split_coalesced(tuple(self.crossing.values()), buffers, shards)
            gathered |= dict(zip(self.crossing, in_node, strict=True))
        for i, x in weights.items():
            compute = gathered.get(i, x.compute_weight)
            weights[i] = dataclasses.replace(x, compute_weight=compute, grad_sink=sinks.get(i))
        return inputs, list(weights.values())


def start_prefetch(inputs: Any, group: Sequence[Any]) -> tuple[Any, PrefetchHandle]:
    """Starts to all-gather some weights as soon as the activations `inputs` exist.

    Args:
      inputs: The inputs of the compute that is to hide the collectives. It may be empty.
      group: Pending or ready weights, each a leaf without layers or one layer of a stack.

    Returns:
      The inputs to compute with, and a handle to wait on after that compute.
    """
    sources = list(map(_source, group))
    if any(x is not None for x in sources):
        inputs, sources = forward_barrier(inputs, sources)
    weights = list(map(_prepare_prefetch, group, sources))
    crossing = {
        i: x.route.with_compute_level(Level.SHARD)
        for i, x in enumerate(group)
        if isinstance(x, PendingWeight) and x.route.crosses_once
    }
    shards = [weights[i].compute_weight for i in crossing]
    buffers = ops.gather_coalesced(tuple(crossing.values()), shards) if crossing else None

    # These gradients wait in their node for one layer, and then cross nodes together.
    deferred = {
        i: x.route.with_sink_level(max(group[i].route.grad_sink_level, Level.NODE))
        for i, x in enumerate(weights)
        if x.route.grad_sink_level == Level.SHARD and x.route.mesh_info.nodes > 1
    }
    if deferred:
        sinks = {i: weights[i].grad_sink for i in deferred}
        inputs, sinks = defer_reduce(tuple(deferred.values()), inputs, sinks)
        for i, route in deferred.items():
            weights[i] = dataclasses.replace(weights[i], route=route, grad_sink=sinks[i])
    return inputs, PrefetchHandle(weights, crossing, buffers)


def finish_gather(weight: ReadyWeight) -> ReadyWeight:
    """Runs the in-node all-gather of a weight from `PrefetchHandle.wait`, if its level needs one.

    That is no part of the prefetch, where it would use up time that the slow link needs.
    """
    if not (_is_prefetched_whole(weight.route) and weight.route.crosses_once):
        return weight
    whole = ops.gather_whole(weight.route.with_compute_level(Level.NODE), weight.compute_weight)
    return dataclasses.replace(weight, compute_weight=whole)


def _is_prefetched_whole(route: Route) -> bool:
    return route.schedule is Schedule.PREFETCHED and route.compute_level == Level.DEVICE


def _source(weight: PendingWeight | ReadyWeight) -> jax.Array | None:
    """Returns the array whose all-gather a barrier has to hold back, if there is one."""
    if isinstance(weight, PendingWeight):
        return weight.read()
    if isinstance(weight.compute_weight, LayerOf) or weight.route.compute_level == Level.DEVICE:
        return None
    return weight.compute_weight


def _prepare_prefetch(weight: PendingWeight | ReadyWeight, source: Any) -> ReadyWeight:
    """Casts and encodes `source` for its cross-node all-gather, and makes its gradient sink.

    With several nodes the sink is at the shard level, and `defer_reduce` adds the one above it.
    """
    if isinstance(weight, ReadyWeight):
        return weight if source is None else dataclasses.replace(weight, compute_weight=source)
    route = weight.route
    local = route.with_compute_level(Level.SHARD) if route.crosses_once else route
    (compute,) = ops.make_compute_weights((local,), [source])
    if route.grad_sink_level is not None and route.mesh_info.nodes > 1:
        route = route.with_sink_level(Level.SHARD)
    (sink,) = ops.make_grad_sinks((route,), [weight.master])
    return ReadyWeight(weight.master, weight.dtype, route, compute, sink)
