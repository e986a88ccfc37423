"""Applies an equation and traces its jaxprs anew, so that their types follow the current mesh."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, interpret


def retraced(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Does what `bind` does. Calls are inlined, and a custom rule keeps its own jaxpr."""
    nested = higher_order(eqn)
    if nested is None or nested.is_opaque or nested.form is Form.REMAT:
        return list(bind(eqn, operands))
    control, consts, carry, stacks = nested.split(operands)

    def run(body: Any, *inputs: Any) -> list[Any]:
        return interpret(body, inputs, retraced)

    def iteration(carry: list[Any], layers: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(nested.bodies[0], *consts, *carry, *layers)
        return results[: len(carry)], results[len(carry) :]

    if nested.form is Form.SCAN:
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(iteration, carry, stacks, **options)
        return [*carry, *stacked]
    if nested.form is Form.WHILE:
        test = lambda carry: run(nested.test, *control, *carry)[0]  # noqa: E731
        return lax.while_loop(test, lambda carry: iteration(carry, [])[0], carry)
    if nested.form is Form.COND:
        return lax.switch(control[0], [functools.partial(run, x) for x in nested.bodies], *consts)
    return run(nested.bodies[0], *consts)
