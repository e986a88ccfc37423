"""A function as one list of equations, with nothing hidden in calls or branches."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from zeropp_jax._compat import open_jaxpr, prune, trace

Values = dict[core.Var, Any]
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def flatten(f: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[core.Jaxpr, list[Any]]:
    """`f(*arrays)`, which is not to be differentiated, and the constants that it takes first."""
    nested, consts, _ = trace(f, *avals)
    jaxpr, consts, _ = trace(lambda *args: _inlined(nested, [*consts, *args]), *avals)
    return prune(jaxpr, [True] * len(jaxpr.outvars)), consts


def read(values: Values, atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return out if eqn.primitive.multiple_results else [out]


def _inlined(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [read(values, x) for x in eqn.invars]
        with eqn.ctx.manager:
            if name in _CALLS:
                results: Sequence[Any] = _inlined(eqn.params[_CALLS[name]], operands)
            elif name == "cond" and _can_run_anyway(eqn):
                options = [_inlined(branch, operands[1:]) for branch in eqn.params["branches"]]
                results = [lax.select_n(operands[0], *x) for x in zip(*options, strict=True)]
            else:
                results = bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(values, x) for x in jaxpr.outvars]


def _can_run_anyway(eqn: core.JaxprEqn) -> bool:
    """Whether an equation does no harm, and ends, in a branch that was not to be taken."""
    if eqn.effects or eqn.primitive.name == "while" or "branches_platforms" in eqn.params:
        return False
    bodies = (open_jaxpr(body)[0] for body in core.jaxprs_in_params(eqn.params))
    return all(_can_run_anyway(inner) for body in bodies for inner in body.eqns)
