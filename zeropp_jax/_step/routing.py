"""Chooses each leaf's route from the plan and from how the loss uses the leaf.

Three things are decided here, and nowhere else:

- The levels of its compute weight and its gradient sink. The stage gives a pair, and the way that
  the leaf is used or split can raise both.
- The formats in which its weights and gradients are sent.
- Its schedule: when its collectives run, and with which other leaves it is prefetched.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from zeropp_jax._comm import buckets, zero_flags
from zeropp_jax._comm.route import Level, Route, Schedule, make_route
from zeropp_jax._comm.wire import Packed, Plain
from zeropp_jax._interpreter.usage import Reuse, Slicing, Usage, Zeros
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import CAST, Role
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._step.leaves import Leaf

# The levels of the compute weight and of the gradient sink, for a large leaf that is used once.
_LEVELS_BY_STAGE = {
    0: (Level.DEVICE, Level.DEVICE),
    1: (Level.DEVICE, Level.DEVICE),
    2: (Level.DEVICE, Level.SHARD),
    3: (Level.SHARD, Level.SHARD),
}
# The lowest level for both, so that further uses send nothing more across nodes.
_FLOOR_BY_REUSE = {
    Reuse.ONCE: Level.SHARD,
    Reuse.SHARED: Level.NODE,
    Reuse.EVERY_ITERATION: Level.DEVICE,
    Reuse.IRREGULAR: Level.DEVICE,
}
# The prefetch budget and one group, in typical leaves. A transformer's layer has about three.
_BUDGET_LEAVES, _GROUP_LEAVES = 15, 3


def route_leaves(
    plan: Plan, leaves: Sequence[Leaf], usages: Sequence[Usage], *, accumulating: bool
) -> list[Leaf]:
    """Returns the leaves with their usages, and with a route for each that has to be all-gathered.

    Args:
      plan: The plan.
      leaves: The weights of one call.
      usages: How the function uses each of them.
      accumulating: Whether a loop over micro-batches runs the function.
    """
    # If qwZ quantizes a model on its way from the masters, it has to round its reference too.
    round_pairs = any(x.in_reference_pair and x.copy is None for x in leaves)
    routed = [dataclasses.replace(x, usage=usage) for x, usage in zip(leaves, usages, strict=True)]
    routes = {
        i: choose_route(plan, x, accumulating=accumulating, round_pairs=round_pairs)
        for i, x in enumerate(routed)
        if x.usage.reuse is not Reuse.NEVER and not plan.is_noop
    }
    routes |= _group_prefetches(routes, usages)
    return [dataclasses.replace(x, route=routes.get(i)) for i, x in enumerate(routed)]


def is_small(plan: Plan, array: Any, usage: Usage) -> bool:
    """Says whether a leaf, or one layer of a stack, is too small for collectives of its own."""
    return math.prod(_layer_shape(array.shape, usage.stack)) < plan.min_shard_size


def choose_route(plan: Plan, leaf: Leaf, *, accumulating: bool, round_pairs: bool = False) -> Route:
    """Chooses one leaf's formats, levels and schedule. `route_leaves` adds the prefetch groups."""
    usage, stacked = leaf.usage, dataclasses.replace(leaf.layout, stack=leaf.usage.stack)
    small, by_split = is_small(plan, leaf.array, usage), _floor_by_split(stacked)
    # These are all-gathered as one array, and not as a stack of layers.
    as_one = small or usage.reuse is Reuse.IRREGULAR or by_split == Level.DEVICE
    route = _choose_formats(plan, leaf, leaf.layout if as_one else stacked, small, round_pairs)

    compute, sink = _levels_by_plan(plan, leaf, accumulating)
    floor = Level.DEVICE if small else max(_FLOOR_BY_REUSE[usage.reuse], by_split)
    trained = leaf.role is Role.TRAINED
    route = route.with_compute_level(max(compute, floor))
    route = route.with_sink_level(max(sink, floor) if leaf.has_sink else None)
    if small:
        schedule = Schedule.BUCKETED if buckets.kind(route) else Schedule.HOISTED
        return dataclasses.replace(route, schedule=schedule, reasons=("small",))

    if floor > (sink if trained else compute):
        reused = floor == _FLOOR_BY_REUSE[usage.reuse]
        cause = "used more than once" if reused else "split across its layers"
        route = route.because(f"{cause}, so kept whole in each {floor.name.lower()}")
    schedule = Schedule.HOISTED if as_one else _choose_schedule(plan, route, usage, accumulating)
    return dataclasses.replace(route, schedule=schedule)


def _levels_by_plan(plan: Plan, leaf: Leaf, accumulating: bool) -> tuple[Level, Level]:
    """Looks up the stage's two levels, and raises them for hpZ or for a persistent copy."""
    if leaf.is_outside:
        return Level.NODE, Level.SHARD
    compute, sink = _LEVELS_BY_STAGE[plan.stage]
    if plan.secondary_partition or leaf.reads_copy:
        compute = max(compute, Level.NODE)
    if leaf.reads_copy and not plan.splits_copies:
        compute = Level.DEVICE
    if plan.secondary_partition and accumulating and plan.accumulate_in_node:
        sink = Level.NODE
    return compute, sink


def _floor_by_split(layout: Layout) -> Level:
    """Returns the lowest level at which every layer of a stack is split over the same devices."""
    if any(dim == layout.local_dim or layout.user_spec[dim] for dim in layout.stack):
        return Level.DEVICE
    return Level.NODE if layout.node_dim in layout.stack else Level.SHARD


