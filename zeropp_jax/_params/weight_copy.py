"""Keeps a persistent copy of the compute weights in each node, so that they need not cross nodes.

The copy has a checksum of each master that it stands for. A function that reads it compares those
first, and *heals* each leaf whose master has changed: it all-gathers that master in its place.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state

from zeropp_jax import _checks
from zeropp_jax._comm.codec import Codec
from zeropp_jax._comm.hops import encode_shard, gather
from zeropp_jax._comm.route import Level, Route, make_route
from zeropp_jax._comm.traffic import HEALING
from zeropp_jax._params.checksums import checksums
from zeropp_jax._params.rounding import rounded
from zeropp_jax._params.shard import examine
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import NamedLeaf, Role
from zeropp_jax._pytree.tree import PyTree
from zeropp_jax._sharding.explicit_axes import run_automatically, run_compiled
from zeropp_jax._sharding.layout import Layout

Arrays = dict[str, jax.Array]  # By path.
_FROZEN = Role.FROZEN, Role.FROZEN_RAW


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightCopy:
    """A persistent copy of the weights in their compute dtype, whole in each node.

    `Zero.init_weight_copy` makes one. It is a pytree: pass it to the step as an argument.

    Attributes:
      values: The copies, by path, in their own shapes. A small frozen leaf keeps its dtype.
      error: The relative L2 distance from the cast masters that the last refresh left, over the
        leaves whose differences are quantized.
      stale: Whether that refresh found a leaf too far from its master, and so sent it exactly.
    """

    values: dict[str, Any]
    error: Any
    stale: Any
    _checksums: dict[str, Any]  # Of the masters that the values stand for.
    _refreshed: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _include_trained: bool = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        traced = isinstance(self.error, jax.core.Tracer)
        vars(self).update(_trace=get_opaque_trace_state() if traced else None, _read=None)

    def _note_read(self, read: "WeightCopy") -> None:
        """Lets a refresh go on from the copy that a function read, so that XLA heals it in place.

        Either is correct to start from. A read in another trace than the one that made this copy,
        such as a `grad` or a report, is not kept: its tracers must not outlive it.
        """
        if vars(self)["_trace"] == get_opaque_trace_state():
            vars(self)["_read"] = read


def copy_layout(plan: Plan, layout: Layout) -> Layout:
    """Returns how a copy is split: like its master in a node, or not at all."""
    local_dim = layout.local_dim if plan.splits_copies else None
    return dataclasses.replace(layout, local_dim=local_dim, node_dim=None)


def init_weight_copy(
    plan: Plan, params: PyTree, trainable: Any, include_trained: bool
) -> WeightCopy:
    """Implements `Zero.init_weight_copy`, which documents the arguments."""
    include_trained = _checks.flag("include_trained", include_trained)
    _, leaves = examine(plan, params, trainable)
    leaves = _copyable(leaves, with_trained=trainable is None or include_trained)
    if not leaves:
        raise ValueError(f"trainable={trainable!r} leaves no weight frozen, so none can be copied.")
    masters = {path: x for path, x, _ in leaves}
    settings = tuple(x.path for x in leaves if x.role is Role.TRAINED), include_trained

    def copy(masters: Arrays) -> WeightCopy:
        values = {x.path: masters[x.path].astype(_dtype_of(plan, x)) for x in leaves}
        return WeightCopy(
            values, jnp.float32(0), jnp.bool(False), checksums(plan, masters), *settings
        )

    shapes = WeightCopy(masters, 0, 0, dict.fromkeys(masters, 0), *settings)
    return run_compiled(plan.mesh_info, copy, _specs_of(plan, shapes), masters)


def _dtype_of(plan: Plan, leaf: NamedLeaf) -> jnp.dtype:
    """Returns a copy's dtype. A small frozen leaf stays float32: the loss may cast it back."""
    path, x, role = leaf
    is_exempt = role is Role.FROZEN and x.size < plan.min_shard_size and x.dtype == jnp.float32
    return x.dtype if is_exempt else plan.compute_dtype_of(x, role, path)


def _specs_of(plan: Plan, copy: WeightCopy) -> WeightCopy:
    values = {p: copy_layout(plan, plan.layout(p, x)).spec for p, x in copy.values.items()}
    return dataclasses.replace(jax.tree.map(lambda _: jax.P(), copy), values=values)


def _copyable(leaves: Sequence[NamedLeaf], *, with_trained: bool) -> list[NamedLeaf]:
    """Selects the frozen leaves, and if asked the trained ones, that hold real numbers."""
    kinds = jnp.floating, jnp.integer, jnp.bool
    real = [x for x in leaves if any(jnp.issubdtype(x.array.dtype, kind) for kind in kinds)]
    return [x for x in real if x.role in _FROZEN or (with_trained and x.role is Role.TRAINED)]


def read_copy(plan: Plan, copy: Any, leaves: Sequence[NamedLeaf]) -> Arrays:
    """Returns, by path, the copies that a function with these weights computes with.

    A master that has changed since its copy was made or refreshed is all-gathered in its place.
    """
    check_type("weight_copy", copy)
    frozen = _copyable(leaves, with_trained=False)
    if not (frozen or copy._refreshed):
        raise ValueError("weight_copy holds frozen leaves, but there are none: pass trainable=.")
    partly_frozen = any(jnp.issubdtype(x.array.dtype, jnp.floating) for x in frozen)
    with_trained = bool(copy._refreshed) and (copy._include_trained or not partly_frozen)
    masters = checked_masters(
        plan, "weight_copy", copy, _copyable(leaves, with_trained=with_trained)
    )
    if not masters:
        return {}
    read = updated(plan, functools.partial(_heal_changed, plan), copy, masters)
    copy._note_read(read)
    return {path: read.values[path] for path in masters}


