"""Traces a function to one flat list of equations, with its calls and branches inlined."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from zeropp_jax._compat import prune, trace
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, inner_eqns, interpret

Values = dict[core.Var, Any]


def flatten(f: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[core.Jaxpr, list[Any]]:
    """Returns the flat jaxpr of `f(*arrays)`, and the constants that it takes first.

    It must not be differentiated, since a `custom_jvp` loses its rule.
    """
    nested, consts, _ = trace(f, *avals)
    jaxpr, consts, _ = trace(lambda *args: interpret(nested, [*consts, *args], _inline), *avals)
    return prune(jaxpr, [True] * len(jaxpr.outvars)), consts


def read(values: Values, atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _inline(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    nested = higher_order(eqn)
    with eqn.ctx.manager:
        if nested and (nested.form is Form.CALL or eqn.primitive.name == "custom_jvp_call"):
            return interpret(nested.bodies[0], operands, _inline)
        if eqn.primitive.name == "cond" and all(map(_is_harmless, (eqn, *inner_eqns(eqn)))):
            options = [interpret(x, operands[1:], _inline) for x in eqn.params["branches"]]
            return [lax.select_n(operands[0], *x) for x in zip(*options, strict=True)]
        return bind(eqn, operands)


def _is_harmless(eqn: core.JaxprEqn) -> bool:
    """Says whether an equation can run unnoticed, and ends, in a branch that is not taken."""
    return not (eqn.effects or eqn.primitive.name == "while" or "branches_platforms" in eqn.params)
