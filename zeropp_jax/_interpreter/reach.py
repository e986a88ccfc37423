"""The elements of weights that an expression of them depends on, whatever its result is used for.

The others' gradients are exactly zero. It is worked out as a backward pass is, but on zeros and
ones, so that nothing cancels.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._interpreter.expression import Recipe
from zeropp_jax._interpreter.operation import Operation
from zeropp_jax._jaxpr.primitives import ELEMENTWISE, REPEATS
from zeropp_jax._pytree.tree import is_inexact

# These are linear in each operand, and have no negative coefficient of their own.
_LINEAR = REPEATS | frozenset(
    """
    concatenate cumsum dot_general dynamic_slice gather mul pad reduce_sum reshape rev select_n
    slice squeeze stack stop_gradient transpose
    """.split()
)


def reach(recipe: Recipe, inputs: Sequence[Any], wanted: Collection[int]) -> dict[int, jax.Array]:
    """For the `wanted` inputs, whether each element reaches the recipe's outputs."""
    if not wanted:
        return {}
    values, steps = recipe.values(inputs), list(enumerate(recipe.steps, len(inputs)))
    found = {i: jnp.zeros(values[i].shape, bool) for i in wanted}
    for result, (_, operands) in steps:
        if is_inexact(values[result]) and not found.keys().isdisjoint(operands):
            found[result] = jnp.zeros(values[result].shape, bool)
    found |= {i: jnp.ones_like(found[i]) for i in recipe.outputs if i in found}
    for result, (operation, operands) in reversed(steps):
        for place, i in enumerate(operands):
            if result in found and i in found:
                found[i] |= _back(operation, [values[j] for j in operands], place, found[result])
    return {i: found[i] for i in wanted}


def _back(operation: Any, operands: list[Any], place: int, reached: jax.Array) -> jax.Array:
    """From the reach of an operation's result to that of the operand at `place`."""
    shape = operands[place].shape
    name = operation.primitive.name if isinstance(operation, Operation) else "copy"
    if name in _LINEAR:
        ones = [jnp.asarray(x != 0, jnp.result_type(x)) if is_inexact(x) else x for x in operands]
        result, pull_back = jax.vjp(
            lambda x: operation(*ones[:place], x, *ones[place + 1 :]), ones[place]
        )
        return pull_back(reached.astype(result.dtype))[0] != 0
    if name in ELEMENTWISE:
        repeated = [dim for dim in range(reached.ndim) if not shape or shape[dim] == 1]
        return reached.any(repeated).reshape(shape)
    return jnp.ones(shape, bool)
