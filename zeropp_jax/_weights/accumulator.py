"""Adds gradients to running totals where they arise, so that no second buffer holds them first.

A total is threaded through the function unchanged. Its cotangent, which starts as the sum so far,
collects this call's gradients on its way back: that of a scanned stack one layer at a time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from zeropp_jax._weights.weight import Account, Weight, is_weight

Totals = dict[int, Any]  # By the position of a leaf.


@dataclasses.dataclass
class GradAccumulator:
    """The totals of one call. Without any, it changes nothing.

    Attributes:
      masters: For what reaches a master directly: a penalty, or a fallback.
      sinks: For what the islands send.
      share: What this call's gradients are multiplied by. If it is 0, even a NaN adds nothing.
    """

    masters: Totals = dataclasses.field(default_factory=dict)
    sinks: Totals = dataclasses.field(default_factory=dict)
    share: Any = None

    def watch(self, weights: Sequence[Weight]) -> list[Weight]:
        """The weights, with their gradients going to the totals."""
        watched = list(weights)
        for i in self.masters:
            self.masters[i], master = _tap(None, self.masters[i], weights[i].master, self.share, 0)
            watched[i] = dataclasses.replace(watched[i], master=master)
        for i in self.sinks:
            self.sinks[i], sink = _tap(None, self.sinks[i], weights[i].sink, self.share, 0)
            watched[i] = dataclasses.replace(watched[i], sink=sink, account=Account(i))
        return watched

    def divert(self, stacks: Any) -> tuple[Totals, Any]:
        """Before a scan: the totals to carry, and its stacks, cut off from their sinks."""
        carried = {}

        def cut_off(x: Any) -> Any:
            if not self._follows(x):
                return x
            carried[x.account.leaf] = self.sinks[x.account.leaf]
            return dataclasses.replace(x, sink=lax.stop_gradient(x.sink))

        return carried, _map(cut_off, stacks)

    def watch_layers(self, carried: Totals, layers: Any) -> tuple[Totals, Any]:
        """At a turn of that scan: the next totals, and layers whose gradients go there."""
        carried = dict(carried)

        def watched(x: Any) -> Any:
            if not self._follows(x):
                return x
            leaf, axis, layer = x.account.leaf, x.account.axis, x.account.layer
            carried[leaf], sink = _tap(axis, carried[leaf], x.sink, self.share, layer)
            return dataclasses.replace(x, sink=sink)

        return carried, _map(watched, layers)

    def _follows(self, x: Any) -> bool:
        return isinstance(x, Weight) and x.account is not None and x.account.leaf in self.sinks


def _map(f: Any, tree: Any) -> Any:
    return jax.tree.map(f, tree, is_leaf=is_weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(axis: int | None, total: Any, x: Any, share: Any, layer: Any) -> tuple[Any, Any]:
    """`(total, x)`. Backward, the gradient of `x` joins the total, or one layer along `axis`."""
    return total, x


def _tap_forward(_: int | None, total: Any, x: Any, share: Any, layer: Any) -> Any:
    return (total.value, x.value), (share.value, layer.value)


def _tap_backward(axis: int | None, saved: Any, cotangents: Any) -> Any:
    (share, layer), (total, gradient) = saved, cotangents
    if not isinstance(gradient, SymbolicZero):
        term = weighted(share, gradient.astype(total.dtype))
        if axis is None:
            total += term
        else:
            term += lax.dynamic_index_in_dim(total, layer, axis, keepdims=False)
            total = lax.dynamic_update_index_in_dim(total, term, layer, axis)
    return total, None, None, None


_tap.defvjp(_tap_forward, _tap_backward, symbolic_zeros=True)


def weighted(share: jax.Array, x: jax.Array) -> jax.Array:
    """A mean over no tokens is NaN, and has the share 0."""
    return jnp.where(share == 0, 0, share.astype(x.dtype) * x)
