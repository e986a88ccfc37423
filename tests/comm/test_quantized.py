"""With the codecs on, training is the same up to their error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zeropp_jax as zpp
from helpers import (
    MESHES,
    assert_close,
    mesh_of,
    mlp,
    mlp_loss,
    normal,
    one_device_step,
    relative_error,
    sharded_step,
)

INT8, INT4, PAPER = zpp.Codec(8, 128), zpp.Codec(4, 128), zpp.Codec(4, 2048)


def assert_scale_and_error(got, want, lowest, highest):
    """`got` is `want` plus noise: its projection on `want` is 1, and the noise is in range."""
    assert np.vdot(got, want) / np.vdot(want, want) == pytest.approx(1, abs=0.03)
    assert lowest < relative_error(got, want) < highest


@pytest.mark.parametrize(
    ("mesh", "options", "lowest", "highest"),
    [
        ("2x4", dict(quantized_weights=True), 1e-3, 0.03),
        ("2x4", dict(quantized_weights=zpp.Codec(4, 32)), 0.03, 0.3),
        ("2x4", dict(quantized_gradients=True), 0.03, 0.2),
        ("2x4", dict(quantized_gradients=(PAPER, PAPER)), 0.1, 0.45),
        ("2x4", dict(quantized_gradients=(INT8, None)), 1e-3, 0.02),
        ("2x4", dict(quantized_gradients=(None, INT4)), 0.03, 0.2),
        ("2x4", dict(quantized_gradients=(zpp.Codec(8, 512), zpp.Codec(8, 32))), 1e-3, 0.02),
        ("2x4", dict(stage=1, quantized_weights=True, quantized_gradients=True), 0.03, 0.2),
        ("3x2", dict(stage=2, quantized_weights=True, quantized_gradients=True), 0.03, 0.2),
        ("1x8", dict(quantized_gradients=True), 1e-3, 0.02),
        ("1x1", dict(quantized_gradients=True, force_codecs=True), 0.03, 0.2),
        ("1x1", dict(quantized_weights=True, force_codecs=True), 1e-3, 0.03),
    ],
)
def test_each_option_keeps_the_gradients_scale(mesh, options, lowest, highest):
    params, x = mlp()
    _, got = sharded_step(zpp.Zero(mesh_of(mesh), **options), mlp_loss, params, x)
    _, want = one_device_step(mlp_loss, params, x)
    for a, b in zip(got["layers"], want["layers"], strict=True):
        assert_scale_and_error(a, b, lowest, highest)


@pytest.mark.parametrize("mesh", MESHES)
def test_sgd_follows_one_devices_path(mesh):
    start, x = mlp()
    zero, sgd = zpp.Zero.plus_plus(mesh_of(mesh), compute_dtype=jnp.bfloat16), optax.sgd(2.0)

    def train(value_and_grad, tx, params, x):
        @jax.jit
        def step(params, state):
            updates, state = tx.update(value_and_grad(mlp_loss)(params, x)[1], state)
            return optax.apply_updates(params, updates), state

        state = tx.init(params)
        for _ in range(5):
            params, state = step(params, state)
        assert params["layers"][0].dtype == jnp.float32
        return np.asarray(params["layers"][0]) - start["layers"][0]

    got = train(zero.value_and_grad, zero.shard_optimizer(sgd), zero.shard_params(start), x)
    assert_scale_and_error(got, train(jax.value_and_grad, sgd, start, x), 0, 0.15)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    "options", [dict(stage=2), dict(stage=3), dict(secondary_partition=True)], ids=str
)
def test_backward_sees_forwards_weights(options, remat):
    """With an identity for input, the output is the weight, and so is the input's gradient."""

    def f(ws, x):
        matmul = jax.checkpoint(jnp.matmul) if remat else jnp.matmul
        return jax.lax.scan(lambda x, w: (matmul(x, w), None), x, ws)[0]

    zero = zpp.Zero(mesh_of(), quantized_weights=zpp.Codec(4, 64), **options)
    ws, identity = normal((1, 128, 128)), np.eye(128, dtype=np.float32)

    @jax.jit
    def both(ws, x):
        forward, pull_back = jax.vjp(zero.wrap(f), ws, x)
        return forward, pull_back(x)[1].T

    forward, backward = both(zero.shard_params(ws), identity)
    np.testing.assert_array_equal(forward, backward)
    assert 0.03 < relative_error(forward, ws[0]) < 0.2


def test_both_uses_of_a_tied_weight_see_the_same_values():
    def f(table, tokens):
        return table[tokens], jax.nn.one_hot(tokens, 128) @ table

    zero = zpp.Zero(mesh_of(), quantized_weights=True)
    np.testing.assert_array_equal(*jax.jit(zero.wrap(f))(normal((128, 128)), np.arange(128)))


@pytest.mark.parametrize("mesh", ["2x4", "3x2"])
@pytest.mark.parametrize("shape", [(3, 1), (7, 13), (2305, 1), (4, 9), (3, 35)])
def test_odd_shapes_are_padded_only_on_the_wire_and_copies_agree(mesh, shape):
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    w, x = normal(shape, scale=0.01), normal((24, shape[0]), seed=1)
    zero = zpp.Zero.plus_plus(mesh_of(mesh), min_shard_size=0, strict=True)
    _, got = jax.jit(zero.value_and_grad(loss))(zero.shard_params(w), x)
    assert relative_error(got, jax.grad(loss)(w, x)) < 0.25
    for shard in got.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(got)[shard.index])


def test_small_and_exempt_leaves_are_not_quantized():
    def loss(params, x):
        return sum(jnp.sum(jnp.sin(x @ w)) for w in params.values())

    params = normal({"small": (128, 64), "router": (128, 128), "tiny": (128, 8), "big": (128, 128)})
    x = normal((24, 128), seed=1)
    rules = [zpp.Rule("router", quantize=False), zpp.Rule("tiny", quantize=True)]
    _, got = sharded_step(zpp.Zero.plus_plus(mesh_of(), rules=rules), loss, params, x)
    _, want = one_device_step(loss, params, x)
    exact = {name for name in params if relative_error(got[name], want[name]) < 1e-5}
    assert exact == {"small", "router"}


@pytest.mark.parametrize("mesh", ["2x4", "1x8", "8x1"])
@pytest.mark.parametrize("stage", [0, 3])
def test_bfloat16_gradients_are_summed_in_float32(mesh, stage):
    x = np.zeros((8, 128), jnp.bfloat16)
    x[[0, 5]], x[[1, 4]], x[7] = 256, -256, 1  # In bfloat16, 256 + 1 is 256.
    x[6] = 2
    zero = zpp.Zero(mesh_of(mesh), stage=stage, compute_dtype=jnp.bfloat16)
    w = np.zeros((128, 128), np.float32)
    _, got = sharded_step(zero, lambda w, x: jnp.sum(x @ w), w, x)
    np.testing.assert_array_equal(got, w + 3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_mixed_precision_is_one_devices_with_cast_weights(dtype):
    def loss(params, x):
        assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype(dtype)}
        return 256 * mlp_loss(params, x)

    params, x = mlp()
    zero = zpp.Zero(mesh_of(), compute_dtype=dtype, reduce_dtype=jnp.float32)
    want = one_device_step(lambda p, x: loss(optax.tree.cast(p, dtype), x), params, x)
    assert_close(sharded_step(zero, loss, params, x), want, tolerance=0.02)
