"""Training in float16: the scale's rules against a plain count, and steps against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import zeropp_jax as zpp
from helpers import assert_close, jitted, mesh_of, mlp, mlp_loss, one_device_step, own_mesh


@pytest.mark.parametrize(
    ("options", "steps", "scales"),
    [
        (dict(), "x..x", [4, 4, 4, 2]),
        (dict(), "......", [8, 8, 16, 16, 16, 32]),
        (dict(), "..x...", [8, 8, 4, 4, 4, 8]),
        (dict(min_scale=3), "xxx", [4, 3, 3]),
        (dict(factor=4), "x...", [2, 2, 2, 8]),
        (dict(factor=1), "x...", [8, 8, 8, 8]),
        (dict(hysteresis=2), "x.xx...xx", [8, 8, 4, 2, 2, 2, 4, 4, 2]),
        (dict(hysteresis=2, consecutive_hysteresis=True), "x.x.xx", [8, 8, 8, 8, 8, 4]),
        (dict(initial_scale=2.0**64), "...", [2.0**64] * 3),
    ],
)
def test_the_scale_follows_the_overflows(options, steps, scales):
    defaults = dict(initial_scale=8, growth_interval=3)
    tx = zpp.dynamic_loss_scale(optax.identity(), **defaults | options)
    state, seen = tx.init(jnp.zeros(2)), []
    for step, bad in zip(steps, [np.inf, np.nan, -np.inf] * 3, strict=False):
        updates, state = tx.update(jnp.array([1, bad if step == "x" else 1.0]), state)
        assert updates.tolist() == ([0, 0] if step == "x" else [1, 1])
        seen.append(zpp.loss_scale(state))
    assert seen == scales
    assert optax.tree.get(state, "skipped_steps") == steps.count("x")


@pytest.mark.parametrize(
    ("mesh", "microbatches"),
    [(mesh_of("1x1"), 1), (mesh_of(), 3), (own_mesh(True, node=2, local=4), 1)],
)
def test_a_scale_saves_small_gradients_and_does_not_show(mesh, microbatches):
    params, x = mlp(layers=1, width=128)
    small = lambda params, x: (1e-5 * mlp_loss(params, x), x.sum())  # noqa: E731
    (want_loss, _), want = one_device_step(small, params, x, has_aux=True)
    zero = zpp.Zero(mesh, compute_dtype=jnp.float16)
    step = jitted(zero, small, has_aux=True, microbatches=microbatches)
    params, batch = zero.shard_params(params), zero.shard_batch(x)
    (loss, aux), grads = step(params, batch, loss_scale=2.0**20)
    assert_close(jax.device_get((loss, grads)), (want_loss, want), 5e-3)
    assert np.sum(aux) == pytest.approx(x.sum(), rel=1e-4)
    assert not np.any(step(params, batch, loss_scale=1.0)[1]["layers"][0])  # All underflow.


@pytest.mark.parametrize("microbatches", [1, 4])
def test_microbatches_do_not_move_the_scale_that_overflows(microbatches):
    zero = zpp.Zero(mesh_of("1x1"), compute_dtype=jnp.float16)
    loss = lambda w, x: (x @ w).astype(jnp.float32).mean()  # noqa: E731
    step, x = jitted(zero, loss, microbatches=microbatches), np.eye(8, dtype=np.float16)
    # Each row's cotangent is an eighth of the scale, and float16 ends just below 2**16.
    assert step(jnp.ones(8), x, loss_scale=2.0**18)[1].tolist() == [1 / 8] * 8
    assert not np.isfinite(step(jnp.ones(8), x, loss_scale=2.0**19)[1]).any()


def train(zero, tx, microbatches, scaled):
    @jax.jit
    def step(params, state, x):
        scale = zpp.loss_scale(state) if scaled else None
        f = zero.value_and_grad(mlp_loss, microbatches=microbatches)
        loss, grads = f(params, x, loss_scale=scale)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(4e-3, 0, 30)))


@pytest.mark.parametrize(
    ("microbatches", "outside", "offload"), [(1, False, False), (3, True, False), (1, True, True)]
)
def test_an_overflow_on_one_device_skips_the_step_on_all(microbatches, outside, offload, tmp_path):
    params, x = mlp(layers=1, width=128)
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.float16)
    if outside:
        tx = zpp.dynamic_loss_scale(zero.shard_optimizer(ADAM, offload=offload))
    else:
        tx = zero.shard_optimizer(zpp.dynamic_loss_scale(ADAM), offload=offload)
    step, batch = train(zero, tx, microbatches, True), zero.shard_batch(x)
    start = zero.shard_params(params)
    state = tx.init(start)
    state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, zero.abstract(state)))
    params, state, _ = step(start, state, batch)
    assert state.skipped_steps == 0

    x = x.copy()  # On the CPU, `batch` may share its memory.
    x[-1, 0] = 1e5  # The last device's, and beyond float16.
    same, after, _ = step(params, state, zero.shard_batch(x))
    jax.tree.map(
        np.testing.assert_array_equal, (same, after.inner_state), (params, state.inner_state)
    )
    assert [x.data for x in zpp.loss_scale(after).addressable_shards] == [2**15] * 8

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", after)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", zero.abstract(after))
    assert (zpp.loss_scale(state), state.skipped_steps) == (2**15, 1)
    kind = optax.tree.get(state, "mu")["layers"][0].sharding.memory_kind
    assert kind == ("pinned_host" if offload else "device")

    for _ in range(15):
        params, state, loss = step(params, state, batch)
    want, first = in_bfloat16(16)
    assert loss == pytest.approx(want, rel=0.03)
    assert loss < first / 2


def in_bfloat16(steps):
    """The last loss and the first, on one device."""
    params, x = mlp(layers=1, width=128)
    zero = zpp.Zero(mesh_of("1x1"), compute_dtype=jnp.bfloat16)
    step, state, losses = train(zero, ADAM, 1, False), ADAM.init(params), []
    for _ in range(steps):
        params, state, loss = step(params, state, x)
        losses.append(float(loss))
    return losses[-1], losses[0]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_scale_that_is_too_high_falls_until_steps_go_through(quantized):
    params, x = mlp(layers=1, width=128)
    zero = zpp.Zero(mesh_of(), compute_dtype=jnp.float16, quantized_gradients=quantized)
    tx = zero.shard_optimizer(zpp.dynamic_loss_scale(ADAM, initial_scale=2.0**30))
    params, batch, step = zero.shard_params(params), zero.shard_batch(x), train(zero, tx, 1, True)
    state, losses = tx.init(params), []
    for _ in range(20):
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    skipped = int(state.skipped_steps)
    assert 5 < skipped < 18
    assert zpp.loss_scale(state) == 2.0 ** (30 - skipped)
    assert optax.tree.get_all_with_path(state, "count")[0][1] == 20 - skipped
    assert losses[-1] < losses[5] == losses[0]


def test_the_scale_is_found_in_a_chain_and_in_an_nnx_optimizer():
    tx = optax.chain(zpp.dynamic_loss_scale(optax.adam(0.1), initial_scale=4), optax.identity())
    optimizer = nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
    assert zpp.loss_scale(tx.init(jnp.ones(2))) == zpp.loss_scale(optimizer.opt_state) == 4


def test_report_takes_the_keyword():
    zero = zpp.Zero(mesh_of())
    assert zero.report(mlp_loss, *mlp(), loss_scale=8.0) == zero.report(mlp_loss, *mlp())


def scaled(scale):
    return lambda: zpp.Zero(mesh_of()).value_and_grad(mlp_loss)(*mlp(), loss_scale=scale)


TWICE = zpp.dynamic_loss_scale(zpp.dynamic_loss_scale(ADAM))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zpp.dynamic_loss_scale(optax.adam), "is not an Optax transformation"),
        (lambda: zpp.dynamic_loss_scale(ADAM, initial_scale=0.5), "initial_scale=0.5 is not"),
        (lambda: zpp.dynamic_loss_scale(ADAM, min_scale=0), "min_scale=0 is not"),
        (lambda: zpp.dynamic_loss_scale(ADAM, factor=np.nan), "factor=nan is not"),
        (lambda: zpp.dynamic_loss_scale(ADAM, growth_interval=1.5), "use a whole number from 1"),
        (lambda: zpp.dynamic_loss_scale(ADAM, hysteresis=True), "hysteresis=True is not"),
        (lambda: zpp.loss_scale(ADAM.init(jnp.ones(2))), "of 0 dynamic_loss_scale"),
        (lambda: zpp.loss_scale(TWICE.init(jnp.ones(2))), "of 2 dynamic_loss_scale"),
        (scaled(0), "loss_scale=0 is not valid: .* one positive number"),
        (scaled(jnp.ones(2)), "or one positive number"),
        (scaled("dynamic"), "or one positive number"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "dtype", "offload"),
    [
        (dict(compute_dtype=jnp.float16), jnp.float32, False),
        ({}, jnp.float16, False),
        pytest.param(dict(reduce_dtype="float16"), jnp.bfloat16, True, marks=pytest.mark.slow),
    ],
)
def test_float16_without_a_scale_skips_an_overflow_too(options, dtype, offload):
    zero = zpp.Zero(mesh_of("2x2"), strict=True, **options)
    tx, params = zero.shard_optimizer(ADAM, offload=offload), jnp.ones((64, 128), dtype)
    update = jax.jit(tx.update)
    updates, state = update(params, tx.init(params), params)
    params = optax.apply_updates(params, updates)
    assert optax.tree.get(state, "mu").any()
    assert_close(update(params.at[-1, -1].set(jnp.inf), state, params), (0 * params, state), 0)


def test_an_overflow_reaches_no_state_before_the_scale_and_is_still_counted():
    zero = zpp.Zero(mesh_of("1x1"), compute_dtype=jnp.float16)
    tx = zero.shard_optimizer(optax.chain(optax.trace(0.9), zpp.dynamic_loss_scale(ADAM)))
    params = jnp.ones(2)
    updates, state = jax.jit(tx.update)(jnp.array([1, jnp.inf]), tx.init(params), params)
    assert (updates.tolist(), state[0].trace.tolist()) == ([0, 0], [0, 0])
    assert (state[1].skipped_steps, zpp.loss_scale(state)) == (1, 2**15)
