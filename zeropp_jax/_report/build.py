"""Works out a report, from a traced step and the routes of its leaves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels
from pallas_kernels._cards import obstacle
from zeropp_jax._comm.codec import Codec, difference_codec
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.traffic import received_bytes
from zeropp_jax._comm.wire import Packed
from zeropp_jax._comm.zero_flags import ELEMENTS
from zeropp_jax._optim.masters import is_narrow
from zeropp_jax._params.refresh import difference_route
from zeropp_jax._params.refresh import refresh as refresh_copy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree, split_arrays
from zeropp_jax._report.leaf_bytes import copy_bytes, shard_bytes, sink_bytes
from zeropp_jax._report.report import LeafReport, Report
from zeropp_jax._step.call import Call, Leaf
from zeropp_jax._step.gradients import differentiate
from zeropp_jax._step.microbatches import Microbatches
from zeropp_jax._step.routing import is_small


def report(
    plan: Plan,
    f: Callable[..., Any],
    trainable: Any,
    params: PyTree,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    microbatches: Microbatches,
    refresh: Any,
) -> Report:
    mesh_info, codec = plan.mesh_info, difference_codec("refresh", refresh)
    kwargs = {name: x for name, x in kwargs.items() if name != "loss_scale"}  # It sends nothing.
    plan = plan.for_query(Graph(params).pure)
    graph = Graph((params, args, kwargs))
    arrays, rebuild = split_arrays(graph.pure)
    leaves: list[Leaf] = []

    def step(arrays: list[Any]) -> Any:
        params, args, kwargs = graph.merge(rebuild(arrays))
        call = Call(plan, f, trainable, params, args, kwargs, microbatches)
        leaves[:] = call.leaves
        if call.trained:
            loss, _, _, gradients = differentiate(call, _first)
            out = [loss, *gradients]
        elif microbatches.count > 1:
            raise ValueError(f"microbatches={microbatches.count} needs a parameter to train.")
        else:
            out = [_first(call.run([])[0])]
        if any(map(_is_refreshed, leaves)):
            return out, refresh_copy(plan, kwargs["weight_copy"], params, codec)
        return out

    devices = mesh_info.local_size * mesh_info.count(mesh_info.user_axes)
    in_node, cross_node = (devices * n for n in received_bytes(mesh_info, step, arrays))
    routes = [leaf.route for leaf in leaves if leaf.route]
    masters = [(x, shard_bytes(plan.layout(x.path, x.array), x.array)) for x in leaves]
    trained = [(x.array, size) for x, size in masters if x.role is Role.TRAINED]
    extras = _extras(plan, leaves, microbatches.count, codec)
    return Report(
        stage=plan.stage,
        nodes=mesh_info.nodes,
        local_size=mesh_info.local_size,
        replicas=mesh_info.replicas,
        other_axes={axis: mesh_info.count([axis]) for axis in mesh_info.user_axes},
        microbatches=microbatches.count,
        backend=_backend(plan, leaves, codec),
        options=_options(plan, routes) | extras | _unused_kernels(plan),
        leaves=tuple(_describe(plan, leaf, microbatches.count > 1, codec) for leaf in leaves),
        parameter_bytes=sum(size for _, size in masters),
        trained_bytes=sum(size for _, size in trained),
        moment_bytes=sum(2 * size if is_narrow(x) else size for x, size in trained),
        weight_copy_bytes=_weight_copy_bytes(plan, leaves),
        gradient_buffer_bytes=sum(map(sink_bytes, routes)),
        cross_node_bytes=cross_node,
        in_node_bytes=in_node,
    )


def _weight_copy_bytes(plan: Plan, leaves: Sequence[Leaf]) -> int:
    """Only a refreshed copy is healed in place. Of another, the step computes with a second one."""
    held = sum(copy_bytes(plan, x.layout, x.route, x.copy) for x in leaves)
    if plan.stage == 3 or any(map(_is_refreshed, leaves)):
        return held
    return held + sum(copy_bytes(plan, x.layout, None, x.copy) for x in leaves)


def _first(out: Any) -> jax.Array:
    return jnp.sum(jax.tree.leaves(out)[0])


def _backend(plan: Plan, leaves: Sequence[Leaf], codec: Codec) -> str:
    device = plan.mesh_info.mesh.devices.flat[0]
    default = plan.implementation or pallas_kernels.default_implementation(device)
    routes = [leaf.route for leaf in leaves if leaf.route]
    formats = [x for route in routes for x in (route.weights, route.in_node, route.cross_node)]
    codecs = [x.codec for x in formats if isinstance(x, Packed)]
    if any(_sends_differences(plan, leaf, codec) for leaf in leaves):
        codecs.append(codec)
    return ", ".join(sorted({x.implementation or default for x in codecs})) or default


def _unused_kernels(plan: Plan) -> dict[str, str]:
    """A line on why a GPU's codecs run on XLA by default."""
    device = plan.mesh_info.mesh.devices.flat[0]
    reason = device.platform == "gpu" and plan.implementation is None and obstacle(device)
    return {"mosaic_gpu": f"inactive: {reason}"} if reason else {}


