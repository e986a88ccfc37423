"""Traces a loss for one micro-batch, and the programs that count over all of them beforehand."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from zeropp_jax._interpreter import Trace
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.tree import is_key, leaf_types
from zeropp_jax._step.arguments import Arguments
from zeropp_jax._step.microbatches.analysis import Analysis
from zeropp_jax._step.microbatches.facts import REFUSED, Body, Fact, Kind, Trait
from zeropp_jax._step.microbatches.matching import Scope
from zeropp_jax._step.microbatches.rewrite import Rewrite, Total, Value, totals_of
from zeropp_jax._step.microbatches.rows import RowFinder
from zeropp_jax._step.microbatches.split import Microbatches, Split, batch_dims

Target = tuple[str, int]  # "weights" or "rest", and a position in that list.
_AVERAGE_INSTEAD = (
    "To average the micro-batches' own losses instead, pass microbatch_weight=lambda batch: 1, or "
    "a function that counts a micro-batch's tokens."
)


@dataclasses.dataclass(frozen=True)
class Count:
    """A program that runs on every micro-batch before the loss does, and needs no weights.

    Attributes:
      trace: It is the loss's, with fewer results.
      totals: For each total that it is to find, the result that is one micro-batch's part of it.
    """

    trace: Trace
    totals: dict[int, int]


class Microbatch:
    """The function of one micro-batch.

    It takes the user's arguments, and after them its number and the totals. It returns the user's
    results and state, what `microbatch_carry` makes of each of `rest`, and its part of the loss.

    Attributes:
      split: How the batch is split.
      dims: For each array of the batch and then of the rest, the dimension with rows, or `None`.
      is_key: For each, whether it is a PRNG key that every micro-batch folds its number into.
      trace: The function.
      targets: For each result, which argument it is in the next micro-batch, if any.
      loss: The position of its part of the loss.
      totals: What the whole batch's loss divides by.
      counts: The programs that find those, in order.
    """

    def __init__(
        self, plan: Plan, given: Arguments, weights: Sequence[Any], options: Microbatches
    ) -> None:
        self._mesh_info, self._given, self._weights, self._options = (
            plan.mesh_info,
            given,
            weights,
            options,
        )
        rows, dims = batch_dims(
            given.whole_batch, plan.batch_dim, plan.mesh_info.size, options.count
        )
        self.split = Split(plan.mesh_info, options.count, rows)
        self.dims = [*dims, *[None] * len(given.rest)]
        self._is_plain = [*[True] * len(given.batch), *given.plain]
        self._adds_up = options.count > 1 and options.weight is None
        self.trace, whole = self._trace_both() if options.count > 1 else (self._trace_part(), None)

        arrays = zip([*given.batch, *given.rest], self.dims, self._is_plain, strict=True)
        self.is_key = [plain and dim is None and is_key(x) for x, dim, plain in arrays]
        results, is_new = given.separate(self.trace.is_new)
        self.loss = len(self.trace.is_new) - 1
        carried = enumerate(self.trace.is_new[len(results) + len(is_new) : self.loss])
        self.targets: list[Target | None] = [
            *[None] * len(results),
            *given.targets(is_new),
            *(("rest", i) if changes else None for i, changes in carried),
        ]
        self.totals: list[Total] = []
        self.counts: list[Count] = []
        self._rewrite(self._analyse(whole))

    def arguments(self) -> tuple[list[Any], list[Any]]:
        """The arrays of one micro-batch, with the types that the user's code expects."""
        given = self._given
        arrays = list(map(self.split.example, [*given.batch, *given.rest], self.dims))
        return arrays[: len(given.batch)], arrays[len(given.batch) :]

    def extras(self) -> list[jax.ShapeDtypeStruct]:
        """The arguments after the user's."""
        return [jax.ShapeDtypeStruct((), jnp.int32), *(x.shape for x in self.totals)]

    def _function(self, weights: Any, batch: Any, rest: Any) -> tuple[list[Any], list[Any]]:
        given, carry = self._given, self._options.carry
        outputs, replaced = given(weights, batch, rest)
        results, carried = given.separate(outputs)[0], rest
        if carry:
            out = given.result(results)
            if not (isinstance(out, tuple | list) and len(out) == 2):
                raise ValueError("microbatch_carry needs a function that returns (loss, aux).")
            carried = given.changed_rest(rest, functools.partial(carry, out[1]))
        loss = jnp.sum(results[0]) if results else jnp.zeros(())
        return [*outputs, *carried, loss], [*replaced, *rest, None]

    def _trace_part(self) -> Trace:
        return Trace.of(self._mesh_info, self._function, self._weights, *self.arguments())

    def _trace_both(self) -> tuple[Trace, Trace | None]:
        """The function on a micro-batch, and on the whole batch, if it runs on that.

        The micro-batch comes last, since `Arguments` describes the last call.
        """
        given, rows = self._given, self.split.rows
        try:
            whole = Trace.of(
                self._mesh_info, self._function, self._weights, given.batch, given.rest
            )
        except Exception as error:
            part = self._trace_part()  # If that fails too, the number of rows is not the cause.
            if self._adds_up:
                raise ValueError(
                    f"The loss runs on a micro-batch, but not on the whole batch of {rows} rows, "
                    "so microbatches cannot give that batch's loss. Take the number of rows from "
                    f"the batch. {_AVERAGE_INSTEAD}"
                ) from error
            return part, None
        self._find_rows(whole)
        try:
            return self._trace_part(), whole
        except Exception as error:
            raise ValueError(
                f"The loss runs on the whole batch, but not on one of {self._options.count} "
                f"microbatches: {error}\nTake the number of rows from the batch, and put every "
                "array with rows into the batch, as a tuple or a dict."
            ) from error

    def _find_rows(self, whole: Trace) -> None:
        first = len(self._weights)
        known = {first + i: dim for i, dim in enumerate(self.dims) if dim is not None}
        finder = RowFinder(whole.jaxpr, whole.closure, first, known)
        if found := leaf_types(finder.closed_over()):
            raise ValueError(
                f"The loss closes over an array of {found[0]} that has an entry for "
                "each row, and microbatches cannot split it. Pass it as an argument."
            )
        carried = [False] * len(self._given.batch) + whole.is_new[-1 - len(self._given.rest) : -1]
        for i, is_plain in enumerate(self._is_plain):
            if is_plain and self.dims[i] is None and not carried[i]:
                self.dims[i] = finder.batch_dim_of(first + i)

    def _analyse(self, whole: Trace | None) -> Body:
        state = len(self.targets) - len(self._given.rest)

        def own(target: Target) -> Trait:
            """NNX counts its draws. What `microbatch_carry` returns need not have changed."""
            return Trait.ARGUMENTS | (Trait.OWN if target in self.targets[:state] else Trait.NONE)

        facts = [
            Fact(traits=Trait.WEIGHTS | own(("weights", i))) for i in range(len(self._weights))
        ]
        pairs = enumerate(zip(self.dims, self.is_key, strict=True), -len(self._given.batch))
        for i, (dim, is_folded) in pairs:
            if dim is not None:
                facts.append(Fact(Kind.ROWS, Trait.ARGUMENTS | Trait.BATCH))
            else:
                facts.append(
                    Fact(traits=own(("rest", i)) | (Trait.OWN if is_folded else Trait.NONE))
                )
        analysis = Analysis(self.split, self._adds_up)
        scope = Scope.of(self.trace.jaxpr, self.trace.closure)
        theirs = Scope.of(whole.jaxpr, whole.closure) if whole else None
        body = analysis.walk(scope, theirs, facts, last_only=True)
        loss = body.outputs[-1]
        if self._adds_up and (loss.kind > Kind.SUM or loss.traits & REFUSED):
            raise _unreadable(_through(loss.cause))
        return body

    def _rewrite(self, body: Body) -> None:
        use, self.totals = body.outputs[-1].use_as(Kind.SUM), totals_of(body)

        def f(is_quiet: bool, weights: Any, batch: Any, rest: Any, extras: Any) -> list[Any]:
            rewrite = Rewrite(self.split, extras[0], iter(extras[1:]), is_quiet)
            *outputs, loss = rewrite.run(body, list(map(Value, [*weights, *batch, *rest])))
            part = rewrite.used(loss, use) if self._adds_up else loss.local
            return [*(x.local for x in outputs), part, *rewrite.parts]

        def traced(is_quiet: bool) -> Trace:
            arguments = self._weights, *self.arguments(), self.extras()
            return self.trace.rewritten(self._mesh_info, functools.partial(f, is_quiet), *arguments)

        loud = traced(False)
        main = loud.only(range(self.loss + 1))
        if needed := self._totals_in(main):
            self._plan_counts(traced(True) if loud.jaxpr.effects else loud, needed)
        self.trace = main

    def _totals_in(self, trace: Trace) -> set[int]:
        first = len(self._weights) + len(self.dims) + 1
        return {i - first for i in trace.used_arguments() if i >= first}

    def _plan_counts(self, trace: Trace, wanted: set[int]) -> None:
        """A total that needs another, as a variance needs the mean, comes in a later pass."""
        needs: dict[int, set[int]] = {}
        while missing := wanted.union(*needs.values()) - needs.keys():
            needs |= {i: self._totals_in(self._count(trace, [i]).trace) for i in missing}
        while needs:
            ready = sorted(i for i, others in needs.items() if others.isdisjoint(needs))
            if not ready:
                raise _unreadable("a count in it depends on itself, through a loop or state")
            self.counts.append(self._count(trace, ready))
            needs = {i: others for i, others in needs.items() if i not in ready}

    def _count(self, trace: Trace, totals: Sequence[int]) -> Count:
        """It also computes the state that those depend on, such as the count of an NNX stream."""
        parts = {i: self.loss + 1 + i for i in totals}
        results, first = set(parts.values()), len(self._weights) + len(self._given.batch)
        while True:
            count = trace.only(list(results))
            used = count.used_arguments()
            if min(used, default=first) < len(self._weights):
                raise _unreadable("a count in it cannot be taken without the parameters")
            read = [("rest", i - first) for i in used]
            state = {i for i, target in enumerate(self.targets) if target in read}
            if state <= results:
                return Count(count, parts)
            results |= state


def _through(eqn: core.JaxprEqn | None) -> str:
    if eqn is None:
        return "its operations change with the number of rows"
    place = source_info_util.summarize(eqn.source_info)
    return f"it goes through {eqn.params.get('name', eqn.primitive.name)}{place and f' at {place}'}"


def _unreadable(cause: str) -> ValueError:
    return ValueError(
        f"microbatches cannot give the whole batch's loss, since {cause}. That takes sums over the "
        "rows, each scaled by constants or by counts that the parameters do not affect, and no "
        "rows that are taken by their place in the batch. "
        f"{_AVERAGE_INSTEAD}"
    )
