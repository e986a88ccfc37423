"""What plans hold and send for a model of which only the size is known.

The model is taken to be a GPT. The leaves of one layer and the tied weights get their layouts and
routes as any others do, and the layer counts as often as the size asks for.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from zeropp_jax._comm.codec import difference_codec
from zeropp_jax._comm.hops import returning
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import payload_bytes
from zeropp_jax._interpreter import Usage
from zeropp_jax._params.refresh import difference_route
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._report.leaf_bytes import copy_bytes, shard_bytes, sink_bytes
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._step.routing import choose_route

_PATH = "model"
_WIDTH_PER_LAYER = 64
_MATRICES = (1, 3), (1, 1), (1, 4), (4, 1)  # Of a layer, in widths. Its vectors make 13 widths.
_USED_ONCE = Usage(
    fetched=True,
    stack=(),
    irregular=False,
    reused=False,
    recurrent=False,
    early=False,
    scanned=False,
    masked=False,
    elementwise=False,
    stop=0,
    fallbacks=(),
)
_QUANTIZED: dict[str, Any] = dict(quantized_weights=True, quantized_gradients=True)
# Options for the plan, and the bits of weight differences.
_RECIPES: dict[str, tuple[dict[str, Any], int | None]] = {
    "unquantized": ({}, None),
    "paper": (_QUANTIZED | dict(quantized_gradients="paper"), None),
    "default": (_QUANTIZED, None),
    "int4-differences": (_QUANTIZED, 4),
    "int2-differences": (_QUANTIZED, 2),
}


def abstract_plan(replicas: int, nodes: int, local_size: int, **options: Any) -> Plan:
    """Returns a plan for devices that need not exist."""
    mesh = AbstractMesh((replicas, nodes, local_size), ("replica", "node", "local"))
    return Plan(MeshInfo(mesh, "node", "local", "replica"), overlap=False, **options)


@dataclasses.dataclass(frozen=True)
class Job:
    """What stays the same from plan to plan.

    Attributes:
      parameters: How many the model has, in float32.
      width: Its hidden size.
      tied_parameters: Parameters that are used more than once in a pass.
      microbatches: In a step.
      moments: How many numbers the optimizer keeps for each parameter.
      offload: Whether those are in host memory.
    """

    parameters: int
    width: int
    tied_parameters: int = 0
    microbatches: int = 1
    moments: int = 2
    offload: bool = False


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Bytes on one device, and what enters one node in a step. Names are as in `Report`.

    Attributes:
      state_bytes: The masters, and the optimizer's state unless that is offloaded.
      host_bytes: The offloaded state.
    """

    state_bytes: int
    gradient_bytes: int
    weight_copy_bytes: int
    gradient_buffer_bytes: int
    host_bytes: int
    cross_node_bytes: int

    @property
    def memory_bytes(self) -> int:
        passing = self.gradient_bytes + self.weight_copy_bytes + self.gradient_buffer_bytes
        return self.state_bytes + passing


def candidates(microbatches: int) -> Iterator[tuple[str, dict[str, Any], int | None]]:
    """Each stage with each recipe that it can use: its name, options and bits of differences."""
    hpz: dict[str, Any] = dict(stage=3, secondary_partition=True)
    stages = [*(dict(stage=stage) for stage in range(4)), hpz]
    for stage in stages + [hpz | dict(accumulate_in_node=False)] * (microbatches > 1):
        for recipe, (options, bits) in _RECIPES.items():
            # With a lasting copy, stage 3 is hpZ.
            if not ((options and stage == dict(stage=0)) or (bits and stage == dict(stage=3))):
                yield recipe, stage | options, bits


def usual_width(parameters: int) -> int:
    """A power of two, so that no other number of devices is counted on to divide it."""
    return 2 ** round(math.log2(parameters * _WIDTH_PER_LAYER / 12) / 3)


def undivided(plan: Plan, job: Job) -> bool:
    """Whether devices hold copies of a matrix, because their number does not divide its shape."""
    mesh_info, square = plan.mesh_info, jax.ShapeDtypeStruct((job.width, job.width), jnp.float32)
    return plan.stage > 0 and math.prod(plan.layout(_PATH, square).copies) > mesh_info.replicas


def estimate(plan: Plan, job: Job, bits: int | None = None) -> Estimate:
    width, rows = job.width, max(job.tied_parameters // job.width, 1)
    layers = (job.parameters - job.tied_parameters) / (12 * width**2 + 13 * width)
    leaves = [
        *((layers, (a * width, b * width), False) for a, b in _MATRICES),
        (13 * layers, (width,), False),
        (job.tied_parameters / (rows * width), (rows, width), True),
    ]
    found = (
        [count * x for x in dataclasses.astuple(estimate_leaf(plan, job, bits, shape, tied=tied))]
        for count, shape, tied in leaves
        if count
    )
    return Estimate(*(math.ceil(sum(column)) for column in zip(*found, strict=True)))


def estimate_leaf(
    plan: Plan, job: Job, bits: int | None, shape: tuple[int, ...], *, tied: bool
) -> Estimate:
    leaf, copied = jax.ShapeDtypeStruct(shape, jnp.float32), bits is not None
    layout, usage = plan.layout(_PATH, leaf), dataclasses.replace(_USED_ONCE, reused=tied)
    how = dict(copied=copied, accumulating=job.microbatches > 1)
    route = choose_route(plan, _PATH, leaf, Role.TRAINED, layout, usage, **how)
    if bits is None:  # A shard is gathered for both passes of each micro-batch.
        weights = _gathered(route) * (2 * job.microbatches if route.value == Level.SHARD else 1)
    else:
        weights = _gathered(difference_route(plan, _PATH, leaf, difference_codec("bits", bits)))
    gradients = _reduced(route) * (job.microbatches if route.sink == Level.SHARD else 1)
    masters, copy = shard_bytes(layout, leaf), leaf.update(dtype=route.dtype) if copied else None
    return Estimate(
        state_bytes=masters * (1 if job.offload else 1 + job.moments),
        gradient_bytes=masters,
        weight_copy_bytes=copy_bytes(plan, layout, route, copy),
        gradient_buffer_bytes=sink_bytes(route),
        host_bytes=masters * job.moments * job.offload,
        cross_node_bytes=plan.mesh_info.local_size * (weights + gradients),
    )


def _gathered(route: Route) -> int:
    """What a device receives from other nodes in one gather."""
    layout = route.layout
    return (layout.parts[1] - 1) * payload_bytes(route.weights, math.prod(layout.shard_shape))


def _reduced(route: Route) -> int:
    """The same in one reduction: the terms of its piece, and the sums of its shard's copies."""
    size, copies = route.piece_size, route.layout.copies[1]
    terms = (route.mesh_info.nodes - 1) * payload_bytes(route.cross_node, size)
    return terms + (copies - 1) * payload_bytes(returning(route.cross_node), size)
