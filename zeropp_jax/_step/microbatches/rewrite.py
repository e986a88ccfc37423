"""Evaluates a micro-batch's jaxpr as the analysis decided, with both versions of each value."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.higher_order import HIGHER_ORDER, Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, source_of
from zeropp_jax._step.microbatches.abstract import AbstractValue, Action, Body, Use
from zeropp_jax._step.microbatches.keys import fold_key
from zeropp_jax._step.microbatches.split import BatchSplit


class Value(NamedTuple):
    """The two versions of an array, which `abstract.py` explains."""

    local: Any
    whole: Any = None  # `None` if it is the same.

    @property
    def part(self) -> Any:
        """The micro-batch's part in the whole batch's value."""
        return self.local if self.whole is None else self.whole


class Total(NamedTuple):
    """A value that is reduced over all micro-batches before the loss runs, as a token count is.

    Attributes:
      shape: Its shape and dtype.
      reduction: The name of the primitive that combines the micro-batches' parts.
    """

    shape: jax.ShapeDtypeStruct
    reduction: str

    def reduce(self, parts: jax.Array) -> jax.Array:
        """Combines the micro-batches' parts, which are stacked along the first dimension."""
        reduce = jnp.sum if self.reduction == "reduce_sum" else getattr(lax, self.reduction)
        return reduce(parts, (0,)).astype(self.shape.dtype)


