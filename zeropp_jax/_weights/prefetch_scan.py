"""A scan over layers in which each layer's collectives overlap its neighbour's compute.

Each iteration makes the next layer's compute weight and gradient sink, and passes them on in the
carry. Forward, that is a prefetch. Backward, the carry brings a layer's gradient to the iteration
that made its sink, which runs next and reduce-scatters it. The last layer runs after the loop, so
that nothing is sent for a layer that does not exist.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.prefetch import PrefetchHandle, finish_gather, start_prefetch
from zeropp_jax._weights.weight import LayerOf, PendingWeight, ReadyWeight, is_weight


def scan(
    body: Callable[[Any, Any, bool], tuple[Any, Any]],
    start: Any,
    stacks: list[Any],
    accumulator: GradAccumulator,
    *,
    unfetched: Collection[int],
    params: Mapping[str, Any],
) -> tuple[Any, Any]:
    """Does what `lax.scan` does, and prefetches the weights whose schedules are overlapped.

    Args:
      body: Takes the carry, a layer of each stack, and whether it is running inside a loop.
        Returns the next carry and the outputs.
      start: The first carry.
      stacks: Trees of arrays and weights to scan over.
      accumulator: If it has totals, each layer's gradients are added to them in place.
      unfetched: The positions of the stacks that `body` never all-gathers.
      params: Those of the user's `scan` equation.
    """
    length, reverse, unroll = params["length"], params["reverse"], params["unroll"]
    flat, tree = jax.tree.flatten(stacks, is_leaf=is_weight)
    totals, leaves = accumulator.carry_through_scan(dict(enumerate(flat)))
    can_peel = length > 0 and not any(isinstance(x, jax.Ref) for x in flat)
    fetched = [x for i, x in enumerate(stacks) if can_peel and i not in unfetched]
    wanted = set(filter(_is_overlapped, jax.tree.leaves(fetched, is_leaf=is_weight)))
    prefetched = {i: leaves[i] for i, x in enumerate(flat) if is_weight(x) and x in wanted}
    others = {i: x for i, x in leaves.items() if i not in prefetched}
    iterations = length - 1 if prefetched else length
    stays_a_loop = 0 < unroll < iterations
    first, last, stride = (length - 1, 0, -1) if reverse else (0, length - 1, 1)
    not_first, not_last = (slice(-1), slice(1, None)) if reverse else (slice(1, None), slice(-1))

    def prefetch(carry: Any, totals: Any, layers: Any, index: Any) -> Any:
        totals, layers = accumulator.attach_sinks(totals, layers)
        group = [_restored(layers[i], stack, index) for i, stack in prefetched.items()]
        return totals, *start_prefetch(carry, group)

    def wait(carry: Any, handle: PrefetchHandle) -> Any:
        carry, weights = handle.wait(carry)
        pairs = zip(prefetched, weights, strict=True)
        return carry, {i: _stripped(x) if x.route.schedule.is_hoisted else x for i, x in pairs}

    def compute(carry: Any, totals: Any, layers: Any, ready: Any, index: Any, in_loop: bool) -> Any:
        totals, layers = accumulator.attach_sinks(totals, layers)
        if prefetched:
            layers = {i: _restored(x, leaves[i], index) for i, x in (layers | ready).items()}
            layers |= {i: finish_gather(layers[i]) for i in ready}
        return totals, *body(carry, jax.tree.unflatten(tree, [layers[i] for i in leaves]), in_loop)

    def step(state: Any, entries: Any) -> tuple[Any, Any]:
        (carry, totals, ready), (layers, upcoming, index) = state, entries
        if prefetched:
            totals, carry, handle = prefetch(carry, totals, upcoming, index + stride)
        totals, carry, outputs = compute(carry, totals, layers, ready, index, stays_a_loop)
        if prefetched:
            carry, ready = wait(carry, handle)
        return (carry, totals, ready), outputs

    loop = functools.partial(lax.scan, step, length=iterations, reverse=reverse, unroll=unroll)
    if not prefetched:
        (carry, totals, _), outputs = loop((start, totals, {}), (others, {}, None))
    else:
        totals, _, handle = prefetch((), totals, _take(prefetched, first), first)
        _, ready = wait((), handle)
        xs = _take(others, not_last), _take(prefetched, not_first), jnp.arange(length)[not_last]
        (carry, totals, ready), outputs = loop((start, totals, ready), xs)
        totals, carry, final = compute(carry, totals, _take(others, last), ready, last, False)
        outputs = jax.tree.map(lambda xs, x: _appended(xs, x, reverse), outputs, final)
    accumulator.sinks.update(totals)
    return carry, outputs


def _is_overlapped(x: Any) -> bool:
    """Says whether it is a weight to prefetch here, and not in a scan nested in this one."""
    has_route = isinstance(x, PendingWeight | ReadyWeight)
    return has_route and x.route.schedule.is_overlapped and not x.route.layout.stack


def _take(stacks: dict[int, Any], index: int | slice) -> Any:
    return jax.tree.map(operator.itemgetter(index), {i: _stripped(x) for i, x in stacks.items()})


def _stripped(x: Any) -> Any:
    """Drops a weight's largest array. Scanning over `stack[1:]` would copy almost all of it."""
    if isinstance(x, ReadyWeight):
        return dataclasses.replace(x, compute_weight=None)
    return dataclasses.replace(x, source=None) if isinstance(x, PendingWeight) else x


def _restored(layer: Any, stack: Any, index: Any) -> Any:
    """Puts back what `_stripped` dropped, by indexing the whole stack inside the loop."""
    if isinstance(stack, ReadyWeight):
        compute = LayerOf(stack.compute_weight, jnp.asarray(index))
        return dataclasses.replace(layer, compute_weight=compute)
    if isinstance(layer, PendingWeight):
        source = lax.dynamic_index_in_dim(stack.read(), index, keepdims=False)
        return dataclasses.replace(layer, source=source)
    return layer


def _appended(stacked: jax.Array, final: Any, reverse: bool) -> jax.Array:
    parts = [stacked, jnp.expand_dims(final, 0).astype(stacked.dtype)]
    return jnp.concatenate(parts[::-1] if reverse else parts)
