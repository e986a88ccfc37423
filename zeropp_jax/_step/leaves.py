"""The weights of one call: what each is read from, in which dtype, and by which route.

`routing` chooses the routes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._comm.route import Route
from zeropp_jax._interpreter import Casts, Trace
from zeropp_jax._interpreter.usage import Reuse, Usage
from zeropp_jax._params import weight_copy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import NamedLeaf, Role, is_overwritten
from zeropp_jax._pytree.tree import is_inexact
from zeropp_jax._sharding.explicit_axes import is_explicit
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.rules import ruled

_UNUSED = Usage(Reuse.NEVER)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One weight of a call.

    Attributes:
      path: Its keys, joined by `/`.
      array: Its master.
      role: Whether it is trained, frozen or state.
      copy: Its array in the persistent weight copy, if the call has one.
      layout: How the master is split, or the copy if that replaces it.
      keeps_float32: Whether it skips the compute dtype, since the function would cast it back.
      in_reference_pair: Whether a trained and a copied frozen leaf both have its shape. They may
        be a model and its reference, which must be rounded alike.
      is_outside: Whether it is no part of `params`, but another argument or closed over.
      usage: How the function uses it. It counts as unused until analysis says otherwise.
      route: How it is communicated. `None` if it never is.
    """

    path: str
    array: Any
    role: Role
    copy: jax.Array | None
    layout: Layout
    keeps_float32: bool = False
    in_reference_pair: bool = False
    is_outside: bool = False
    usage: Usage = _UNUSED
    route: Route | None = None

    @property
    def is_replaced(self) -> bool:
        """Whether its copy takes the master's place altogether."""
        return (
            self.copy is not None and self.role is not Role.TRAINED and not self.in_reference_pair
        )

    @property
    def is_overwritten(self) -> bool:
        """Whether its gradient is its next value, by Flax's name for that or by its use."""
        return is_overwritten(self.path) or self.usage.is_overwritten

    @property
    def has_sink(self) -> bool:
        """Whether it may get a gradient. One outside `params` does if the user's `grad` asks."""
        is_traced = isinstance(self.array, jax.core.Tracer) and is_inexact(self.array)
        return self.role is Role.TRAINED or (self.is_outside and is_traced)

    @property
    def reads_copy(self) -> bool:
        """Whether only its compute weight comes from the copy, and it keeps its master's layout."""
        return self.copy is not None and not self.is_replaced


def leaves_of(plan: Plan, weights: Sequence[NamedLeaf], copy: Any) -> list[Leaf]:
    """Pairs each weight with its layout, and with its array in the `WeightCopy` if there is one."""
    copies = {} if copy is None else weight_copy.read_copy(plan, copy, weights)
    paired = weight_copy.reference_pairs(plan, weights, copies)
    return [_leaf(plan, x, copies.get(x.path), in_reference_pair=x.path in paired) for x in weights]


def _leaf(plan: Plan, weight: NamedLeaf | Leaf, copy: Any, **flags: Any) -> Leaf:
    path, x = weight.path, weight.array
    leaf = Leaf(path, x, weight.role, copy, plan.layout(path, x), **flags)
    layout = weight_copy.copy_layout(plan, leaf.layout) if leaf.is_replaced else leaf.layout
    return dataclasses.replace(leaf, layout=layout)


def type_of(plan: Plan, leaf: Leaf) -> jax.ShapeDtypeStruct:
    """Returns the type that the function is traced with: whole, but for the user's own splits."""
    mesh_info, dtype = plan.mesh_info, plan.compute_dtype_of(leaf.array, leaf.role, leaf.path)
    sharding = mesh_info.sharding(leaf.layout.whole_spec) if is_explicit(mesh_info) else None
    dtype = jnp.dtype(jnp.float32) if leaf.keeps_float32 else dtype
    return jax.ShapeDtypeStruct(leaf.array.shape, dtype, sharding=sharding)


def is_rounded(plan: Plan, leaf: Leaf) -> bool:
    """Says whether the plan's compute dtype rounds a float32 leaf, without a rule asking for it."""
    dtype, quantize = (ruled(plan.rules, leaf.path, name) for name in ("dtype", "quantize"))
    if dtype is not None or quantize:
        return False
    return jax.typeof(leaf.array).dtype == jnp.float32 != type_of(plan, leaf).dtype


def kept_in_float32(plan: Plan, leaves: Sequence[Leaf], trace: Trace) -> dict[int, Leaf]:
    """Finds the frozen leaves that the function casts straight to float32, to leave them unrounded.

    A large matrix is not among them, since it would send four times the bytes. Trained leaves of
    the same shape and use are, so that a model and its frozen reference start equal.

    Returns:
      Those leaves by position, each with `keeps_float32` set.
    """
    casts = Casts(trace, {i for i, x in enumerate(leaves) if is_rounded(plan, x)})
    small = {i for i in casts.widened if leaves[i].array.size < plan.min_shard_size}
    found = {i: leaves[i] for i in small | casts.elementwise}
    shapes = {x.array.shape for x in found.values() if x.role is Role.FROZEN}
    return {i: _unrounded(plan, x) for i, x in found.items() if x.array.shape in shapes}


def _unrounded(plan: Plan, leaf: Leaf) -> Leaf:
    """Marks a leaf as float32. If its copy is in a narrower dtype, the master is read instead."""
    copy = leaf.copy if leaf.copy is not None and leaf.copy.dtype == jnp.float32 else None
    return _leaf(plan, leaf, copy, keeps_float32=True)
