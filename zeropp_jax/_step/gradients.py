"""Takes the gradients of a prepared call, over the whole batch or in a loop over micro-batches.

Compute weights and gradient sinks are made before that loop, and the sinks are reduced to the
masters after it. An iteration thus runs only the hops above their levels, which a user's own loop
around `value_and_grad` could not arrange.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._interpreter import Program
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._sharding.explicit_axes import automatic, typed, untyped
from zeropp_jax._step.call import Call, State
from zeropp_jax._step.microbatches import CountingPass, fold_key
from zeropp_jax._weights.accumulator import GradAccumulator, weighted
from zeropp_jax._weights.weight import Weight, grad_sinks

Differentiated = tuple[jax.Array, Any, State, list[jax.Array]]
Carried = dict[int, jax.Array]  # The flat inputs that one micro-batch hands on, by position.


def differentiate(
    call: Call, loss_of: Callable[[Any], Any], scale: jax.Array | None = None
) -> Differentiated:
    """Runs the forward and the backward pass of a call.

    Args:
      call: The call.
      loss_of: Picks the loss out of the function's result.
      scale: The loss scale. It multiplies the backward pass and what that sends, but no result.

    Returns:
      The loss; the function's result, stacked if there are micro-batches; the state for
      `call.update`; and the gradient of each trained leaf.
    """
    if call.microbatch:
        if scale is not None and call.microbatches.weight:
            # A row's part in the backward pass is then as large as it is in a whole batch.
            scale = scale / call.microbatches.count
        value, out, state, gradients = _MicrobatchLoop(call, loss_of, scale).run()
    else:

        def loss(trained: list[jax.Array]) -> tuple[jax.Array, Any]:
            out, state = call.run(trained)
            value = loss_of(out)
            return value if scale is None else _scalar(value) * scale, (value, out, state)

        gradients, (value, out, state) = jax.grad(loss, has_aux=True)(call.trained)
    if scale is not None:
        pairs = zip((x for x in call.leaves if x.role is Role.TRAINED), gradients, strict=True)
        gradients = [x if leaf.is_overwritten else (x / scale).astype(x.dtype) for leaf, x in pairs]
    return value, out, state, gradients


class _MicrobatchLoop:
    """Accumulates gradients in a `scan` over micro-batches. All of it runs on Auto axes."""

    def __init__(self, call: Call, loss_of: Callable[[Any], Any], scale: jax.Array | None) -> None:
        assert call.program and call.microbatch and call.info  # noqa: PT018
        self._call, self._loss_of, self._mesh_info = call, loss_of, call.plan.mesh_info
        self._program, self._part, self._info = call.program, call.microbatch, call.info
        self._maxima = {i for i, x in enumerate(call.leaves) if x.is_overwritten}
        self._scale = 1 if scale is None else untyped(self._mesh_info, scale)
        self._arrays = [
            untyped(self._mesh_info, x) for x in call.arguments.inputs[len(call.leaves) :]
        ]
        stacks = list(map(self._part.split.cut, self._arrays, self._part.dims))
        self._microbatches = jnp.arange(call.microbatches.count, dtype=jnp.int32), stacks

    def run(self) -> Differentiated:
        call, mesh_info, targets = self._call, self._mesh_info, self._part.targets
        (masters, sinks), reduce, weights = jax.vjp(self._prepare, call.trained, has_aux=True)
        with automatic(mesh_info):
            inputs = [*(x.master for x in weights[: len(call.leaves)]), *self._arrays]
            start = {i: inputs[i] for i in targets if i is not None}
            counts = [jnp.zeros(x.shape.shape, x.shape.dtype) for x in self._part.totals]
            for count in self._part.counts:
                counts = self._count(count, weights, start, counts)
            shares = self._shares()
            first = {i: self._first_total(i, x) for i, x in masters.items()}
            (totals, carried), (losses, stacks) = lax.scan(
                functools.partial(self._iteration, weights, counts),
                ((first, sinks), start),
                (self._microbatches, shares),
            )
            for i in self._maxima & masters.keys():  # An unused one has zeros, as on one device.
                totals[0][i] = jnp.where(jnp.isneginf(totals[0][i]), 0, totals[0][i])
            totals = jax.tree.map(lambda total, x: total.astype(x.dtype), totals, (masters, sinks))
            wide = jnp.promote_types(losses.dtype, jnp.float32)
            loss = weighted(shares, losses.astype(wide)).sum().astype(losses.dtype)
        (gradients,) = reduce(totals)

        stacked = {i for i, x in enumerate(stacks) if x is not None}
        outputs = [x if i is None else carried[i] for i, x in zip(targets, stacks, strict=True)]
        outputs = self._program.typed(outputs, call.masters(call.trained), stacked)
        loss = typed(mesh_info, loss, jax.P())
        return loss, *call.unflatten(outputs, loss), gradients

    def _prepare(self, trained: list[jax.Array]) -> tuple[Any, list[Weight]]:
        """Makes the weights. The trained ones' masters and sinks are what gradients flow to."""
        weights = self._call.weights(enumerate(self._call.masters(trained)))
        positions = [i for i, x in enumerate(self._call.leaves) if x.role is Role.TRAINED]
        sinks = grad_sinks(weights[: len(self._call.leaves)])
        return ({i: weights[i].master for i in positions}, sinks), weights

    def _first_total(self, position: int, master: jax.Array) -> jax.Array:
        nothing = -jnp.inf if position in self._maxima else 0
        total = jnp.full(master.shape, nothing, jnp.promote_types(master.dtype, jnp.float32))
        return self._mesh_info.constrain(total, self._call.leaves[position].layout.spec)

    def _shares(self) -> jax.Array:
        """Returns each micro-batch's factor in the loss. If all weigh 0, they count alike."""
        weight, count = self._call.microbatches.weight, self._call.microbatches.count
        if weight is None:
            return jnp.ones(count)

        def weigh(microbatch: Any) -> jax.Array:
            found = weight(self._call.arguments.batch_of(self._inputs({}, microbatch, [])[0]))
            if not jnp.isscalar(found):
                raise ValueError(
                    f"microbatch_weight returned {jax.tree.map(jnp.shape, found)} as its shape: "
                    "return one number, such as mask.sum()."
                )
            return jnp.asarray(found, float)

        weights = jax.vmap(weigh)(self._microbatches)
        return jnp.where(weights.any(), weights / weights.sum(), 1 / count)

    def _inputs(self, carried: Carried, microbatch: Any, counts: Any) -> tuple[list[Any], ...]:
        """Returns the batch and the rest that the program takes for one micro-batch."""
        (index, parts), arrays, size = microbatch, [], len(self._call.arguments.batch)
        wholes = enumerate(self._arrays, len(self._call.leaves))
        for (i, whole), part, is_key in zip(wholes, parts, self._part.is_key, strict=True):
            x = carried.get(i, whole) if part is None else part
            arrays.append(fold_key(x, index) if is_key else x)
        return arrays[:size], [*arrays[size:], index, *counts]

    def _carry(self, carried: Carried, outputs: list[Any]) -> Carried:
        pairs = zip(self._part.targets, outputs, strict=False)
        return carried | {i: x for i, x in pairs if i is not None and x is not None}

    def _count(
        self, count: CountingPass, weights: list[Weight], start: Carried, counts: Any
    ) -> list[Any]:
        """Fills in some of `counts`, such as the number of tokens, by a pass over the batch."""
        program = Program(
            self._call.plan, count.trace, *self._call.input_types(), plain=self._call.plain
        )

        def iteration(carried: Carried, microbatch: Any) -> tuple[Carried, dict[int, jax.Array]]:
            batch, rest = self._inputs(carried, microbatch, counts)
            outputs = program.evaluate(
                weights[: len(self._call.leaves)], batch, rest, GradAccumulator()
            )
            return self._carry(carried, outputs), {i: outputs[x] for i, x in count.totals.items()}

        _, parts = lax.scan(iteration, start, self._microbatches)
        pairs = enumerate(zip(counts, self._part.totals, strict=True))
        return [total.reduce(parts[i]) if i in parts else x for i, (x, total) in pairs]

    def _iteration(self, weights: list[Weight], counts: Any, carry: Any, xs: Any) -> Any:
        """Adds one micro-batch's gradients to the totals.

        The totals pass through the forward pass, and seed their own cotangent. The backward pass
        then adds to them in place, and never holds a second copy of a stack's gradient.
        """
        (totals, carried), (microbatch, share) = carry, xs
        batch, rest = self._inputs(carried, microbatch, counts)
        changed = {i: x for i, x in carried.items() if i < len(self._call.leaves)}
        remade = dict(zip(changed, self._call.weights(changed.items()), strict=True))
        weights = [remade.get(i, weight) for i, weight in enumerate(weights)]

        def forward(totals: Any) -> tuple[Any, list[Any]]:
            accumulator = GradAccumulator(dict(totals[0]), dict(totals[1]), share, self._maxima)
            outputs = self._program.evaluate(accumulator.attach(weights), batch, rest, accumulator)
            _scalar(self._loss_of(self._info.rebuild(outputs)))
            return (outputs[self._part.loss], (accumulator.masters, accumulator.sinks)), outputs

        (loss, _), backward, outputs = jax.vjp(forward, totals, has_aux=True)
        (totals,) = backward((jnp.full_like(loss, self._scale), totals))
        stacked = [
            x if i is None else None for i, x in zip(self._part.targets, outputs, strict=False)
        ]
        return (totals, self._carry(carried, outputs)), (loss, stacked)


def _scalar(loss: Any) -> jax.Array:
    if not (jnp.isscalar(loss) and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
        raise ValueError(
            f"The loss is {jax.tree.map(jax.typeof, loss)}, but a gradient needs one "
            "floating-point number. Use has_aux=True to return more."
        )
    return jnp.asarray(loss)
