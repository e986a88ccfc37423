"""A compute copy of the weights that lasts from step to step, and how a function reads it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state

from zeropp_jax._comm.codec import Codec
from zeropp_jax._comm.hops import encode_shard, gather
from zeropp_jax._comm.route import Level, Route, make_route
from zeropp_jax._comm.traffic import HEALING
from zeropp_jax._params.checksums import checksums
from zeropp_jax._params.shard import examine
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import NamedLeaf, Role
from zeropp_jax._pytree.tree import PyTree
from zeropp_jax._sharding.explicit_axes import run_automatically, run_compiled
from zeropp_jax._sharding.layout import Layout

Arrays = dict[str, jax.Array]  # By path.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightCopy:
    """Weights in their compute dtype, whole in each node. `Zero.init_weight_copy` makes one.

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

        Both are right to start from. What an inner transformation made must not outlive that.
        """
        if vars(self)["_trace"] == get_opaque_trace_state():
            vars(self)["_read"] = read

    def _as_read(self) -> "WeightCopy":
        return vars(self)["_read"] or self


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
    dtypes = {leaf.path: _dtype_of(plan, leaf) for leaf in frozen + trained}
    settings = tuple(path for path, *_ in trained), include_trained

    def copy(masters: Arrays) -> WeightCopy:
        values = {path: x.astype(dtypes[path]) for path, x in masters.items()}
        fresh = jnp.float32(0), jnp.bool(False)
        return WeightCopy(values, *fresh, checksums(plan, masters), *settings)

    shapes = WeightCopy(masters, 0, 0, dict.fromkeys(masters, 0), *settings)
    return run_compiled(plan.mesh_info, copy, specs_of(plan, shapes), masters)


def _dtype_of(plan: Plan, leaf: NamedLeaf) -> jnp.dtype:
    """A small frozen leaf stays float32, since the function may cast it straight back."""
    path, x, role = leaf
    is_kept = role is Role.FROZEN and x.size < plan.min_shard_size and x.dtype == jnp.float32
    return x.dtype if is_kept else plan.compute_dtype_of(x, role, path)


def specs_of(plan: Plan, copy: WeightCopy) -> WeightCopy:
    values = {p: copy_layout(plan, plan.layout(p, x)).spec for p, x in copy.values.items()}
    return dataclasses.replace(jax.tree.map(lambda _: jax.P(), copy), values=values)


def copyable(leaves: Sequence[NamedLeaf]) -> tuple[list[NamedLeaf], list[NamedLeaf]]:
    """The frozen and the trained leaves that a copy can hold."""
    kinds = jnp.floating, jnp.integer, jnp.bool
    real = [x for x in leaves if any(jnp.issubdtype(x.array.dtype, kind) for kind in kinds)]
    frozen = [x for x in real if x.role in (Role.FROZEN, Role.FROZEN_RAW)]
    return frozen, [x for x in real if x.role is Role.TRAINED]


def read_copy(plan: Plan, copy: Any, leaves: Sequence[NamedLeaf]) -> Arrays:
    """The copies that a function with these weights computes with.

    A master that has changed since its copy was made or refreshed is fetched in its place.
    """
    check_type("weight_copy", copy)
    frozen, trained = copyable(leaves)
    if not (frozen or copy._refreshed):
        raise ValueError("weight_copy holds frozen leaves, but there are none: pass trainable=.")
    partly_frozen = any(jnp.issubdtype(x.array.dtype, jnp.floating) for x in frozen)
    if not copy._refreshed or (partly_frozen and not copy._include_trained):
        trained = []
    for leaf in frozen + trained:
        check_leaf(plan, "weight_copy", copy, leaf)
    masters = {path: lax.stop_gradient(x) for path, x, _ in frozen + trained}
    if not masters:
        return {}
    read = updated(plan, functools.partial(_checked, plan), copy._as_read(), masters)
    copy._note_read(read)
    return {path: read.values[path] for path in masters}


def updated(
    plan: Plan, f: Callable[..., WeightCopy], copy: WeightCopy, masters: Arrays
) -> WeightCopy:
    """`f(copy, masters)`, split as a copy is."""
    return run_automatically(
        plan.mesh_info, f, lambda new: jax.tree.leaves(specs_of(plan, new)), copy, masters
    )


def _checked(plan: Plan, copy: WeightCopy, masters: Arrays) -> WeightCopy:
    found = checksums(plan, masters)
    changed = {path: x != copy._checksums[path] for path, x in found.items()}
    return healed(
        plan, dataclasses.replace(copy, _checksums=copy._checksums | found), masters, changed
    )


def healed(plan: Plan, copy: WeightCopy, masters: Arrays, wrong: Arrays) -> WeightCopy:
    """`copy`, with the masters' values for the leaves that are `wrong`. Only those cross nodes."""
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
    """From a master's shards to a device's part of the copy. Without a codec, values travel."""
    layout = plan.layout(path, master)
    return make_route(
        layout.node_part() if plan.stage == 3 else layout,
        master.dtype,
        dtype if jax.dtypes.itemsize_bits(dtype) >= 8 else jnp.dtype(jnp.float32),
        codec,
        (None, None),
        force_codecs=plan.force_codecs,
    )


