"""Finds the values that a program returns unchanged, as NNX's transforms do every parameter."""

from typing import Any

from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import interpret
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of

Identity = tuple[object, tuple[int, ...]]  # Stands for an array, and the order of its dimensions.


def identities(closed: Any, *, by_value: bool) -> tuple[list[Identity], list[Identity]]:
    """Labels a jaxpr's inputs and its outputs, so that equal labels prove equal values.

    Unless `by_value` is set, they prove equal derivatives too.
    """

    def fresh(var: Any) -> Identity:
        return var, tuple(range(len(shape_of(var))))

    def constant(x: Any) -> Identity:
        return id(x), tuple(range(getattr(x, "ndim", 0)))

    def apply(eqn: core.JaxprEqn, operands: list[Identity]) -> list[Identity]:
        if eqn.primitive.name == "transpose":
            base, order = operands[0]
            return [(base, tuple(order[dim] for dim in eqn.params["permutation"]))]
        same = forwarded(eqn, by_value=by_value)
        return [operands[same[i]] if i in same else fresh(x) for i, x in enumerate(eqn.outvars)]

    inputs = list(map(fresh, open_jaxpr(closed)[0].invars))
    return inputs, interpret(closed, inputs, apply, constant)


def forwarded(eqn: core.JaxprEqn, *, by_value: bool = False) -> dict[int, int]:
    """Maps the position of each result that is one of the equation's operands to that operand's."""
    if has_tag(eqn, Tag.IDENTITY):
        return {i: i for i in range(len(eqn.outvars))}
    nested = higher_order(eqn)
    if nested is None or (nested.form in (Form.CUSTOM_DERIVATIVE, Form.SHARD_MAP) and not by_value):
        return {}
    _, _, carry, stacks = nested.split(range(len(eqn.invars)))

    def through(body: Any) -> set[tuple[int, int]]:
        inputs, outputs = identities(body, by_value=by_value)
        operands = {x: j for j, x in enumerate(inputs, nested.control)}
        return {(i, operands[x]) for i, x in enumerate(outputs) if x in operands}

    pairs = set.intersection(*map(through, nested.bodies))
    if nested.is_loop:
        return {i: j for i, j in pairs if (j == carry[i] if i < len(carry) else j in stacks)}
    if nested.form is Form.SHARD_MAP:
        return {i: j for i, j in pairs if eqn.params["out_specs"][i] == eqn.params["in_specs"][j]}
    return dict(pairs)
