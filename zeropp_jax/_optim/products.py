"""Keeps an optimizer's matrix products inside each node, as Muon's and Shampoo's.

On sharded operands XLA would contract every product across nodes. So the update is traced, and the
products and all that lies between them run on arrays that each node holds whole. A matrix then
crosses nodes once, exactly, and each node computes the same result and keeps its own shards.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from zeropp_jax._compat import trace
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, inner_eqns, interpret
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of, size_of
from zeropp_jax._jaxpr.retrace import retraced
from zeropp_jax._optim import gradient_notes
from zeropp_jax._pytree.tree import split_arrays, trace_with_aux
from zeropp_jax._sharding.mesh_info import MeshInfo

_THIN = 4  # A matrix with no more than this part of another's elements is small beside it.
_FIXED = "custom_partitioning", "pure_callback", "shard_map"


def with_products_in_node(
    mesh_info: MeshInfo, f: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `f`. If that is part of a compiled program, its matrix products stay inside a node."""
    arrays, rebuild = split_arrays((args, kwargs))
    traced = {i: x for i, x in enumerate(arrays) if isinstance(x, jax.core.Tracer)}
    calls_loss = any(map(callable, kwargs.values()))  # Those products are with the batch.
    if not traced or calls_loss or mesh_info.nodes == mesh_info.replicas:
        return f(*args, **kwargs)

    def update(*inputs: Any) -> tuple[list[Any], Any]:
        given = dict(zip(traced, inputs, strict=True))
        args, kwargs = rebuild(given.get(i, x) for i, x in enumerate(arrays))
        return split_arrays(f(*args, **kwargs))

    # Under a `jit` of its own, an update without products is not interpreted at all.
    with gradient_notes.same_program():
        (jaxpr, consts, _), rebuild_results = trace_with_aux(
            update, lambda g: trace(jax.jit(g), *traced.values())
        )
    return rebuild_results(_run(mesh_info, jaxpr, *consts, *traced.values()))


def _run(mesh_info: MeshInfo, closed: Any, *inputs: Any) -> list[Any]:
    jaxpr, consts, _ = trace(lambda *xs: interpret(closed, xs, _inline_products), *inputs)
    region = _region(jaxpr.eqns)

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if id(eqn) in region:
            return mesh_info.in_each_node(functools.partial(retraced, eqn))(operands)
        if _is_branch(eqn) and _has_product(eqn):
            branches = [functools.partial(_run, mesh_info, x) for x in eqn.params["branches"]]
            return lax.switch(operands[0], branches, *operands[1:])
        with eqn.ctx.manager:
            return bind(eqn, operands)

    return interpret(jaxpr, [*consts, *inputs], apply)


def _inline_products(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    nested = higher_order(eqn)
    with eqn.ctx.manager:
        if nested and nested.form is Form.CALL and _has_product(eqn):
            return interpret(nested.bodies[0], operands, _inline_products)
        return bind(eqn, operands)


def _region(eqns: Sequence[core.JaxprEqn]) -> set[int]:
    """Returns the ids of the equations that have products, or lie between two that do."""
    eqns = [x for x in eqns if _can_move(x) and not (_is_branch(x) and _has_product(x))]
    products = {id(x) for x in eqns if _has_product(x)}

    def connected(ordered: Any, source: str, target: str) -> set[int]:
        found, seen = set(products), set[core.Var]()
        for eqn in ordered:
            if id(eqn) in products or not seen.isdisjoint(_matrices(getattr(eqn, source))):
                found.add(id(eqn))
                seen.update(_matrices(getattr(eqn, target)))
        return found

    region = connected(eqns, "invars", "outvars") & connected(reversed(eqns), "outvars", "invars")
    return region | _shared_sources(eqns, region)


def _shared_sources(eqns: Sequence[core.JaxprEqn], region: set[int]) -> set[int]:
    """Finds what makes several of the region's operands from one, so that only that is gathered.

    An example is the transpose in `x @ x.T`.
    """
    makers = {var: x for x in eqns for var in x.outvars}
    operands = {var for x in eqns if id(x) in region for var in _matrices(x.invars)}
    chains = collections.defaultdict(list)
    for var in operands:
        chain = []
        while (eqn := makers.get(var)) and id(eqn) not in region:
            sources = set(_matrices(eqn.invars))
            if [size_of(x) for x in sources] != [size_of(var)]:
                break
            chain.append(id(eqn))
            (var,) = sources
        if not (eqn and id(eqn) in region):
            chains[var].append(set(chain))
    return {x for found in chains.values() for x in set.union(*found) - set.intersection(*found)}


def _has_product(eqn: core.JaxprEqn) -> bool:
    return any(map(_is_product, (eqn, *inner_eqns(eqn))))


def _is_product(eqn: core.JaxprEqn) -> bool:
    """Says whether two of a product's three arrays are large matrices.

    Else XLA need send only small ones, as for a vector or a low-rank projection.
    """
    if eqn.primitive.name != "dot_general":
        return False
    _, second, largest = sorted(map(size_of, [*eqn.invars, *eqn.outvars]))
    return second * _THIN > largest and all(map(_is_matrix, [*eqn.invars, *eqn.outvars]))


def _can_move(eqn: core.JaxprEqn) -> bool:
    """Says whether it can run in a `shard_map`: it names no devices, and has no effects."""
    is_fixed = lambda x: has_tag(x, Tag.PLACEMENT) or x.primitive.name in _FIXED  # noqa: E731
    return not (eqn.effects or any(map(is_fixed, (eqn, *inner_eqns(eqn)))))


def _is_branch(eqn: core.JaxprEqn) -> bool:
    nested = higher_order(eqn)
    return bool(nested and nested.form is Form.COND and not nested.is_opaque)


def _is_matrix(var: Any) -> bool:
    return sum(size > 1 for size in shape_of(var)) > 1 and not isinstance(var, core.Literal)


def _matrices(atoms: Sequence[Any]) -> list[core.Var]:
    return list(filter(_is_matrix, atoms))
