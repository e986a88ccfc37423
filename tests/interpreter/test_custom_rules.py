"""A custom gradient rule keeps its global meaning, and its weight's gradient is compressed."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import fp8_ops
from jax import lax

import zeropp_jax as zpp
from helpers import (
    assert_close,
    compile_step,
    cross_node_bits,
    jitted,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
    sharded_step,
)
from lib import hlo, techniques

ROWS, STEPS, STATE = 24, 8, "_overwrite_with_gradient"


def with_rule(weight_gradient):
    """A product whose rule takes the weight's gradient from the flat `(x, g, w)`."""

    def backward(saved, g):
        x, w = saved
        return g @ w.T, weight_gradient(*(y.reshape(-1, y.shape[-1]) for y in (x, g)), w)

    f = jax.custom_vjp(lambda x, w: x @ w)
    f.defvjp(lambda x, w: (f(x, w), (x, w)), backward)
    return f


def on_weight(forward, gradient):
    f = jax.custom_vjp(forward)
    f.defvjp(lambda w: (forward(w), w), lambda w, g: (gradient(w, g),))
    return lambda x, w: x @ f(w)


def in_int8(x, g, w):
    a, b = (jnp.abs(y).max() / 127 for y in (x, g))
    codes = [jnp.round(y / s).astype(jnp.int8) for y, s in ((x, a), (g, b))]
    total = lax.dot_general(*codes, (((0,), (0,)), ((), ())), preferred_element_type=jnp.int32)
    return (total * a * b).astype(w.dtype)


def over_columns(x, g, w):
    parts = g.reshape(len(g), 4, -1).swapaxes(0, 1)
    return lax.map(lambda part: x.T @ part, parts).swapaxes(0, 1).reshape(w.shape)


def filling_in(x, g, w):
    size = w.shape[1] // 4

    def fill(i, total):
        part = x.T @ lax.dynamic_slice_in_dim(g, i * size, size, 1)
        return lax.dynamic_update_slice_in_dim(total, part, i * size, 1)

    return lax.fori_loop(0, 3 + (g.max() < jnp.inf), fill, jnp.zeros_like(w))


def branching(x, g, w):
    return lax.cond(g.max() > 0, lambda: x.T @ g, lambda: w)


@jax.custom_jvp
def doubled_tangent(x, w):
    return x @ w


doubled_tangent.defjvps(lambda t, _, x, w: t @ w, lambda t, _, x, w: 2 * (x @ t))
product = with_rule(lambda x, g, w: x.T @ g)
COMPRESSED = {
    "product": product,
    "scaled by the whole batch": with_rule(lambda x, g, w: x.T @ g / jnp.abs(x).max()),
    "centred on the whole batch": with_rule(lambda x, g, w: (x - x.mean(0)).T @ g),
    "integers": with_rule(in_int8),
    "with a decay": with_rule(lambda x, g, w: x.T @ g + w / 64),
    "scan that stacks": with_rule(over_columns),
    "while loop that fills in": with_rule(filling_in),
    "branches": with_rule(branching),
    "rule that calls a rule": with_rule(lambda x, g, w: product(x.T, g)),
    "expression of the weight": lambda x, w: product(x, w.T / jnp.linalg.norm(w, axis=1)),
    "custom_jvp": doubled_tangent,
    "straight through": on_weight(lambda w: jnp.round(w * 8) / 8, lambda w, g: g),
    "under remat": jax.checkpoint(product),
}
SUMMED_FIRST = {
    "clipped": with_rule(lambda x, g, w: jnp.clip(x.T @ g, -1e-3, 1e-3)),
    "rounded to fp8": with_rule(
        lambda x, g, w: (x.T @ g * 64).astype("float8_e5m2").astype(w.dtype)
    ),
    "normalized": on_weight(lambda w: w, lambda w, g: g / jnp.linalg.norm(g)),
}


def case(f, width=16, rows=ROWS):
    def loss(w, x):
        return jnp.mean(jnp.cos(1 + f(jnp.tanh(x.astype(w.dtype)), w).astype(jnp.float32)))

    return loss, normal((width, width), scale=width**-0.5), normal((rows, STEPS, width), 1, 1)


def bits_of(zero, loss, w, x, **options):
    return cross_node_bits(compile_step(zero, loss, w, zero.shard_batch(x), **options), w)


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_rule_gives_one_devices_gradient(name):
    loss, w, x = case(COMPRESSED[name])
    zero = zpp.Zero(mesh_of("3x2"), min_shard_size=0, strict=True)
    assert_close(sharded_step(zero, loss, w, x), one_device_step(loss, w, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPRESSED)
def test_its_gradient_is_compressed_and_crosses_nodes_once(name):
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True)
    loss, w, x = case(COMPRESSED[name], 1024, 32)
    audit = zero.audit(
        zero.value_and_grad(loss, microbatches=4), zero.abstract(w), zero.shard_batch(x)
    )
    may_mask = name in (
        "with a decay",
        "branches",
        "expression of the weight",
    )  # A flag an element.
    assert 8 * audit.cross_node_bytes / (w.size / 2) < 13 + 0.5 * may_mask


