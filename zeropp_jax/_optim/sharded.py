"""Optax transformations with sharded state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zeropp_jax._optim.gradient_notes import ScalingCheck, maybe_frozen
from zeropp_jax._optim.loss_scale import check_transformation, skip_non_finite
from zeropp_jax._optim.masters import is_narrow, with_masters
from zeropp_jax._optim.offload import offloaded_update
from zeropp_jax._params.init import create
from zeropp_jax._plan import Name, Plan
from zeropp_jax._pytree.trainable import Role, roles
from zeropp_jax._pytree.tree import PyTree, is_array, named_arrays, split_arrays, with_arrays
from zeropp_jax._sharding.explicit_axes import run_automatically


def shard_optimizer(
    plan: Plan,
    tx: optax.GradientTransformation,
    replicate_updates: bool,
    trainable: Any,
    offload: bool,
) -> optax.GradientTransformationExtraArgs:
    check_transformation("tx", tx)
    if not isinstance(offload, bool):
        raise ValueError(f"offload={offload!r} is not valid: use True or False.")
    inner, check_scaling = optax.with_extra_args_support(tx), ScalingCheck(False)

    def init(params: PyTree) -> PyTree:
        plan.user_specs.learn(params)
        check_scaling.start()
        trained = _trained(params, trainable)

        def first_state(given: PyTree) -> PyTree:
            return with_masters(inner).init(jax.tree.map(_zeros_if_abstract, given, trained))

        return create(plan, first_state, (trained,), {}, offload=offload)

    def step(
        frozen: set[Name], updates: PyTree, state: PyTree, params: PyTree, extra: Any
    ) -> tuple[PyTree, PyTree]:
        # Masters keep their own shapes, so XLA partitions any update rule without changing it.
        given, masters = (pinned(_trained(x, trainable)) for x in (updates, params))
        skips = plan.skips_non_finite(given if masters is None else masters)
        whole = with_masters(_guarded(inner, frozen, skips=skips))

        def apply(updates: PyTree, state: PyTree, rest: Any) -> tuple[PyTree, PyTree]:
            return whole.update(updates, state, rest[0], **rest[1])

        if offload:
            made, state = offloaded_update(plan, apply, given, state, (masters, extra))
        else:
            made, state = apply(given, state, (masters, extra))
        return _with_zeros(pinned(made), updates if params is None else params), state

    def pinned(tree: PyTree) -> PyTree:
        arrays, rebuild = split_arrays(tree)
        return rebuild(map(plan.mesh_info.constrain, arrays, plan.specs(tree)))

    def specs(out: tuple[PyTree, PyTree]) -> list[Any]:
        layouts = (plan.layout(path, x) for path, x in named_arrays(out[0]))
        return [
            *(x.whole_spec if replicate_updates else x.spec for x in layouts),
            *plan.specs(out[1]),
        ]

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        frozen = maybe_frozen(plan.memory, _trained(updates, trainable))
        run = functools.partial(
            run_automatically, plan.mesh_info, functools.partial(step, frozen), specs
        )
        out = (_compiled(run) if offload else run)(updates, state, params, extra_args)
        check_scaling(updates)  # Any `dynamic_loss_scale` has claimed its gradients by now.
        return out

    return optax.GradientTransformationExtraArgs(init, update)


def _zeros_if_abstract(x: jax.Array, given: Any) -> jax.Array:
    """A master is made from its leaf's values. Without them, it takes them at the first update."""
    return jnp.zeros_like(x) if isinstance(given, jax.ShapeDtypeStruct) and is_narrow(x) else x


def _guarded(
    tx: optax.GradientTransformationExtraArgs, frozen: set[Name], *, skips: bool
) -> optax.GradientTransformationExtraArgs:
    """`tx`, which skips non-finite gradients if asked to, and does not move what is frozen.

    A leaf in `frozen` may be trained in other steps. It is frozen while its gradient is all zero.
    """

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        step = lambda *args: tx.update(*args, params, **extra_args)  # noqa: E731
        made, state = skip_non_finite(step, updates, state) if skips else step(updates, state)
        moves = {p: jnp.any(x != 0) for p, x in named_arrays(updates) if (p, x.shape) in frozen}
        held = (jnp.where(moves[p], x, 0) if p in moves else x for p, x in named_arrays(made))
        return split_arrays(made)[1](held), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _compiled(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`f`, under `jit` if it is not yet: only a compiled program leaves results on the host."""

    def run(*args: Any) -> PyTree:
        arrays, rebuild = split_arrays(args)
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            return f(*args)
        return jax.jit(lambda arrays: f(*rebuild(arrays)))(arrays)

    return run


def _trained(tree: PyTree, trainable: Any) -> PyTree:
    """`tree` with `None` for each leaf that is not trained, which Optax then passes over."""
    if tree is None:
        return None
    tree = with_arrays(tree)
    arrays, rebuild = split_arrays(tree)
    found = roles(tree, tree, trainable)
    kept = rebuild(
        x if role is Role.TRAINED else None for x, role in zip(arrays, found, strict=True)
    )
    return jax.tree.map(lambda x: x if is_array(x) else None, kept)


def _with_zeros(updates: PyTree, like: PyTree) -> PyTree:
    """`updates`, with zeros for the arrays of `like` that have none, as `apply_updates` needs."""

    def filled(x: Any, update: Any) -> Any:
        if update is None and is_array(x) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.zeros(x.shape, x.dtype)
        return update

    if len(jax.tree.leaves(updates)) >= len(jax.tree.leaves(like)):
        return updates
    return jax.tree.map(filled, like, updates)
