"""Runs the user's `remat` so that its backward pass all-gathers weights again, a layer ahead.

Without hpZ, stage 3 keeps only shards between the two passes. `prefetch_scan` cannot prefetch the
second all-gather, since autodiff cannot hand a weight from one layer's backward pass to the next.
XLA's collective pipeliner can, if the all-gather depends on nothing but the loop's index. For that:

- Routing hoists such a stack, which only encodes its shards.
- This file gathers a layer's leaves across nodes in one collective, first thing under the `remat`,
  and drops the `remat`'s barrier, which would keep that collective in its own iteration.
- `hops` marks the collective as pipelineable, and `Zero.compiler_options` turns the pipeliner on.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from zeropp_jax._comm.route import Level
from zeropp_jax._weights import ops
from zeropp_jax._weights.weight import LayerOf, ReadyWeight, Weight, sliced


def remat(
    body: Callable[..., Any], inputs: Sequence[Any], params: Mapping[str, Any], in_loop: bool | None
) -> Any:
    """Calls `body` under `jax.checkpoint`.

    Args:
      body: Takes a dict from each weight that has been gathered across nodes to its replacement.
      inputs: The weights and arrays that `body` reads.
      params: Those of the user's `remat` equation.
      in_loop: `None` outside a scan. `False` for an iteration that is unrolled or runs after the
        loop: there only a barrier keeps XLA from merging the recomputation with the forward pass.
    """
    hoisted = [x for x in inputs if isinstance(x, ReadyWeight) and x.route.schedule.is_hoisted]
    shards = [x for x in hoisted if x.route.compute_level == Level.SHARD]
    prevent_cse = in_loop is False or bool(np.any(params["prevent_cse"]))
    if in_loop and shards:
        prevent_cse = False  # The loop keeps the two passes apart.
    policy = params["policy"] and functools.partial(_saves_no_weight, params["policy"])
    return jax.checkpoint(lambda: body(_gather(shards)), policy=policy, prevent_cse=prevent_cse)()


def _gather(weights: Sequence[ReadyWeight]) -> dict[Weight, Weight]:
    """All-gathers across nodes those of the weights that are a single layer of a scanned stack."""
    layer = [x for x in weights if isinstance(x.compute_weight, LayerOf)]
    layer = [x for x in layer if not x.route.layout.stack and x.route.layout.node_dim is not None]
    if not layer:
        return {}
    routes, shards = tuple(x.route for x in layer), [sliced(x.compute_weight) for x in layer]
    gathered = ops.split_coalesced(routes, ops.gather_coalesced(routes, shards), shards)
    return {
        x: dataclasses.replace(x, route=x.route.with_compute_level(Level.NODE), compute_weight=new)
        for x, new in zip(layer, gathered, strict=True)
    }


def _saves_no_weight(policy: Any, primitive: core.Primitive, *operands: Any, **params: Any) -> Any:
    """Applies the user's policy, but never saves a gathered weight, as some policies would."""
    in_island = any(x.sharding.mesh.manual_axes for x in operands if hasattr(x, "sharding"))
    if in_island and primitive.name not in ("conv_general_dilated", "dot_general", "name"):
        return False
    return policy(primitive, *operands, **params)
