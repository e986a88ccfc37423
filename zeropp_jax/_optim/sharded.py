"""Wraps an Optax transformation so that its state is sharded like the masters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zeropp_jax import _checks
from zeropp_jax._optim.gradient_notes import ScalingCheck, maybe_frozen
from zeropp_jax._optim.loss_scale import check_transformation, skip_non_finite
from zeropp_jax._optim.masters import is_narrow, with_masters
from zeropp_jax._optim.offload import offloaded_update
from zeropp_jax._optim.products import with_products_in_node
from zeropp_jax._params.init import create
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import only_trained
from zeropp_jax._pytree.tree import PyTree, is_array, is_key, map_arrays, named_arrays, split_arrays
from zeropp_jax._sharding.explicit_axes import run_automatically


class ShardedOptimizer(optax.GradientTransformationExtraArgs):
    """What `shard_optimizer` returns. It keeps its arguments, so that a trainer can start over."""

    made_from: tuple[Any, Any, bool]  # `tx`, `trainable` and `offload`.


def shard_optimizer(
    plan: Plan,
    tx: Any,
    replicate_updates: bool,
    trainable: Any,
    offload: bool,
    *,
    always_skips: bool = False,
) -> ShardedOptimizer:
    """Implements `Zero.shard_optimizer`, which documents the arguments.

    Masters keep their own shapes, so XLA partitions any update rule without changing it.
    """
    check_transformation("tx", tx)
    replicate_updates = _checks.flag("replicate_updates", replicate_updates)
    offload = _checks.flag("offload", offload)
    inner, check_scaling = optax.with_extra_args_support(tx), ScalingCheck(False)

    def init(params: PyTree) -> PyTree:
        plan.user_specs.learn(params)
        check_scaling.start()
        trained = only_trained(params, trainable)

        def first_state(given: PyTree) -> PyTree:
            return with_masters(inner).init(jax.tree.map(_zeros_if_abstract, given, trained))

        return create(plan, first_state, (trained,), {}, offload=offload)

    def shard(path: str, x: jax.Array) -> jax.Array:
        return plan.mesh_info.constrain(x, plan.layout(path, x).spec)

    def step(frozen: Any, updates: PyTree, state: PyTree, params: PyTree, extra: Any) -> Any:
        given, masters = (map_arrays(shard, only_trained(x, trainable)) for x in (updates, params))
        skips = always_skips or plan.always_skips
        skips = skips or plan.uses_float16(given if masters is None else masters)
        guarded = inner._replace(update=functools.partial(_guarded_update, inner, frozen, skips))
        apply = functools.partial(
            with_products_in_node, plan.mesh_info, with_masters(guarded).update
        )
        if offload:
            apply = functools.partial(offloaded_update, plan, apply)
        made, state = apply(given, state, masters, **extra)
        return _with_zeros(map_arrays(shard, made), updates if params is None else params), state

    def specs(out: tuple[PyTree, PyTree]) -> list[Any]:
        layouts = (plan.layout(path, x) for path, x in named_arrays(out[0]))
        return [x.whole_spec if replicate_updates else x.spec for x in layouts] + plan.specs(out[1])

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        f = functools.partial(step, maybe_frozen(plan.memory, only_trained(updates, trainable)))
        arrays, rebuild = split_arrays((updates, state, params, extra_args))

        def run(arrays: list[Any]) -> tuple[PyTree, PyTree]:
            return run_automatically(plan.mesh_info, f, specs, *rebuild(arrays))

        # Only a compiled program leaves its results in host memory.
        needs_jit = offload and not any(isinstance(x, jax.core.Tracer) for x in arrays)
        out = jax.jit(run)(arrays) if needs_jit else run(arrays)
        check_scaling(updates)  # Any `dynamic_loss_scale` has claimed its gradients by now.
        return out

    sharded = ShardedOptimizer(init, update)
    sharded.made_from = tx, trainable, offload
    return sharded


def _zeros_if_abstract(x: jax.Array, given: Any) -> jax.Array:
    """Stands in for an abstract 16-bit leaf, whose master gets its values at the first update."""
    return jnp.zeros_like(x) if isinstance(given, jax.ShapeDtypeStruct) and is_narrow(x) else x


def _guarded_update(
    tx: Any, frozen: Any, skips: bool, /, updates: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[PyTree, PyTree]:
    """Runs `tx.update`, but does not move frozen leaves, nor with `skips` any after an overflow.

    `frozen` has the path and shape of each leaf that may be frozen. Other steps may train it, so it
    counts as frozen only while its gradient is all zero.
    """
    step = lambda *args: tx.update(*args, params, **extra_args)  # noqa: E731
    made, state = skip_non_finite(step, updates, state) if skips else step(updates, state)
    moves = {p: jnp.any(x != 0) for p, x in named_arrays(updates) if (p, x.shape) in frozen}
    return map_arrays(lambda p, x: jnp.where(moves[p], x, 0) if p in moves else x, made), state


def _with_zeros(updates: PyTree, like: PyTree) -> PyTree:
    """Adds an update of zero for each array of `like` that has none, as `apply_updates` needs."""

    def fill(x: Any, update: Any) -> Any:
        is_missing = update is None and is_array(x) and not is_key(x)
        return jnp.zeros(x.shape, x.dtype) if is_missing else update

    if len(jax.tree.leaves(updates)) >= len(jax.tree.leaves(like)):
        return updates
    return jax.tree.map(fill, like, updates)
