"""Adapts a loss scale for float16, and skips the steps whose gradients are not finite."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from zeropp_jax import _checks
from zeropp_jax._optim.gradient_notes import ScalingCheck
from zeropp_jax._pytree.tree import PyTree, is_array, is_on_host, to_host

_MAX_SCALE = 2.0**64  # Gradients that never overflow would else take the scale to infinity.


class LossScaleState(NamedTuple):
    """The optimizer state of `dynamic_loss_scale`: the scale, its counters, and the inner state.

    Read its fields to log a run. `loss_scale(opt_state)` finds the scale wherever this state is
    nested. The field names are stored in checkpoints, and will not change.

    Attributes:
      loss_scale: The float32 scale for the next step's backward pass.
      clean_steps: The number of steps since the last overflow, or since the scale last grew.
      overflows: The number of overflows that count towards `hysteresis`.
      skipped_steps: The number of steps so far whose gradients were not finite.
      inner_state: The state of the wrapped transformation. A skipped step leaves it as it was.
    """

    loss_scale: jax.Array
    clean_steps: jax.Array
    overflows: jax.Array
    skipped_steps: jax.Array
    inner_state: optax.OptState


def check_transformation(name: str, tx: Any) -> None:
    """Raises unless the argument called `name` is an Optax transformation."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise ValueError(
            f"{name}={tx!r} is not an Optax transformation: pass one, such as optax.adamw(3e-4)."
        )


