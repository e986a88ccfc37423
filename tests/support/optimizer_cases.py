"""Optax transformations of every kind, and a few steps of each on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from helpers import normal

SHAPES = {"w": (64, 32), "b": (32,), "odd": (7, 13)}
MOMENTUM = optax.sgd(0.1, momentum=0.9)


def clipped(clip):
    return optax.chain(clip, MOMENTUM)


OPTIMIZERS = {
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.01, 5)),
    "lamb": optax.lamb(0.01),
    "lars": optax.lars(1.0, weight_decay=0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=8, momentum=0.9),
    "lion": optax.lion(0.01),
    "muon": optax.contrib.muon(0.01),
    "sm3": optax.sm3(0.01),
    "novograd": optax.novograd(0.01),
    "lbfgs": optax.lbfgs(0.01, memory_size=3, linesearch=None),
    "schedule_free": optax.contrib.schedule_free_adamw(0.01),
    "clip_by_global_norm": clipped(optax.clip_by_global_norm(0.1)),
    "adaptive_grad_clip": clipped(optax.adaptive_grad_clip(0.1)),
    "partition": optax.partition(
        {"a": optax.adam(0.01), "b": MOMENTUM}, {"w": "a", "b": "b", "odd": "a"}
    ),
    "masked": optax.masked(MOMENTUM, {"w": True, "b": False, "odd": True}),
    "MultiSteps": optax.MultiSteps(optax.adam(0.01), 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.01), 3),
    "ema": optax.chain(MOMENTUM, optax.ema(0.9)),
    "add_noise": optax.chain(optax.add_noise(0.1, 0.5, key=0), MOMENTUM),
    "extra arguments": optax.chain(MOMENTUM, optax.contrib.reduce_on_plateau(patience=1)),
}


def optimize(tx, params, spoil=False):
    tx = optax.with_extra_args_support(tx)

    @jax.jit
    def step(params, state, grads, value):
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    first = state = tx.init(params)
    for i in range(4):
        grads = normal(SHAPES, seed=1 + i)
        grads["w"][63, 0] = np.nan if spoil and i == 1 else 1
        params, state = step(params, state, grads, 1.0 + i)
    return params, state, first


def in_a_chain(link):
    if isinstance(link, optax.MultiSteps):
        link = link.gradient_transformation()
    return optax.chain(optax.clip(0.8), link, optax.scale(0.5))


@functools.cache
def on_one_device(name):
    return optimize(in_a_chain(OPTIMIZERS[name]), normal(SHAPES), name == "apply_if_finite")


def as_numbers(tree):
    def number(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.nan_to_num(1 * np.asarray(jax.random.key_data(x) if is_key else x), nan=-7)

    return jax.tree.map(number, tree)
