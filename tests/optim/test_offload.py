"""Offloaded state gives the results of state on the device, and stays off it in a GPU's program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import offload
import zeropp_jax as zpp
from helpers import assert_close, deep, mesh_of, mlp, mlp_loss, normal, own_mesh
from lib import hlo
from optimizer_cases import OPTIMIZERS, SHAPES, as_numbers, in_a_chain, on_one_device, optimize
from zeropp_jax._optim import offload as offloading

NOT_ELEMENTWISE = {"lbfgs": "diff_params_memory", "sm3": "nu"}
QUICK = "adamw lamb adafactor lbfgs MultiSteps apply_if_finite add_noise".split()


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 24 elements, which leave a rest in most of these leaves."""
    monkeypatch.setattr(offloading, "_SMALLEST_CHUNKED", 4)
    monkeypatch.setattr(offloading, "_CHUNK_SIZES", (24, 24))


def assert_on_host(state):
    arrays = jax.tree.leaves(state)
    kinds = ["pinned_host" if x.ndim else "device" for x in arrays]
    assert [x.sharding.memory_kind for x in arrays] == kinds


def check(zero, name, tx):
    got = optimize(tx, zero.shard_params(normal(SHAPES)), name == "apply_if_finite")
    assert_close(as_numbers(got), as_numbers(on_one_device(name)))
    assert_on_host(got[1:])
    assert {x.sharding.memory_kind for x in jax.tree.leaves(got[0])} == {"device"}
    for last, first in zip(*map(jax.tree.leaves, got[1:]), strict=True):
        assert last.sharding.is_equivalent_to(first.sharding, last.ndim)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS]
)
def test_any_optimizer_gives_one_devices_results(name):
    zero = zpp.Zero(mesh_of(), strict=name not in NOT_ELEMENTWISE)
    tx = zero.shard_optimizer(in_a_chain(OPTIMIZERS[name]), offload=True)
    if zero.strict:
        return check(zero, name, tx)
    with pytest.warns(zpp.FallbackWarning, match=f"all of its shard of .*{NOT_ELEMENTWISE[name]}"):
        check(zero, name, tx)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "mesh", [mesh_of("3x2"), mesh_of("1x1"), own_mesh(True, node=2, local=4)], ids=str
)
def test_as_a_link_on_other_meshes(mesh):
    zero = zpp.Zero(mesh)
    check(zero, "adamw", in_a_chain(zero.shard_optimizer(OPTIMIZERS["adamw"], offload=True)))


@pytest.mark.usefixtures("small_chunks")
def test_state_that_waits_for_a_norm_is_updated_later_and_state_that_needs_its_own_is_named():
    def normalized(updates, state, _=None):
        state = jax.tree.map(jnp.add, state, updates)
        return (optax.tree.scale(1 / optax.tree.norm(state), state),) * 2

    zero, params = zpp.Zero(mesh_of(), strict=True), normal({"w": (3, 64, 5)})
    tx = optax.chain(optax.adam(0.1), optax.clip_by_global_norm(0.1), optax.ema(0.5))
    sharded = zero.shard_optimizer(tx, offload=True)
    got = sharded.update(params, sharded.init(params))  # Without jit, too.
    assert_close(got, tx.update(params, tx.init(params)))
    assert_on_host(got[1])

    own = optax.GradientTransformation(optax.tree.zeros_like, normalized)
    sharded = zero.shard_optimizer(own, offload=True)
    with pytest.raises(zpp.FallbackError, match="all of its shard of w during the update"):
        sharded.update(params, sharded.init(params))


@pytest.mark.parametrize("mesh", [mesh_of(), own_mesh(True, node=2, local=4)], ids=str)
def test_state_that_is_made_inside_another_init_starts_on_the_host(mesh):
    zero = zpp.Zero(mesh)
    tx = zero.shard_optimizer(optax.adam(0.1), offload=True)
    made = zero.init(lambda: TrainState.create(apply_fn=None, params=jnp.ones((64, 64)), tx=tx))
    assert made.params.sharding.memory_kind == "device"
    assert_on_host(made.opt_state)
    assert_on_host(zero.shard_optimizer(tx).init(made.params))