@pytest.mark.parametrize("name", SUMMED_FIRST)
def test_a_rule_that_is_not_linear_sees_the_whole_batchs_gradient(name):
    zero = zpp.Zero(mesh_of(), secondary_partition=True, min_shard_size=0)
    loss, w, x = case(SUMMED_FIRST[name], 128)
    with pytest.warns(zpp.FallbackWarning, match="in custom_vjp_call at .*test_custom_rules"):
        compiled = compile_step(zero, loss, w, zero.shard_batch(x))
    assert_close(compiled(zero.shard_params(w), zero.shard_batch(x)), one_device_step(loss, w, x))
    assert cross_node_bits(compiled, w) == pytest.approx(2 * 32, abs=0.1)


@pytest.mark.parametrize("name", ["product", "straight through", "custom_jvp"])
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (lambda: mesh_of("2x2"), dict(overlap=True)),
        pytest.param(lambda: mesh_of("2x2"), dict(stage=2), marks=pytest.mark.slow),
        pytest.param(lambda: own_mesh(True, node=2, local=2), {}, marks=pytest.mark.slow),
        pytest.param(
            lambda: own_mesh(node=2, local=2, model=2),
            dict(
                secondary_partition=True,
                overlap=True,
                rules=[zpp.Rule("*", spec=jax.P(None, None, "model"))],
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_in_a_scan_over_layers_with_microbatches(name, mesh, options):
    def loss(ws, x):
        layer = lambda x, w: (jnp.tanh(COMPRESSED[name](x, w)), None)  # noqa: E731
        return jnp.mean(jnp.cos(1 + lax.scan(layer, x, ws)[0]))

    ws, x = normal((3, 16, 16)), normal((ROWS, STEPS, 16), 1, 1)
    zero = zpp.Zero(mesh(), min_shard_size=0, strict=True, **options)
    assert_close(sharded_step(zero, loss, ws, x, microbatches=2), one_device_step(loss, ws, x))


def test_without_hpz_the_weight_is_gathered_again_and_not_kept():
    def loss(ws, x):
        return functools.reduce(lambda x, w: jnp.tanh(product(x, w)), ws, x).sum()

    zero, x = zpp.Zero(mesh_of()), normal((8, 512))
    few, many = (compile_step(zero, loss, normal([(512, 512)] * n), x) for n in (3, 7))
    assert hlo.temporary_bytes(many) - hlo.temporary_bytes(few) < 4 * 0.5 * 512 * 512 * 4
    assert cross_node_bits(many, normal([(512, 512)] * 7)) <= 3 * 32


@pytest.mark.parametrize("inside", [False, True])
def test_what_a_mask_leaves_out_gets_no_noise(inside):
    mask = normal((256, 256), 2) > 0
    masked = with_rule(lambda x, g, w: jnp.where(mask, x.T @ g, 0))
    loss, w, x = case(masked if inside else lambda x, w: product(x, w * mask), 256)
    _, got = sharded_step(zpp.Zero.plus_plus(mesh_of(), strict=True), loss, w, x)
    assert not got[~mask].any()
    assert 1e-3 < relative_error(got, one_device_step(loss, w, x)[1]) < 0.2


def test_a_look_up_and_a_convolution_with_rules():
    def own_rule(f):
        wrapped = jax.custom_vjp(f)
        wrapped.defvjp(lambda *args: jax.vjp(f, *args), lambda pull_back, g: pull_back(g))
        return wrapped

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))

    def loss(params, tokens):
        x = own_rule(lambda table, tokens: table[tokens])(params["table"], tokens)
        return jnp.mean(jnp.cos(1 + own_rule(convolve)(x, params["kernel"])))

    params = normal({"table": (256, 128), "kernel": (3, 128, 128)}, scale=0.1)
    tokens = np.random.default_rng(0).integers(256, size=(ROWS, STEPS))
    got = sharded_step(zpp.Zero(mesh_of(), strict=True), loss, params, tokens)
    assert_close(got, one_device_step(loss, params, tokens))
    assert bits_of(zpp.Zero.plus_plus(mesh_of(), strict=True), loss, params, tokens) < 13


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize(
    "f",
    [
        doubled_tangent,
        lambda x, w: x @ w.at[0].set(x.mean((0, 1))),
        lambda x, w: x @ lax.cond(x.sum() > 0, lambda: w * x.mean(), lambda: w * x.std()),
    ],
)
def test_the_batch_keeps_its_forward_derivative(f):
    loss, w, x = case(f)
    wrapped = zpp.Zero(mesh_of(), min_shard_size=0).wrap(loss)

    def derivative(f):
        return jax.jit(lambda w, x: jax.jvp(functools.partial(f, w), (x,), (x,)))(w, x)

    assert_close(derivative(wrapped), derivative(loss))


