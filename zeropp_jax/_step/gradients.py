"""The loop over micro-batches.

Values and sinks are made before it, and the sinks are emptied after it. Only the hops above their
levels run at every turn, which a loop of the user's own could not arrange.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._pytree.trainable import Role
from zeropp_jax._sharding.explicit_axes import automatic, typed, untyped
from zeropp_jax._step.call import Call
from zeropp_jax._step.microbatches import Count, Microbatches, fold
from zeropp_jax._weights.accumulator import GradAccumulator, weighted
from zeropp_jax._weights.weight import Weight

Differentiated = tuple[jax.Array, Any, list[Any], list[jax.Array]]
_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "reduce_and": jnp.all,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_sum": jnp.sum,
}


def differentiate(
    call: Call, loss_of: Callable[[Any], Any], scale: jax.Array | None = None
) -> Differentiated:
    """The loss, the function's result, its new state and the trained leaves' gradients.

    With micro-batches the result is stacked. The backward pass and its traffic are multiplied by
    `scale`, which the results do not show.
    """
    if call.microbatch:
        if scale is not None and call.microbatches.weight:
            # A row's part in the backward pass is then as large as it is in a whole batch.
            scale = scale / call.microbatches.count
        value, out, state, gradients = _Loop(call, loss_of, scale).run()
    else:

        def loss(trained: list[jax.Array]) -> tuple[jax.Array, Any]:
            out, state = call.run(trained)
            value = loss_of(out)
            return value if scale is None else _scalar(value) * scale, (value, out, state)

        gradients, (value, out, state) = jax.grad(loss, has_aux=True)(call.trained)
    if scale is not None:
        gradients = [(x / scale).astype(x.dtype) for x in gradients]
    return value, out, state, gradients


class _Loop:
    def __init__(self, call: Call, loss_of: Callable[[Any], Any], scale: jax.Array | None) -> None:
        assert call.program is not None
        assert call.microbatch is not None
        self._call, self._loss_of, self._mesh_info = call, loss_of, call.plan.mesh_info
        self._program, self._part, self._arguments = call.program, call.microbatch, call.arguments
        self._options: Microbatches = call.microbatches
        self._scale = 1 if scale is None else untyped(self._mesh_info, scale)
        self._trained = [i for i, x in enumerate(call.leaves) if x.role is Role.TRAINED]
        arrays = [*call.arguments.batch, *call.arguments.rest]
        stacks = list(map(self._part.split.cut, arrays, self._part.dims))
        self._turns = jnp.arange(self._options.count, dtype=jnp.int32), stacks

    def run(self) -> Differentiated:
        call, mesh_info, arguments = self._call, self._mesh_info, self._arguments
        sinks, empty, weights = jax.vjp(self._prepare, call.trained, has_aux=True)
        with automatic(mesh_info):
            targets = filter(None, self._part.targets)
            start = {
                (kind, i): weights[i].master
                if kind == "weights"
                else untyped(mesh_info, arguments.rest[i])
                for kind, i in targets
            }
            counts = [jnp.zeros(x.shape.shape, x.shape.dtype) for x in self._part.totals]
            for count in self._part.counts:
                counts = self._counted(count, weights, start, counts)
            shares = self._shares()
            (totals, changed), (losses, outputs) = lax.scan(
                functools.partial(self._turn, weights, counts),
                (self._zeros(weights), start),
                (self._turns, shares),
            )
            totals = jax.tree.map(lambda total, x: total.astype(x.dtype), totals, sinks)
            wide = jnp.promote_types(losses.dtype, jnp.float32)
            loss = weighted(shares, losses.astype(wide)).sum().astype(losses.dtype)
        (gradients,) = empty(totals)

        stacked = {i for i, x in enumerate(outputs) if x is not None}
        outputs = [
            changed[x] if x else new for x, new in zip(self._part.targets, outputs, strict=True)
        ]
        results, state = arguments.separate(
            self._program.typed(outputs, call.masters(call.trained), stacked)
        )
        loss = typed(mesh_info, loss, jax.P())
        return loss, arguments.result(results), arguments.unless_failed([loss], state), gradients

    def _shares(self) -> jax.Array:
        """What each micro-batch's loss is multiplied by. Without any weight, all count the same."""
        weight, count = self._options.weight, self._options.count
        if weight is None:
            return jnp.ones(count)

        def weigh(turn: Any) -> jax.Array:
            found = weight(self._arguments.batch_of(self._inputs({}, turn, [])[0]))
            if not jnp.isscalar(found):
                raise ValueError(
                    f"microbatch_weight returned {jax.tree.map(jnp.shape, found)} as its shape: "
                    "return one number, such as mask.sum()."
                )
            return jnp.asarray(found, float)

        weights = jax.vmap(weigh)(self._turns)
        return jnp.where(weights.any(), weights / weights.sum(), 1 / count)

    def _inputs(self, changed: Any, turn: Any, counts: list[Any]) -> tuple[list[Any], list[Any]]:
        """A micro-batch's batch and rest."""
        (index, parts), given, arrays = turn, self._arguments, []
        originals = enumerate([*given.batch, *given.rest], -len(given.batch))
        for (i, x), part, is_key in zip(originals, parts, self._part.is_key, strict=True):
            x = changed.get(("rest", i), untyped(self._mesh_info, x)) if part is None else part
            arrays.append(fold(x, index) if is_key else x)
        return arrays[: len(given.batch)], [*arrays[len(given.batch) :], index, *counts]

    def _handed_on(self, changed: Any, outputs: list[Any]) -> Any:
        pairs = zip(self._part.targets, outputs, strict=False)
        return changed | {target: x for target, x in pairs if target and x is not None}

    def _counted(
        self, count: Count, weights: list[Weight], start: Any, counts: list[Any]
    ) -> list[Any]:
        """`counts`, with the ones that a pass over all micro-batches finds."""
        program = self._call.program_of(count.trace)

        def turn(changed: Any, turn: Any) -> tuple[Any, dict[int, jax.Array]]:
            outputs = program.evaluate(
                weights, *self._inputs(changed, turn, counts), GradAccumulator()
            )
            return self._handed_on(changed, outputs), {
                i: outputs[x] for i, x in count.totals.items()
            }

        _, parts = lax.scan(turn, start, self._turns)
        return [
            _REDUCTIONS[total.reduction](parts[i], axis=0).astype(x.dtype) if i in parts else x
            for i, (x, total) in enumerate(zip(counts, self._part.totals, strict=True))
        ]

    def _prepare(self, trained: list[jax.Array]) -> tuple[Any, list[Weight]]:
        """The weights, and the parts of them that gradients reach."""
        masters = self._call.masters(trained)
        weights = self._call.weights(enumerate(masters))
        sinks = {i: weights[i].sink for i in self._trained if weights[i].sink is not None}
        return ({i: weights[i].master for i in self._trained}, sinks), weights

    def _zeros(self, weights: list[Weight]) -> Any:
        masters, sinks = {}, {}
        for i in self._trained:
            master, sink = weights[i].master, weights[i].sink
            zeros = jnp.zeros(master.shape, jnp.promote_types(master.dtype, jnp.float32))
            masters[i] = self._mesh_info.constrain(zeros, self._call.leaves[i].layout.spec)
            if sink is not None:
                sinks[i] = sink
        return masters, sinks

    def _turn(
        self, weights: list[Weight], counts: Any, carry: Any, entries: Any
    ) -> tuple[Any, Any]:
        (totals, changed), (turn, share), arguments = carry, entries, self._arguments
        batch, rest = self._inputs(changed, turn, counts)
        changing = {i: x for (kind, i), x in changed.items() if kind == "weights"}
        remade = dict(zip(changing, self._call.weights(changing.items()), strict=True))
        weights = [remade.get(i, weight) for i, weight in enumerate(weights)]

        def forward(totals: Any) -> tuple[Any, list[Any]]:
            accumulator = GradAccumulator(dict(totals[0]), dict(totals[1]), share)
            outputs = self._program.evaluate(accumulator.watch(weights), batch, rest, accumulator)
            _scalar(self._loss_of(arguments.result(arguments.separate(outputs)[0])))
            return (outputs[self._part.loss], (accumulator.masters, accumulator.sinks)), outputs

        (loss, _), backward, outputs = jax.vjp(forward, totals, has_aux=True)
        (totals,) = backward((jnp.full_like(loss, self._scale), totals))
        added = [None if x else new for x, new in zip(self._part.targets, outputs, strict=False)]
        return (totals, self._handed_on(changed, outputs)), (loss, added)


def _scalar(loss: Any) -> jax.Array:
    if not (jnp.isscalar(loss) and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
        raise ValueError(
            f"The loss is {jax.tree.map(jax.typeof, loss)}, but a gradient needs one "
            "floating-point number. Use has_aux=True to return more."
        )
    return jnp.asarray(loss)
