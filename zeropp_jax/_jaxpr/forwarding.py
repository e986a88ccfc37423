"""Finds the values that a program only hands on, as NNX's transforms do with every parameter."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import primitives

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._jaxpr.primitives import CUSTOM_RULES, IDENTITIES, shape_of

Token = tuple[int, tuple[int, ...]]  # Stands for an array, and the order of its dimensions.


def tokens(closed: Any, variables: Sequence[Any], *, by_value: bool) -> list[Token]:
    """For some variables of a jaxpr, tokens that are equal only if their values are.

    Unless `by_value` is set, their derivatives are then the same too.
    """
    known: dict[int, Token] = {}

    def token(var: Any) -> Token:
        return known.get(id(var), (id(var), tuple(range(len(shape_of(var))))))

    for eqn in open_jaxpr(closed)[0].eqns:
        if eqn.primitive.name == "transpose":
            base, order = token(eqn.invars[0])
            known[id(eqn.outvars[0])] = base, tuple(order[d] for d in eqn.params["permutation"])
        for result, operand in forwarded(eqn, by_value=by_value).items():
            known[id(eqn.outvars[result])] = token(eqn.invars[operand])
    return [token(var) for var in variables]


def forwarded(eqn: core.JaxprEqn, *, by_value: bool = False) -> dict[int, int]:
    """The results of an equation that are one of its operands, and which."""
    name, params = eqn.primitive.name, eqn.params

    def through(closed: Any, first: int = 0) -> dict[int, int]:
        jaxpr, _ = open_jaxpr(closed)
        found = tokens(jaxpr, [*jaxpr.invars, *jaxpr.outvars], by_value=by_value)
        inputs = {x: first + i for i, x in enumerate(found[: len(jaxpr.invars)])}
        return {i: inputs[x] for i, x in enumerate(found[len(jaxpr.invars) :]) if x in inputs}

    if name in IDENTITIES:
        return {i: i for i in range(len(eqn.outvars))}
    if eqn.primitive in (primitives.jit_p, primitives.remat_p):
        return through(params["jaxpr"])
    if name == "cond":
        first, *others = (through(branch, 1) for branch in params["branches"])
        return {i: j for i, j in first.items() if all(other.get(i) == j for other in others)}
    if name == "scan":
        consts, carried = scan_arity(eqn)
        pairs = through(params["jaxpr"]).items()
        return {
            i: j for i, j in pairs if (j == consts + i if i < carried else j >= consts + carried)
        }
    if name == "while":
        pairs = through(params["body_jaxpr"], params["cond_nconsts"]).items()
        return {i: j for i, j in pairs if j == len(eqn.invars) - len(eqn.outvars) + i}
    if by_value and name in CUSTOM_RULES:
        return through(params["call_jaxpr"])
    if by_value and name == "shard_map":
        pairs = through(params["jaxpr"]).items()
        return {i: j for i, j in pairs if params["out_specs"][i] == params["in_specs"][j]}
    return {}
