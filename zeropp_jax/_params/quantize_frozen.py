"""Stores large frozen weights as int8."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._params.init import create
from zeropp_jax._params.shard import examine
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.int8 import Int8Weight
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree, split_arrays


def quantize_frozen(plan: Plan, params: PyTree, trainable: Any) -> PyTree:
    """Implements `Zero.quantize_frozen`, which documents the arguments."""
    graph, leaves = examine(plan, params, trainable)
    masters = {
        path: x
        for path, x, role in leaves
        if role is Role.FROZEN
        and jnp.issubdtype(x.dtype, jnp.floating)
        and x.size > 0
        and x.ndim > 1
        and plan.quantizes(path, small=x.size < plan.min_shard_size)
    }
    if not masters:
        raise ValueError(
            f"trainable={trainable!r} leaves no floating-point matrix of min_shard_size="
            f"{plan.min_shard_size} elements frozen, so there is nothing to quantize."
        )
    made = create(plan, functools.partial(jax.tree.map, Int8Weight._of), (masters,), {})
    return graph.merge(split_arrays(graph.pure)[1](made.get(path, x) for path, x, _ in leaves))
