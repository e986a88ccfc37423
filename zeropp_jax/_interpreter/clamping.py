"""Clamps the starts of dynamic slices, which XLA's partitioner forgets to before JAX 0.12.1.

On one device, a slice that would end outside its array is moved back inside. There, a slice that
is split over devices reads other elements instead.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._interpreter.primitives import shape_of

IS_NEEDED = jax.__version_info__ < (0, 12, 1)
_FIRST_START = {"dynamic_slice": 1, "dynamic_update_slice": 2}


def clamped(program: Any) -> Any:
    """A jaxpr, or a parameter of an equation. It is the same object if nothing had to change."""
    if type(program) is tuple:
        parts = tuple(map(clamped, program))
        return program if all(a is b for a, b in zip(parts, program, strict=True)) else parts
    jaxpr = getattr(program, "jaxpr", program)
    if not isinstance(jaxpr, core.Jaxpr):
        return program
    eqns = [new for eqn in jaxpr.eqns for new in _rewritten(eqn)]
    if list(map(id, eqns)) == list(map(id, jaxpr.eqns)):
        return program
    new = jaxpr.replace(eqns=eqns)
    return new if jaxpr is program else program.replace(jaxpr=new)


def _rewritten(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    name = eqn.primitive.name
    if name == "shard_map":  # Nothing in it is partitioned along the batch.
        return [eqn]
    if name not in _FIRST_START:
        changed = {key: new for key, x in eqn.params.items() if (new := clamped(x)) is not x}
        return [eqn.replace(params=eqn.params | changed) if changed else eqn]
    operands, clamps = list(eqn.invars), []
    window = shape_of(eqn.outvars[0] if name == "dynamic_slice" else operands[1])
    sizes = zip(shape_of(operands[0]), window, strict=True)
    for i, (whole, size) in enumerate(sizes, _FIRST_START[name]):
        start, last = operands[i], whole - size
        if size > 1 and last > 0 and not (isinstance(start, core.Literal) and start.val <= last):
            clamps.append(_minimum(eqn, start, last))
            operands[i] = clamps[-1].outvars[0]
    return [*clamps, eqn.replace(invars=operands)] if clamps else [eqn]


def _minimum(eqn: core.JaxprEqn, start: Any, last: int) -> core.JaxprEqn:
    dtype = start.aval.dtype
    limit = np.array(min(last, np.iinfo(dtype).max), dtype)
    with eqn.ctx.manager:
        (made,) = open_jaxpr(jax.make_jaxpr(functools.partial(lax.min, limit))(start.aval))[0].eqns
    return made.replace(invars=[made.invars[0], start])
