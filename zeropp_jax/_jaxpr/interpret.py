"""The loop over a jaxpr's equations, which every interpreter and analysis here shares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import core, source_info_util

from zeropp_jax._compat import open_jaxpr

T = TypeVar("T")
A = TypeVar("A")


def interpret(
    closed: Any,
    inputs: Sequence[T],
    apply: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any], T] = lambda x: x,
) -> list[T]:
    """Runs a jaxpr on values of any kind, and returns its outputs.

    Args:
      closed: The jaxpr, with or without constants.
      inputs: A value for each of its arguments.
      apply: Computes an equation's results from its operands.
      constant: Makes a value from a literal or a constant.
    """
    jaxpr, consts = open_jaxpr(closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*map(constant, consts), *inputs], strict=True))

    def read(atoms: Iterable[Any]) -> list[T]:
        return [constant(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def annotate(
    closed: Any,
    inputs: Sequence[T],
    decide: Callable[[core.JaxprEqn, list[T]], tuple[A, Sequence[T]]],
    constant: T,
) -> tuple[tuple[A, ...], list[T]]:
    """Runs an analysis whose `decide` returns an action for an equation, and then its results.

    Returns:
      The action for each equation, and the outputs. All constants had the value `constant`.
    """
    actions = []

    def apply(eqn: core.JaxprEqn, operands: list[T]) -> Sequence[T]:
        action, results = decide(eqn, operands)
        actions.append(action)
        return results

    outputs = interpret(closed, inputs, apply, lambda _: constant)
    return tuple(actions), outputs


def inner_eqns(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yields the equations of an equation's own jaxprs, at every depth."""
    for body in core.jaxprs_in_params(eqn.params):
        for inner in open_jaxpr(body)[0].eqns:
            yield inner
            yield from inner_eqns(inner)


def used_inputs(closed: Any) -> set[int]:
    """Returns the positions of the arguments that a jaxpr reads or returns."""
    jaxpr, _ = open_jaxpr(closed)
    used = set(map(id, [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]))
    return {i for i, x in enumerate(jaxpr.invars) if id(x) in used}


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Applies an equation's primitive to other operands, with `changes` to its parameters."""
    out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return out if eqn.primitive.multiple_results else [out]


def source_of(eqn: core.JaxprEqn) -> Any:
    """Returns a context in which new equations get this one's line and name, as profiles show."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def user_line(eqn: core.JaxprEqn) -> str:
    """Names the line of the user's code that made an equation. It is empty inside JAX's own."""
    return source_info_util.summarize(eqn.source_info)
