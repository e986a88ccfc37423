"""Works out what each value of a micro-batch is to the whole batch's, through calls and loops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import primitives

from zeropp_jax._compat import scan_arity
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._step.microbatches.facts import (
    Body,
    Fact,
    Kind,
    Step,
    Trait,
    Use,
    either,
    traits_of,
)
from zeropp_jax._step.microbatches.keys import with_own_keys
from zeropp_jax._step.microbatches.matching import Matching, Scope
from zeropp_jax._step.microbatches.rules import decide
from zeropp_jax._step.microbatches.site import Site, has_effects, is_inexact
from zeropp_jax._step.microbatches.split import Split

# These can be read, but not rewritten: a derivative of the user's own would not follow.
_SEALED = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "shard_map": "jaxpr"}


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Walks one scope of a micro-batch's program.

    Attributes:
      split: How the batch is split.
      adds_up: Whether the loss is to be the whole batch's. If not, only keys are changed.
      in_row_loop: Whether a scan over the rows encloses the scope.
    """

    split: Split
    adds_up: bool
    in_row_loop: bool = False

    def walk(
        self, scope: Scope, whole: Scope | None, inputs: Sequence[Fact], *, last_only: bool = False
    ) -> Body:
        matching = Matching(scope, whole, last_only)
        known = dict(zip(scope.inputs, inputs, strict=True))

        def read(atom: Any, partner: Any) -> Fact:
            if (value := scope.constant(atom)) is None:
                return known[atom]
            return self._constant(value, value if partner is None else matching.constant(partner))

        steps = []
        for i, (eqn, theirs) in enumerate(zip(scope.jaxpr.eqns, matching.eqns, strict=True)):
            facts = list(map(read, eqn.invars, matching.operands[i]))
            if i in matching.sliced and Trait.REARRANGED not in traits_of(facts):
                facts = [
                    dataclasses.replace(x, traits=x.traits | Trait.CUT, cause=eqn) for x in facts
                ]
            steps.append(self._decide(Site(eqn, theirs, facts, self.split, self.in_row_loop)))
            known.update(zip(eqn.outvars, steps[-1].results, strict=True))
        return Body(scope, inputs, steps, list(map(read, scope.jaxpr.outvars, matching.outputs)))

    def _constant(self, ours: Any, theirs: Any) -> Fact:
        if isinstance(ours, jax.core.Tracer):
            return Fact(traits=Trait.ARGUMENTS)
        if theirs is None or np.ndim(ours) != np.ndim(theirs):
            return Fact(Kind.UNKNOWN)
        if grown := [a for a, b in zip(np.shape(ours), np.shape(theirs), strict=True) if a != b]:
            if grown == [self.split.part_rows] and np.size(theirs) == self.split.count * np.size(
                ours
            ):
                return Fact(Kind.ROWS, Trait.NUMBERED, ratio=None, whole=theirs)
            if len(grown) == 1 and len(values := np.unique(theirs)) == 1:
                return Fact(Kind.ROWS, ratio=None, whole=np.full_like(ours, values[0]))
            kind = Kind.MIXED_ROWS if grown[1:] else Kind.ROWS
            return Fact(kind, Trait.NUMBERED | Trait.POSITIONS)
        if isinstance(ours, jax.Array):  # Made before the trace, and so not from the batch's size.
            return Fact()
        if np.array_equal(ours, theirs, equal_nan=True):
            return Fact(is_zero=not np.any(ours))
        is_number = np.ndim(ours) == 0 and np.isrealobj(ours) and np.any(ours)
        return Fact(ratio=float(theirs) / float(ours) if is_number else None, whole=theirs)

    def _decide(self, site: Site) -> Step:
        primitive = site.eqn.primitive
        if primitive in (primitives.jit_p, primitives.remat_p):
            (body,) = self._bodies(site, "jaxpr", site.facts)
            return _entered_if_needed(site, [body], [_located(x, site) for x in body.outputs])
        if primitive is primitives.scan_p:
            return self._scan(site)
        if primitive is primitives.cond_p and "branches_platforms" not in site.eqn.params:
            return self._cond(site)
        step = self._sealed(site) if site.name in _SEALED else decide(site)
        if not self.adds_up:
            results = [dataclasses.replace(x, ratio=1) for x in step.results]
            step = Step(site.facts, results)
        return with_own_keys(site, step)

    def _bodies(self, site: Site, name: str, inputs: Sequence[Fact]) -> list[Body]:
        ours, theirs = (
            list(map(Scope.of, x.params[name] if name == "branches" else [x.params[name]]))
            for x in (site.eqn, site.whole or site.eqn)
        )
        matched = site.whole is not None and len(ours) == len(theirs)
        return [self.walk(x, theirs[i] if matched else None, inputs) for i, x in enumerate(ours)]

    def _cond(self, site: Site) -> Step:
        predicate, *operands = site.facts
        bodies = self._bodies(site, "branches", operands)
        results = [
            either(x, self.split.count) for x in zip(*(x.outputs for x in bodies), strict=True)
        ]
        results = [dataclasses.replace(x, traits=x.traits | predicate.traits) for x in results]
        uses = [Use.LOCAL]
        if predicate.kind is not Kind.SHARED:  # The micro-batches may take different branches.
            unknown = Fact(Kind.UNKNOWN, traits_of(results), cause=site.eqn)
            results = [x if x.has_rows or x.kind is Kind.MIXED else unknown for x in results]
        elif self.adds_up and predicate.ratio != 1 and not all(x.has_rows for x in results):
            uses = [Use.WHOLE]
        step = _entered_if_needed(site, bodies, results, is_merged=uses == [Use.WHOLE])
        return dataclasses.replace(step, uses=uses) if step.is_entered else step

    def _scan(self, site: Site) -> Step:
        consts, carried = scan_arity(site.eqn)
        over_rows = bool(site.whole) and _length(site.eqn) != _length(site.whole)
        inner = dataclasses.replace(self, in_row_loop=self.in_row_loop or over_rows)
        inputs, sums = list(site.facts), self._running_sums(site) if over_rows else []
        for i in sums:
            inputs[consts + i] = either(
                [inputs[consts + i], Fact(Kind.SUM, is_zero=True)], self.split.count
            )
        if over_rows:
            for i, x in enumerate(inputs[consts + carried :], consts + carried):
                inputs[i] = dataclasses.replace(x, kind=max(x.kind, Kind.ROWS))
        while True:
            (body,) = inner._bodies(site, "jaxpr", inputs)
            before = inputs[consts : consts + carried]
            carry = [either(x, self.split.count) for x in zip(before, body.outputs, strict=False)]
            if carry == before:
                break
            inputs = [*inputs[:consts], *carry, *inputs[consts + carried :]]
        step = _entered_if_needed(site, [body], [*carry, *body.outputs[carried:]])

        counts = [
            i for i in sums if carry[i].kind is Kind.SUM and Trait.WEIGHTS not in carry[i].traits
        ]
        counts = counts if self.adds_up else []
        results = list(step.results)
        for i in counts:
            results[i] = Fact(Kind.SHARED, carry[i].traits | Trait.COUNT, ratio=None)
        return dataclasses.replace(
            step, results=results, totals=dict.fromkeys(counts, "reduce_sum")
        )

    def _running_sums(self, site: Site) -> list[int]:
        """The carries of a scan over the rows that may add up a term from each turn."""
        consts, carried = scan_arity(site.eqn)
        passed, grown = forwarded(site.eqn), site.grown_results()
        return [
            i
            for i, x in enumerate(site.eqn.outvars[:carried])
            if i not in passed
            and not (grown[i] or site.facts[consts + i].has_rows)
            and jnp.issubdtype(x.aval.dtype, jnp.number)  # type: ignore[attr-defined]
        ]

    def _sealed(self, site: Site) -> Step:
        """It runs as it is, and its results are scaled by what is known while tracing."""
        on_rows = any(x.has_rows for x in site.facts)
        uses = [x.use_as(Kind.ROWS) if on_rows else Use.WHOLE for x in site.facts]
        used = [x.used(use, self.split.count) for x, use in zip(site.facts, uses, strict=True)]
        again = any(x.ratio != 1 for x in used)
        if again and has_effects(site.eqn):
            return decide(site)
        inputs = [dataclasses.replace(x, ratio=1) for x in site.facts]
        (body,) = self._bodies(site, _SEALED[site.name], inputs)
        results, scales = [], {}
        for i, (x, var) in enumerate(zip(body.outputs, site.eqn.outvars, strict=True)):
            if not _can_scale(x, var) and x.has_rows:
                counts = Trait.COUNT in x.traits & ~traits_of(inputs)
                traits = x.traits | (Trait.UNREADABLE if counts else Trait.NONE)
                x = Fact(x.kind, traits, cause=site.eqn if counts else x.cause)
            elif not _can_scale(x, var):
                x = Fact(Kind.UNKNOWN, x.traits, cause=site.eqn)
            elif x.ratio is not None and x.ratio != 1:
                scales[i] = x.ratio
            has_whole = again and x.kind in (Kind.SHARED, Kind.SUM, Kind.ROWS)
            results.append(dataclasses.replace(x, ratio=None) if has_whole else x)
        return Step(site.facts, results, uses if again else (), scales=scales)


def _located(fact: Fact, call: Site) -> Fact:
    """Inside one of JAX's own functions, the user's line is that of the call."""
    if fact.cause is None or source_info_util.summarize(fact.cause.source_info):
        return fact
    return dataclasses.replace(fact, cause=call.eqn)


def _length(scan: Any) -> int:
    return scan.params["length"]


def _can_scale(fact: Fact, var: Any) -> bool:
    return fact.ratio == 1 or (fact.ratio is not None and is_inexact(var))


def _entered_if_needed(
    site: Site, bodies: Sequence[Body], results: Sequence[Fact], *, is_merged: bool = False
) -> Step:
    step = Step(site.facts, results, bodies=bodies, is_merged=is_merged)
    scalable = all(map(_can_scale, results, site.eqn.outvars))
    if step.changes_local or not scalable or has_effects(site.eqn):  # Counting leaves those out.
        return dataclasses.replace(step, is_entered=True)
    scales = {i: x.ratio for i, x in enumerate(results) if x.ratio is not None and x.ratio != 1}
    return dataclasses.replace(step, scales=scales)
