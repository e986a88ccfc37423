"""Estimates the memory and traffic of plans, for a model of which only the size is known.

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
from zeropp_jax._comm.hops import copies_format
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import payload_bytes
from zeropp_jax._interpreter.usage import Reuse, Usage
from zeropp_jax._params.refresh import difference_route
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._recipes import RECIPES
from zeropp_jax._report.leaf_bytes import copy_bytes, shard_bytes, sink_bytes
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._step.leaves import Leaf
from zeropp_jax._step.routing import choose_route

_PATH = "model"
_WIDTH_PER_LAYER = 64
_MATRICES = (1, 3), (1, 1), (1, 4), (4, 1)  # Of a layer, in widths. Its vectors make 13 widths.


def abstract_plan(replicas: int, nodes: int, local_size: int, **options: Any) -> Plan:
    """Returns a plan for devices that need not exist."""
    mesh = AbstractMesh((replicas, nodes, local_size), ("replica", "node", "local"))
    return Plan(MeshInfo(mesh, "node", "local", "replica"), overlap=False, **options)


@dataclasses.dataclass(frozen=True)
class Job:
    """The model and the training settings, which are the same for every plan that is compared.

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
        temporary = self.gradient_bytes + self.weight_copy_bytes + self.gradient_buffer_bytes
        return self.state_bytes + temporary


def candidates(microbatches: int) -> Iterator[tuple[str, dict[str, Any], int | None]]:
    """Yields each usable stage and recipe: the name, the options, and any bits of differences."""
    hpz: dict[str, Any] = dict(stage=3, secondary_partition=True)
    stages = [*(dict(stage=stage) for stage in range(4)), hpz]
    if microbatches > 1:
        stages.append(hpz | dict(accumulate_in_node=False))
    for stage in stages:
        for recipe, given in RECIPES.items():
            options = {name: x for name, x in given.items() if name.startswith("quantized")}
            bits = given.get("weight_differences")
            # With a persistent copy, stage 3 is hpZ.
            if not ((options and stage == dict(stage=0)) or (bits and stage == dict(stage=3))):
                yield recipe, stage | options, bits


def usual_width(parameters: int) -> int:
    """Guesses a GPT's width: a power of two, so as not to assume that other numbers divide it."""
    return 2 ** round(math.log2(parameters * _WIDTH_PER_LAYER / 12) / 3)


def undivided(plan: Plan, job: Job) -> bool:
    """Says whether devices hold copies of a matrix, since their number does not divide it."""
    mesh_info, square = plan.mesh_info, jax.ShapeDtypeStruct((job.width, job.width), jnp.float32)
    return plan.stage > 0 and math.prod(plan.layout(_PATH, square).copies) > mesh_info.replicas


def estimate(plan: Plan, job: Job, bits: int | None = None) -> Estimate:
    """Sums the estimates of a GPT's leaves. `bits` are those of weight differences, if used."""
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
    """Estimates one trained float32 leaf, which is used more than once if it is `tied`."""
    leaf = jax.ShapeDtypeStruct(shape, jnp.float32)
    copy: Any = None if bits is None else leaf.update(dtype=plan.compute_dtype or leaf.dtype)
    layout, usage = plan.layout(_PATH, leaf), Usage(Reuse.SHARED if tied else Reuse.ONCE)
    weight = Leaf(_PATH, leaf, Role.TRAINED, copy, layout, usage=usage)
    route = choose_route(plan, weight, accumulating=job.microbatches > 1)
    if bits is None:  # A shard is gathered for both passes of each micro-batch.
        gathers = 2 * job.microbatches if route.compute_level == Level.SHARD else 1
        weights = gathers * _gathered(route)
    else:
        weights = _gathered(difference_route(plan, _PATH, leaf, difference_codec("bits", bits)))
    gradients = _reduced(route) * (job.microbatches if route.grad_sink_level == Level.SHARD else 1)
    masters = shard_bytes(layout, leaf)
    return Estimate(
        state_bytes=masters * (1 if job.offload else 1 + job.moments),
        gradient_bytes=masters,
        weight_copy_bytes=copy_bytes(plan, layout, route, copy),
        gradient_buffer_bytes=sink_bytes(route),
        host_bytes=masters * job.moments if job.offload else 0,
        cross_node_bytes=plan.mesh_info.local_size * (weights + gradients),
    )


def _gathered(route: Route) -> int:
    """Counts the bytes that a device receives from other nodes in one all-gather."""
    layout = route.layout
    return (layout.parts[1] - 1) * payload_bytes(route.weights, math.prod(layout.shard_shape))


def _reduced(route: Route) -> int:
    """Counts the same for a reduce-scatter, with the sums from devices that share its shard."""
    size, copies = route.piece_size, route.layout.copies[1]
    terms = (route.mesh_info.nodes - 1) * payload_bytes(route.cross_node, size)
    return terms + (copies - 1) * payload_bytes(copies_format(route.cross_node), size)
