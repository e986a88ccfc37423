"""A scan in which a layer's traffic runs during its neighbour's turn.

Each turn makes the next layer's value and sink, and hands them on in the carry. Forward, that
prefetches weights. Backward, the carry brings a layer's gradient to the turn that made its sink,
which is the next one. The last layer runs after the loop, so that nothing is sent for a layer that
does not exist.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.prefetch import PrefetchHandle, finish_gather, start_prefetch
from zeropp_jax._weights.weight import Timing, Weight, is_weight

# From the carry, a layer of each stack and whether a loop encloses it, to the carry and outputs.
Turn = Callable[[Any, Any, bool], tuple[Any, Any]]


def scan(
    turn: Turn,
    start: Any,
    stacks: Any,
    accumulator: GradAccumulator,
    *,
    length: int,
    reverse: bool,
    unroll: int,
) -> tuple[Any, Any]:
    """As `lax.scan`, over a tree of arrays and weights whose gradients the ledger may follow."""
    totals, stacks = accumulator.divert(stacks)
    leaves, tree = jax.tree.flatten(stacks, is_leaf=is_weight)
    if length == 0 or any(isinstance(x, jax.Ref) for x in leaves):  # No turn can be taken out.
        leaves = unscheduled(leaves)
    ahead = {i: x for i, x in enumerate(leaves) if _goes_ahead(x)}
    others = {i: x for i, x in enumerate(leaves) if i not in ahead}
    turns = length - 1 if ahead else length
    looped = 0 < unroll < turns  # Else no loop is left of it.
    first, last = (length - 1, 0) if reverse else (0, length - 1)
    not_first, not_last = slice(1, None), slice(-1)
    if reverse:
        not_first, not_last = not_last, not_first

    def send(carry: Any, totals: Any, layers: dict[int, Weight], index: Any) -> Any:
        totals, layers = accumulator.watch_layers(totals, layers)
        return totals, *start_prefetch(
            carry, [_with_source(layers[i], ahead[i], index) for i in ahead]
        )

    def receive(carry: Any, transit: PrefetchHandle) -> Any:
        carry, made = transit.wait(carry)
        return carry, {i: _light(x, ahead[i]) for i, x in zip(ahead, made, strict=True)}

    def compute(carry: Any, totals: Any, layers: Any, made: Any, index: Any, looped: bool) -> Any:
        totals, layers = accumulator.watch_layers(totals, layers)
        if ahead:
            layers = {i: _with_source(x, others[i], index) for i, x in layers.items()}
            layers |= {i: finish_gather(_with_value(x, ahead[i], index)) for i, x in made.items()}
        layers = jax.tree.unflatten(tree, [layers[i] for i in sorted(layers)])
        return totals, *turn(carry, layers, looped)

    def step(state: Any, entries: Any) -> tuple[Any, Any]:
        (carry, totals, made), (layers, upcoming, index) = state, entries
        if ahead:
            totals, carry, transit = send(carry, totals, upcoming, index + (-1 if reverse else 1))
        totals, carry, outputs = compute(carry, totals, layers, made, index, looped)
        if ahead:
            carry, made = receive(carry, transit)
        return (carry, totals, made), outputs

    loop = functools.partial(lax.scan, step, length=turns, reverse=reverse, unroll=unroll)
    if not ahead:
        (carry, totals, _), outputs = loop((start, totals, {}), (others, {}, None))
    else:
        totals, _, transit = send((), totals, _take(ahead, first), first)
        _, made = receive((), transit)
        entries = _take(others, not_last), _take(ahead, not_first), jnp.arange(length)[not_last]
        (carry, totals, made), outputs = loop((start, totals, made), entries)
        totals, carry, final = compute(carry, totals, _take(others, last), made, last, False)
        outputs = jax.tree.map(lambda xs, x: _appended(xs, x, reverse), outputs, final)
    accumulator.sinks.update(totals)
    return carry, outputs


def unscheduled(stacks: Any) -> Any:
    """The same tree, with weights that travel only as they are needed."""

    def alone(x: Any) -> Any:
        return dataclasses.replace(x, timing=Timing.ALONE) if is_weight(x) else x

    return jax.tree.map(alone, stacks, is_leaf=is_weight)


def _goes_ahead(x: Any) -> bool:
    asked = is_weight(x) and x.timing is Timing.AHEAD
    return asked and x.route is not None and not x.route.layout.stack


def _take(stacks: dict[int, Any], index: int | slice) -> Any:
    """Layers of each stack. What a weight is computed with comes from `_with_source`."""
    light = {
        i: dataclasses.replace(x, value=None, copy=None) if is_weight(x) else x
        for i, x in stacks.items()
    }
    return jax.tree.map(operator.itemgetter(index), light)


def _with_source(layer: Any, stack: Any, index: Any) -> Any:
    """What a value is made from stays in its stack: a slice of all layers but one is a copy."""
    if not is_weight(stack):
        return layer
    if stack.value is not None:
        return _with_value(layer, stack, index)
    source = lax.dynamic_index_in_dim(stack.source, index, keepdims=False)
    return dataclasses.replace(layer, copy=source)


def _light(layer: Weight, stack: Weight) -> Weight:
    return layer if stack.value is None else dataclasses.replace(layer, value=None, entry=None)


def _with_value(layer: Weight, stack: Weight, index: Any) -> Weight:
    if stack.value is None:
        return layer
    return dataclasses.replace(layer, value=stack.value, entry=jnp.asarray(index))


def _appended(stacked: jax.Array, final: Any, reverse: bool) -> jax.Array:
    parts = [stacked, jnp.expand_dims(final, 0).astype(stacked.dtype)]
    return jnp.concatenate(parts[::-1] if reverse else parts)
