"""Gives each micro-batch its own random numbers, by folding its index into keys as they are used.

A key is recognized by its use, so neither where it came from nor an array's shape matters.
"""

from typing import Any

import jax
from jax.extend import core

from zeropp_jax._jaxpr.interpret import inner_eqns, used_inputs, user_line
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of, size_of
from zeropp_jax._pytree.tree import is_key, may_be_raw_keys
from zeropp_jax._step.microbatches.abstract import Action, Kind, Taint
from zeropp_jax._step.microbatches.equation import MatchedEqn


def fold_key(key: Any, index: jax.Array, impl: Any = None) -> jax.Array:
    """Folds a micro-batch's index into a typed or raw key, or into each key of an array."""
    if not is_key(key):
        return jax.random.key_data(fold_key(jax.random.wrap_key_data(key, impl=impl), index))
    fold_in = jax.random.fold_in
    for _ in range(key.ndim):
        fold_in = jax.vmap(fold_in, (0, None))
    return fold_in(key, index)


def with_folded_keys(at: MatchedEqn, action: Action) -> Action:
    """Adds the keys that must be folded to the action for an equation that is not entered."""
    keys = [i for i in _keys(at) if not _varies(at, i)]
    if not keys:
        return action
    results = [x.tainted(Taint.VARYING | Taint.LOCAL_INDEX) for x in action.results]
    return action._replace(keys=keys, results=results)


def _varies(at: MatchedEqn, operand: int) -> bool:
    """Says whether a key differs between micro-batches already: as state, or as each row's own."""
    key, var = at.operands[operand], at.eqn.invars[operand]
    several = at.in_row_loop or len(shape_of(var)) > (0 if is_key(var.aval) else 1)
    return Taint.VARYING in key.taints or (several and key.is_batched and Taint.BATCH in key.taints)


def _keys(at: MatchedEqn) -> list[int]:
    """Finds the operands from which an equation draws random numbers."""
    eqn = at.eqn
    if at.name == "random_wrap":
        return [0] if Taint.ARGUMENTS in at.operands[0].taints else []
    if at.has_tag(Tag.RANDOM):
        return [] if _is_fixed(at) else [0]
    if not list(core.jaxprs_in_params(eqn.params)):
        return []
    inside = list(inner_eqns(eqn))
    typed = [i for i, x in enumerate(eqn.invars) if is_key(x.aval)]
    raw = [i for i, x in enumerate(eqn.invars) if may_be_raw_keys(x.aval)]
    if all(x.primitive.name != "random_wrap" for x in inside):
        # Only a backward rule can draw from a raw key then: one that the forward function ignores.
        is_vjp = at.name == "custom_vjp_call"
        raw = [i for i in raw if is_vjp and i not in used_inputs(eqn.params["call_jaxpr"])]
    if not typed + raw and any(has_tag(x, Tag.RANDOM) for x in inside):
        raise ValueError(
            f"The loss makes a PRNG key inside {at.name} at {user_line(eqn)}, so all microbatches "
            "would draw the same numbers: make the key outside, and pass it in."
        )
    return typed + raw


def _is_fixed(at: MatchedEqn) -> bool:
    """Says whether it draws a constant part of the model, such as a fixed projection."""
    if at.whole is None or at.operands[0].kind is not Kind.SHARED or any(at.result_batch_dims()):
        return False
    return Taint.ARGUMENTS not in at.operands[0].taints and size_of(at.eqn.outvars[0]) > 1
