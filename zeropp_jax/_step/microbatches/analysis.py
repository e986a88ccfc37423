"""Works out how each value of a micro-batch relates to the whole batch's.

This file follows values through calls, branches and loops. `rules.py` handles other equations.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.higher_order import Form, HigherOrder, higher_order
from zeropp_jax._jaxpr.interpret import user_line
from zeropp_jax._jaxpr.primitives import has_dtype
from zeropp_jax._step.microbatches import abstract, rules
from zeropp_jax._step.microbatches.abstract import AbstractValue, Action, Body, Kind, Taint, Use
from zeropp_jax._step.microbatches.equation import MatchedEqn
from zeropp_jax._step.microbatches.keys import with_folded_keys
from zeropp_jax._step.microbatches.matching import BoundJaxpr, Matching
from zeropp_jax._step.microbatches.split import BatchSplit

Values = Sequence[AbstractValue]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Analyses one jaxpr of a micro-batch's trace.

    Attributes:
      split: How the batch is split.
      is_exact: Whether the loss is to be the whole batch's. If not, only PRNG keys are changed.
      in_row_loop: Whether the jaxpr is inside a scan over the rows.
    """

    split: BatchSplit
    is_exact: bool
    in_row_loop: bool = False

    def walk(
        self, part: BoundJaxpr, whole: BoundJaxpr | None, inputs: Values, last_only: bool = False
    ) -> Body:
        """Decides on each equation of `part`, by comparing it with the whole batch's jaxpr.

        With `last_only`, only the last output, the loss, has to be the whole batch's.
        """
        matching = Matching(part, whole, last_only)
        known = dict(zip(part.inputs, inputs, strict=True))

        def read(atom: Any, partner: Any) -> AbstractValue:
            if (value := part.constant(atom)) is None:
                return known[atom]
            return self._constant(value, value if partner is None else matching.constant(partner))

        actions = []
        for i, (eqn, theirs) in enumerate(zip(part.jaxpr.eqns, matching.eqns, strict=True)):
            values = list(map(read, eqn.invars, matching.operands[i]))
            if i in matching.sliced and Taint.REARRANGED not in abstract.taints_of(values):
                values = [dataclasses.replace(x.tainted(Taint.PARTIAL), cause=eqn) for x in values]
            action = self._decide(MatchedEqn(eqn, theirs, values, self.split, self.in_row_loop))
            known.update(zip(eqn.outvars, action.results, strict=True))
            actions.append(action)
        return Body(part, inputs, actions, list(map(read, part.jaxpr.outvars, matching.outputs)))

    def _constant(self, ours: Any, theirs: Any) -> AbstractValue:
        """Describes a constant, given the one in its place in the whole batch's trace."""
        if isinstance(ours, jax.core.Tracer):
            return AbstractValue(taints=Taint.ARGUMENTS)
        if theirs is None or np.ndim(ours) != np.ndim(theirs):
            return AbstractValue(Kind.UNKNOWN)
        if sizes := [a for a, b in zip(np.shape(ours), np.shape(theirs), strict=True) if a != b]:
            is_one_part = np.size(theirs) == self.split.count * np.size(ours)
            if is_one_part and sizes == [self.split.microbatch_size]:
                return AbstractValue(Kind.BATCHED, Taint.LOCAL_INDEX, ratio=None, whole=theirs)
            if len(sizes) == 1 and len(values := np.unique(theirs)) == 1:
                return AbstractValue(Kind.BATCHED, ratio=None, whole=np.full_like(ours, values[0]))
            kind = Kind.MIXED_BATCHED if sizes[1:] else Kind.BATCHED
            return AbstractValue(kind, Taint.LOCAL_INDEX | Taint.POSITIONS)
        if isinstance(ours, jax.Array):  # Made before the trace, and so not from the batch's size.
            return AbstractValue()
        if np.array_equal(ours, theirs, equal_nan=True):
            return AbstractValue(is_zero=not np.any(ours))
        is_number = np.ndim(ours) == 0 and np.isrealobj(ours) and np.any(ours)
        return AbstractValue(ratio=float(theirs) / float(ours) if is_number else None, whole=theirs)

    def _decide(self, at: MatchedEqn) -> Action:
        nested = higher_order(at.eqn)
        if nested and not nested.is_opaque and nested.form is not Form.WHILE:
            enter = {Form.CALL: self._call, Form.REMAT: self._call}
            enter |= {Form.COND: self._cond, Form.SCAN: self._scan}
            return enter[nested.form](at, nested)
        if nested and nested.form in (Form.CUSTOM_DERIVATIVE, Form.SHARD_MAP):
            action = self._opaque_call(at, nested)
        else:
            action = rules.decide(at)
        if not self.is_exact:
            action = Action(at.operands, [x.with_ratio(1) for x in action.results])
        return with_folded_keys(at, action)

    def _bodies(self, at: MatchedEqn, nested: HigherOrder, inputs: Values) -> list[Body]:
        theirs = higher_order(at.whole) if at.whole else None
        wholes: Sequence[BoundJaxpr | None] = [None] * len(nested.bodies)
        if theirs and len(theirs.bodies) == len(nested.bodies):
            wholes = list(map(BoundJaxpr.of, theirs.bodies))
        return [self.walk(BoundJaxpr.of(x), wholes[i], inputs) for i, x in enumerate(nested.bodies)]

    def _call(self, at: MatchedEqn, nested: HigherOrder) -> Action:
        (body,) = self._bodies(at, nested, at.operands)
        # Inside one of JAX's own functions, the user's line is that of the call.
        results = [
            dataclasses.replace(x, cause=at.eqn) if x.cause and not user_line(x.cause) else x
            for x in body.outputs
        ]
        return _entered_if_needed(at, [body], results)

    def _cond(self, at: MatchedEqn, nested: HigherOrder) -> Action:
        predicate, *operands = at.operands
        bodies, use = self._bodies(at, nested, operands), Use.LOCAL
        options = zip(*(body.outputs for body in bodies), strict=True)
        results = [abstract.join(x, self.split.count).tainted(predicate.taints) for x in options]
        if predicate.kind is not Kind.SHARED:  # The micro-batches may take different branches.
            unknown = AbstractValue(Kind.UNKNOWN, abstract.taints_of(results), cause=at.eqn)
            results = [x if x.is_batched or x.kind is Kind.MIXED else unknown for x in results]
        elif self.is_exact and predicate.ratio != 1 and not all(x.is_batched for x in results):
            use = Use.WHOLE
        action = _entered_if_needed(at, bodies, results, is_merged=use is Use.WHOLE)
        return action._replace(uses=[use]) if action.is_entered else action

    def _scan(self, at: MatchedEqn, nested: HigherOrder) -> Action:
        _, consts, carry, stacks = nested.split(at.operands)
        over_rows = at.whole is not None and at.eqn.params["length"] != at.whole.params["length"]
        inner = dataclasses.replace(self, in_row_loop=self.in_row_loop or over_rows)
        sums = _running_sums(at, carry) if over_rows else []
        for i in sums:
            zero = AbstractValue(Kind.SUM, is_zero=True)
            carry[i] = abstract.join([carry[i], zero], self.split.count)
        if over_rows:
            stacks = [dataclasses.replace(x, kind=max(x.kind, Kind.BATCHED)) for x in stacks]
        while True:  # Until what is known of the carry holds at every iteration.
            (body,) = inner._bodies(at, nested, [*consts, *carry, *stacks])
            before, pairs = carry, zip(carry, body.outputs, strict=False)
            carry = [abstract.join(x, self.split.count) for x in pairs]
            if carry == before:
                break
        action = _entered_if_needed(at, [body], [*carry, *body.outputs[len(carry) :]])
        results, totals = list(action.results), {}
        for i in sums:  # One that needs no weights is a count, and is taken over all micro-batches.
            if self.is_exact and carry[i].kind is Kind.SUM and Taint.WEIGHTS not in carry[i].taints:
                results[i] = AbstractValue(Kind.SHARED, carry[i].taints | Taint.COUNT, ratio=None)
                totals[i] = "reduce_sum"
        return action._replace(results=results, totals=totals)

    def _opaque_call(self, at: MatchedEqn, nested: HigherOrder) -> Action:
        """Handles a jaxpr that can be read, but not rewritten, such as a `custom_vjp`'s.

        It runs as it is, and its results are then scaled by ratios that are known while tracing.
        """
        is_batched = any(x.is_batched for x in at.operands)
        uses = [x.use_as(Kind.BATCHED) if is_batched else Use.WHOLE for x in at.operands]
        pairs = zip(at.operands, uses, strict=True)
        runs_twice = any(x.used(use, self.split.count).ratio != 1 for x, use in pairs)
        if runs_twice and at.has_effects:
            return rules.decide(at)
        (body,) = self._bodies(at, nested, [x.with_ratio(1) for x in at.operands])
        outputs = zip(body.outputs, at.eqn.outvars, strict=True)
        results = [x if _can_scale(x, var) else _unscalable(at, x) for x, var in outputs]
        if not runs_twice:
            return Action(at.operands, results, scales=_scales(results))
        with_whole = Kind.SHARED, Kind.SUM, Kind.BATCHED
        final = [x.with_ratio(None) if x.kind in with_whole else x for x in results]
        return Action(at.operands, final, uses, scales=_scales(results))


