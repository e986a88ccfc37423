"""The weights of one call: what each is read from, in which dtype, and by which route."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import Plain
from zeropp_jax._interpreter import Casts, Trace, Usage
from zeropp_jax._params import weight_copy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import NamedLeaf, Role
from zeropp_jax._sharding.explicit_axes import is_explicit
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.rules import ruled
from zeropp_jax._step.routing import choose_route, choose_timing
from zeropp_jax._weights.weight import Timing

_MOST_AHEAD = 16  # More large leaves than a layer has.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One weight of a call.

    Attributes:
      path: Its keys.
      array: Its master.
      role: Whether it is trained.
      copy: What its value is made from, if there is a lasting copy.
      layout: How the master is split, or the copy that takes its place.
      keeps_float32: Whether it is spared the compute dtype, since the function would cast it back.
      twin: Whether it is one of `_copy.twins`.
      usage: How the function uses it. `None` if that was not traced.
      route: How it travels, if it does.
      timing: When it does.
    """

    path: str
    array: Any
    role: Role
    copy: jax.Array | None
    layout: Layout
    keeps_float32: bool = False
    twin: bool = False
    usage: Usage | None = None
    route: Route | None = None
    timing: Timing = Timing.ALONE

    @property
    def is_replaced(self) -> bool:
        """Whether its copy takes the master's place altogether."""
        return self.copy is not None and self.role is not Role.TRAINED and not self.twin


def leaves_of(plan: Plan, weights: Sequence[NamedLeaf], copy: Any) -> list[Leaf]:
    copies = {} if copy is None else weight_copy.read_copy(plan, copy, weights)
    twins = weight_copy.twins(plan, weights, copies)
    return [_leaf(plan, x, copies.get(x.path), twin=x.path in twins) for x in weights]


def _leaf(plan: Plan, weight: NamedLeaf | Leaf, copy: Any, **flags: Any) -> Leaf:
    path, x = weight.path, weight.array
    leaf = Leaf(path, x, weight.role, copy, plan.layout(path, x), **flags)
    layout = weight_copy.copy_layout(plan, leaf.layout) if leaf.is_replaced else leaf.layout
    return dataclasses.replace(leaf, layout=layout)


def type_of(plan: Plan, leaf: Leaf) -> jax.ShapeDtypeStruct:
    """A weight as the function sees it: whole, but for the user's own splits."""
    mesh_info, dtype = plan.mesh_info, plan.compute_dtype_of(leaf.array, leaf.role, leaf.path)
    return jax.ShapeDtypeStruct(
        leaf.array.shape,
        jnp.float32 if leaf.keeps_float32 else dtype,
        sharding=mesh_info.sharding(leaf.layout.whole_spec) if is_explicit(mesh_info) else None,
    )


def is_rounded(plan: Plan, leaf: Leaf) -> bool:
    """Whether it is float32 and the plan's compute dtype rounds it, with no rule to say so."""
    if ruled(plan.rules, leaf.path, "dtype") is not None or ruled(
        plan.rules, leaf.path, "quantize"
    ):
        return False
    return jax.typeof(leaf.array).dtype == jnp.float32 != type_of(plan, leaf).dtype


def kept_in_float32(plan: Plan, leaves: Sequence[Leaf], trace: Trace) -> dict[int, Leaf]:
    """By position, the frozen leaves that the function casts straight to float32, left unrounded.

    A large matrix is not among them, since it would send four times the bytes. Trained leaves of
    the same shape and use are, so that a model and its frozen reference start equal.
    """
    casts = Casts(trace, {i for i, x in enumerate(leaves) if is_rounded(plan, x)})
    small = {i for i in casts.widened if leaves[i].array.size < plan.min_shard_size}
    found = {i: leaves[i] for i in small | casts.elementwise}
    shapes = {x.array.shape for x in found.values() if x.role is Role.FROZEN}
    return {
        i: _leaf(plan, x, _if_float32(x.copy), keeps_float32=True)
        for i, x in found.items()
        if x.array.shape in shapes
    }


def _if_float32(copy: jax.Array | None) -> jax.Array | None:
    return copy if copy is not None and copy.dtype == jnp.float32 else None


def routed(
    plan: Plan, leaves: Sequence[Leaf], usages: Sequence[Usage], *, accumulating: bool
) -> list[Leaf]:
    """The leaves with these uses, and with a route for each that is fetched."""
    twins_travel = any(x.twin and x.copy is None for x in leaves)

    def with_route(leaf: Leaf, usage: Usage) -> Leaf:
        if not usage.fetched:
            return dataclasses.replace(leaf, usage=usage)
        arguments = plan, leaf.path, leaf.array, leaf.role, leaf.layout, usage
        choose = functools.partial(choose_route, *arguments, accumulating=accumulating)
        route = choose(copied=leaf.copy is not None and not leaf.is_replaced)
        if leaf.twin and leaf.copy is not None and twins_travel:
            weights = choose(copied=False).weights  # Even a copy that is at hand has to be rounded.
            if weights != route.weights:
                route = dataclasses.replace(route, weights=weights, copy=Level.NODE)
        if leaf.keeps_float32:
            wide = jnp.dtype(jnp.float32)
            route = dataclasses.replace(route, dtype=wide, weights=Plain(wide))
        timing = choose_timing(plan, leaf.array, usage, route)
        return dataclasses.replace(leaf, usage=usage, route=route, timing=timing)

    return _uncrowded(list(map(with_route, leaves, usages)))


def _uncrowded(leaves: list[Leaf]) -> list[Leaf]:
    """A `remat` or `cond` round many layers is one stop, and would hold all that is sent ahead."""
    stops = {
        i: x.usage.stop
        for i, x in enumerate(leaves)
        if x.timing is Timing.AHEAD and x.usage and not x.usage.stack
    }
    sizes = collections.Counter(stops.values())
    return [
        dataclasses.replace(x, timing=Timing.ALONE)
        if i in stops and sizes[stops[i]] > _MOST_AHEAD
        else x
        for i, x in enumerate(leaves)
    ]