def dynamic_loss_scale(
    tx: optax.GradientTransformation,
    *,
    initial_scale: float = 2.0**16,
    min_scale: float = 1.0,
    factor: float = 2.0,
    growth_interval: int = 1000,
    hysteresis: int = 1,
    consecutive_hysteresis: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adds an adaptive loss scale to `tx`, and skips the steps whose gradients are not finite.

    A skipped step has updates of zero and leaves the state of `tx` as it was, so a schedule does
    not advance. Wrap the whole chain. Its gradients must be unscaled, as `value_and_grad`'s are.
    It refuses those that `value_and_grad` made without `loss_scale=`, unless the scale is always 1.

    Args:
      tx: Any Optax transformation.
      initial_scale: The first scale.
      min_scale: The lowest scale. Steps that overflow there too are still skipped.
      factor: What the scale grows and shrinks by. 1 keeps it fixed.
      growth_interval: After how many clean steps in a row the scale grows.
      hysteresis: After how many overflows the scale shrinks, counted since it last grew.
      consecutive_hysteresis: Whether any clean step starts that count again.

    Example:
      >>> import jax.numpy as jnp, optax, zeropp_jax as zpp
      >>> tx = zpp.dynamic_loss_scale(optax.sgd(0.1))
      >>> state = tx.init(jnp.ones(2))
      >>> updates, state = tx.update(jnp.array([1.0, jnp.inf]), state)
      >>> updates.tolist(), float(zpp.loss_scale(state))
      ([0.0, 0.0], 32768.0)
    """
    check_transformation("tx", tx)
    min_scale = _checks.number("min_scale", min_scale, 1 / _MAX_SCALE, _MAX_SCALE)
    initial_scale = _checks.number("initial_scale", initial_scale, min_scale, _MAX_SCALE)
    factor = _checks.number("factor", factor, 1, _MAX_SCALE)
    growth_interval = _checks.integer("growth_interval", growth_interval, 1, 2**31 - 1)
    hysteresis = _checks.integer("hysteresis", hysteresis, 1, 2**31 - 1)
    consecutive_hysteresis = _checks.flag("consecutive_hysteresis", consecutive_hysteresis)
    inner = optax.with_extra_args_support(tx)
    check_scaling = ScalingCheck(None if initial_scale == factor == 1 else True)

    def init(params: PyTree) -> LossScaleState:
        check_scaling.start()
        scale = jnp.float32(initial_scale)
        return LossScaleState(scale, jnp.int32(0), jnp.int32(0), jnp.int32(0), inner.init(params))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        check_scaling(updates)
        finite = all_finite(updates)
        step = lambda *args: inner.update(*args, params, **extra_args)  # noqa: E731
        made, inner_state = _only_if(finite, step, updates, state.inner_state)

        clean_steps = jnp.where(finite, state.clean_steps + 1, 0)
        grows = clean_steps >= growth_interval
        overflows = jnp.where(finite, state.overflows, optax.safe_increment(state.overflows))
        shrinks = ~finite & (overflows >= hysteresis)
        scale = state.loss_scale
        scale = jnp.where(grows, jnp.minimum(scale * factor, _MAX_SCALE), scale)
        scale = jnp.where(shrinks, jnp.maximum(scale / factor, min_scale), scale)
        return made, LossScaleState(
            loss_scale=scale,
            clean_steps=jnp.where(grows, 0, clean_steps),
            overflows=jnp.where(finite if consecutive_hysteresis else grows, 0, overflows),
            skipped_steps=state.skipped_steps + ~finite,
            inner_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def skip_non_finite(step: Any, updates: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    """Runs `step(updates, state)`, but gives zeros and the old state if an update is not finite.

    A part of the state that counts such steps, and skips them by itself, still sees them.
    """
    counts = lambda x: isinstance(x, LossScaleState | optax.ApplyIfFiniteState)  # noqa: E731
    if counts(state):
        return step(updates, state)
    finite = all_finite(updates)
    if not any(map(counts, jax.tree.leaves(state, is_leaf=counts))):
        return _only_if(finite, step, updates, state)
    made, new = step(updates, state)
    kept = lambda new, old: new if counts(new) else optax.tree.where(finite, new, old)  # noqa: E731
    return kept(made, optax.tree.zeros_like(made)), jax.tree.map(kept, new, state, is_leaf=counts)


def loss_scale(opt_state: optax.OptState) -> jax.Array:
    """Finds the current scale in an optimizer's state, to pass as `f(..., loss_scale=)`.

    The state must hold that of exactly one `dynamic_loss_scale`, at any depth.
    """
    found = scalers_in(opt_state)
    if len(found) != 1:
        raise ValueError(
            f"opt_state has the state of {len(found)} dynamic_loss_scale transformations, but "
            "needs one: put it round the whole optimizer."
        )
    if any(scalers_in(x) for x in _find(optax.MultiStepsState, opt_state)):
        raise ValueError(
            "opt_state has its dynamic_loss_scale inside MultiSteps, whose sum of gradients would "
            "keep an overflow for good: put dynamic_loss_scale round MultiSteps."
        )
    return jax.tree.leaves(found[0].loss_scale)[0]  # An NNX optimizer has it in a Variable.


def scalers_in(tree: PyTree) -> list[LossScaleState]:
    """Lists the states of `dynamic_loss_scale` in a tree, at any depth."""
    outer = _find(LossScaleState, tree)
    return outer + [x for scaler in outer for x in scalers_in(scaler.inner_state)]


def _find(kind: type, tree: PyTree) -> list[Any]:
    """Returns the outermost nodes of this kind."""
    parts = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in parts if isinstance(x, kind)]


def check_scale(scale: Any) -> jax.Array | None:
    """Checks the keyword `loss_scale=`, and returns it as a float32 scalar, or `None`."""
    if scale is None:
        return None
    is_scalar = isinstance(scale, numbers.Real) or (is_array(scale) and scale.ndim == 0)
    is_number = is_scalar and jnp.result_type(scale) != jnp.bool
    if not (is_number and (isinstance(scale, jax.Array) or 0 < scale < math.inf)):
        raise _checks.invalid("loss_scale", scale, "loss_scale(opt_state), or one positive number")
    return jnp.asarray(scale, jnp.float32)


def all_finite(tree: PyTree) -> jax.Array:
    """Returns a boolean scalar: whether every element of every leaf is finite."""
    flags = (jnp.isfinite(x).all() for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def _only_if(wanted: jax.Array, step: Any, updates: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    """Runs `step(updates, state)`, but gives zeros and the old state unless `wanted` is true."""
    if any(map(is_on_host, jax.tree.leaves(state))):
        # A device cannot select there, and after a `cond` JAX 0.11 gathers each leaf on the host.
        # So this is a loop of one iteration or none, in which the result overwrites the gradients.
        made = optax.tree.zeros_like(jax.eval_shape(step, updates, state)[0])
        alike = jax.tree.map(_type_in_a_loop, made) == jax.tree.map(_type_in_a_loop, updates)
        body = lambda _, x: step(x[0] if alike else updates, x[1])  # noqa: E731
        carry = updates if alike else made, state
        made, state = lax.fori_loop(0, jnp.where(wanted, 1, 0), body, carry)
    else:
        made, new = step(updates, state)  # Selecting fuses with this, and the host need not wait.
        if any(map(is_on_host, jax.tree.leaves(new))):  # Offloaded, but it came on a device.
            moved = jax.tree.map(lambda x, to: to_host(x) if is_on_host(to) else x, state, new)
            return _only_if(wanted, step, updates, moved)
        state = optax.tree.where(wanted, new, state)
    return optax.tree.where(wanted, made, optax.tree.zeros_like(made)), state


def _type_in_a_loop(x: jax.Array) -> tuple[Any, ...]:
    """Returns what a loop's carry must preserve. The full type may also name a mesh."""
    return x.shape, x.dtype, jax.typeof(x).sharding.spec
