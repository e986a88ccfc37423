"""Traces a loss for one micro-batch, and the passes that count over all of them beforehand."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zeropp_jax._interpreter import Trace
from zeropp_jax._jaxpr.interpret import user_line
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.tree import is_key, leaf_types, trace_with_aux
from zeropp_jax._step.arguments import Arguments, OutputInfo
from zeropp_jax._step.microbatches.abstract import REFUSED, AbstractValue, Body, Kind, Taint
from zeropp_jax._step.microbatches.analysis import Analysis
from zeropp_jax._step.microbatches.batched_arguments import BatchDimFinder
from zeropp_jax._step.microbatches.matching import BoundJaxpr
from zeropp_jax._step.microbatches.rewrite import Rewrite, Value, totals_of
from zeropp_jax._step.microbatches.split import BatchSplit, MicrobatchOptions, batch_dims

_AVERAGE_INSTEAD = (
    "To average the micro-batches' own losses instead, pass microbatch_weight=lambda batch: 1, or "
    "a function that counts a micro-batch's tokens."
)


class CountingPass(NamedTuple):
    """A program that runs on every micro-batch before the loss does, and needs no weights.

    Attributes:
      trace: The loss's trace, pruned to the results that this pass needs.
      totals: Maps each total that it finds to the result that is one micro-batch's part of it.
    """

    trace: Trace
    totals: dict[int, int]


class MicrobatchLoss:
    """The user's function, rewritten for one micro-batch.

    It takes the user's arguments, and after them the micro-batch's index and the totals. It returns
    the user's results and state, what `microbatch_carry` makes of each of `rest`, and last the
    micro-batch's part of the loss.

    Attributes:
      split: How the batch is split.
      dims: For each array of the batch and then of the rest, its batch dimension, or `None`.
      is_key: For each, whether it is a PRNG key that every micro-batch folds its index into.
      trace: The function.
      info: What its results stand for.
      targets: For each result, the position of the argument that it is in the next micro-batch, if
        any. Positions count through the weights, the batch and the rest.
      loss: The position of its part of the loss.
      totals: The counts and extremes over the whole batch that the loss needs.
      counts: The passes that find those, in order.
    """

    def __init__(
        self, plan: Plan, given: Arguments, weights: Sequence[Any], options: MicrobatchOptions
    ) -> None:
        self._mesh_info, self._given, self._weights = plan.mesh_info, given, weights
        self._carry, count = options.carry, options.count
        self._is_exact = count > 1 and options.weight is None
        size, dims = batch_dims(given.whole_batch, plan.batch_dim, plan.mesh_info.size, count)
        self.split = BatchSplit(plan.mesh_info, count, size)
        self.dims = [*dims, *[None] * len(given.rest)]
        whole = self._trace_whole() if count > 1 else None
        if whole:
            self.dims = [*dims, *self._dims_of_rest(whole)]
        part, self.info = self._trace_part(whole)

        plain = [*[True] * len(given.batch), *given.plain]
        arrays = zip([*given.batch, *given.rest], self.dims, plain, strict=True)
        self.is_key = [is_plain and dim is None and is_key(x) for x, dim, is_plain in arrays]
        self.loss = len(part.is_new) - 1
        state = given.carry_targets(self.info, part.is_new)
        carried = enumerate(part.is_new[len(state) : self.loss], len(weights) + len(given.batch))
        self.targets = [*state, *(i if changes else None for i, changes in carried)]

        body = self._analyze(part, whole, state)
        self.totals = totals_of(body)
        rewritten = self._rewrite(part, body, drop_effects=False)
        self.trace = rewritten.only(range(self.loss + 1))
        needed = self._totals_in(self.trace)
        if needed and rewritten.jaxpr.effects:
            rewritten = self._rewrite(part, body, drop_effects=True)
        self.counts = self._plan_passes(rewritten, needed)

    def arguments(self) -> tuple[list[Any], list[Any]]:
        """Returns one micro-batch's `batch` and `rest`, with the types that the user expects."""
        given = self._given
        arrays = list(map(self.split.abstract_part, [*given.batch, *given.rest], self.dims))
        return arrays[: len(given.batch)], arrays[len(given.batch) :]

    def extras(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the arguments after the user's: the index, and the totals."""
        return [jax.ShapeDtypeStruct((), jnp.int32), *(x.shape for x in self.totals)]

    def _function(self, weights: Any, batch: Any, rest: Any) -> tuple[Any, OutputInfo]:
        (outputs, replaced), info = self._given.apply(weights, batch, rest)
        carried = rest
        if self._carry:
            out = info.rebuild(outputs)
            if not (isinstance(out, tuple | list) and len(out) == 2):
                raise ValueError("microbatch_carry needs a function that returns (loss, aux).")
            carried = self._given.changed_rest(rest, functools.partial(self._carry, out[1]))
        loss = jnp.sum(outputs[0]) if info.returned else jnp.zeros(())
        return ([*outputs, *carried, loss], [*replaced, *rest, None]), info

    def _trace(self, batch: Any, rest: Any) -> tuple[Trace, OutputInfo]:
        return trace_with_aux(
            self._function, lambda f: Trace.of(self._mesh_info, f, self._weights, batch, rest)
        )

    def _trace_whole(self) -> Trace | None:
        """Traces the function on the whole batch. Only a weighted mean can do without that."""
        try:
            return self._trace(self._given.batch, self._given.rest)[0]
        except Exception as error:
            if not self._is_exact:
                return None
            self._trace(*self.arguments())  # If that fails too, the batch's size is not the cause.
            raise ValueError(
                "The loss runs on a micro-batch, but not on the whole batch of "
                f"{self.split.batch_size} rows, so microbatches cannot give that batch's loss. "
                f"Take the number of rows from the batch. {_AVERAGE_INSTEAD}"
            ) from error

    def _trace_part(self, whole: Trace | None) -> tuple[Trace, OutputInfo]:
        try:
            return self._trace(*self.arguments())
        except Exception as error:
            if whole is None:
                raise
            raise ValueError(
                f"The loss runs on the whole batch, but not on one of {self.split.count} "
                f"microbatches: {error}\nTake the number of rows from the batch, and put every "
                "array with rows into the batch, as a tuple or a dict."
            ) from error

    def _dims_of_rest(self, whole: Trace) -> list[int | None]:
        """Finds the batch dimension of each array beside the batch that has one, as labels do."""
        given, first = self._given, len(self._weights)
        known = {i: dim for i, dim in enumerate(self.dims, first) if dim is not None}
        finder = BatchDimFinder(whole.jaxpr, whole.closure, first, known)
        if found := leaf_types(finder.closed_over()):
            raise ValueError(
                f"The loss closes over an array of {found[0]} that has an entry for "
                "each row, and microbatches cannot split it. Pass it as an argument."
            )
        carried = whole.is_new[-1 - len(given.rest) : -1]
        arrays = enumerate(zip(given.plain, carried, strict=True), first + len(given.batch))
        return [finder.batch_dim(i) if plain and not new else None for i, (plain, new) in arrays]

    def _analyze(self, part: Trace, whole: Trace | None, state: Sequence[int | None]) -> Body:
        """Analyses the micro-batch's trace, and raises if it cannot give the whole batch's loss."""
        first = len(self._weights)

        def argument(i: int) -> AbstractValue:
            if i >= first and self.dims[i - first] is not None:
                return AbstractValue(Kind.BATCHED, Taint.ARGUMENTS | Taint.BATCH)
            taints = Taint.ARGUMENTS | Taint.WEIGHTS if i < first else Taint.ARGUMENTS
            # NNX counts its draws. What `microbatch_carry` returns need not have changed.
            varies = i in state or (i >= first and self.is_key[i - first])
            return AbstractValue(taints=taints | Taint.VARYING if varies else taints)

        ours = BoundJaxpr.of(part.jaxpr, part.closure)
        theirs = BoundJaxpr.of(whole.jaxpr, whole.closure) if whole else None
        inputs = list(map(argument, range(len(ours.inputs))))
        body = Analysis(self.split, self._is_exact).walk(ours, theirs, inputs, last_only=True)
        loss = body.outputs[-1]
        if not self._is_exact or (loss.kind <= Kind.SUM and not loss.taints & REFUSED):
            return body
        if loss.cause is None:
            raise _unsupported("its operations change with the number of rows")
        name, line = loss.cause.params.get("name", loss.cause.primitive.name), user_line(loss.cause)
        raise _unsupported(f"it goes through {name}{line and f' at {line}'}")

    def _rewrite(self, part: Trace, body: Body, *, drop_effects: bool) -> Trace:
        """Traces the rewritten function. After the loss, it returns its part in each total."""

        def f(weights: Any, batch: Any, rest: Any, extras: Any) -> list[Any]:
            rewrite = Rewrite(self.split, extras[0], iter(extras[1:]), drop_effects)
            *outputs, loss = rewrite.run(body, list(map(Value, [*weights, *batch, *rest])))
            use = body.outputs[-1].use_as(Kind.SUM)
            term = rewrite.used(loss, use) if self._is_exact else loss.local
            return [*(x.local for x in outputs), term, *rewrite.parts]

        return part.rewritten(self._mesh_info, f, self._weights, *self.arguments(), self.extras())

    def _totals_in(self, trace: Trace) -> set[int]:
        first = len(self._weights) + len(self.dims) + 1
        return {i - first for i in trace.used_arguments() if i >= first}

    def _plan_passes(self, trace: Trace, wanted: set[int]) -> list[CountingPass]:
        """Orders the passes. A total that needs another, as a variance the mean, comes later."""
        needs: dict[int, set[int]] = {}
        while missing := wanted.union(*needs.values()) - needs.keys():
            needs |= {i: self._totals_in(self._counting_pass(trace, [i]).trace) for i in missing}
        passes = []
        while needs:
            ready = sorted(i for i, others in needs.items() if others.isdisjoint(needs))
            if not ready:
                raise _unsupported("a count in it depends on itself, through a loop or state")
            passes.append(self._counting_pass(trace, ready))
            needs = {i: others for i, others in needs.items() if i not in ready}
        return passes

    def _counting_pass(self, trace: Trace, totals: Sequence[int]) -> CountingPass:
        """Prunes a trace to some totals and the state they depend on, such as NNX's RNG counts."""
        parts = {i: self.loss + 1 + i for i in totals}
        results = set(parts.values())
        while True:
            pruned = trace.only(list(results))
            used = pruned.used_arguments()
            if any(i < len(self._weights) for i in used):
                raise _unsupported("a count in it cannot be taken without the parameters")
            state = {i for i, target in enumerate(self.targets) if target in used}
            if state <= results:
                return CountingPass(pruned, parts)
            results |= state


def _unsupported(cause: str) -> ValueError:
    return ValueError(
        f"microbatches cannot give the whole batch's loss, since {cause}. That takes sums over the "
        "rows, each scaled by constants or by counts that the parameters do not affect, and no "
        f"rows that are taken by their place in the batch. {_AVERAGE_INSTEAD}"
    )
