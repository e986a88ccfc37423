"""Frozen weights send no gradient and have no optimizer state. They can be int8, and stay put."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import zeropp_jax as zpp
from helpers import assert_close, jitted, mesh_of, normal, one_device_step, own_mesh, relative_error
from lib import hlo
from lib.zoo import MODELS

slow = pytest.mark.slow
SHAPES = {"base": (2, 256, 256), "head": (256, 128), "a": (2, 256, 2), "b": (2, 2, 256)}
PARAMS, X = normal(SHAPES, scale=0.06), normal((24, 256), seed=1, scale=1)
MASK = {"base": False, "head": False, "a": True, "b": True}
FROZEN = PARAMS["base"].size + PARAMS["head"].size


def loss(p, x):
    """LoRA, merged into a stack before a scan."""
    merged = p["base"] + p["a"] @ p["b"]
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x.astype(merged.dtype), merged)
    return jnp.mean(jnp.square(x @ p["head"] - 0.5), dtype=jnp.float32)


def exact(params):
    value, grads = one_device_step(loss, params, X)
    return value, {name: grad * MASK[name] for name, grad in grads.items()}


def step_of(zero, trainable=MASK):
    gradient = zero.value_and_grad(loss, trainable=trainable)
    return jax.jit(gradient, compiler_options=zero.compiler_options)


def cross_node_bits(zero, params, **copy):
    """For each frozen parameter, beyond the adapters' 16 bits each way."""
    compiled = step_of(zero).lower(params, zero.shard_batch(X), **copy).compile()
    found = hlo.collectives(compiled, 4)
    sent = sum(c.cross_node for c in found)
    report = zero.report(loss, params, X, trainable=MASK, **copy)
    assert report.cross_node_bytes == pytest.approx(sent, abs=160)  # The loss, and checksums.
    return (16 * report.cross_node_bytes - 32 * (PARAMS["a"].size + PARAMS["b"].size)) / FROZEN


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
@pytest.mark.parametrize("trainable", [MASK, lambda p: {name: len(name) == 1 for name in p}])
def test_frozen_leaves_get_no_gradient_no_state_and_no_weight_decay(mesh, trainable):
    zero = zpp.Zero(mesh_of(mesh), strict=True)
    params, tx = (
        zero.shard_params(PARAMS),
        zero.shard_optimizer(optax.adamw(0.1), trainable=trainable),
    )
    value, grads = step_of(zero, trainable)(params, X)
    assert_close((value, grads), exact(PARAMS))
    assert_close(jax.jit(jax.grad(zero.wrap(loss, trainable)))(params, X), grads)
    state = tx.init(params)
    assert sum(x.size for x in jax.tree.leaves(state)) == 1 + 2 * 2 * PARAMS["a"].size
    after = optax.apply_updates(params, jax.jit(tx.update)(grads, state, params)[0])
    assert {name: bool(np.any(after[name] != PARAMS[name])) for name in MASK} == MASK


def test_frozen_weights_cross_nodes_once_a_step_or_with_a_copy_never():
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True)
    params = zero.shard_params(PARAMS)
    assert cross_node_bits(zero, params) == pytest.approx(8.125, abs=0.01)
    copy = zero.init_weight_copy(params, trainable=MASK)
    assert cross_node_bits(zero, params, weight_copy=copy) == pytest.approx(0, abs=0.01)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(copy))
    assert held == pytest.approx(2 * FROZEN / 4, abs=16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "stage"),
    [
        (mesh_of("3x2"), 3),
        (mesh_of(), 1),
        (mesh_of("1x1"), 3),
        (own_mesh(True, node=2, local=4), 3),
    ],
)
def test_a_copy_is_exact_whatever_happens_to_its_masters(mesh, stage):
    zero = zpp.Zero(mesh, stage=stage, strict=True)
    params, step = zero.shard_params(PARAMS), step_of(zero)
    copy = zero.init_weight_copy(params)
    trained = PARAMS | {"a": 2 * PARAMS["a"]}
    assert_close(step(zero.shard_params(trained), X, weight_copy=copy), exact(trained))
    one_element = PARAMS["base"].copy()
    one_element[1, 200, 3] = 1
    for base in (one_element, PARAMS["base"].mT, PARAMS["base"][::-1], -PARAMS["base"]):
        params = PARAMS | {"base": base}
        assert_close(step(zero.shard_params(params), X, weight_copy=copy), exact(params))