def _choose_formats(
    plan: Plan, leaf: Leaf, layout: Layout, small: bool, round_pairs: bool
) -> Route:
    """Makes a route with the leaf's dtypes, codecs and zero flags, still at the shard level.

    With `round_pairs`, a leaf in a reference pair is quantized even if its copy is on the device.
    """
    quantize = leaf.role in CAST and plan.quantizes(leaf.path, small=small)
    on_device = leaf.reads_copy and (not plan.splits_copies or layout.local_dim is None)
    quantize_weights = quantize and (not on_device or (leaf.in_reference_pair and round_pairs))
    spans = zero_flags.rows_and_columns(_layer_shape(layout.shape, layout.stack))
    route = make_route(
        layout,
        leaf.array.dtype,
        plan.compute_dtype_of(leaf.array, leaf.role, leaf.path),
        plan.weight_codec if quantize_weights else None,
        plan.gradient_codecs if quantize and leaf.role is Role.TRAINED else (None, None),
        reduce_dtype=plan.reduce_dtype_at(leaf.path),
        force_codecs=plan.force_codecs,
    ).with_flags(
        zero_flags.ELEMENTS if leaf.usage.zeros is Zeros.ELEMENTWISE else spans,
        masked=leaf.usage.zeros is Zeros.MASKED,
    )
    if leaf.is_outside:
        route = dataclasses.replace(route, split_unknown=True)
    if leaf.reads_copy:  # A whole copy is used as it is. Only a part of it can be encoded.
        from_part = plan.splits_copies or isinstance(route.weights, Packed)
        route = dataclasses.replace(route, copy_level=Level.NODE if from_part else Level.DEVICE)
    if leaf.keeps_float32:
        float32 = jnp.dtype(jnp.float32)
        route = dataclasses.replace(route, dtype=float32, weights=Plain(float32))
    return route


def _choose_schedule(plan: Plan, route: Route, usage: Usage, accumulating: bool) -> Schedule:
    """Chooses the schedule of a large leaf, given its levels."""
    layout, level, nodes = route.layout, route.compute_level, plan.mesh_info.nodes
    # Handled layer by layer, the same layer would be sent again, or could not cross nodes alone.
    repeated = usage.slicing in (Slicing.REPEATED_SCAN, Slicing.REPEATED_INDEX)
    must_hoist = accumulating or repeated or layout.node_dim in layout.stack
    indexed = usage.slicing in (Slicing.INDEX, Slicing.REPEATED_INDEX)  # In no known order.
    if indexed or not plan.overlap or plan.mesh_info.size == 1:
        hoist = must_hoist or (plan.stage < 3 and not route.split_unknown) or not layout.stack
        return Schedule.HOISTED if hoist else Schedule.PER_LAYER

    # Hoisting this sends nothing, and leaves a gather that XLA can pipeline: see `regather`.
    stays_a_shard = level < Level.DEVICE and (level == Level.SHARD or layout.node_dim is None)
    # Without barriers, XLA would start the all-gathers of a whole Python loop at once.
    needs_barriers = level < Level.DEVICE and not layout.stack
    if must_hoist or (stays_a_shard and not route.split_unknown and usage.reuse is Reuse.ONCE):
        reduces = nodes > 1 and route.grad_sink_level == Level.SHARD
        return Schedule.HOISTED_OVERLAPPED if needs_barriers or reduces else Schedule.HOISTED
    gathers = route.crosses_once or route.split_unknown or level == Level.DEVICE
    reduces = nodes > 1 and route.grad_sink_level is not None
    return Schedule.PREFETCHED if needs_barriers or gathers or reduces else Schedule.PER_LAYER


def prefetch_budget(leaf_bytes: Sequence[int]) -> int:
    """Returns how many bytes of weights may be prefetched together, for a model with these leaves.

    No fixed number suits every model, so it is a multiple of the typical leaf: the median of those
    that are at least as large as the mean. That passes over adapters, however many there are. The
    two largest leaves are left out, since they may be a huge embedding and output head.
    """
    ordinary = sorted(leaf_bytes)[:-2] or leaf_bytes or [0]
    mean = statistics.mean(ordinary)
    return _BUDGET_LEAVES * statistics.median_high(x for x in ordinary if x >= mean)


def _group_prefetches(routes: dict[int, Route], usages: Sequence[Usage]) -> dict[int, Route]:
    """Groups the overlapped leaves that no scan takes, in the order of their first use.

    A group is filled up to about one layer. The leaves of one operation, such as a `remat` or a
    `cond`, must be in one group. If they exceed the budget, they are not prefetched. The largest
    does not count, since its use holds all of it anyway.
    """
    sizes, operations = {}, collections.defaultdict(list)
    for i, route in routes.items():
        if route.schedule.is_overlapped and not route.layout.stack:
            sizes[i] = math.prod(route.layout.shape) * route.dtype.itemsize
            operations[usages[i].use_order].append(i)
    budget = prefetch_budget(list(sizes.values()))
    grouped, group, filled = {}, 0, 0
    for _, members in sorted(operations.items()):
        size = sum(sizes[i] for i in members)
        if size - max(sizes[i] for i in members) > budget:
            for i in members:
                route = routes[i].because("not prefetched: one remat or cond uses too many weights")
                grouped[i] = dataclasses.replace(route, schedule=Schedule.HOISTED)
            continue
        if filled and filled + size > budget * _GROUP_LEAVES / _BUDGET_LEAVES:
            group, filled = group + 1, 0
        filled += size
        grouped |= {i: dataclasses.replace(routes[i], prefetch_group=group) for i in members}
    return grouped


def _layer_shape(shape: Sequence[int], stack: Sequence[int]) -> list[int]:
    return [n for dim, n in enumerate(shape) if dim not in stack]