def as_last_read(copy: WeightCopy) -> WeightCopy:
    """Returns the copy with what a function has healed in it, if one has read it in this trace."""
    return vars(copy)["_read"] or copy


def updated(plan: Plan, f: Callable[..., Any], copy: WeightCopy, masters: Arrays) -> WeightCopy:
    """Runs `f(copy, masters)` on Auto axes, and shards the new copy that it returns."""
    specs = lambda new: jax.tree.leaves(_specs_of(plan, new))  # noqa: E731
    return run_automatically(plan.mesh_info, f, specs, as_last_read(copy), masters)


def _heal_changed(plan: Plan, copy: WeightCopy, masters: Arrays) -> WeightCopy:
    found = checksums(plan, masters)
    changed = {path: x != copy._checksums[path] for path, x in found.items()}
    copy = dataclasses.replace(copy, _checksums=copy._checksums | found)
    return healed(plan, copy, masters, changed)


def healed(plan: Plan, copy: WeightCopy, masters: Arrays, wrong: Arrays) -> WeightCopy:
    """Replaces each leaf whose flag in `wrong` is set by its master. Only those cross nodes."""
    paths = [path for path, x in masters.items() if x.size]
    if not paths:
        return copy
    routes = tuple(copy_route(plan, p, masters[p], copy.values[p].dtype, None) for p in paths)
    layouts = [plan.layout(path, masters[path]) for path in paths]
    specs = tuple(x.spec for x in layouts), tuple(copy_layout(plan, x).spec for x in layouts)
    arrays = (tuple(tree[path] for path in paths) for tree in (masters, copy.values, wrong))
    values = dict(zip(paths, _healed(routes, specs, *arrays), strict=True))
    return dataclasses.replace(copy, values=copy.values | values)


def copy_route(plan: Plan, path: str, master: Any, dtype: jnp.dtype, codec: Codec | None) -> Route:
    """Returns the route from a master's shards to each device's part of its copy."""
    layout = plan.layout(path, master)
    return make_route(
        layout.node_part() if plan.splits_copies else layout,
        master.dtype,
        dtype,
        codec,
        (None, None),
        force_codecs=plan.force_codecs,
    )


def fetched(route: Route, shard: jax.Array) -> jax.Array:
    """All-gathers a master's own values into a device's part of the copy, inside `shard_map`."""
    return gather(encode_shard(shard, route), route, Level.SHARD, Level.DEVICE)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.named_scope(HEALING)
def _healed(routes: tuple[Route, ...], specs: Any, *arrays: Any) -> tuple[jax.Array, ...]:
    """Heals in a loop of one iteration or none, which unlike a `cond` copies no healthy leaf.

    On a GPU the host waits for each predicate, so the usual step tests only one for all leaves.
    """

    def one(route: Route, master: jax.Array, value: jax.Array, wrong: jax.Array) -> jax.Array:
        return lax.cond(wrong, lambda: fetched(route, master).astype(value.dtype), lambda: value)

    def heal(masters: Any, values: Any, wrong: Any) -> tuple[jax.Array, ...]:
        def iteration(state: Any) -> Any:
            return tuple(map(one, routes, masters, *state)), jnp.zeros_like(state[1])

        return lax.while_loop(lambda x: x[1].any(), iteration, (values, jnp.stack(wrong)))[0]

    return routes[0].mesh_info.per_device(heal, (*specs, jax.P()), specs[1])(*arrays)


def reference_pairs(plan: Plan, leaves: Sequence[NamedLeaf], copies: Arrays) -> set[str]:
    """Returns the trained and the copied frozen leaves that share a shape, and so may be equal.

    A model and its frozen reference must start equal, so qwZ has to round them in the same blocks.
    """
    trained = {path: x.shape for path, x, role in leaves if role is Role.TRAINED}
    frozen = {path: x.shape for path, x, role in leaves if role is Role.FROZEN and path in copies}
    shared = set(trained.values()) & set(frozen.values()) if plan.weight_codec else ()
    return {path for path, shape in (trained | frozen).items() if shape in shared}


def as_if_copied(plan: Plan, path: str, master: jax.Array) -> jax.Array:
    """Rounds a trained master as a copy of it would be rounded. Its gradient is unchanged."""
    dtype = plan.compute_dtype_of(master, Role.TRAINED, path)
    if jnp.promote_types(master.dtype, dtype) == dtype:
        return master
    x = lax.stop_gradient(master)
    return master + jnp.where(jnp.isfinite(x), rounded(x, dtype).astype(x.dtype) - x, 0)


def check_type(name: str, copy: Any) -> None:
    """Raises unless the argument called `name` is a `WeightCopy`."""
    if not isinstance(copy, WeightCopy):
        raise ValueError(
            f"{name} is a {type(copy).__name__}: pass what Zero.init_weight_copy returned."
        )


def checked_masters(plan: Plan, name: str, copy: WeightCopy, leaves: Sequence[NamedLeaf]) -> Arrays:
    """Returns the masters of `leaves` without gradients. Raises if `copy` lacks any of them."""
    for leaf in leaves:
        path, x, role = leaf
        held, dtype = copy.values.get(path), plan.compute_dtype_of(x, role, path)
        fits = (
            held is not None
            and held.shape == x.shape
            and held.dtype in (dtype, _dtype_of(plan, leaf))
        )
        if not fits or (role is Role.TRAINED and path not in copy._refreshed):
            raise ValueError(
                f"{name} lacks the {'frozen' if role in _FROZEN else 'trained'} leaf {path}, as "
                f"{dtype}{list(x.shape)}: make it with this plan, from these parameters and with "
                "the same trainable=."
            )
    return {path: lax.stop_gradient(x) for path, x, _ in leaves}
