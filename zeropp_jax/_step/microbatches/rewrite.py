"""Evaluates a micro-batch's program as the analysis decided, with both versions of each value."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from zeropp_jax._compat import scan_arity
from zeropp_jax._jaxpr.inline import bind
from zeropp_jax._step.microbatches.facts import Body, Fact, Step, Use
from zeropp_jax._step.microbatches.keys import fold
from zeropp_jax._step.microbatches.split import Split


class Value(NamedTuple):
    local: Any
    whole: Any = None  # `None` if it is the same.

    @property
    def part(self) -> Any:
        """The micro-batch's part in the whole batch's value."""
        return self.local if self.whole is None else self.whole


class Total(NamedTuple):
    """A number that is reduced over all micro-batches before any of them runs."""

    shape: jax.ShapeDtypeStruct
    reduction: str


def totals_of(body: Body) -> list[Total]:
    """Those of a program, in the order in which `Rewrite` takes them and returns their parts."""
    found = []
    for eqn, step in zip(body.scope.jaxpr.eqns, body.steps, strict=True):
        turns = [eqn.params["length"]] if eqn.primitive.name == "scan" else []
        for x, reduction in (x for b in step.bodies if step.is_entered for x in totals_of(b)):
            found.append(Total(x.update(shape=(*turns, *x.shape)), reduction))
        for i, reduction in step.totals.items():
            aval: Any = eqn.outvars[i].aval
            found.append(Total(jax.ShapeDtypeStruct(aval.shape, aval.dtype), reduction))
    return found


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Runs one scope.

    Attributes:
      split: How the batch is split.
      index: The micro-batch's number.
      totals: Gives each total in turn.
      is_quiet: Whether to leave out prints and checks, so that counting does not repeat them.
      parts: This micro-batch's part in each total so far.
    """

    split: Split
    index: jax.Array
    totals: Iterator[jax.Array]
    is_quiet: bool
    parts: list[jax.Array] = dataclasses.field(default_factory=list)

    def run(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        scope, known = body.scope, dict(zip(body.scope.inputs, inputs, strict=True))

        def read(atom: Any, fact: Fact) -> Value:
            value = scope.constant(atom)
            return known[atom] if value is None else Value(value, self._constant(value, fact.whole))

        for eqn, step in zip(scope.jaxpr.eqns, body.steps, strict=True):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                results = self._apply(eqn, step, list(map(read, eqn.invars, step.operands)))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, scope.jaxpr.outvars, body.outputs))

    def used(self, x: Value, use: Use) -> Any:
        array, count = x.local if use in (Use.LOCAL, Use.MEAN) else x.part, self.split.count
        if use in (Use.LOCAL, Use.WHOLE):
            return array
        array = jnp.asarray(array)
        if jnp.issubdtype(array.dtype, jnp.inexact):
            return array / count
        return jnp.where(self.index == 0, array, jnp.zeros_like(array))

    def _constant(self, ours: Any, theirs: Any) -> Any:
        for dim, size in enumerate(() if theirs is None else np.shape(ours)):
            if size != np.shape(theirs)[dim]:
                return jnp.take(theirs, self.split.positions(jnp.arange(size), self.index), dim)
        return theirs

    def _apply(self, eqn: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        if self.is_quiet and not (eqn.outvars or step.is_entered):
            return []
        for i in step.keys:
            own = functools.partial(fold, index=self.index, impl=eqn.params.get("impl"))
            operands[i] = jax.tree.map(own, operands[i])
        if step.is_entered:
            kinds = {"cond": self._cond, "jit": self._call, "scan": self._scan}
            results = kinds.get(eqn.primitive.name, self._remat)(eqn, step, operands)
        else:
            results = self._bind(eqn, step, operands)
        for i, scale in step.scales.items():
            results[i] = Value(results[i].local, results[i].part * scale)
        for i in step.totals:
            self.parts.append(results[i].part)
            results[i] = Value(results[i].local, next(self.totals))
        return results

    def _bind(self, eqn: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        local, whole = [x.local for x in operands], list(map(self.used, operands, step.uses))
        if (
            step.guarded is not None
        ):  # An empty micro-batch's 0 / 0 would spoil what the others add.
            is_zero = local[step.guarded] == 0
            local[step.guarded] = jnp.where(is_zero, 1, local[step.guarded])
        with eqn.ctx.manager:
            results = bind(eqn, whole if step.is_merged else local)
            again = bind(eqn, whole) if whole and not step.is_merged else [None] * len(results)
        if step.guarded is not None:
            results = [jnp.where(is_zero, 0, *results)]
        if eqn.primitive.name == "iota" and step.results[0].ratio is None:
            again = [self.split.positions(results[0], self.index)]
        pairs = zip(results, again, step.results, strict=True)
        return [Value(x, None if fact.ratio == 1 else y) for x, y, fact in pairs]

    def _as(self, x: Value, fact: Fact, target: Fact) -> Value:
        """`x` in the form that all turns of a loop, or all branches, agree on."""
        return Value(x.local, None if target.ratio == 1 else self.used(x, fact.use_as(target.kind)))

    def _take_totals(self, body: Body) -> list[jax.Array]:
        return list(itertools.islice(self.totals, len(totals_of(body))))

    def _inner(
        self, body: Body, inputs: Sequence[Value], totals: list[jax.Array]
    ) -> tuple[list[Value], list[jax.Array]]:
        inner = dataclasses.replace(self, totals=iter(totals), parts=[])
        return inner.run(body, inputs), inner.parts

    def _call(self, _: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        return self.run(step.bodies[0], operands)

    def _remat(self, eqn: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        (body,), params = step.bodies, eqn.params
        run = functools.partial(self._inner, body, operands, self._take_totals(body))
        prevent_cse = bool(np.any(params["prevent_cse"]))
        results, parts = jax.checkpoint(run, policy=params["policy"], prevent_cse=prevent_cse)()
        self.parts.extend(parts)
        return results

    def _cond(self, _: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        totals = list(map(self._take_totals, step.bodies))

        def branch(chosen: int) -> tuple[list[Value], list[list[jax.Array]]]:
            body, parts = step.bodies[chosen], jax.tree.map(jnp.zeros_like, totals)
            results, parts[chosen] = self._inner(body, operands[1:], totals[chosen])
            return list(map(self._as, results, body.outputs, step.results)), parts

        branches = [functools.partial(branch, i) for i in range(len(totals))]
        results, parts = lax.switch(self.used(operands[0], step.uses[0]), branches)
        self.parts.extend(itertools.chain(*parts))
        return results

    def _scan(self, eqn: core.JaxprEqn, step: Step, operands: list[Value]) -> list[Value]:
        (body,), (consts, carried) = step.bodies, scan_arity(eqn)
        targets = body.inputs[consts : consts + carried]

        def turn(carry: list[Value], entries: Any) -> tuple[list[Value], Any]:
            results, parts = self._inner(
                body, [*operands[:consts], *carry, *entries[0]], entries[1]
            )
            return list(map(self._as, results, body.outputs, targets)), (results[carried:], parts)

        carry, (stacked, parts) = lax.scan(
            turn,
            list(map(self._as, operands[consts:], step.operands[consts:], targets)),
            (operands[consts + carried :], self._take_totals(body)),
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        self.parts.extend(parts)
        return [*carry, *stacked]
