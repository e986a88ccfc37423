"""Optax's optimizers and wrappers give one device's results, from state that is really sharded."""

import jax
import jax.numpy as jnp
import optax
import pytest

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh
from optimizer_cases import (
    MOMENTUM,
    OPTIMIZERS,
    SHAPES,
    as_numbers,
    in_a_chain,
    on_one_device,
    optimize,
)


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
