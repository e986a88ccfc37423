"""Finds the elements of weights that an expression such as `w * mask` depends on.

The other elements' gradients are exactly zero, whatever the expression is used for. The computation
is a backward pass on zeros and ones, so that no terms can cancel.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._interpreter.expression import ExpressionGraph
from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._jaxpr.primitives import Tag, rules_of
from zeropp_jax._pytree.tree import is_inexact


def reachable(
    graph: ExpressionGraph, inputs: Sequence[Any], wanted: Collection[int]
) -> dict[int, jax.Array]:
    """Returns, for each `wanted` input of an expression, which elements its outputs depend on."""
    if not wanted:
        return {}
    values, steps = graph.values(inputs), list(enumerate(graph.steps, len(inputs)))
    found = {i: jnp.zeros(values[i].shape, bool) for i in wanted}
    for result, (_, operands) in steps:
        if is_inexact(values[result]) and not found.keys().isdisjoint(operands):
            found[result] = jnp.zeros(values[result].shape, bool)
    found |= {i: jnp.ones_like(found[i]) for i in graph.outputs if i in found}
    for result, (operation, operands) in reversed(steps):
        for place, i in enumerate(operands):
            if result in found and i in found:
                found[i] |= _back(operation, [values[j] for j in operands], place, found[result])
    return {i: found[i] for i in wanted}


def _back(operation: Any, operands: list[Any], place: int, reached: jax.Array) -> jax.Array:
    """Marks the elements of the operand at `place` that the `reached` results depend on."""
    shape = operands[place].shape
    tags = rules_of(operation).tags if isinstance(operation, Operation) else Tag.ELEMENTWISE
    if tags & (Tag.MOVE | Tag.NONNEGATIVE):
        ones = [jnp.asarray(x != 0, jnp.result_type(x)) if is_inexact(x) else x for x in operands]
        result, pull_back = jax.vjp(
            lambda x: operation(*ones[:place], x, *ones[place + 1 :]), ones[place]
        )
        return pull_back(reached.astype(result.dtype))[0] != 0
    if Tag.ELEMENTWISE in tags:
        repeated = [dim for dim in range(reached.ndim) if not shape or shape[dim] == 1]
        return reached.any(repeated).reshape(shape)
    return jnp.ones(shape, bool)
