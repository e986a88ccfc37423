"""Builds a `Report` by tracing a step, counting its collectives, and reading its leaves' routes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels
from pallas_kernels._internal import obstacle
from zeropp_jax._comm.codec import Codec, difference_codec
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.traffic import received_bytes
from zeropp_jax._comm.wire import Packed
from zeropp_jax._comm.zero_flags import ELEMENTS
from zeropp_jax._optim import gradient_notes
from zeropp_jax._optim.masters import is_narrow
from zeropp_jax._params.refresh import difference_route, refresh
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree, split_arrays, trace_with_aux
from zeropp_jax._report.leaf_bytes import copy_bytes, shard_bytes, sink_bytes
from zeropp_jax._report.report import LeafReport, Report
from zeropp_jax._sharding.mesh_info import axes_of
from zeropp_jax._step.call import prepare_call
from zeropp_jax._step.gradients import differentiate
from zeropp_jax._step.leaves import Leaf
from zeropp_jax._step.microbatches import MicrobatchOptions

_SUMMED = {
    Level.SHARD: "whose gradients are reduce-scattered one by one",
    Level.NODE: "summed in each node",
    Level.DEVICE: "summed on each device",
}


def report(
    plan: Plan,
    f: Callable[..., Any],
    trainable: Any,
    params: PyTree,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    microbatches: MicrobatchOptions,
    refresh_codec: Any,
) -> Report:
    """Does the work of `Zero.report`, which documents the arguments. It compiles nothing."""
    refresh_codec = plan.difference_codec if refresh_codec is None else refresh_codec
    mesh_info, codec = plan.mesh_info, difference_codec("refresh", refresh_codec)
    plan = plan.for_query(Graph(params).pure)
    graph = Graph((params, args, kwargs))
    arrays, rebuild = split_arrays(graph.pure)

    def step(tracers: list[Any]) -> tuple[Any, Any]:
        params, args, kwargs = graph.merge(rebuild(tracers))
        weight_copy = kwargs.pop("weight_copy", None)
        kwargs.pop("loss_scale", None)  # It changes no traffic.
        call = prepare_call(plan, f, trainable, params, args, kwargs, microbatches, weight_copy)
        if call.trained:
            loss, _, _, gradients = differentiate(call, _first)
            out: list[Any] = [loss, *gradients]
        elif microbatches.count > 1:
            raise ValueError(f"microbatches={microbatches.count} needs a parameter to train.")
        else:
            out = [_first(call.run([])[0])]
        if any(map(_is_refreshed, call.leaves)):
            out.append(refresh(plan, weight_copy, params, codec))
        given = dict(zip(map(id, tracers), arrays, strict=True))
        outside = [
            dataclasses.replace(x, array=given.get(id(x.array), x.array)) for x in call.outside
        ]
        return out, (list(map(_without_tracers, call.leaves)), list(filter(_is_sharded, outside)))

    with gradient_notes.recording(False):  # A report must not change later optimizer updates.
        received, (leaves, outside) = trace_with_aux(
            step, lambda g: received_bytes(mesh_info, g, arrays)
        )
    devices = mesh_info.local_size * mesh_info.count(mesh_info.user_axes)
    refreshed = list(filter(_is_refreshed, leaves))
    differences = {x.path: difference_route(plan, x.path, x.array, codec) for x in refreshed}
    differences = {path: route for path, route in differences.items() if _codecs(route)}
    routes = [leaf.route for leaf in leaves if leaf.route]
    masters = [(x, shard_bytes(plan.layout(x.path, x.array), x.array)) for x in leaves]
    trained = [(x.array, size) for x, size in masters if x.role is Role.TRAINED]
    options = _options(plan, routes)
    if microbatches.count > 1:
        sinks = [x.grad_sink_level for x in routes if x.grad_sink_level is not None]
        summed = _SUMMED[min(sinks, default=Level.DEVICE)]
        options["micro-batches"] = f"{microbatches.count}, {summed}"
    if refreshed:
        inactive = "inactive: every leaf is small, exempt or already on its device"
        options["weight differences"] = str(codec) if differences else inactive
    elif plan.difference_codec:
        options["weight differences"] = "inactive: no trained leaf is read from a weight_copy"
    device = mesh_info.mesh.devices.flat[0]
    default = plan.implementation or pallas_kernels.default_implementation(device)
    codecs = [x for route in [*routes, *differences.values()] for x in _codecs(route)]
    if device.platform == "gpu" and plan.implementation is None and (reason := obstacle(device)):
        options["mosaic_gpu"] = f"inactive: {reason}"
    return Report(
        stage=plan.stage,
        nodes=mesh_info.nodes,
        local_size=mesh_info.local_size,
        replicas=mesh_info.replicas,
        other_axes={axis: mesh_info.count([axis]) for axis in mesh_info.user_axes},
        microbatches=microbatches.count,
        backend=", ".join(sorted({x.implementation or default for x in codecs})) or default,
        options=options,
        leaves=tuple(_describe(plan, x, x.path in differences) for x in [*leaves, *outside]),
        parameter_bytes=sum(size for _, size in masters),
        trained_bytes=sum(size for _, size in trained),
        moment_bytes=sum(2 * size if is_narrow(x) else size for x, size in trained),
        weight_copy_bytes=_weight_copy_bytes(plan, leaves),
        gradient_buffer_bytes=sum(map(sink_bytes, routes)),
        cross_node_bytes=devices * (received[1] + sum(map(_fetched_bytes, outside))),
        in_node_bytes=devices * received[0],
    )


def _is_sharded(leaf: Leaf) -> bool:
    """Says whether a weight outside `params` is in fact split, which a traced step cannot see."""
    sharding = (
        None if isinstance(leaf.array, jax.core.Tracer) else getattr(leaf.array, "sharding", None)
    )
    return sharding is not None and not sharding.is_fully_replicated


def _fetched_bytes(leaf: Leaf) -> int:
    """Counts what a device receives of such a weight across nodes, in a hop that XLA adds."""
    mesh_info = leaf.layout.mesh_info
    spec = mesh_info.own_names(getattr(leaf.array.sharding, "spec", jax.P()))
    parts = mesh_info.count(sum(axes_of(spec, 0, mesh_info.inter_node_axes), ()))
    return shard_bytes(leaf.layout, leaf.array) // parts * (parts - 1)


def _without_tracers(leaf: Leaf) -> Leaf:
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (leaf.array, leaf.copy))
    return dataclasses.replace(leaf, array=types[0], copy=types[1])


def _weight_copy_bytes(plan: Plan, leaves: Sequence[Leaf]) -> int:
    """Counts a whole copy twice unless it is refreshed, since only then is it healed in place."""
    held = sum(copy_bytes(plan, x.layout, x.route, x.copy) for x in leaves)
    if plan.splits_copies or any(map(_is_refreshed, leaves)):
        return held
    return held + sum(copy_bytes(plan, x.layout, None, x.copy) for x in leaves)


def _first(out: Any) -> jax.Array:
    return jnp.sum(jax.tree.leaves(out)[0])


def _codecs(route: Route) -> list[Codec]:
    formats = route.weights, route.in_node, route.cross_node
    return [x.codec for x in formats if isinstance(x, Packed)]


def _options(plan: Plan, routes: Sequence[Route]) -> dict[str, str]:
    """Says for each ZeRO++ option whether it is off, what it is set to, or why it does nothing."""
    mesh_info = plan.mesh_info
    one_node = "there is one node" if mesh_info.nodes == 1 else None
    one_local = "a node has one device" if mesh_info.local_size == 1 else None
    one_device = "there is one device" if mesh_info.size == 1 else None

    def codec_state(codec: Any, hop: str, no_peers: str | None) -> str:
        if codec is None:
            return "off"
        if any(isinstance(getattr(route, hop), Packed) for route in routes):
            return f"{codec}, forced on" if no_peers else str(codec)
        if no_peers and not plan.force_codecs:
            return f"inactive: {no_peers}"
        return "inactive: every leaf is small, exempt or never all-gathered"

    if not plan.secondary_partition:
        partition = "off"
    elif any(r.compute_level == Level.NODE and r.layout.node_dim is not None for r in routes):
        partition = "a copy in each node"
    else:
        partition = f"inactive: {one_node or 'no large leaf is split across nodes'}"
    in_node, cross_node = plan.gradient_codecs
    inside = codec_state(in_node, "in_node", one_local)
    if in_node and mesh_info.is_torus:
        inside = "inactive: a TPU slice sums by reduce-scatter"
    return {
        "qwZ": codec_state(plan.weight_codec, "weights", one_device),
        "hpZ": partition,
        "qgZ in-node": inside,
        "qgZ cross-node": codec_state(cross_node, "cross_node", one_node),
    }


def _describe(plan: Plan, leaf: Leaf, sends_differences: bool) -> LeafReport:
    layout, route = plan.layout(leaf.path, leaf.array), leaf.route
    fallbacks = () if plan.is_noop else leaf.usage.fallbacks
    shards = math.prod(layout.parts)
    notes = [f"at {fallback}" for fallback in dict.fromkeys(map(str, fallbacks))]
    sharers = plan.mesh_info.size // plan.mesh_info.replicas
    if plan.stage > 0 and shards < sharers:
        notes.append("replicated" if shards == 1 else f"{sharers // shards} copies")
    if leaf.is_outside:
        notes.append("frozen, outside the parameters")
    elif leaf.role is not Role.TRAINED:
        notes.append("frozen" if leaf.copy is None else "frozen, with a persistent copy")
    elif leaf.copy is not None:
        notes.append("with a persistent copy")
    status = "local"
    if route is not None:
        status = "compressed" if _codecs(route) or sends_differences else "uncompressed"
        if route.spans == ELEMENTS:
            notes.append("a flag for each element")
        elif route.masked:
            notes.append("masked")
        notes += route.reasons
    return LeafReport(
        path=leaf.path,
        shape=leaf.array.shape,
        spec=plan.mesh_info.user_names(layout.spec),
        shards=shards * math.prod(map(plan.mesh_info.count, layout.user_spec)),
        status="fallback" if fallbacks else status,
        fallbacks=tuple(dict.fromkeys(fallback.operation for fallback in fallbacks)),
        note="; ".join(notes),
        outside=leaf.is_outside,
    )


def _is_refreshed(leaf: Leaf) -> bool:
    return leaf.copy is not None and leaf.role is Role.TRAINED