def totals_of(body: Body) -> list[Total]:
    """Lists the totals of a jaxpr, in the order in which `Rewrite` takes them and adds parts."""
    found = []
    for eqn, action in zip(body.bound.jaxpr.eqns, body.actions, strict=True):
        iterations = [eqn.params["length"]] if eqn.primitive.name == "scan" else []
        for x, reduction in (x for b in action.bodies if action.is_entered for x in totals_of(b)):
            found.append(Total(x.update(shape=(*iterations, *x.shape)), reduction))
        for i, reduction in action.totals.items():
            aval: Any = eqn.outvars[i].aval
            found.append(Total(jax.ShapeDtypeStruct(aval.shape, aval.dtype), reduction))
    return found


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Evaluates one jaxpr for one micro-batch.

    Attributes:
      split: How the batch is split.
      index: The micro-batch's index.
      totals: Yields the totals, in the order of `totals_of`.
      drop_effects: Whether to leave out prints and checks, so that counting does not repeat them.
      parts: Collects this micro-batch's part in each total.
    """

    split: BatchSplit
    index: jax.Array
    totals: Iterator[jax.Array]
    drop_effects: bool
    parts: list[jax.Array] = dataclasses.field(default_factory=list)

    def run(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        """Evaluates an analysed jaxpr, and returns its outputs."""
        bound, known = body.bound, dict(zip(body.bound.inputs, inputs, strict=True))

        def read(atom: Any, abstract: AbstractValue) -> Value:
            x = bound.constant(atom)
            return known[atom] if x is None else Value(x, self._constant(x, abstract.whole))

        for eqn, action in zip(bound.jaxpr.eqns, body.actions, strict=True):
            with source_of(eqn):
                results = self._apply(eqn, action, list(map(read, eqn.invars, action.operands)))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, bound.jaxpr.outvars, body.outputs))

    def used(self, x: Value, use: Use) -> Any:
        """Returns the version of `x` that `use` chooses. An integer term counts only once."""
        array, count = x.local if use in (Use.LOCAL, Use.MEAN) else x.part, self.split.count
        if use in (Use.LOCAL, Use.WHOLE):
            return array
        array = jnp.asarray(array)
        if jnp.issubdtype(array.dtype, jnp.inexact):
            return array / count
        return jnp.where(self.index == 0, array, jnp.zeros_like(array))

    def _constant(self, ours: Any, theirs: Any) -> Any:
        """Takes this micro-batch's rows, if there are rows, of the whole batch's constant."""
        for dim, size in enumerate(() if theirs is None else np.shape(ours)):
            if size != np.shape(theirs)[dim]:
                return jnp.take(theirs, self.split.positions(jnp.arange(size), self.index), dim)
        return theirs

    def _apply(self, eqn: core.JaxprEqn, action: Action, operands: list[Value]) -> list[Value]:
        if self.drop_effects and not (eqn.outvars or action.is_entered):
            return []
        for i in action.keys:
            own = functools.partial(fold_key, index=self.index, impl=eqn.params.get("impl"))
            operands[i] = jax.tree.map(own, operands[i])
        nested = higher_order(eqn)
        if not (nested and action.is_entered):
            results = self._bind(eqn, action, operands)
        elif nested.form is Form.CALL:
            results = self.run(action.bodies[0], operands)
        else:
            enter = {Form.COND: self._cond, Form.REMAT: self._remat, Form.SCAN: self._scan}
            results = enter[nested.form](eqn, action, operands)
        for i, scale in action.scales.items():
            results[i] = Value(results[i].local, results[i].part * scale)
        for i in action.totals:
            self.parts.append(results[i].part)
            results[i] = Value(results[i].local, next(self.totals))
        return results

    def _bind(self, eqn: core.JaxprEqn, action: Action, operands: list[Value]) -> list[Value]:
        local, whole = [x.local for x in operands], list(map(self.used, operands, action.uses))
        if action.guarded is not None:  # An empty micro-batch's 0 / 0 would make the sum NaN.
            is_zero = local[action.guarded] == 0
            local[action.guarded] = jnp.where(is_zero, 1, local[action.guarded])
        with eqn.ctx.manager:
            results = bind(eqn, whole if action.is_merged else local)
            again = bind(eqn, whole) if whole and not action.is_merged else [None] * len(results)
        if action.guarded is not None:
            results = [jnp.where(is_zero, 0, *results)]
        if eqn.primitive.name == "iota" and action.results[0].ratio is None:
            again = [self.split.positions(results[0], self.index)]
        pairs = zip(results, again, action.results, strict=True)
        return [Value(x, None if value.ratio == 1 else y) for x, y, value in pairs]

    def _as(self, x: Value, source: AbstractValue, target: AbstractValue) -> Value:
        """Converts `x` to the form that all iterations of a loop, or all branches, agree on."""
        use = source.use_as(target.kind)
        return Value(x.local, None if target.ratio == 1 else self.used(x, use))

    def _take_totals(self, body: Body) -> list[jax.Array]:
        return list(itertools.islice(self.totals, len(totals_of(body))))

    def _inner(
        self, body: Body, inputs: Sequence[Value], totals: list[jax.Array]
    ) -> tuple[list[Value], list[jax.Array]]:
        """Runs a body inside JAX's control flow, and returns its outputs and its parts."""
        inner = dataclasses.replace(self, totals=iter(totals), parts=[])
        return inner.run(body, inputs), inner.parts

    def _remat(self, eqn: core.JaxprEqn, action: Action, operands: list[Value]) -> list[Value]:
        (body,), params = action.bodies, eqn.params
        run = functools.partial(self._inner, body, operands, self._take_totals(body))
        prevent_cse = bool(np.any(params["prevent_cse"]))
        results, parts = jax.checkpoint(run, policy=params["policy"], prevent_cse=prevent_cse)()
        self.parts.extend(parts)
        return results

    def _cond(self, eqn: core.JaxprEqn, action: Action, operands: list[Value]) -> list[Value]:
        totals = list(map(self._take_totals, action.bodies))

        def branch(chosen: int) -> tuple[list[Value], list[list[jax.Array]]]:
            body, parts = action.bodies[chosen], jax.tree.map(jnp.zeros_like, totals)
            results, parts[chosen] = self._inner(body, operands[1:], totals[chosen])
            return list(map(self._as, results, body.outputs, action.results)), parts

        branches = [functools.partial(branch, i) for i in range(len(totals))]
        results, parts = lax.switch(self.used(operands[0], action.uses[0]), branches)
        self.parts.extend(itertools.chain(*parts))
        return results

    def _scan(self, eqn: core.JaxprEqn, action: Action, operands: list[Value]) -> list[Value]:
        (body,), nested = action.bodies, HIGHER_ORDER["scan"](eqn)
        _, consts, start, stacks = nested.split(operands)
        sources, targets = nested.split(action.operands)[2], nested.split(body.inputs)[2]

        def iteration(carry: list[Value], entries: Any) -> tuple[list[Value], Any]:
            results, parts = self._inner(body, [*consts, *carry, *entries[0]], entries[1])
            carry = list(map(self._as, results, body.outputs, targets))
            return carry, (results[len(carry) :], parts)

        carry, (stacked, parts) = lax.scan(
            iteration,
            list(map(self._as, start, sources, targets)),
            (stacks, self._take_totals(body)),
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        self.parts.extend(parts)
        return [*carry, *stacked]