def fetched(route: Route, shard: jax.Array) -> jax.Array:
    """Per device: its part of the copy, made of the masters' own values."""
    return gather(encode_shard(shard, route), route, Level.SHARD, Level.DEVICE)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.named_scope(HEALING)
def _healed(routes: tuple[Route, ...], specs: Any, *arrays: Any) -> tuple[jax.Array, ...]:
    """A loop of one turn or none. Unlike a `cond`, it copies nothing in the usual step.

    On a GPU the host waits for each test, so that step has only one for all leaves.
    """

    def one(route: Route, master: jax.Array, value: jax.Array, wrong: jax.Array) -> jax.Array:
        return lax.cond(wrong, lambda: fetched(route, master).astype(value.dtype), lambda: value)

    def heal(masters: Any, values: Any, wrong: Any) -> tuple[jax.Array, ...]:
        def turn(state: Any) -> Any:
            return tuple(map(one, routes, masters, *state)), jnp.zeros_like(state[1])

        return lax.while_loop(lambda state: state[1].any(), turn, (values, jnp.stack(wrong)))[0]

    return routes[0].mesh_info.per_device(heal, (*specs, jax.P()), specs[1])(*arrays)


def twins(plan: Plan, leaves: Sequence[NamedLeaf], copies: Arrays) -> set[str]:
    """The trained leaves and the copied frozen ones that share a shape, and so may be equal.

    A model and its frozen reference must start equal, so qwZ has to round them in the same blocks.
    """
    trained = {path: x.shape for path, x, role in leaves if role is Role.TRAINED}
    frozen = {path: x.shape for path, x, role in leaves if role is Role.FROZEN and path in copies}
    shared = set(trained.values()) & set(frozen.values()) if plan.weight_codec else ()
    return {path for path, shape in (trained | frozen).items() if shape in shared}


def as_if_copied(plan: Plan, path: str, master: jax.Array) -> jax.Array:
    """A trained master, rounded as its copy would be. Its gradient stays as it is."""
    dtype = plan.compute_dtype_of(master, Role.TRAINED, path)
    if jnp.promote_types(master.dtype, dtype) == dtype:
        return master
    x = lax.stop_gradient(master)
    return master + jnp.where(jnp.isfinite(x), rounded(x, dtype).astype(x.dtype) - x, 0)


def rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """A cast that XLA cannot skip. If only the mantissa shrinks, it needs no array of its own."""
    info = jnp.finfo(dtype)
    if info.nexp == jnp.finfo(x.dtype).nexp:
        return lax.reduce_precision(x, info.nexp, info.nmant)
    return lax.optimization_barrier(x.astype(dtype))


def check_type(name: str, copy: Any) -> None:
    if not isinstance(copy, WeightCopy):
        raise ValueError(
            f"{name} is a {type(copy).__name__}: pass what Zero.init_weight_copy returned."
        )


def check_leaf(plan: Plan, name: str, copy: WeightCopy, leaf: NamedLeaf) -> None:
    path, x, role = leaf
    held, dtype = copy.values.get(path), plan.compute_dtype_of(x, role, path)
    trained = role is Role.TRAINED
    fits = (
        held is not None and held.shape == x.shape and held.dtype in (dtype, _dtype_of(plan, leaf))
    )
    if not fits or (trained and path not in copy._refreshed):
        raise ValueError(
            f"{name} lacks the {'trained' if trained else 'frozen'} leaf {path}, as "
            f"{dtype}{list(x.shape)}: make it with this plan, from these parameters and with the "
            "same trainable=."
        )
