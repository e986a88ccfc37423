"""Accumulates micro-batches' gradients in place, so that no second buffer has to hold them first.

Each running total is passed through the forward pass unchanged. Its cotangent is seeded with the
sum so far, and collects this micro-batch's gradient during the backward pass. For a scanned stack
that happens one layer at a time.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from zeropp_jax._weights.weight import ReadyWeight, Slot, Weight

Totals = dict[int, Any]  # By the position of a leaf.
Operands = dict[int, Any]  # Weights and arrays, by any numbers.


@dataclasses.dataclass
class GradAccumulator:
    """The running totals while one micro-batch is traced. Without any totals, it is a no-op.

    Tracing replaces the entries of `masters` and `sinks` with the arrays to differentiate.

    Attributes:
      masters: The totals of what reaches a master directly, from a penalty or a fallback.
      sinks: The totals of what the islands send to the gradient sinks.
      microbatch_weight: What the gradients are multiplied by. If it is 0, even a NaN adds nothing.
      maxima: The masters whose total is the largest of their gradients, as for fp8's scales.
    """

    masters: Totals = dataclasses.field(default_factory=dict)
    sinks: Totals = dataclasses.field(default_factory=dict)
    microbatch_weight: Any = None
    maxima: Collection[int] = ()

    def attach(self, weights: Sequence[Weight]) -> list[Weight]:
        """Returns the weights, changed so that their gradients are added to the totals."""
        attached: Operands = dict(enumerate(weights))
        for i, total in self.masters.items():
            self.masters[i], master = _tap(
                total, attached[i].master, Slot(i, is_max=i in self.maxima), self.microbatch_weight
            )
            attached[i] = dataclasses.replace(attached[i], master=master)
        attached |= {i: dataclasses.replace(attached[i], slot=Slot(i)) for i in self.sinks}
        self.sinks, attached = self.attach_sinks(self.sinks, attached)
        return list(attached.values())

    def carry_through_scan(self, stacks: Operands) -> tuple[Totals, Operands]:
        """Returns the totals that a scan has to carry, and its stacks, detached from them."""
        carried, stacks = {}, dict(stacks)
        for i, x in self._with_totals(stacks):
            carried[x.slot.leaf] = self.sinks[x.slot.leaf]
            stacks[i] = dataclasses.replace(x, grad_sink=lax.stop_gradient(x.grad_sink))
        return carried, stacks

    def attach_sinks(self, totals: Totals, weights: Operands) -> tuple[Totals, Operands]:
        """Attaches the sinks of some weights or layers to their slots. Returns both, updated."""
        totals, weights = dict(totals), dict(weights)
        for i, x in self._with_totals(weights):
            leaf = x.slot.leaf
            totals[leaf], sink = _tap(totals[leaf], x.grad_sink, x.slot, self.microbatch_weight)
            weights[i] = dataclasses.replace(x, grad_sink=sink)
        return totals, weights

    def _with_totals(self, operands: Operands) -> list[tuple[int, Any]]:
        ready = ((i, x) for i, x in operands.items() if isinstance(x, ReadyWeight))
        return [(i, x) for i, x in ready if x.slot and x.slot.leaf in self.sinks]


@jax.custom_vjp
def _tap(total: Any, x: Any, slot: Slot, factor: Any) -> tuple[Any, Any]:
    """Returns `(total, x)`. Backward, adds the gradient of `x` to its slot of the total."""
    return total, x


def _tap_forward(*primals: Any) -> Any:
    total, x, slot, factor = custom_vjp_primal_tree_values(primals)
    return (total, x), (slot, factor)


def _tap_backward(saved: Any, cotangents: Any) -> Any:
    (slot, factor), (total, gradient) = saved, cotangents
    if not isinstance(gradient, SymbolicZero):
        term = weighted(factor, gradient.astype(total.dtype))
        if slot.is_max:
            total = jnp.where(factor == 0, total, jnp.maximum(total, gradient.astype(total.dtype)))
        elif slot.axis is None:
            total += term
        else:
            term += lax.dynamic_index_in_dim(total, slot.layer, slot.axis, keepdims=False)
            total = lax.dynamic_update_index_in_dim(total, term, slot.layer, slot.axis)
    return total, None, None, None


_tap.defvjp(_tap_forward, _tap_backward, symbolic_zeros=True)


def weighted(factor: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `factor * x`, or 0 where the factor is 0: a mean over no tokens is NaN."""
    return jnp.where(factor == 0, 0, factor.astype(x.dtype) * x)
