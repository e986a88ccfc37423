"""A weight as three arrays: its master, a value to compute with, and a sink for its gradient.

The value is not differentiable. The sink is zeros with room for each device's partial gradient, and
its transpose is the rest of the way down to the master. Autodiff therefore adds up all uses of a
weight at the sink's level, before they travel further.
"""

import collections
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._comm import buckets
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._sharding.layout import merge_dim
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import ops


class Timing(enum.Enum):
    """When a leaf travels."""

    ALONE = enum.auto()  # By itself, as it is needed.
    TOGETHER = enum.auto()  # With the other small leaves.
    AHEAD = enum.auto()  # While the layer before it is computed, in either pass.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Account:
    """Where a sink belongs among a ledger's totals.

    Attributes:
      leaf: Which total.
      axis: The one that numbers layers, if the sink has been taken apart along it.
      layer: The number of each entry of such a sink.
    """

    leaf: int = dataclasses.field(metadata={"static": True})
    axis: int | None = dataclasses.field(default=None, metadata={"static": True})
    layer: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A leaf, or some of its layers.

    Attributes:
      master: The user's sharded array.
      value: At the level that the route names. `None` until it has been made.
      sink: An entry for each part of the batch. `None` until it has been made, or if it is frozen.
      dtype: What the function was traced with.
      route: `None` if this weight will not be fetched.
      copy: What the value will be made from, if not from the master.
      account: Set while gradients are being accumulated.
      timing: When it travels.
      entry: If set, `value` is a whole stack's, and this is the layer's place along its first axis.
        The backward pass then keeps the stack itself, and not a copy of each layer.
    """

    master: jax.Array
    value: jax.Array | None
    sink: jax.Array | None
    dtype: Any = dataclasses.field(metadata={"static": True})
    route: Route | None = dataclasses.field(metadata={"static": True})
    copy: jax.Array | None = None
    account: Account | None = None
    timing: Timing = dataclasses.field(default=Timing.ALONE, metadata={"static": True})
    entry: jax.Array | None = None

    @property
    def source(self) -> jax.Array:
        return lax.stop_gradient(self.master if self.copy is None else self.copy)

    def ready(self) -> Self:
        """Makes the value and the sink, unless that waits for a single layer, or for its turn."""
        route = self.route
        if route is None or self.value is not None:
            return self
        if not route.early and (route.layout.stack or self.timing is Timing.AHEAD):
            return self
        value = ops.make_value(route, self.source)
        sink = None if route.sink is None else ops.make_sink(route, self.master)
        layout = route.layout
        if layout.node_dim is not None and layout.node_dim in layout.stack:
            # Each node owns some of the layers. Line all of them up again, as if on one node.
            into = 2 + layout.stack.index(layout.node_dim)
            if route.value == Level.NODE:
                value = merge_dim(value, 1, into=into)
            if sink is not None and route.sink == Level.NODE:
                sink = sink.reshape(len(sink), layout.parts[1], -1, *sink.shape[2:])
                sink = merge_dim(sink, 1, into=into + 1).squeeze(1)
            route = route.with_layout(dataclasses.replace(layout, node_dim=None, lined_up=True))
        return dataclasses.replace(self, value=value, sink=sink, route=route, copy=None)

    def as_array(self, mesh_info: MeshInfo, gather: bool) -> jax.Array:
        """The weight for XLA, which is left to sum its gradient: whole, or else as it is split."""
        x = self.master if self.master.dtype == self.dtype else self.master.astype(self.dtype)
        if not gather:
            return x
        # Left to itself, XLA may split the activations like the weight instead.
        if self.route is None:
            return mesh_info.constrain(x, jax.P())
        whole = ops.gather_whole(self.route, own_value(self.value, self.entry))
        if self.route.sink is None:
            return whole
        return _standing_in(whole, mesh_info.constrain(x, self.route.layout.whole_spec))

    def layers(self, dim: int) -> Self:
        """The slices along `dim`, stacked on each array's first axis, for a scan or an index."""
        master, route = jnp.moveaxis(self.master, dim, 0), self.route
        if route is None or not (
            dim in route.layout.stack or (self.value is not None and route.is_whole)
        ):
            return type(self)(master, None, None, self.dtype, None)

        def first(x: jax.Array | None, axis: int) -> jax.Array | None:
            return None if x is None else jnp.moveaxis(x, axis, 0)

        def axis_of(flat: bool, otherwise: int) -> int:
            return 2 + route.layout.stack.index(dim) if flat else otherwise

        axis, account = axis_of(route.sink == Level.NODE, 1 + dim), None
        if self.account is not None and self.account.axis is None:
            account = Account(self.account.leaf, axis, jnp.arange(len(master)))
        return type(self)(
            master,
            first(own_value(self.value, self.entry), axis_of(route.value < Level.DEVICE, dim)),
            first(self.sink, axis),
            self.dtype,
            route.with_layout(route.layout.without(dim)),
            first(self.copy, dim),
            account,
            self.timing if dim in route.layout.stack else Timing.ALONE,
        )


def own_value(value: Any, entry: jax.Array | None) -> Any:
    if entry is None:
        return value
    return lax.dynamic_index_in_dim(value, entry, keepdims=False, allow_negative_indices=False)


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def ready_together(weights: Sequence[Weight]) -> list[Weight]:
    """Makes all of them ready, and those that share a bucket in one go."""
    groups, made = collections.defaultdict(list), list(weights)
    for i, x in enumerate(weights):
        if x.route and x.timing is Timing.TOGETHER and (kind := buckets.kind(x.route)):
            groups[kind].append((i, x.route))
    for members in groups.values():
        places, routes = zip(*members, strict=True)
        values = ops.make_values(routes, [weights[i].source for i in places])
        sinks = [None] * len(places)
        if routes[0].sink is not None:
            sinks = ops.make_sinks(routes, [weights[i].master for i in places])
        for i, value, sink in zip(places, values, sinks, strict=True):
            made[i] = dataclasses.replace(weights[i], value=value, sink=sink, copy=None)
    return [x.ready() for x in made]


@jax.custom_vjp
def _standing_in(value: jax.Array, _: jax.Array) -> jax.Array:
    """`value`, with the derivative of the second argument, which is never computed."""
    return value


_standing_in.defvjp(lambda value, _: (value, None), lambda _, gradient: (None, gradient))
