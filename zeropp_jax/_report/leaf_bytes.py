"""The bytes that one leaf takes on a device, for `report` and for `zeropp estimate`."""

import math
from typing import Any

from zeropp_jax._comm.route import Level, Route
from zeropp_jax._params.weight_copy import copy_layout
from zeropp_jax._plan import Plan
from zeropp_jax._sharding.layout import Layout


def shard_bytes(layout: Layout, array: Any) -> int:
    return math.prod(layout.shard_shape) * array.dtype.itemsize


def copy_bytes(plan: Plan, layout: Layout, route: Route | None, copy: Any) -> int:
    """Counts its persistent copy, if any, and the compute weight kept between the two passes."""
    compute = _compute_bytes(route) if route else 0
    if copy is None:
        return compute
    persistent = copy_layout(plan, layout)
    is_compute_weight = persistent.parts == (1, 1)
    return shard_bytes(persistent, copy) + (0 if is_compute_weight else compute)


def sink_bytes(route: Route) -> int:
    """Counts its partial gradient, which is held until all of its uses are summed."""
    if route.grad_sink_level in (Level.SHARD, None):
        return 0
    layers = 1 if route.schedule.is_hoisted else math.prod(route.layout.rows_shape[:-1])
    return math.prod(route.sink_shape) // layers * route.sum_dtype.itemsize


def _compute_bytes(route: Route) -> int:
    layout = route.layout
    if route.compute_level == Level.DEVICE:
        return math.prod(layout.shape) * route.dtype.itemsize
    *stack, size = layout.rows_shape
    shards = layout.parts[1] if route.compute_level == Level.NODE else 1
    return shards * math.prod(stack) * route.weights.row_bytes(size)
