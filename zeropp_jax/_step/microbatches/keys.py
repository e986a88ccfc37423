"""Gives each micro-batch its own random numbers, by folding its number into keys as they are used.

A key is known by its use, so neither where it came from nor an array's shape matters.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._jaxpr.primitives import shape_of, size_of
from zeropp_jax._pytree.tree import is_key
from zeropp_jax._step.microbatches.facts import Kind, Step, Trait
from zeropp_jax._step.microbatches.site import Site

_DRAWS = {"random_bits", "random_gamma"}


def fold(key: Any, index: jax.Array, impl: Any = None) -> jax.Array:
    """A micro-batch's own version of a key, typed or raw, or of each in an array."""
    if not is_key(key):
        return jax.random.key_data(fold(jax.random.wrap_key_data(key, impl=impl), index))
    fold_in = jax.random.fold_in
    for _ in range(key.ndim):
        fold_in = jax.vmap(fold_in, (0, None))
    return fold_in(key, index)


def with_own_keys(site: Site, step: Step) -> Step:
    """`step`, for an equation that is not entered, with the keys that it has to fold."""
    keys = [i for i in _keys(site) if not _is_own(site, i)]
    if not keys:
        return step
    results = [
        dataclasses.replace(x, traits=x.traits | Trait.OWN | Trait.NUMBERED) for x in step.results
    ]
    return dataclasses.replace(step, keys=keys, results=results)


def _is_own(site: Site, operand: int) -> bool:
    """Whether a key differs between micro-batches already: by its state, or as each row's own."""
    key, aval = site.facts[operand], cast(Any, site.eqn.invars[operand].aval)
    several = site.in_row_loop or aval.ndim > (0 if is_key(aval) else 1)
    return Trait.OWN in key.traits or (several and key.has_rows and Trait.BATCH in key.traits)


def _keys(site: Site) -> list[int]:
    eqn = site.eqn
    if site.name == "random_wrap":
        return [0] if Trait.ARGUMENTS in site.facts[0].traits else []
    if site.name in _DRAWS:
        return [] if _is_fixed(site) else [0]
    inside = set(_primitives(eqn))
    if not inside:
        return []
    typed = [i for i, x in enumerate(eqn.invars) if is_key(x.aval)]
    raw = [i for i, x in enumerate(eqn.invars) if _may_be_raw_key(x)]
    if "random_wrap" not in inside:  # Then only a backward rule can draw from one.
        raw = [i for i in raw if _is_only_for_backward(eqn, i)]
    if inside & _DRAWS and not typed + raw:
        raise ValueError(
            f"The loss makes a PRNG key inside {site.name} at "
            f"{source_info_util.summarize(eqn.source_info)}, so all microbatches would draw the "
            "same numbers: make the key outside, and pass it in."
        )
    return typed + raw


def _is_fixed(site: Site) -> bool:
    """Whether it draws a part of the model, the same at every step, such as a fixed projection."""
    if site.whole is None or site.facts[0].kind is not Kind.SHARED or any(site.grown_results()):
        return False
    return Trait.ARGUMENTS not in site.facts[0].traits and size_of(site.eqn.outvars[0]) > 1


def _may_be_raw_key(var: Any) -> bool:
    words = jax.eval_shape(jax.random.PRNGKey, 0).shape
    return var.aval.dtype == jnp.uint32 and shape_of(var)[-1:] == words


def _is_only_for_backward(eqn: core.JaxprEqn, operand: int) -> bool:
    if eqn.primitive.name != "custom_vjp_call":
        return False
    jaxpr, _ = open_jaxpr(eqn.params["call_jaxpr"])
    used = [*jaxpr.outvars, *(x for inner in jaxpr.eqns for x in inner.invars)]
    return not any(x is jaxpr.invars[operand] for x in used)


def _primitives(eqn: core.JaxprEqn) -> Iterator[str]:
    """Those of its own programs, and its own name if it has any."""
    for body in core.jaxprs_in_params(eqn.params):
        yield eqn.primitive.name
        for inner in open_jaxpr(body)[0].eqns:
            yield inner.primitive.name
            yield from _primitives(inner)
