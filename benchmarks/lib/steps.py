"""A whole training step of the example's GPT, with AdamW, under a plan or under plain `jit`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import zeropp_jax as zpp

from gpt import GPT

OPTIMIZER = optax.adamw(1e-3)


def plain_loss(model: GPT, by_rows: Any, params: Any, batch: jax.Array) -> jax.Array:
    """Computes the loss in bfloat16, with activations constrained to `by_rows` if it is given."""

    def pin(method: Callable[..., Any], args: Any, kwargs: Any, _: Any) -> Any:
        def constrain(x: Any) -> Any:
            pinned = by_rows is not None and jnp.ndim(x) == 3
            return jax.lax.with_sharding_constraint(x, by_rows) if pinned else x

        return jax.tree.map(constrain, method(*jax.tree.map(constrain, args), **kwargs))

    with nn.intercept_methods(pin):
        return model.loss(optax.tree.cast(params, jnp.bfloat16), batch)


def by_rows(zero: zpp.Zero) -> jax.NamedSharding:
    """Returns the sharding of a batch."""
    return jax.NamedSharding(zero.mesh, jax.P(("node", "local")))


def arguments(zero: zpp.Zero, model: GPT, rows: int = 1) -> tuple[Any, Any]:
    """Returns abstract parameters and optimizer state, and tokens of so many rows a device."""
    shape = zero.mesh.size * rows, model.context + 1
    row = jax.ShapeDtypeStruct((1, model.context), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), row)
    state = zero.abstract((params, jax.eval_shape(OPTIMIZER.init, params)))
    return state, jax.ShapeDtypeStruct(shape, jnp.int32, sharding=by_rows(zero))


def lower(zero: zpp.Zero, model: GPT, microbatches: int = 1, rows: int = 1) -> jax.stages.Lowered:
    """Lowers a step of `rows` a device and micro-batch. Compile with `zero.compiler_options`."""
    gradient = zero.value_and_grad(model.loss, microbatches=microbatches)
    state, tokens = arguments(zero, model, microbatches * rows)
    return _lower(gradient, zero.shard_optimizer(OPTIMIZER), state, tokens)


def lower_plain(zero: zpp.Zero, model: GPT, *, pinned: bool, rows: int = 1) -> jax.stages.Lowered:
    """Lowers the step as plain `jit` FSDP, which takes only its shardings from the plan."""
    loss = functools.partial(plain_loss, model, by_rows(zero) if pinned else None)
    return _lower(jax.value_and_grad(loss), OPTIMIZER, *arguments(zero, model, rows))


def _lower(gradient: Callable[..., Any], tx: Any, state: Any, tokens: Any) -> jax.stages.Lowered:
    def step(state: tuple[Any, Any], tokens: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = state
        loss, grads = gradient(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    shardings = jax.tree.map(lambda x: x.sharding, state), None
    return jax.jit(step, donate_argnums=0, out_shardings=shardings).lower(state, tokens)
