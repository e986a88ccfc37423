"""A small model for a trainer, and the loop that a user would write for it by hand."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import zeropp_jax as zpp
from helpers import normal

PARAMS = normal({"first": (128, 128), "last": (128, 128), "gain": (128,)}, scale=0.09)
MASK = {"first": False, "last": True, "gain": True}
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(3e-3, 0, 20)))


def loss_fn(params, batch):
    x = batch["x"].astype(params["first"].dtype)
    y = jnp.tanh(x @ params["first"]) @ params["last"] * (1 + params["gain"])
    errors = jnp.mean((y.astype(jnp.float32) - jnp.sin(batch["x"])) ** 2, -1)
    return jnp.sum(errors * batch["mask"]) / batch["mask"].sum()


def batch(seed, rows=24):
    return {"x": normal((rows, 128), seed + 1, scale=1), "mask": np.arange(rows) % 5 != 4}


def by_hand(zero, params, batches, *, offload=False, trainable=None, copy_frozen=False, **options):
    """The losses, and the parameters and the optimizer's state after the first step."""
    scales, refreshes = zero.compute_dtype == jnp.float16, bool(zero.weight_differences)
    tx = zpp.dynamic_loss_scale(ADAMW) if scales else ADAMW
    tx = zero.shard_optimizer(tx, trainable=trainable, offload=offload)
    gradient = zero.value_and_grad(loss_fn, trainable=trainable, **options)

    @jax.jit(compiler_options=zero.compiler_options)
    def step(params, opt_state, copy, batch):
        scale = zpp.loss_scale(opt_state) if scales else None
        loss, grads = gradient(params, batch, weight_copy=copy, loss_scale=scale)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        copy = zero.refresh_weight_copy(copy, params) if refreshes else copy
        return params, opt_state, copy, loss

    params, copy, losses, states = zero.shard_params(params), None, [], []
    if refreshes or copy_frozen:
        copy = zero.init_weight_copy(params, trainable=trainable, include_trained=refreshes)
    opt_state = tx.init(params)
    for x in batches:
        params, opt_state, copy, loss = step(params, opt_state, copy, zero.shard_batch(x))
        losses.append(float(loss))
        states.append((params, opt_state))
    return losses, states[0]


def trained(trainer, state, batches, *rest):
    """The last state, and each step's metrics."""
    history = []
    for x in batches:
        state, metrics = trainer.step(state, x, *rest)
        history.append(metrics)
    return state, history


def losses_of(history):
    return [float(x["loss"]) for x in history]


@contextlib.contextmanager
def compilations():
    """Lists the names of the programs that XLA compiles."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
