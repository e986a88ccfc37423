"""The analysis of equations that have programs of their own: calls, branches and loops."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jax.extend import core
from jax.extend.core import primitives

from zeropp_jax._compat import scan_arity
from zeropp_jax._interpreter.actions import Action, Enter
from zeropp_jax._interpreter.batch import Origin, Rows
from zeropp_jax._interpreter.lazy import Fact, Lazy, combine
from zeropp_jax._interpreter.operation import squeeze
from zeropp_jax._interpreter.primitives import shape_of

if TYPE_CHECKING:
    from zeropp_jax._interpreter.analysis import Analysis

Entered = tuple[Enter, list[Fact]]


def enter(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered | None:
    """Analyses an equation's own programs, if weights can enter them."""
    rule = _RULES.get(eqn.primitive)
    # `lax.platform_dependent` is a `cond` whose other branches must never be lowered.
    return rule(outer, eqn, facts) if rule and "branches_platforms" not in eqn.params else None


def look_inside(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact] | None:
    """Follows the batch through a function with a custom derivative, which no weight enters."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    return outer.walk(eqn.params["call_jaxpr"], [_array(fact) for fact in facts])[1]


def _jit(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    inner = dataclasses.replace(outer, calls=(eqn, *outer.calls))
    body, results = inner.walk(eqn.params["jaxpr"], facts)
    return Enter((body,)), results


def _remat(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    return _branches(
        dataclasses.replace(outer, in_remat=True), eqn, [eqn.params["jaxpr"]], facts, 0
    )


def _cond(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    outer.fall_back(eqn, facts[:1])
    action, results = _branches(outer, eqn, eqn.params["branches"], facts, 1)
    return dataclasses.replace(action, gathered=frozenset({0})), results


def _branches(
    inner: "Analysis", eqn: core.JaxprEqn, jaxprs: Sequence[Any], facts: list[Fact], first: int
) -> Entered:
    """Programs of which one runs once, on the operands from `first` on."""
    bodies, outputs = zip(*(inner.walk(jaxpr, facts[first:]) for jaxpr in jaxprs), strict=True)
    passed, results = {}, []
    for i, options in enumerate(zip(*outputs, strict=True)):
        if (operand := _same_weight(options, facts)) is not None:
            passed[i] = operand
            results.append(facts[operand])
        else:
            inner.fall_back(eqn, options)
            results.append(_either(options))
    return Enter(bodies, passed=passed), results


def _scan(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    consts, carried = scan_arity(eqn)
    inputs, gathered = facts[: consts + carried], set()
    for i, fact in enumerate(facts[len(inputs) :], len(inputs)):
        if isinstance(fact, Lazy) and 0 in fact.separable:
            ndim = len(shape_of(eqn.invars[i]))
            layer = fact.pick(0, None, depth=outer.depth, in_remat=outer.in_remat, scan=True)
            inputs.append(combine(squeeze(ndim, 0), ndim - 1, [layer]))
        elif isinstance(fact, Lazy):
            gathered.add(i)
            inputs.append(Origin.CONSTANT)
        else:
            inputs.append((fact - 1 if fact else Origin.DATA) if isinstance(fact, int) else fact)
    body, results, inner = _settle(outer, eqn, eqn.params["jaxpr"], inputs, consts, carried)
    passed = {i: consts + i for i in range(carried) if isinstance(inputs[consts + i], Lazy)}
    gathered |= {consts + i for i in range(carried) if i not in passed}
    outer.fall_back(eqn, [facts[i] for i in sorted(gathered)])
    stacked: list[Fact] = []
    for i, fact in enumerate(results[carried:], carried):
        stack = _same_weight([fact], inputs[consts + carried :])
        if stack is not None:  # As `nnx.scan` hands back the parameters that it went over.
            passed[i] = consts + carried + stack
            stacked.append(facts[passed[i]])
        else:
            inner.fall_back(eqn, [fact])
            stacked.append(fact + 1 if isinstance(fact, int) else _array(fact))
    outer.uses += inner.uses
    return Enter((body,), frozenset(gathered), passed), inputs[consts : consts + carried] + stacked


def _while(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    first, consts, carried = (
        eqn.params["cond_nconsts"],
        eqn.params["body_nconsts"],
        len(eqn.outvars),
    )
    inputs = facts[first:]
    body, _, inner = _settle(outer, eqn, eqn.params["body_jaxpr"], inputs, consts, carried)
    carry = inputs[consts:]
    test, verdict = inner.walk(eqn.params["cond_jaxpr"], facts[:first] + carry)
    inner.fall_back(eqn, verdict)
    passed = {i: first + consts + i for i in range(carried) if isinstance(carry[i], Lazy)}
    gathered = [first + consts + i for i in range(carried) if i not in passed]
    outer.fall_back(eqn, [facts[i] for i in gathered])
    outer.uses += inner.uses
    return Enter((test, body), frozenset(gathered), passed), carry


def _settle(
    outer: "Analysis", eqn: core.JaxprEqn, jaxpr: Any, inputs: list[Fact], consts: int, carried: int
) -> tuple[tuple[Action, ...], list[Fact], "Analysis"]:
    """Walks a loop's body until what `inputs` says of the carry holds at every turn.

    A carry may start as zeros and gain its batch dimension. It stays a weight only if the body
    hands it on as it is.
    """
    while True:
        inner = dataclasses.replace(outer, depth=outer.depth + 1, uses=[])
        body, results = inner.walk(jaxpr, inputs)
        before = inputs[consts : consts + carried]
        carry = [
            old if isinstance(old, Lazy) and old.equals(new) else _either([old, new])
            for old, new in zip(before, results, strict=False)
        ]
        if carry == before:
            changed = (
                new for old, new in zip(carry, results, strict=False) if not isinstance(old, Lazy)
            )
            inner.fall_back(eqn, changed)
            return body, results, inner
        inputs[consts : consts + carried] = carry


def _same_weight(options: Sequence[Fact], facts: Sequence[Fact]) -> int | None:
    """The position among `facts` of a weight that all options are."""
    same = (isinstance(fact, Lazy) and all(map(fact.equals, options)) for fact in facts)
    return next((i for i, found in enumerate(same) if found), None)


def _array(fact: Fact) -> Rows:
    """A weight that has been gathered is an ordinary array from there on."""
    return Origin.CONSTANT if isinstance(fact, Lazy) else fact


def _either(options: Sequence[Fact]) -> Rows:
    origin = Origin.DATA if Origin.DATA in options else Origin.CONSTANT
    return next((fact for fact in options if isinstance(fact, int)), origin)


_RULES: dict[core.Primitive, Callable[["Analysis", core.JaxprEqn, list[Fact]], Entered]] = {
    primitives.cond_p: _cond,
    primitives.jit_p: _jit,
    primitives.remat_p: _remat,
    primitives.scan_p: _scan,
    primitives.while_p: _while,
}
