"""Whole steps: gradients and optimizer under one `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import MESHES, mesh_of, mlp, mlp_loss, normal


def make_step(zero, tx, loss_fn=mlp_loss):
    @jax.jit(donate_argnums=(0, 1), compiler_options=zero.compiler_options)
    def step(params, state, batch):
        loss, grads = zero.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


@pytest.fixture
def compilations():
    events = []

    def record(event, *_, **__):
        if event.endswith(("backend_compile_duration", "jaxpr_trace_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize(
    ("mesh", "stage"), [*((mesh, 3) for mesh in MESHES), ("2x4", 0), ("3x2", 1), ("2x4", 2)]
)
def test_a_step_compiles_once_and_never_involves_the_host(mesh, stage, compilations):
    make = zpp.Zero.plus_plus if stage == 3 else zpp.Zero
    zero = make(mesh_of(mesh), stage=stage, compute_dtype=jnp.bfloat16)
    tx = zero.shard_optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)))
    params, x = mlp()
    params = zero.shard_params(params | {"unused": normal((24, 7))})
    state, batch, step = tx.init(params), zero.shard_batch(x), make_step(zero, tx)
    program = step.lower(params, state, batch).as_text()
    for host_operation in ("callback", "infeed", "outfeed", "stablehlo.send", "stablehlo.recv"):
        assert host_operation not in program

    params, state, first = step(params, state, batch)
    assert compilations
    compilations.clear()
    with jax.transfer_guard("disallow"):
        for _ in range(2):
            params, state, last = step(params, state, batch)
    assert not compilations
    assert last < first


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("2x4", {}),
        ("3x2", {}),
        ("2x4", dict(stage=1, secondary_partition=False)),
        ("2x4", dict(quantized_gradients=(zpp.Codec(4, 2048),) * 2)),
    ],
    ids=str,
)
def test_a_non_finite_gradient_on_one_device_skips_the_step_everywhere(mesh, options):
    def loss(w, x):  # Linear, so that one bad input spoils one row of one device's gradient.
        return jnp.sum(x @ w)

    zero = zpp.Zero.plus_plus(mesh_of(mesh), compute_dtype=jnp.bfloat16, **options)
    tx = zero.shard_optimizer(optax.apply_if_finite(optax.adam(0.1), 10))
    start, x = normal((256, 256)), normal((24, 256))
    w = zero.shard_params(start.copy())
    state, step = tx.init(w), make_step(zero, tx, loss)
    for skipped, (row, bad) in enumerate([(0, np.nan), (23, np.inf), (10, -np.inf)], 1):
        spoiled = x.copy()
        spoiled[row, 77] = bad
        w, state, _ = step(w, state, zero.shard_batch(spoiled))
        assert {int(s.data) for s in state.notfinite_count.addressable_shards} == {skipped}
        for shard in w.addressable_shards:
            np.testing.assert_array_equal(shard.data, start[shard.index])
    w, state, _ = step(w, state, zero.shard_batch(x))
    assert np.isfinite(w).all()
    assert (w != start).mean() > 0.5


def test_a_non_finite_weight_is_not_lost_in_the_gather():
    params, x = mlp()
    params["layers"][1][200, 3] = np.nan
    zero = zpp.Zero.plus_plus(mesh_of())
    assert np.isnan(jax.jit(zero.wrap(mlp_loss))(zero.shard_params(params), x))


@pytest.mark.quick
def test_a_batch_is_sharded_outside_jit():
    with pytest.raises(ValueError, match="call it outside jit"):
        jax.jit(zpp.Zero(mesh_of()).shard_batch)(np.ones(8))
