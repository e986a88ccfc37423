"""Clamps the starts of dynamic slices, which XLA's partitioner forgets to before JAX 0.12.1.

On one device, a slice that would end outside its array is moved back inside. In those versions, a
slice that is split over devices reads other elements instead.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.primitives import rules_of, shape_of

IS_NEEDED = jax.__version_info__ < (0, 12, 1)


def clamped(eqn: core.JaxprEqn) -> list[core.JaxprEqn] | None:
    """Puts a `min` before each start that could be too large. It is an edit for `edited`."""
    name = eqn.primitive.name
    if name not in ("dynamic_slice", "dynamic_update_slice"):
        return [eqn] if name == "shard_map" else None  # XLA does not split the batch in there.
    operands, clamps = list(eqn.invars), []
    window = shape_of(eqn.outvars[0] if name == "dynamic_slice" else operands[1])
    sizes = zip(shape_of(operands[0]), window, strict=True)
    for i, (whole, size) in enumerate(sizes, rules_of(eqn).indices.start):
        start, last = operands[i], whole - size
        if size > 1 and last > 0 and not (isinstance(start, core.Literal) and start.val <= last):
            clamps.append(_minimum(eqn, start, last))
            operands[i] = clamps[-1].outvars[0]
    return [*clamps, eqn.replace(invars=operands)] if clamps else [eqn]


def _minimum(eqn: core.JaxprEqn, start: Any, last: int) -> core.JaxprEqn:
    dtype = start.aval.dtype
    limit = np.array(min(last, np.iinfo(dtype).max), dtype)
    with eqn.ctx.manager:
        (made,) = jax.make_jaxpr(lambda x: lax.min(limit, x))(start.aval).eqns
    return made.replace(invars=[made.invars[0], start])