@slow
def test_leaves_of_any_dtype_and_size_heal():
    def leaves(seed):
        w = 4 * normal((16, 8), seed)
        dtypes = bool, jnp.int4, jnp.int8, jnp.int32, jnp.float8_e4m3fn, jnp.float16
        return [*map(w.astype, dtypes), w[:0], w[0, 0]]

    zero = zpp.Zero(mesh_of("2x2"))
    read = jax.jit(zero.wrap(lambda p, x: [x * w.astype(float) for w in p], trainable=False))
    x = np.ones((4, 1, 1), np.float32)
    got = read(leaves(1), x, weight_copy=zero.init_weight_copy(leaves(0), trainable=False))
    assert_close(got, [x * w.astype(np.float32) for w in leaves(1)], 0)


def test_a_copy_notices_a_single_bit():
    zero, w = zpp.Zero(mesh_of()), PARAMS["head"].copy()
    copy = zero.init_weight_copy(PARAMS["head"], trainable=False)
    w.view(np.uint32)[200, 3] ^= 1
    read = jax.jit(zero.wrap(lambda w, rows: w[rows], trainable=False))
    np.testing.assert_array_equal(read(w, np.arange(256), weight_copy=copy), w)


@pytest.mark.parametrize(
    ("mesh", "options", "include_trained"),
    [
        ("2x2", {}, False),
        ("2x2", dict(stage=2, secondary_partition=False, overlap=True), False),
        pytest.param("2x2", {}, True, marks=slow),
        pytest.param("3x2", dict(overlap=True), False, marks=slow),
        pytest.param("3x2", dict(stage=1, secondary_partition=False), True, marks=slow),
        pytest.param("4x1", dict(compute_dtype=jnp.float16), False, marks=slow),
        pytest.param("2x2", dict(secondary_partition=False, compute_dtype=None), False, marks=slow),
    ],
    ids=str,
)
def test_a_model_and_its_frozen_reference_start_equal(mesh, options, include_trained):
    def model(p, x):
        x = (x + p["bias"]).astype(p["bias"].dtype)
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["layers"])
        return (x @ p["head"]).astype(jnp.float32)

    def both(p, x):
        policy, reference = model(p["policy"], x), model(p["reference"], x)
        return jnp.mean((policy - reference / 2) ** 2), (policy, reference)

    zero = zpp.Zero.plus_plus(mesh_of(mesh), **dict(compute_dtype=jnp.bfloat16) | options)
    weights = normal({"layers": (3, 132, 132), "head": (132, 300), "bias": (132,)}, scale=0.1)
    params, x = {"policy": weights, "reference": weights}, X[:, :132]
    mask = {"policy": True, "reference": False}
    copy = zero.init_weight_copy(params, trainable=mask, include_trained=include_trained)
    step = jitted(zero, both, has_aux=True, trainable=mask)
    (_, (policy, reference)), grads = step(zero.shard_params(params), x, weight_copy=copy)
    np.testing.assert_array_equal(policy, reference)
    (_, want), want_grads = one_device_step(both, params, x, has_aux=True)
    assert_close(reference, want[1], 0.03)
    assert_close(grads["policy"], want_grads["policy"], 0.25)

    if not include_trained:  # The reference's matrices stay in their nodes.
        alone = zero.report(lambda p, x: model(p, x).sum(), weights, x)
        report = zero.report(both, params, x, trainable=mask, weight_copy=copy)
        assert report.cross_node_bytes == pytest.approx(alone.cross_node_bytes, rel=0.01)


def dequantized(params):
    def whole(x):
        return x.dequantize() if isinstance(x, zpp.Int8Weight) else x

    return {name: whole(x) for name, x in jax.device_get(params).items()}


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_int8_weights_train_as_their_dequantized_values_do(mesh):
    zero = zpp.Zero(mesh_of(mesh), secondary_partition=True, strict=True)
    params = zero.quantize_frozen(zero.shard_params(PARAMS), MASK)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(params["base"]))
    assert held == PARAMS["base"].size * (1 + 4 / 128) / zero.mesh.size
    assert 0.003 < relative_error(dequantized(params)["base"], PARAMS["base"]) < 0.01

    value, grads = step_of(zero, None)(params, X)
    want_value, want = exact(dequantized(params))
    assert_close((value, grads["a"], grads["b"]), (want_value, want["a"], want["b"]))
    tx = zero.shard_optimizer(optax.adamw(0.1))
    after = optax.apply_updates(params, jax.jit(tx.update)(grads, tx.init(params), params)[0])
    assert_close(after["base"], params["base"], 0)