def clipped_in_a_jvp(x, w):
    f = jax.custom_jvp(lambda w: w)
    clip = lambda _, g: jnp.clip(g, -1e-3, 1e-3)  # noqa: E731
    f.defjvps(lambda t, *_: jax.custom_derivatives.linear_call(lambda _, t: t, clip, (), t))
    return x @ f(w)


def behind_stop_gradient(x, w):
    normalized = jax.custom_vjp(lambda w: w)
    normalized.defvjp(lambda w: (w, None), lambda _, g: (g / jnp.linalg.norm(g),))
    return x @ w + product(x, lax.stop_gradient(normalized(w)))


def truncated_solve(x, w):
    return x @ jax.scipy.sparse.linalg.cg(lambda v: w @ (w.T @ v) + v / 10, w, maxiter=3)[0]


def stopped_in_a_while_loop(x, w):
    halved = lax.while_loop(lambda c: c.max() > 0.1, lambda c: c / 2, lax.stop_gradient(w))
    return product(x, w + halved)


@pytest.mark.filterwarnings("ignore::zeropp_jax.FallbackWarning")
@pytest.mark.parametrize(
    "f", [clipped_in_a_jvp, behind_stop_gradient, truncated_solve, stopped_in_a_while_loop]
)
def test_what_only_looks_linear_or_trained_is_exact(f):
    loss, w, x = case(f)
    got = sharded_step(zpp.Zero(mesh_of(), min_shard_size=0), loss, w, x)
    assert_close(got, one_device_step(loss, w, x))


def test_a_function_whose_rule_raises_can_still_be_evaluated():
    def refuse(*_):
        raise NotImplementedError("for inference only")

    loss, w, x = case(with_rule(refuse))
    zero = zpp.Zero(mesh_of())
    assert_close(jax.jit(zero.wrap(loss))(w, x), jax.jit(loss)(w, x))
    with pytest.raises(NotImplementedError, match="for inference only"):
        jax.eval_shape(zero.value_and_grad(loss), w, x)


@pytest.mark.parametrize(("microbatches", "key"), [(1, STATE), (4, STATE), (4, "fp8")])
@pytest.mark.parametrize("op", [fp8_ops.Fp8DirectDotGeneralOp, fp8_ops.Fp8DotGeneralOp])
def test_fp8s_scales_and_histories_update_as_on_one_device(op, microbatches, key):
    model, x = nn.Dense(32, dot_general_cls=op), normal((32, 32), 1, 1)

    def loss(variables, x):
        return jnp.mean(
            jnp.cos(1 + model.apply({"params": variables["params"], STATE: variables[key]}, x))
        )

    def after_three_steps(step, variables):
        for factor in 1, 3, 2:
            variables = variables | {key: step(variables, factor * x)[1][key]}
        return step(variables, x)

    zero, start = (
        zpp.Zero(mesh_of(), min_shard_size=0, strict=True),
        model.init(jax.random.key(0), x),
    )
    start = {"params": start["params"], key: start[STATE]}
    got = after_three_steps(jitted(zero, loss, microbatches=microbatches), zero.shard_params(start))
    assert_close(got, after_three_steps(jax.jit(jax.value_and_grad(loss)), start))


def test_an_fp8_layer_that_is_used_twice_with_flaxs_dtype_for_that():
    model, x = nn.Dense(32, dot_general_cls=fp8_ops.Fp8DirectDotGeneralOp), normal((32, 32), 1, 1)

    def loss(variables, x):
        convert = functools.partial(lax.convert_element_type, new_dtype=fp8_ops.fp32_max_grad)
        variables = variables | {STATE: jax.tree.map(convert, variables[STATE])}
        return jnp.mean(jnp.cos(model.apply(variables, jnp.tanh(model.apply(variables, x)))))

    variables = model.init(jax.random.key(0), x)
    got = sharded_step(zpp.Zero(mesh_of(), min_shard_size=0), loss, variables, x)
    assert_close(got, one_device_step(loss, variables, x))


def test_fp8s_state_is_neither_cast_nor_unscaled():
    technique = techniques.CUSTOM_RULES["Flax's fp8 products"]
    variables, x = technique.init(jax.random.key(0), 16), normal((8, STEPS, 16), 1, 1)
    layer = variables[STATE]["Dense_0"]["Fp8DirectDotGeneralOp_0"]
    layer["input_amax_history"] = layer["input_amax_history"].at[1].set(7.001)
    f = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16).value_and_grad(technique.loss)
    grads = jax.jit(functools.partial(f, loss_scale=16.0))(variables, x)[1]
    new = grads[STATE]["Dense_0"]["Fp8DirectDotGeneralOp_0"]
    assert new["input_scale"] == pytest.approx(7.001 / 448, rel=1e-6)
