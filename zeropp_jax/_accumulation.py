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

from zeropp_jax._call import Call
from zeropp_jax._explicit import automatic, typed, untyped
from zeropp_jax._interpreter import Ledger, Weight, weighted
from zeropp_jax._microbatches import Microbatches, own_key
from zeropp_jax._roles import Role

Differentiated = tuple[jax.Array, Any, list[Any], list[jax.Array]]


def differentiate(
    call: Call, loss_of: Callable[[Any], Any], scale: jax.Array | None = None
) -> Differentiated:
    """The loss, the function's result, its new state and the trained leaves' gradients.

    With micro-batches the loss and the gradients are means, and the result is stacked. The
    backward pass and its traffic are multiplied by `scale`, which the results do not show.
    """
    if call.split:
        # A row's part in the backward pass is then as large as it is in a whole batch.
        scale = None if scale is None else scale / call.microbatches.count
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
        assert call.split is not None
        self._call, self._loss_of, self._grid = call, loss_of, call.plan._grid
        self._program, self._split, self._arguments = call.program, call.split, call.arguments
        self._options: Microbatches = call.microbatches
        self._scale = 1 if scale is None else untyped(self._grid, scale)
        self._trained = [i for i, x in enumerate(call.leaves) if x.role is Role.TRAINED]
        # Where each array of the new state goes for the next turn. `None` if nowhere.
        self._targets = call.arguments.targets(call.arguments.separate(call.program.is_new)[1])

    def run(self) -> Differentiated:
        call, grid = self._call, self._grid
        with automatic(grid):
            shares = self._split.shares(self._options.weight)
        sinks, empty, weights = jax.vjp(self._prepare, call.trained, has_aux=True)
        with automatic(grid):
            inputs = {("rest", i): untyped(grid, x) for i, x in enumerate(self._arguments.rest)}
            inputs |= {x: weights[x[1]].master for x in self._targets if x and x[0] == "weights"}
            turns = jnp.arange(self._options.count), shares, self._split.stacks
            (totals, inputs), (losses, outputs) = lax.scan(
                functools.partial(self._turn, weights), (self._zeros(weights), inputs), turns
            )
            totals = jax.tree.map(lambda total, x: total.astype(x.dtype), totals, sinks)
            wide = jnp.promote_types(losses.dtype, jnp.float32)
            loss = weighted(shares, losses.astype(wide)).sum().astype(losses.dtype)
        (gradients,) = empty(totals)

        results, added = self._arguments.separate(outputs)
        state = [inputs[x] if x else new for x, new in zip(self._targets, added, strict=True)]
        stacked = {i for i, x in enumerate(outputs) if x is not None}
        outputs = self._program.typed([*results, *state], call.masters(call.trained), stacked)
        results, state = self._arguments.separate(outputs)
        out = self._arguments.result(results)
        return typed(grid, loss, jax.P()), out, state, gradients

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
            masters[i] = self._grid.pin(zeros, self._call.leaves[i].layout.spec)
            if sink is not None:
                sinks[i] = sink
        return masters, sinks

    def _turn(self, weights: list[Weight], carry: Any, turn: Any) -> tuple[Any, Any]:
        (totals, inputs), (index, share, parts) = carry, turn
        arguments, inputs = self._arguments, dict(inputs)
        rest = [inputs["rest", i] for i in range(len(arguments.rest))]
        rest = [own_key(x, index) if p else x for x, p in zip(rest, arguments.plain, strict=True)]
        batch = self._split.microbatch(parts, index)
        changing = {i: x for (kind, i), x in inputs.items() if kind == "weights"}
        remade = dict(zip(changing, self._call.weights(changing.items()), strict=True))
        weights = [remade.get(i, weight) for i, weight in enumerate(weights)]

        def forward(totals: Any) -> tuple[Any, list[Any]]:
            ledger = Ledger(dict(totals[0]), dict(totals[1]), share)
            outputs = self._program.evaluate(ledger.watch(weights), batch, rest, ledger)
            loss = _scalar(self._loss_of(arguments.result(arguments.separate(outputs)[0])))
            return (loss, (ledger.masters, ledger.sinks)), outputs

        (loss, _), backward, outputs = jax.vjp(forward, totals, has_aux=True)
        (totals,) = backward((jnp.full_like(loss, self._scale), totals))

        results, state = arguments.separate(outputs)
        inputs |= {x: new for x, new in zip(self._targets, state, strict=True) if x}
        if self._options.carry:
            change = functools.partial(self._options.carry, arguments.result(results)[1])
            rest = arguments.changed_rest([inputs["rest", i] for i in range(len(rest))], change)
            inputs |= {("rest", i): x for i, x in enumerate(rest)}
        added = [None if x else new for x, new in zip(self._targets, state, strict=True)]
        return (totals, inputs), (loss, [*results, *added])


def _scalar(loss: Any) -> jax.Array:
    if not (jnp.isscalar(loss) and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
        raise ValueError(
            f"The loss is {jax.tree.map(jax.typeof, loss)}, but a gradient needs one "
            "floating-point number. Use has_aux=True to return more."
        )
    return jnp.asarray(loss)