def test_int8_weights_are_sent_as_they_are_stored():
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True)
    params = zero.quantize_frozen(PARAMS, MASK)
    assert cross_node_bits(zero, params) == pytest.approx(8 + 32 / 128, abs=0.01)
    copy = zero.init_weight_copy(params, trainable=MASK)
    assert cross_node_bits(zero, params, weight_copy=copy) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("shape", [(131, 257), (64, 3, 3, 3), (7, 384), (300, 1), (1, 1)])
def test_int8_weights_of_any_shape_keep_zeros_and_non_finite_values(shape):
    zero, w = zpp.Zero(mesh_of(), min_shard_size=0), normal(shape)
    w.flat[-1] = 0
    got = zero.quantize_frozen(w, False).dequantize()
    assert np.abs(got - w).max() <= np.abs(w).max() / 253
    assert np.ravel(got)[-1] == 0
    w.flat[0] = np.nan
    assert np.isnan(np.ravel(zero.quantize_frozen(w, False).dequantize())[0])


def test_int8_weights_restore_on_another_mesh(tmp_path):
    params, other = zpp.Zero(mesh_of()).quantize_frozen(PARAMS, MASK), zpp.Zero(mesh_of("3x2"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", params)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "run", other.abstract(params)), params, 0)


@slow
def test_a_scanned_nnx_lora_model_on_an_int8_base_with_a_copy():
    case, zero = MODELS["LoRA"](32), zpp.Zero(mesh_of(), min_shard_size=1024, strict=True)
    model = zero.quantize_frozen(zero.init(case.init), nnx.LoRAParam)
    assert model.blocks.up.kernel.get_value().codes.dtype == jnp.int8
    copy = zero.init_weight_copy(model, trainable=nnx.LoRAParam)
    gradient = zero.value_and_grad(case.loss, trainable=nnx.LoRAParam)
    got = nnx.jit(lambda m, copy: gradient(m, case.batch, weight_copy=copy))(model, copy)
    is_int8 = lambda x: isinstance(x, zpp.Int8Weight)  # noqa: E731
    plain = jax.tree.map(
        lambda x: x.dequantize() if is_int8(x) else x, jax.device_get(model), is_leaf=is_int8
    )
    want = nnx.jit(nnx.value_and_grad(case.loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))
    assert_close(got, want(plain, case.batch))


def test_a_buffer_that_the_step_changes_is_not_copied():
    def f(model, x):
        model["average"][...] *= 0.5
        return jnp.sum(x @ model["w"] @ model["average"])

    zero = zpp.Zero(mesh_of(), strict=True)
    model = nnx.Dict(w=nnx.Param(PARAMS["base"][0]), average=nnx.Variable(PARAMS["head"]))
    model = zero.shard_params(model)
    copy, step = zero.init_weight_copy(model), zero.wrap(f, trainable=False)
    first, second = (nnx.jit(lambda m, c: step(m, X, weight_copy=c))(model, copy) for _ in range(2))
    assert_close(second, first / 2)


ZERO = zpp.Zero(mesh_of())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: step_of(ZERO, {"a": True})(PARAMS, X), "does not have the structure"),
        (lambda: step_of(ZERO, MASK | {"a": "train"})(PARAMS, X), "trainable='train' is not valid"),
        (lambda: step_of(ZERO, False)(PARAMS, X), "no floating-point array to train"),
        (lambda: step_of(ZERO, nnx.LoRAParam)(PARAMS, X), "the tree has no NNX Variables"),
        (lambda: ZERO.wrap(loss, lambda _: False)(PARAMS, X), "selects no floating-point"),
        (lambda: ZERO.quantize_frozen(PARAMS, True), "nothing to quantize"),
        (lambda: ZERO.init_weight_copy(PARAMS, trainable=True), "leaves no weight frozen"),
        (lambda: step_of(ZERO)(PARAMS, X, weight_copy=PARAMS), "weight_copy is a dict"),
        (
            lambda: ZERO.wrap(loss)(
                PARAMS, X, weight_copy=ZERO.init_weight_copy(PARAMS, trainable=MASK)
            ),
            "there are none: pass trainable=",
        ),
        (
            lambda: step_of(ZERO)(PARAMS, X, weight_copy=ZERO.init_weight_copy({"base": X})),
            r"lacks the frozen leaf base, as float32\[2, 256, 256\]",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
