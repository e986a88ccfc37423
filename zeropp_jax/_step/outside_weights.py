"""Finds the weights outside `params`, such as a teacher that is passed after the batch.

They are large arrays without rows, which the function applies to the batch. Shapes cannot tell them
from labels or from a second batch, so each argument is analysed as if it held weights.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from zeropp_jax._interpreter import Contact, Program, can_be_sent
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._step.leaves import Leaf

Group = Mapping[int, tuple[str, Any]]  # Paths and arrays, by position among a program's inputs.


def find_outside_weights(
    plan: Plan, groups: Sequence[Group], analyse: Callable[[Collection[int]], Program]
) -> tuple[Program, list[Leaf]]:
    """Returns the program in which such arrays are weights too, and a leaf for each.

    Args:
      plan: The plan.
      groups: The arrays of each argument, and those that the function closes over.
      analyse: Makes the program in which the inputs at some positions are weights.
    """
    program, found = analyse(()), dict[int, tuple[str, Any]]()
    if plan.is_noop or plan.stage == 0:
        return program, []
    count, fallbacks = len(program.usages), _count_fallbacks(program.usages)
    for group in groups:
        candidates = {i: x for i, x in group.items() if _may_be_sharded(plan, *x)}
        large = [i for i, (_, x) in candidates.items() if x.size >= plan.min_shard_size]
        if not large:
            continue
        usages = analyse([*candidates, *found]).usages
        contacts = {i: x.contact for i, x in zip(candidates, usages[count:], strict=False)}
        is_model = any(contacts[i] is Contact.APPLIED for i in large)
        if is_model and _count_fallbacks(usages[:count]) <= fallbacks:
            found |= {
                i: x for i, x in candidates.items() if Contact.NONE < contacts[i] < Contact.ROWS
            }
    return analyse(found) if found else program, [_leaf(plan, *x) for x in found.values()]


def _may_be_sharded(plan: Plan, path: str, x: Any) -> bool:
    """Says whether an array may be split over the plan's axes. `jit` hides that for Auto ones."""
    mesh_info = plan.mesh_info
    if not (isinstance(x, jax.Array) and x.size > 1 and can_be_sent(x)):
        return False
    if hasattr(x, "tangent"):  # The user differentiates by it, perhaps twice or in forward mode.
        return False
    if mesh_info.user_axes and not plan.user_specs.knows(path, x.shape):
        return False
    if not isinstance(x, jax.core.Tracer):
        return not x.is_fully_replicated
    is_hidden = not set(mesh_info.batch_axes) <= set(mesh_info.mesh.explicit_axes)
    return is_hidden or any(jax.typeof(x).sharding.spec)


def _leaf(plan: Plan, path: str, x: jax.Array) -> Leaf:
    layout = dataclasses.replace(plan.layout(path, x), node_dim=None)
    return Leaf(path, x, Role.FROZEN_RAW, None, layout, is_outside=True)


def _count_fallbacks(usages: Sequence[Any]) -> int:
    return sum(len(x.fallbacks) for x in usages)
