"""Linen's TrainState, Equinox, and trees with leaves that have no gradient."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal

X = normal((24, 16), scale=1)
ZERO = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)


class TrainState(train_state.TrainState):
    batch_stats: dict


def test_linen_with_a_train_state_mutable_collections_and_metadata():
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), ("local", None))
    logical = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("mlp", "embed"))
    layers = (
        nn.Dense(32, False, kernel_init=boxed),
        nn.BatchNorm(False),
        nn.Dense(16, kernel_init=logical),
    )
    model = nn.Sequential(layers)

    def create(tx):
        variables = model.init(jax.random.key(0), X)
        return TrainState.create(apply_fn=model.apply, tx=tx, **variables)

    def loss(params, x, stats):
        y, changed = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return jnp.mean((y - jnp.sin(x)) ** 2), changed

    def train(state, transform, x):
        @jax.jit
        def step(state):
            (_, changed), grads = transform(loss, has_aux=True)(state.params, x, state.batch_stats)
            return state.apply_gradients(grads=grads, **changed)

        state = step(step(state))
        return state.params, state.batch_stats, state.opt_state

    tx = optax.adam(0.01)
    with jax.set_mesh(ZERO.mesh):
        state = ZERO.init(create, ZERO.shard_optimizer(tx))
        got = train(state, ZERO.value_and_grad, ZERO.shard_batch(X))
    assert_close(got, train(create(tx), jax.value_and_grad, X))
    for x in jax.tree.leaves((state.params, state.opt_state[0].mu, got[0], got[2][0].nu)):
        assert x.addressable_shards[0].data.size == x.size // 8


def test_equinox():
    def make(key):
        mlp = eqx.nn.MLP(16, 16, 32, 1, jnp.tanh, key=key)
        return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5), eqx.nn.LayerNorm(16)]), jnp.arange(16)

    def loss(params, x, key):
        model, order = params
        y = jax.vmap(lambda x, key: model(x, key=key))(x, jax.random.split(key, len(x)))
        return jnp.mean((y[:, order] - jnp.sin(x)) ** 2)

    def train(params, tx, transform):
        @eqx.filter_jit
        def step(params, state, key):
            _, grads = transform(loss)(params, X, key)
            updates, state = tx.update(grads, state, eqx.filter(params, eqx.is_inexact_array))
            return eqx.apply_updates(params, updates), state

        state = tx.init(eqx.filter(params, eqx.is_inexact_array) if tx is plain else params)
        for seed in range(2):
            params, state = step(params, state, jax.random.key(seed))
        return eqx.filter((params, state), eqx.is_array)

    key, plain = jax.random.key(0), optax.adamw(0.01)
    got = train(ZERO.init(make, key), ZERO.shard_optimizer(plain), ZERO.value_and_grad)
    assert_close(got, train(make(key), plain, eqx.filter_value_and_grad))
    assert got[0][0].layers[0].layers[0].weight.addressable_shards[0].data.size == 16 * 32 // 8


def test_equinox_state():
    def loss(w, x, state):
        return jnp.sum(x @ w), state.set(index, state.get(index) + x.mean())

    index, w = eqx.nn.StateIndex(jnp.ones(())), normal((16, 8))
    (_, state), _ = ZERO.value_and_grad(loss, has_aux=True)(w, X, eqx.nn.State(index))
    assert_close(state.get(index), 1 + X.mean())


def test_a_python_number_is_a_parameter():
    params = {"w": normal((16, 8)), "temperature": 2.0}
    assert isinstance(ZERO.init(lambda: params)["temperature"], jax.Array)
    _, grads = ZERO.value_and_grad(lambda p, x: p["temperature"] * jnp.sum(x @ p["w"]))(params, X)
    assert_close(grads["temperature"], np.sum(X @ params["w"]))


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_none_integer_and_boolean_leaves_come_through_a_step_unchanged(mesh):
    def loss(p, x):
        return jnp.mean(jnp.sin(x @ (p["w"] * p["mask"] + p["codes"] / 100)))

    zero = zpp.Zero(mesh_of(mesh), min_shard_size=0, strict=True)
    fixed = {"mask": normal((16, 32), seed=2) > 0, "big": np.array([2**30 + 1], np.int32)}
    fixed |= {"codes": normal((16, 32), scale=40).astype(np.int8), "none": None}
    w, tx = normal((16, 32), seed=1), zero.shard_optimizer(optax.adamw(0.1, weight_decay=1.0))

    @jax.jit
    def step(params, state):
        _, grads = zero.value_and_grad(loss)(params, X)
        return optax.apply_updates(params, tx.update(grads, state, params)[0]), grads

    params = zero.shard_params(fixed | {"w": w})
    params, grads = step(params, tx.init(params))
    assert_close(grads, dict.fromkeys(fixed) | jax.grad(lambda p: loss(p | fixed, X))({"w": w}))
    assert np.all(params.pop("w") != w)
    assert_close(params, fixed, 0)
