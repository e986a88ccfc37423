"""A compute copy of the weights that lasts from step to step, and how a function reads it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax import _fallbacks
from zeropp_jax._explicit import run_automatically, run_compiled
from zeropp_jax._layout import Layout
from zeropp_jax._plan import Plan
from zeropp_jax._roles import Role
from zeropp_jax._state import NamedLeaf, examine
from zeropp_jax._sums import checksums
from zeropp_jax._tree import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightCopy:
    """Weights in their compute dtype, whole in each node. `Zero.init_weight_copy` makes one.

    Attributes:
      values: The copies, by path, in their own shapes.
      error: The relative L2 distance from the cast masters that the last refresh left, over the
        leaves whose differences are quantized.
      stale: Whether that refresh met non-finite masters, or ones that no step can have led to.
        Functions then return NaN. Make a new copy, or refresh again until it has caught up.
    """

    values: dict[str, Any]
    error: Any
    stale: Any
    _pace: Any  # For each leaf in `_refreshed`, the RMS of recent differences.
    _checksums: dict[str, Any]  # Of the masters that the values stand for.
    _refreshed: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _include_trained: bool = dataclasses.field(metadata={"static": True})


def copy_layout(plan: Plan, layout: Layout) -> Layout:
    """How the copy of a leaf with this layout is split."""
    local_dim = layout.local_dim if plan.stage == 3 else None
    return dataclasses.replace(layout, local_dim=local_dim, node_dim=None)


def init_weight_copy(
    plan: Plan, params: PyTree, trainable: Any, include_trained: bool
) -> WeightCopy:
    if not isinstance(include_trained, bool):
        raise ValueError(f"include_trained={include_trained!r} is not valid: use True or False.")
    frozen, trained = copyable(examine(plan, params, trainable)[1])
    if trainable is not None and not include_trained:
        trained = []
    if not frozen + trained:
        raise ValueError(f"trainable={trainable!r} leaves no weight frozen, so none can be copied.")
    masters = {path: x for path, x, _ in frozen + trained}
    dtypes = {path: plan._compute_dtype_of(x, role, path) for path, x, role in frozen + trained}
    settings = tuple(path for path, *_ in trained), include_trained

    def copy(masters: dict[str, jax.Array]) -> WeightCopy:
        values = {path: x.astype(dtypes[path]) for path, x in masters.items()}
        fresh = jnp.float32(0), jnp.bool(False), jnp.zeros(len(trained), jnp.float32)
        return WeightCopy(values, *fresh, checksums(plan, masters), *settings)

    shapes = WeightCopy(masters, 0, 0, 0, dict.fromkeys(masters, 0), *settings)
    return run_compiled(plan._grid, copy, specs_of(plan, shapes), masters)


def specs_of(plan: Plan, copy: WeightCopy) -> WeightCopy:
    values = {p: copy_layout(plan, plan._layout(p, x)).spec for p, x in copy.values.items()}
    return dataclasses.replace(jax.tree.map(lambda _: jax.P(), copy), values=values)


def copyable(leaves: Sequence[NamedLeaf]) -> tuple[list[NamedLeaf], list[NamedLeaf]]:
    """The frozen and the trained leaves that a copy can hold."""
    kinds = jnp.floating, jnp.integer, jnp.bool
    real = [x for x in leaves if any(jnp.issubdtype(x.array.dtype, kind) for kind in kinds)]
    frozen = [x for x in real if x.role in (Role.FROZEN, Role.VERBATIM)]
    return frozen, [x for x in real if x.role is Role.TRAINED]


def read_copy(plan: Plan, copy: Any, leaves: Sequence[NamedLeaf]) -> dict[str, jax.Array]:
    """The copies that a function with these weights computes with."""
    check_type("weight_copy", copy)
    frozen, trained = copyable(leaves)
    if not (frozen or copy._refreshed):
        raise ValueError("weight_copy holds frozen leaves, but there are none: pass trainable=.")
    partly_frozen = any(jnp.issubdtype(x.array.dtype, jnp.floating) for x in frozen)
    if not copy._refreshed or (partly_frozen and not copy._include_trained):
        if trained:
            note_use(plan, copy, "passed over")
        trained = []
    for leaf in frozen + trained:
        check_leaf(plan, "weight_copy", copy, leaf)
    return {path: copy.values[path] for path, *_ in frozen + trained}


def check_type(name: str, copy: Any) -> None:
    if not isinstance(copy, WeightCopy):
        raise ValueError(
            f"{name} is a {type(copy).__name__}: pass what Zero.init_weight_copy returned."
        )


def check_leaf(plan: Plan, name: str, copy: WeightCopy, leaf: NamedLeaf) -> None:
    path, x, role = leaf
    held, dtype = copy.values.get(path), plan._compute_dtype_of(x, role, path)
    trained = role is Role.TRAINED
    fits = held is not None and (held.shape, held.dtype) == (x.shape, dtype)
    if not fits or (trained and path not in copy._refreshed):
        raise ValueError(
            f"{name} lacks the {'trained' if trained else 'frozen'} leaf {path}, as "
            f"{dtype}{list(x.shape)}: make it with this plan, from these parameters and with the "
            "same trainable=."
        )


def note_use(plan: Plan, copy: WeightCopy, use: str) -> None:
    """Objects if a copy's trained leaves are both refreshed and passed over by a function."""
    if copy._include_trained or not copy._refreshed:
        return
    uses = plan._copy_uses.setdefault(copy._refreshed, set())
    if use not in uses or plan.strict:
        uses.add(use)
        if len(uses) > 1:
            _fallbacks.announce(
                plan,
                "A weight copy is refreshed, but a function with frozen leaves reads only those "
                "from it, so trained weights travel twice. Make it with "
                "init_weight_copy(params, trainable=..., include_trained=True)",
            )


def spoil_if_stale(
    plan: Plan, copy: WeightCopy, masters: dict[str, jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """`results`, or NaN and -1 if the copy is not that of these masters. A step cannot raise."""

    def is_stale(masters: dict[str, jax.Array], known: dict[str, Any], marked: Any) -> jax.Array:
        changed = [x != known[path] for path, x in checksums(plan, masters).items()]
        return jnp.any(jnp.stack([marked, *changed]))

    marked = False if masters.keys().isdisjoint(copy._refreshed) else copy.stale
    stale = run_automatically(
        plan._grid, is_stale, lambda _: [jax.P()], masters, copy._checksums, marked
    )

    def spoiled(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.inexact):  # A product, to reach the gradients too.
            return x * jnp.where(stale, jnp.nan, 1).astype(x.dtype)
        return x | -stale.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else x

    return [spoiled(x) for x in results]
