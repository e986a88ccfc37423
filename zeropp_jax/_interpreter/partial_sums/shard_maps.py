"""Leaves out the `psum` in which the backward pass of a user's `shard_map` sums a gradient."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.inline import variables
from zeropp_jax._jaxpr.interpret import bind, interpret
from zeropp_jax._jaxpr.primitives import Tag, has_dtype, has_tag
from zeropp_jax._sharding.explicit_axes import typed_operands, untyped
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, only

# By position in a jaxpr: `None` for a `psum` to leave out, or those inside a call.
Sums = Mapping[int, "Sums | None"]


class Unsummed(NamedTuple):
    """Run a `shard_map` without some `psum`s, so that the results at `partial` are terms."""

    sums: Sums
    partial: Sequence[int]


def find_sums(mesh_info: MeshInfo, eqn: core.JaxprEqn) -> Unsummed | None:
    """Finds the results that are a sum over all batch axes, and after that only moved or added."""
    body, axes = eqn.params["jaxpr"], _batch_axes(mesh_info)
    found = {i: _sums_before(body, i, axes) for i in range(len(eqn.outvars))}
    specs = eqn.params["out_specs"]
    found = {i: sums for i, sums in found.items() if sums and not any(only(specs[i], axes))}
    is_ours = dict(eqn.params["mesh"].shape) == dict(mesh_info.user_mesh.shape)
    return Unsummed(_merged(list(found.values())), list(found)) if found and is_ours else None


def run_unsummed(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, action: Unsummed, operands: list[Any]
) -> list[Any]:
    """Returns the results. Each partial one has a new first dimension, for the devices."""
    params, axes = eqn.params, _batch_axes(mesh_info)

    def run(jaxpr: Any, sums: Sums, inputs: Sequence[Any]) -> list[Any]:
        places = iter(range(len(open_jaxpr(jaxpr)[0].eqns)))

        def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if (place := next(places)) not in sums:
                return bind(eqn, operands)
            if inner := sums[place]:
                return run(eqn.params["jaxpr"], inner, operands)
            return lax.psum(operands, tuple(x for x in eqn.params["axes"] if x not in axes))

        return interpret(jaxpr, inputs, apply)

    def body(*inputs: Any) -> tuple[Any, ...]:
        results = run(params["jaxpr"], action.sums, inputs)
        return tuple(x[None] if i in action.partial else x for i, x in enumerate(results))

    specs = enumerate(params["out_specs"])
    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        axis_names=params["newly_manual_axes"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(jax.P(axes, *x) if i in action.partial else x for i, x in specs),
        check_vma=params["check_vma"],
    )
    with eqn.ctx.manager:
        results = mapped(*typed_operands(mesh_info, eqn, operands))
    return [untyped(mesh_info, x) for x in results]


def _batch_axes(mesh_info: MeshInfo) -> Axes:
    return tuple(jax.tree.leaves(tuple(mesh_info.user_names(mesh_info.batch_spec()))))


def _sums_before(closed: Any, output: int, axes: Axes) -> Sums | None:
    jaxpr, _ = open_jaxpr(closed)
    makers = {var: (place, x) for place, x in enumerate(jaxpr.eqns) for var in x.outvars}
    uses = collections.Counter(
        variables([*jaxpr.outvars, *(y for x in jaxpr.eqns for y in x.invars)])
    )

    def before(var: Any) -> Sums | None:
        if isinstance(var, core.Literal) or var not in makers or uses[var] > 1:
            return None
        place, eqn = makers[var]
        if not has_dtype(var, jnp.floating) or var.aval.dtype.itemsize < 2:
            return None
        if (nested := higher_order(eqn)) and nested.form is Form.CALL:
            inner = _sums_before(nested.bodies[0], eqn.outvars.index(var), axes)
            return inner and {place: inner}
        if eqn.primitive.name in ("psum", "psum_invariant") and len(eqn.outvars) == 1:
            is_whole = set(axes) <= set(eqn.params["axes"]) and not eqn.params.get(
                "axis_index_groups"
            )
            return {place: None} if is_whole else None
        is_cast = eqn.primitive.name == "convert_element_type"
        if len(eqn.outvars) > 1 or not (is_cast or has_tag(eqn, Tag.MOVE | Tag.ADDITION)):
            return None
        parts = list(map(before, eqn.invars))
        return _merged(parts) if all(parts) else None

    return before(jaxpr.outvars[output])


def _merged(parts: Sequence[Any]) -> Sums:
    places = {place for part in parts for place in part}
    inners = {place: [x[place] for x in parts if x.get(place)] for place in places}
    return {place: _merged(inner) if inner else None for place, inner in inners.items()}
