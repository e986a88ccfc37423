"""Weights that a function computes from others, by an operation that cannot be deferred.

Such a weight is whole on each device. It has a gradient sink of its own, so its uses are islands
like any others, and their partial gradients go back through that operation without being summed.
"""

from typing import NamedTuple

import jax
from jax import lax

from zeropp_jax._comm.route import Level, Route, make_route
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo
from zeropp_jax._sharding.placement import unsplit
from zeropp_jax._weights import ops
from zeropp_jax._weights.weight import ReadyWeight


class Derived(NamedTuple):
    """A derived weight as plain arrays, which can be stacked, or returned from a branch."""

    value: jax.Array
    sink: jax.Array

    def as_weight(
        self, mesh_info: MeshInfo, user_spec: tuple[Axes, ...] | None = None
    ) -> ReadyWeight:
        """Returns it for islands to use, split along the user's own axes as `user_spec` says."""
        route = _route(mesh_info, self.value, user_spec)
        return ReadyWeight(self.value, route.dtype, route, lax.stop_gradient(self.value), self.sink)


def sink_for(mesh_info: MeshInfo, value: jax.Array) -> jax.Array:
    return ops.zeros((_route(mesh_info, value, None),))[0]


def _route(mesh_info: MeshInfo, x: jax.Array, user_spec: tuple[Axes, ...] | None) -> Route:
    layout = unsplit(mesh_info, x.shape, user_spec or ((),) * x.ndim)
    route = make_route(layout, x.dtype, x.dtype, None, (None, None))
    return route.with_compute_level(Level.DEVICE).with_sink_level(Level.DEVICE)