def _running_sums(at: MatchedEqn, carry: Values) -> list[int]:
    """Finds the carries of a scan over the rows that may add up a term from each iteration."""
    passed, batch_dims = forwarded(at.eqn), at.result_batch_dims()
    numbers = (i for i in range(len(carry)) if has_dtype(at.eqn.outvars[i], jnp.number))
    return [i for i in numbers if not (i in passed or batch_dims[i] or carry[i].is_batched)]


def _can_scale(x: AbstractValue, var: Any) -> bool:
    """Says whether a constant factor turns a value's local version into its whole one."""
    return x.ratio == 1 or (x.ratio is not None and has_dtype(var, jnp.inexact))


def _scales(results: Values) -> dict[int, float]:
    return {i: x.ratio for i, x in enumerate(results) if x.ratio is not None and x.ratio != 1}


def _unscalable(at: MatchedEqn, x: AbstractValue) -> AbstractValue:
    """Describes a result of an opaque call that no factor scales to the whole batch's value."""
    if not x.is_batched:
        return AbstractValue(Kind.UNKNOWN, x.taints, cause=at.eqn)
    if Taint.COUNT in x.taints & ~at.taints:  # It has counted in there.
        return AbstractValue(x.kind, x.taints | Taint.UNSUPPORTED, cause=at.eqn)
    return AbstractValue(x.kind, x.taints, cause=x.cause)


def _entered_if_needed(
    at: MatchedEqn, bodies: Sequence[Body], results: Values, *, is_merged: bool = False
) -> Action:
    """Leaves an equation's jaxprs as they are, if scaling its results is enough."""
    action = Action(at.operands, results, bodies=bodies, is_merged=is_merged)
    # A counting pass has to get at the prints and checks in there, to leave them out.
    if action.changes_local or at.has_effects or not all(map(_can_scale, results, at.eqn.outvars)):
        return action._replace(is_entered=True)
    return action._replace(scales=_scales(results))
