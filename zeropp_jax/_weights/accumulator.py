"""Accumulates micro-batches' gradients in place, so that no second buffer has to hold them first.

Each running total is passed through the forward pass unchanged. Its cotangent is seeded with the
sum so far, and collects this micro-batch's gradient during the backward pass. For a scanned stack
that happens one layer at a time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from zeropp_jax._weights.weight import ReadyWeight, Slot, Weight, is_weight

Totals = dict[int, Any]  # By the position of a leaf.


@dataclasses.dataclass
class GradAccumulator:
    """The running totals while one micro-batch is traced. Without any totals, it is a no-op.

    Tracing replaces the entries of `masters` and `sinks` with the arrays to differentiate.

    Attributes:
      masters: The totals of what reaches a master directly, from a penalty or a fallback.
      sinks: The totals of what the islands send to the gradient sinks.
      microbatch_weight: What the gradients are multiplied by. If it is 0, even a NaN adds nothing.
    """

    masters: Totals = dataclasses.field(default_factory=dict)
    sinks: Totals = dataclasses.field(default_factory=dict)
    microbatch_weight: Any = None

    def attach(self, weights: Sequence[Weight]) -> list[Weight]:
        """Returns the weights, changed so that their gradients are added to the totals."""
        attached: list[Any] = list(weights)
        for i, total in self.masters.items():
            self.masters[i], master = _tap(
                None, total, attached[i].master, self.microbatch_weight, 0
            )
            attached[i] = dataclasses.replace(attached[i], master=master)
        for i, total in self.sinks.items():
            self.sinks[i], sink = _tap(
                None, total, attached[i].grad_sink, self.microbatch_weight, 0
            )
            attached[i] = dataclasses.replace(attached[i], grad_sink=sink, slot=Slot(i))
        return attached

    watch = attach  # TEMPORARY

    def carry_through_scan(self, stacks: Any) -> tuple[Totals, Any]:
        """Returns the totals that a scan has to carry, and its stacks, detached from them."""
        carried = {}

        def detach(x: Any) -> Any:
            if not self._has_total(x):
                return x
            carried[x.slot.leaf] = self.sinks[x.slot.leaf]
            return dataclasses.replace(x, grad_sink=lax.stop_gradient(x.grad_sink))

        return carried, jax.tree.map(detach, stacks, is_leaf=is_weight)

    def attach_layers(self, carried: Totals, layers: Any) -> tuple[Totals, Any]:
        """Attaches one iteration's layers to the carried totals. Returns both, updated."""
        carried = dict(carried)

        def attach(x: Any) -> Any:
            if not self._has_total(x):
                return x
            leaf, axis, layer = x.slot.leaf, x.slot.axis, x.slot.layer
            carried[leaf], sink = _tap(
                axis, carried[leaf], x.grad_sink, self.microbatch_weight, layer
            )
            return dataclasses.replace(x, grad_sink=sink)

        return carried, jax.tree.map(attach, layers, is_leaf=is_weight)

    def _has_total(self, x: Any) -> bool:
        return isinstance(x, ReadyWeight) and x.slot is not None and x.slot.leaf in self.sinks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(axis: int | None, total: Any, x: Any, factor: Any, layer: Any) -> tuple[Any, Any]:
    """Returns `(total, x)`. Backward, adds the gradient of `x` to the total, or to one layer."""
    return total, x


def _tap_forward(_: int | None, total: Any, x: Any, factor: Any, layer: Any) -> Any:
    return (total.value, x.value), (factor.value, layer.value)


def _tap_backward(axis: int | None, saved: Any, cotangents: Any) -> Any:
    (factor, layer), (total, gradient) = saved, cotangents
    if not isinstance(gradient, SymbolicZero):
        term = weighted(factor, gradient.astype(total.dtype))
        if axis is None:
            total += term
        else:
            term += lax.dynamic_index_in_dim(total, layer, axis, keepdims=False)
            total = lax.dynamic_update_index_in_dim(total, term, layer, axis)
    return total, None, None, None


_tap.defvjp(_tap_forward, _tap_backward, symbolic_zeros=True)


def weighted(factor: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `factor * x`, or 0 where the factor is 0: a mean over no tokens is NaN."""
    return jnp.where(factor == 0, 0, factor.astype(x.dtype) * x)
