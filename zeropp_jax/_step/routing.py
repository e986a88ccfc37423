"""Turns a plan, and how the loss uses a leaf, into that leaf's route."""

import dataclasses
import math
from typing import Any

from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.route import Level, Route, make_route
from zeropp_jax._interpreter import Usage
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import CAST, Role
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._weights.weight import Timing


def is_small(plan: Plan, leaf: Any, usage: Usage) -> bool:
    """Whether a leaf, or one layer of a stack, is not worth fetching at each use."""
    layer = (n for dim, n in enumerate(leaf.shape) if dim not in usage.stack)
    return math.prod(layer) < plan.min_shard_size


def choose_route(
    plan: Plan,
    path: str,
    leaf: Any,
    role: Role,
    layout: Layout,
    usage: Usage,
    *,
    copied: bool,
    accumulating: bool,
) -> Route:
    """`copied` says that the leaf is trained, and that its value comes from a lasting copy."""
    layout = dataclasses.replace(layout, stack=usage.stack)
    small = is_small(plan, leaf, usage)

    value = Level.DEVICE if plan.stage < 3 else Level.SHARD
    sink = Level.DEVICE if plan.stage < 2 else Level.SHARD
    pipelined = _can_go_ahead(plan, usage)
    floor, early = Level.SHARD, usage.early or (plan.stage < 3 and not pipelined)
    across_layers = layout.local_dim in layout.stack or any(
        layout.user_spec[d] for d in layout.stack
    )
    if small or usage.irregular or across_layers:
        floor, early, layout = Level.DEVICE, True, dataclasses.replace(layout, stack=())
    elif usage.recurrent:
        floor = Level.DEVICE
    elif usage.reused or layout.node_dim in layout.stack:
        floor = Level.NODE
    early = early or layout.node_dim in layout.stack  # No layer can cross nodes by itself.
    copy = (Level.NODE if plan.stage == 3 else Level.DEVICE) if copied else None
    value = max(value, floor, Level.NODE if plan.secondary_partition or copied else Level.SHARD)
    stays = value == Level.SHARD or (value == Level.NODE and layout.node_dim is None)
    if pipelined and stays and max(sink, floor) == Level.SHARD:
        early = True  # Nothing travels yet. XLA prefetches a gather that only indexes a stack.
    if accumulating:
        early = True
        if plan.secondary_partition and plan.accumulate_in_node:
            sink = Level.NODE

    quantize = role in CAST and plan.quantizes(path, small=small)
    trained = role is Role.TRAINED
    at_hand = copied and (copy == Level.DEVICE or layout.local_dim is None)
    codecs = plan.gradient_codecs if quantize and trained else (None, None)
    layer = [n for dim, n in enumerate(layout.shape) if dim not in layout.stack]
    spans = zero_flags.ELEMENTS if usage.elementwise else zero_flags.rows_and_columns(layer)
    route = make_route(
        layout,
        leaf.dtype,
        plan.compute_dtype_of(leaf, role, path),
        plan.weight_codec if quantize and not at_hand else None,
        codecs,
        reduce_dtype=plan.reduce_dtype_at(path),
        force_codecs=plan.force_codecs,
    ).with_flags(spans, masked=usage.masked)
    return dataclasses.replace(
        route, value=value, sink=max(sink, floor) if trained else None, early=early, copy=copy
    )


def choose_timing(plan: Plan, leaf: Any, usage: Usage, route: Route) -> Timing:
    if is_small(plan, leaf, usage):
        return Timing.TOGETHER
    if not _can_go_ahead(plan, usage) or route.layout.stack != usage.stack or usage.irregular:
        return Timing.ALONE
    crosses = route.mesh_info.nodes > 1
    if not usage.stack and route.value < Level.DEVICE:
        return Timing.AHEAD  # Left to itself, XLA would start many layers' gathers at once.
    if route.early:
        travels = crosses and route.sink == Level.SHARD
    else:
        gathers = route.crosses_once or route.value == Level.DEVICE
        travels = gathers or (crosses and route.sink is not None)
    return Timing.AHEAD if travels else Timing.ALONE


def _can_go_ahead(plan: Plan, usage: Usage) -> bool:
    """Whether the order of a leaf's layers is known: a scan takes them, or there is only one."""
    return plan.overlap and plan.mesh_info.size > 1 and (usage.scanned or not usage.stack)
