"""Replaces equations in a jaxpr and in all the jaxprs inside it."""

from collections.abc import Callable
from typing import Any

from jax.extend import core

# Returns the equations that replace one, or `None` to keep it and edit its own jaxprs.
Edit = Callable[[core.JaxprEqn], list[core.JaxprEqn] | None]


def edited(program: Any, edit: Edit) -> Any:
    """Applies `edit` throughout a jaxpr, or throughout an equation's parameter that may hold some.

    If nothing changes it returns the same object, which keeps JAX's caches valid.
    """
    if type(program) is tuple:
        parts = tuple(edited(x, edit) for x in program)
        return program if all(a is b for a, b in zip(parts, program, strict=True)) else parts
    jaxpr = getattr(program, "jaxpr", program)
    if not isinstance(jaxpr, core.Jaxpr):
        return program
    eqns = [new for eqn in jaxpr.eqns for new in _replacement(eqn, edit)]
    if list(map(id, eqns)) == list(map(id, jaxpr.eqns)):
        return program
    new = jaxpr.replace(eqns=eqns)
    return new if jaxpr is program else program.replace(jaxpr=new)


def _replacement(eqn: core.JaxprEqn, edit: Edit) -> list[core.JaxprEqn]:
    if (eqns := edit(eqn)) is not None:
        return eqns
    changed = {key: new for key, x in eqn.params.items() if (new := edited(x, edit)) is not x}
    return [eqn.replace(params=eqn.params | changed) if changed else eqn]