@pytest.mark.usefixtures("small_chunks")
def test_a_checkpoint_opens_with_and_without_offload_and_state_on_a_device_is_named(tmp_path):
    zero, params = zpp.Zero(mesh_of()), normal({"w": (64, 64)})
    plain, offloaded = (zero.shard_optimizer(optax.adam(0.1), offload=x) for x in (False, True))
    with pytest.warns(zpp.FallbackWarning, match="0/mu/w, 0/nu/w .* is not in host memory"):
        state = saved = offloaded.update(params, plain.init(params))[1]
    for tx, kind in (plain, "device"), (offloaded, "pinned_host"):
        target = zero.abstract(tx.init(params))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / kind, state)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / kind, target)
        assert_close(state, saved, 0)
        assert state[0].mu["w"].sharding.memory_kind == kind


@pytest.mark.usefixtures("small_chunks")
def test_a_mixed_mesh_needs_out_shardings_and_state_on_a_device_is_scaled_all_the_same():
    zero = zpp.Zero(own_mesh(["node"], node=2, local=4))
    params = zero.shard_params(normal({"w": (64, 64)}))
    plain, tx = (
        zpp.dynamic_loss_scale(zero.shard_optimizer(optax.adam(0.1), offload=x))
        for x in (False, True)
    )
    update = jax.jit(
        lambda *args: tx.update(*args)[1],
        out_shardings=jax.tree.map(lambda x: x.sharding, zero.abstract(tx.init(params))),
    )
    with pytest.warns(zpp.FallbackWarning, match="jit needs out_shardings"):
        state = update(params, plain.init(params))
    assert_close(state, plain.update(params, plain.init(params))[1])
    assert_on_host(update(params, state))


def test_training_with_hpz_a_frozen_leaf_and_donation():
    params, x = mlp()
    zero = zpp.Zero(mesh_of(), secondary_partition=True)
    trainable, runs = {"gain": True, "layers": [True, False]}, []
    for offloaded in (False, True):
        tx = zero.shard_optimizer(offload.OPTIMIZER, trainable=trainable, offload=offloaded)

        @jax.jit(donate_argnums=(0, 1), compiler_options=zero.compiler_options)
        def step(params, state, x, tx=tx):
            grads = zero.value_and_grad(mlp_loss, trainable=trainable)(params, x)[1]
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        run = zero.shard_params(params), tx.init(zero.abstract(params))
        for _ in range(3):
            run = step(*run, zero.shard_batch(x))
        runs.append(run)
    assert_close(*runs, 1e-6)
    assert np.abs(run[0]["layers"][0] - params["layers"][0]).max() > 2e-3
    assert_on_host(run[1])
    if jax.__version_info__ >= (0, 12):
        assert_on_host(zero.abstract(jax.eval_shape(tx.init, params)))


@pytest.mark.parametrize(
    ("local_size", "scan", "scaled"),
    [
        (1, False, False),
        pytest.param(8, True, False, marks=pytest.mark.slow),
        pytest.param(8, True, True, marks=pytest.mark.slow),
    ],
)
def test_a_gpu_keeps_the_state_on_the_host(h100s, local_size, scan, scaled):
    zero = zpp.Zero(zpp.make_mesh(local_size, h100s[:local_size]), compute_dtype=jnp.bfloat16)
    loss, make_params, x = deep(scan, width=1024)
    steps = []
    for offloaded in (False, True):
        tx = zero.shard_optimizer(offload.OPTIMIZER, offload=offloaded)
        tx = zpp.dynamic_loss_scale(tx, initial_scale=1, factor=1) if scaled else tx
        steps.append(offload.compile_step(zero, loss, make_params(8), x, tx, offload=offloaded))
    memory, state_bytes = steps[1].memory_analysis(), 2 * 4 * 8 * 1024**2 // local_size
    assert (memory.host_alias_size_in_bytes, memory.host_temp_size_in_bytes) == (state_bytes, 0)
    assert '_xla_compute_type="host"' not in steps[1].as_text()
    assert hlo.peak_bytes(steps[0]) - hlo.peak_bytes(steps[1]) >= 0.7 * state_bytes


@pytest.mark.quick
def test_offload_is_a_switch():
    with pytest.raises(ValueError, match="offload='nvme' is not valid"):
        zpp.Zero(mesh_of()).shard_optimizer(optax.adam(0.1), offload="nvme")
