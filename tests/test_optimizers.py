"""Optax's optimizers and wrappers give one device's results, from state that is really sharded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh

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


def check(zero, name, tx):
    got = optimize(tx, zero.shard_params(normal(SHAPES)), name == "apply_if_finite")
    assert_close(as_numbers(got), as_numbers(on_one_device(name)))
    sharded = [x for x in jax.tree.leaves(got[1:]) if x.size % 8 == 0]
    assert sharded
    assert all(x.addressable_shards[0].data.size == x.size // 8 for x in sharded)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_round_the_chain(name):
    zero = zpp.Zero(mesh_of())
    check(zero, name, zero.shard_optimizer(in_a_chain(OPTIMIZERS[name])))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_as_a_link(name):
    zero = zpp.Zero(mesh_of())
    check(zero, name, in_a_chain(zero.shard_optimizer(OPTIMIZERS[name])))


@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon", "MultiSteps", "apply_if_finite"])
def test_on_explicit_axes(name):
    zero = zpp.Zero(own_mesh(node=2, local=4, explicit=True))
    check(zero, name, zero.shard_optimizer(in_a_chain(OPTIMIZERS[name])))


def test_lookahead_whose_parameters_are_not_shaped_as_its_gradients():
    zero, tx = zpp.Zero(mesh_of()), optax.lookahead(MOMENTUM, 2, 0.5)
    params = optax.LookaheadParams.init_synced(normal(SHAPES))
    got = optimize(zero.shard_optimizer(tx), zero.shard_params(params))
    assert_close(got, optimize(tx, params))


@pytest.mark.parametrize("explicit", [False, True])
def test_one_link_with_replicated_updates_is_zero_1(explicit):
    zero, params = zpp.Zero(own_mesh(explicit, node=2, local=4), stage=1), normal(SHAPES)
    link = zero.shard_optimizer(optax.scale_by_adam(), replicate_updates=True)
    replicated = jax.device_put(params, jax.NamedSharding(zero.mesh, jax.P()))
    got = optimize(optax.chain(link, optax.scale(-0.1)), replicated)
    assert_close(got, optimize(optax.chain(optax.scale_by_adam(), optax.scale(-0.1)), params))
    assert got[0]["w"].is_fully_replicated
    assert got[1][0].mu["w"].addressable_shards[0].data.size == 64 * 32 // 8


def test_an_update_without_jit_or_parameters():
    zero, grads = zpp.Zero(mesh_of()), jax.tree.map(jnp.asarray, normal(SHAPES))
    tx = zero.shard_optimizer(MOMENTUM)
    assert_close(tx.update(grads, tx.init(grads)), MOMENTUM.update(grads, MOMENTUM.init(grads)))