def _options(plan: Plan, routes: Sequence[Route]) -> dict[str, str]:
    mesh_info = plan.mesh_info
    one_node = "there is one node" if mesh_info.nodes == 1 else None
    one_local = "a node has one device" if mesh_info.local_size == 1 else None
    one_device = "there is one device" if mesh_info.size == 1 else None

    def codec_state(codec: Any, hop: str, idle: str | None) -> str:
        if codec is None:
            return "off"
        if any(isinstance(getattr(route, hop), Packed) for route in routes):
            return f"{codec}, forced on" if idle else str(codec)
        if idle and not plan.force_codecs:
            return f"inactive: {idle}"
        return "inactive: every leaf is small, exempt or not fetched"

    if not plan.secondary_partition:
        partition = "off"
    elif any(r.value == Level.NODE and r.layout.node_dim is not None for r in routes):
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


def _extras(plan: Plan, leaves: Sequence[Leaf], microbatches: int, codec: Codec) -> dict[str, str]:
    """Lines for what only some steps use."""
    extras = {}
    if microbatches > 1:
        sinks = [x.route.sink for x in leaves if x.route and x.route.sink is not None]
        summed = {
            Level.SHARD: "whose gradients travel one by one",
            Level.NODE: "summed in each node",
            Level.DEVICE: "summed on each device",
        }
        extras["micro-batches"] = f"{microbatches}, {summed[min(sinks, default=Level.DEVICE)]}"
    if refreshed := list(filter(_is_refreshed, leaves)):
        sent = any(_sends_differences(plan, x, codec) for x in refreshed)
        idle = "inactive: every leaf is small, exempt or at hand"
        extras["weight differences"] = str(codec) if sent else idle
    return extras


def _sends_differences(plan: Plan, leaf: Leaf, codec: Codec) -> bool:
    if not _is_refreshed(leaf):
        return False
    route = difference_route(plan, leaf.path, leaf.array, codec)
    return isinstance(route.weights, Packed)


def _describe(plan: Plan, leaf: Leaf, accumulating: bool, codec: Codec) -> LeafReport:
    layout, usage = plan.layout(leaf.path, leaf.array), leaf.usage
    route, fallbacks = leaf.route, usage.fallbacks if usage and not plan.is_noop else ()
    shards = math.prod(layout.parts)
    notes = [f"at {fallback}" for fallback in dict.fromkeys(map(str, fallbacks))]
    sharers = plan.mesh_info.size // plan.mesh_info.replicas
    if plan.stage > 0 and shards < sharers:
        notes.append("replicated" if shards == 1 else f"{sharers // shards} copies")
    if leaf.role is not Role.TRAINED:
        notes.append("frozen" if leaf.copy is None else "frozen, with a lasting copy")
    elif leaf.copy is not None:
        notes.append("with a lasting copy")
    if route is None or usage is None:
        status = "local"
    else:
        formats = route.weights, route.in_node, route.cross_node
        packed = any(isinstance(x, Packed) for x in formats)
        status = "compressed" if packed or _sends_differences(plan, leaf, codec) else "uncompressed"
        in_node = accumulating and plan.secondary_partition and plan.accumulate_in_node
        if route.spans == ELEMENTS:
            notes.append("a flag for each element")
        elif route.masked:
            notes.append("masked")
        if is_small(plan, leaf.array, usage):
            notes.append("small")
        elif plan.stage > 1 and (route.sink or 0) > (Level.NODE if in_node else Level.SHARD):
            reused = usage.reused or usage.recurrent or usage.irregular
            why = "used more than once" if reused else "split across its layers"
            where = "device" if route.sink == Level.DEVICE else "node"
            notes.append(f"{why}, so kept whole in each {where}")
    return LeafReport(
        path=leaf.path,
        shape=leaf.array.shape,
        spec=layout.spec,
        shards=shards * math.prod(map(plan.mesh_info.count, layout.user_spec)),
        status="fallback" if fallbacks else status,
        fallbacks=tuple(dict.fromkeys(fallback.operation for fallback in fallbacks)),
        note="; ".join(notes),
    )


def _is_refreshed(leaf: Leaf) -> bool:
    return leaf.copy is not None and leaf.role is Role.TRAINED
