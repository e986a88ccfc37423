"""The analysis of equations that have programs of their own: calls, branches and loops."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from jax.extend import core
from jax.extend.core import primitives

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._interpreter.abstract import AbstractWeight, Fact, combine
from zeropp_jax._interpreter.actions import Action, Enter
from zeropp_jax._interpreter.batch_dims import Origin, Rows
from zeropp_jax._interpreter.operation import squeeze
from zeropp_jax._interpreter.usage import Fetch
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.primitives import CUSTOM_RULES, shape_of

if TYPE_CHECKING:
    from zeropp_jax._interpreter.analysis import Analysis

Entered = tuple[Enter, list[Fact]]


def enter(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered | None:
    """Analyses an equation's own programs, if weights can enter them."""
    if eqn.primitive not in _RULES:
        return None
    if "branches_platforms" in eqn.params:  # Other platforms' branches must never be lowered.
        return None
    if "cond_jaxpr" in eqn.params and shape_of(open_jaxpr(eqn.params["cond_jaxpr"])[0].outvars[0]):
        return None  # Under `vmap`, each row ends the loop at a turn of its own.
    return _RULES[eqn.primitive](outer, eqn, facts)


def look_inside(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact] | None:
    """Follows the batch through a function with a custom derivative, which no weight enters."""
    if eqn.primitive.name not in CUSTOM_RULES:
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
    passed = _passed(eqn, facts)
    results: list[Fact] = []
    for i, options in enumerate(zip(*outputs, strict=True)):
        if i not in passed:
            inner.fall_back(eqn, options)
        results.append(facts[passed[i]] if i in passed else _either(options))
    return Enter(bodies, passed=passed), results


def _scan(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    consts, carried = scan_arity(eqn)
    inputs, gathered = facts[: consts + carried], set()
    for i, fact in enumerate(facts[len(inputs) :], len(inputs)):
        if isinstance(fact, AbstractWeight) and 0 in fact.separable:
            ndim = len(shape_of(eqn.invars[i]))
            layer = fact.pick(0, None, depth=outer.depth, in_remat=outer.in_remat, scan=True)
            inputs.append(combine(squeeze(ndim, 0), ndim - 1, [layer]))
        elif isinstance(fact, AbstractWeight):
            gathered.add(i)
            inputs.append(Origin.CONSTANT)
        else:
            inputs.append((fact - 1 if fact else Origin.DATA) if isinstance(fact, int) else fact)
    passed = _passed(eqn, facts)
    body, results, inner = _settle(outer, eqn, eqn.params["jaxpr"], inputs, consts, carried, passed)
    gathered |= {consts + i for i in range(carried) if i not in passed}
    outer.fall_back(eqn, [facts[i] for i in sorted(gathered)])
    outer.uses += inner.uses
    stacked = [
        facts[passed[i]] if i in passed else fact + 1 if isinstance(fact, int) else _array(fact)
        for i, fact in enumerate(results[carried:], carried)
    ]
    fetched = {use.source.leaf for use in inner.uses if isinstance(use, Fetch)}
    unfetched = frozenset(
        i
        for i, fact in enumerate(facts)
        if isinstance(fact, AbstractWeight) and fetched.isdisjoint(x.leaf for x in fact.sources)
    )
    action = Enter((body,), frozenset(gathered), passed, unfetched)
    return action, inputs[consts : consts + carried] + stacked


def _while(outer: "Analysis", eqn: core.JaxprEqn, facts: list[Fact]) -> Entered:
    params, carried, passed = eqn.params, len(eqn.outvars), _passed(eqn, facts)
    first, consts = params["cond_nconsts"], params["body_nconsts"]
    inputs = facts[first:]
    body, _, inner = _settle(outer, eqn, params["body_jaxpr"], inputs, consts, carried, passed)
    carry = inputs[consts:]
    test, verdict = inner.walk(params["cond_jaxpr"], facts[:first] + carry)
    inner.fall_back(eqn, verdict)
    gathered = [first + consts + i for i in range(carried) if i not in passed]
    outer.fall_back(eqn, [facts[i] for i in gathered])
    outer.uses += inner.uses
    return Enter((test, body), frozenset(gathered), passed), carry


def _settle(
    outer: "Analysis",
    eqn: core.JaxprEqn,
    jaxpr: Any,
    inputs: list[Fact],
    consts: int,
    carried: int,
    passed: Collection[int],
) -> tuple[tuple[Action, ...], list[Fact], "Analysis"]:
    """Walks a loop's body until what `inputs` says of the carry holds at every turn.

    A carry may start as zeros, and gain its batch dimension in the body.
    """
    while True:
        inner = dataclasses.replace(outer, depth=outer.depth + 1, uses=[])
        body, results = inner.walk(jaxpr, inputs)
        before = inputs[consts : consts + carried]
        carry = [old if i in passed else _either([old, results[i]]) for i, old in enumerate(before)]
        if carry == before:
            inner.fall_back(eqn, (fact for i, fact in enumerate(results) if i not in passed))
            return body, results, inner
        inputs[consts : consts + carried] = carry


def _passed(eqn: core.JaxprEqn, facts: Sequence[Fact]) -> dict[int, int]:
    """The results that are a weight among the operands. Any other weight has to be gathered."""
    return {i: j for i, j in forwarded(eqn).items() if isinstance(facts[j], AbstractWeight)}


def _array(fact: Fact) -> Rows:
    """A weight that has been gathered is an ordinary array from there on."""
    return Origin.CONSTANT if isinstance(fact, AbstractWeight) else fact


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
