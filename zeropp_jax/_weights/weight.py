"""A weight during a step: its master, a compute weight, and a sink for its gradient.

The master is the user's sharded array. The compute weight is what an all-gather makes from it, and
has no derivative. The gradient sink is zeros with room for each device's partial gradient, much
like a DTensor with a `Partial` placement. Its transpose is the reduce-scatter down to the master.
Autodiff therefore adds up all uses of a weight at the sink, before they are sent any further.

A weight is in one of three states:

    Weight          only a master: no use all-gathers it
    PendingWeight   it has a route, and waits for its schedule
    ReadyWeight     its compute weight and gradient sink exist, so that an island can use it
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._comm import buckets
from zeropp_jax._comm.route import Level, Route, Schedule
from zeropp_jax._sharding.layout import merge_dim
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import ops

_STATIC = {"static": True}


class LayerOf(NamedTuple):
    """One layer of a stack's compute weight, which is sliced out only where it is used.

    The backward pass of a scan then keeps the stack itself, and not a copy of each layer.
    """

    stack: Any
    layer: Any


def sliced(x: Any) -> jax.Array:
    """Returns a compute weight as an array, whether or not it is a `LayerOf`."""
    if not isinstance(x, LayerOf):
        return x
    return lax.dynamic_index_in_dim(x.stack, x.layer, keepdims=False, allow_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """Where in a `GradAccumulator` the gradient of a sink is added.

    Attributes:
      leaf: The position of the leaf, and so of its total.
      axis: If the sink has been split into layers, the axis of the total that numbers them.
      layer: The index along that axis.
      is_max: Whether the total is a maximum instead.
    """

    leaf: int = dataclasses.field(metadata=_STATIC)
    axis: int | None = dataclasses.field(default=None, metadata=_STATIC)
    layer: jax.Array | None = None
    is_max: bool = dataclasses.field(default=False, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A leaf, or some of its layers.

    Attributes:
      master: The user's sharded array.
      dtype: The dtype that the function was traced with.
    """

    master: jax.Array
    dtype: Any = dataclasses.field(metadata=_STATIC)

    def as_array(self, mesh_info: MeshInfo, gather: bool) -> jax.Array:
        """Returns a plain array, all-gathered or still sharded, whose gradient XLA has to sum."""
        x = self.master if self.master.dtype == self.dtype else self.master.astype(self.dtype)
        return self._gathered(mesh_info, x) if gather else x

    def _gathered(self, mesh_info: MeshInfo, x: jax.Array) -> jax.Array:
        # Left to itself, XLA may split the activations like the weight instead.
        return mesh_info.constrain(x, jax.P())

    def layers(self, dim: int) -> "Weight":
        """Moves `dim` to the front of every array, so that a scan or an index can take a layer."""
        return Weight(jnp.moveaxis(self.master, dim, 0), self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PendingWeight(Weight):
    """A weight whose compute weight and gradient sink have not been made yet.

    Attributes:
      route: How it is communicated.
      source: What the compute weight will be made from, such as a copy. `None` means the master.
    """

    route: Route = dataclasses.field(metadata=_STATIC)
    source: jax.Array | None

    def read(self) -> jax.Array:
        return lax.stop_gradient(self.master if self.source is None else self.source)

    def layers(self, dim: int) -> Weight:
        layers, layout = super().layers(dim), self.route.layout
        if dim not in layout.stack:  # No use all-gathers these slices.
            return layers
        route = self.route.with_layout(layout.without(dim))
        return PendingWeight(layers.master, self.dtype, route, _to_front(self.source, dim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ReadyWeight(Weight):
    """A weight that an island can use.

    Attributes:
      route: How it is communicated.
      compute_weight: An array at the route's `compute_level`, or a `LayerOf` such an array.
      grad_sink: Zeros at the route's `grad_sink_level`. `None` if the weight is frozen.
      slot: Where its gradient is added, in a loop over micro-batches.
    """

    route: Route = dataclasses.field(metadata=_STATIC)
    compute_weight: Any
    grad_sink: Any
    slot: Slot | None = None

    def _gathered(self, mesh_info: MeshInfo, x: jax.Array) -> jax.Array:
        whole = ops.gather_whole(self.route, sliced(self.compute_weight))
        if self.grad_sink is None:
            return whole
        return _with_gradient_of(whole, mesh_info.constrain(x, self.route.layout.whole_spec))

    def layers(self, dim: int) -> Weight:
        layers, route, slot = super().layers(dim), self.route, None
        if dim not in route.layout.stack:
            if not route.is_whole:  # No use all-gathers these slices.
                return layers
            route = dataclasses.replace(route, schedule=Schedule.HOISTED)  # It is here already.
        flat_axis = 2 + sum(d < dim for d in route.layout.stack)  # See the shapes in `hops`.
        compute_axis = dim if route.compute_level == Level.DEVICE else flat_axis
        sink_axis = flat_axis if route.grad_sink_level == Level.NODE else 1 + dim
        if self.slot is not None and self.slot.axis is None:
            slot = Slot(self.slot.leaf, sink_axis, jnp.arange(len(layers.master)))
        compute = _to_front(sliced(self.compute_weight), compute_axis)
        sink = _to_front(self.grad_sink, sink_axis)
        route = route.with_layout(route.layout.without(dim))
        return ReadyWeight(layers.master, self.dtype, route, compute, sink, slot)


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def grad_sinks(weights: Sequence[Weight]) -> dict[int, jax.Array]:
    """Returns the gradient sinks of the weights that have one, by position."""
    ready = ((i, x) for i, x in enumerate(weights) if isinstance(x, ReadyWeight))
    return {i: x.grad_sink for i, x in ready if x.grad_sink is not None}


def ready_hoisted(weights: Sequence[Weight]) -> list[Weight]:
    """Makes those weights ready whose schedules ask for it before the function starts."""
    groups: dict[Any, list[PendingWeight]] = collections.defaultdict(list)
    for x in weights:
        if isinstance(x, PendingWeight) and x.route.schedule.is_hoisted:
            groups[buckets.kind(x.route) if x.route.schedule is Schedule.BUCKETED else x].append(x)
    made: dict[Weight, Weight] = {}
    for key in sorted(groups, key=is_weight):  # The buckets come first.
        made.update(zip(groups[key], _make_ready(groups[key]), strict=True))
    return [made.get(x, x) for x in weights]


def ready_layer(layer: Weight) -> Weight:
    """Makes a slice of a stack ready, once it is a single layer."""
    is_due = isinstance(layer, PendingWeight) and not layer.route.layout.stack
    return _make_ready([layer])[0] if is_due else layer


def _make_ready(group: Sequence[Any]) -> list[ReadyWeight]:
    """All-gathers one pending weight, or the pending weights of one bucket."""
    routes = tuple(x.route for x in group)
    computes = ops.make_compute_weights(routes, [x.read() for x in group])
    sinks = ops.make_grad_sinks(routes, [x.master for x in group])
    return list(map(_with_layers_in_order, group, computes, sinks))


def _with_layers_in_order(weight: PendingWeight, compute: jax.Array, sink: Any) -> ReadyWeight:
    """Merges the node axis into the layer axis, for a stack whose layers are split over nodes."""
    route, layout = weight.route, weight.route.layout
    if layout.node_dim is not None and layout.node_dim in layout.stack:
        into = 2 + layout.stack.index(layout.node_dim)
        if route.compute_level == Level.NODE:
            compute = merge_dim(compute, 1, into=into)
        if route.grad_sink_level == Level.NODE:
            sink = sink.reshape(len(sink), layout.parts[1], -1, *sink.shape[2:])
            sink = merge_dim(sink, 1, into=into + 1).squeeze(1)
        route = route.with_layout(layout.with_layers_gathered())
    return ReadyWeight(weight.master, weight.dtype, route, compute, sink)


def _to_front(x: jax.Array | None, axis: int) -> jax.Array | None:
    return None if x is None else jnp.moveaxis(x, axis, 0)


@jax.custom_vjp
def _with_gradient_of(x: jax.Array, _: jax.Array) -> jax.Array:
    """Returns `x`, and passes its gradient to the second argument, which is never computed."""
    return x


_with_gradient_of.defvjp(lambda x, _: (x, None), lambda _, gradient: (None, gradient))
