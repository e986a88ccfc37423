"""Each way of using a weight gives the right gradient, and falls back only where it should."""

import functools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import zeropp_jax as zpp
from helpers import (
    FLAG_BITS,
    assert_close,
    compile_step,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    sharded_step,
    traffic,
)
from lib import hlo

ROWS, STEPS, WIDTH = 24, 48, 16  # Every mesh here divides the steps too, to tempt a wrong guess.
SQUARE, STACK = (WIDTH, WIDTH), (3, WIDTH, WIDTH)
policies = jax.checkpoint_policies


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(x, ws, f=layer, **options):
    return lax.scan(lambda x, w: (f(x, w), None), x, ws, **options)[0]


def recurrent(x, w):
    _, states = lax.scan(
        lambda h, u: (layer(h + u, w),) * 2, jnp.zeros((ROWS, WIDTH)), x.swapaxes(0, 1)
    )
    return states.swapaxes(0, 1)


def convolve(x, w, **options):
    return lax.conv_general_dilated(
        x, w, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


def tokens_of(x):
    return (jnp.abs(x[..., 0]) * 40).astype(int) % 20


@jax.custom_vjp
def opaque_matmul(x, w):
    return x @ w


opaque_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: jax.vjp(jnp.matmul, *saved)[1](g)
)


def ragged(x, w):
    """Groups that end inside a device's rows, an empty one, and rows that are in none."""
    sizes = jnp.array([500, 0, 600]) + (x[0, 0, 0] > 1e9)
    return lax.ragged_dot(x.reshape(-1, WIDTH), w, sizes)


def branches(x, w):
    options = [lambda: x, lambda: layer(x, w[0]), lambda: layer(x, w[2].T)]
    return lax.switch(1 + (x.sum() > -1e9), options)


def carried(x, w):
    step = jax.checkpoint(lambda _, c: (layer(c[0], c[1]), c[1]))
    x, w = lax.fori_loop(0, 2, step, (x, w))
    return layer(x, w)


def handed_back(x, w):
    x, w = lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), w)), x, w)
    return scanned(x, w)


def constrained(x, w):
    meshed = not jax.sharding.get_abstract_mesh().empty
    return layer(x, lax.with_sharding_constraint(w, jax.P("local")) if meshed else w)


def own_shard_map(x, w):
    rows = jax.P(("node", "local"))
    return jax.shard_map(layer, mesh=mesh_of(), in_specs=(rows, jax.P()), out_specs=rows)(x, w)


# A weight's shape, and a function of an activation `(ROWS, STEPS, WIDTH)` and the weight.
SUPPORTED = {
    "weight on the left": (SQUARE, lambda x, w: jnp.einsum("oi,bti->obt", w, x)),
    "flattened batch": (SQUARE, lambda x, w: layer(x.reshape(-1, WIDTH), w)),
    "time-major": (SQUARE, lambda x, w: layer(x.swapaxes(0, 1), w)),
    "vmap": (SQUARE, lambda x, w: jax.vmap(layer, (0, None))(x, w)),
    "two contracted dimensions": ((STEPS, WIDTH, 5), lambda x, w: jnp.einsum("bti,tio->bo", x, w)),
    "shared dimension": ((STEPS, WIDTH, 5), lambda x, w: jnp.einsum("bti,tio->bto", x, w)),
    "convolution": ((3, WIDTH, 8), convolve),
    "grouped convolution": ((3, 4, 8), lambda x, w: convolve(x, w, feature_group_count=4)),
    "embedding": ((20, WIDTH), lambda x, w: jnp.take(w, tokens_of(x), axis=0) * x),
    "positions by look-up": ((64, WIDTH), lambda x, w: x + w[jnp.arange(STEPS)]),
    "positions by slice": ((64, WIDTH), lambda x, w: x + w[:STEPS]),
    "an entry for each row": ((ROWS, 1, WIDTH), lambda x, w: x * w),
    "class token": (
        (1, 1, WIDTH),
        lambda x, w: jnp.hstack([jnp.broadcast_to(w, (ROWS, 1, WIDTH)), x]),
    ),
    "scaled and reshaped": ((4, 4, WIDTH), lambda x, w: layer(x, 0.5 * w.reshape(SQUARE)[::-1].T)),
    "normalized": (SQUARE, lambda x, w: layer(x, w * lax.rsqrt((w * w).sum(0)))),
    "penalized": (SQUARE, lambda x, w: layer(x, w) + 0.01 * jnp.sum(w**2)),
    "partly stopped": (SQUARE, lambda x, w: layer(layer(x, w), lax.stop_gradient(w))),
    "jit": (SQUARE, jax.jit(lambda x, w: layer(x, jax.jit(jnp.transpose)(w)))),
    "remat": (SQUARE, jax.checkpoint(layer)),
    "remat that saves matmuls": (SQUARE, jax.checkpoint(layer, policy=policies.dots_saveable)),
    "remat around a scan": (STACK, jax.checkpoint(scanned)),
    "reversed, unrolled scan": (STACK, lambda x, w: scanned(x, w, reverse=True, unroll=2)),
    "scan over a cast": (STACK, lambda x, w: scanned(x, (2 * w).astype(jnp.float32))),
    "scan over a later dimension": ((WIDTH, 3, WIDTH), lambda x, w: scanned(x, w.swapaxes(0, 1))),
    "scan over the split dimension": ((24, 1, 1), lambda x, w: scanned(x, w, lambda x, w: x + w)),
    "nested scans": ((2, *STACK), lambda x, w: scanned(x, w, scanned)),
    "layer used twice": (STACK, lambda x, w: scanned(x, w, lambda x, w: layer(layer(x, w), w.T))),
    "stack scanned twice": (STACK, lambda x, w: scanned(scanned(x, w), w)),
    "stack also used whole": (STACK, lambda x, w: layer(scanned(x, w), w.sum(0))),
    "indexed layers": (STACK, lambda x, w: layer(layer(x, w[0]), w[-1])),
    "iterated layers": (STACK, lambda x, w: sum(layer(x, v) for v in w)),
    "fori_loop": (STACK, lambda x, w: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x)),
    "recurrence": (SQUARE, recurrent),
    "stacked recurrences": (STACK, lambda x, w: scanned(x, w, recurrent)),
    "split projections": ((WIDTH, 32), lambda x, w: math.prod(x @ v for v in jnp.split(w, 2, 1))),
    "joined projections": (STACK, lambda x, w: layer(x, jnp.concatenate([w[0], w[2]], 1))),
    "stacked experts": (
        STACK,
        lambda x, w: jnp.einsum("bti,eio->ebto", x, jnp.stack([w[1], w[0]])),
    ),
    "flipped kernel": ((3, WIDTH, 8), lambda x, w: convolve(x, jnp.flip(w, 0))),
    "sharding constraint": (SQUARE, constrained),
    "product of weights": (STACK, lambda x, w: layer(x, w[0] + w[1][:, :2] @ w[2][:2])),
    "tiled token": ((1, 1, WIDTH), lambda x, w: jnp.hstack([jnp.tile(w, (ROWS, 1, 1)), x])),
    "heads repeated as often as there are rows": (
        (WIDTH, 2),
        lambda x, w: layer(x, jnp.repeat(w, ROWS, 1)),
    ),
    "relative positions": (
        (5, 1),
        lambda x, w: (x @ x.mT) + w[np.subtract.outer(*[np.arange(STEPS)] * 2) % 5, 0],
    ),
    "scan over an expression": (
        (3, 4, 4, WIDTH),
        lambda x, w: scanned(
            x, w.reshape(STACK) @ w.reshape(STACK).mT * np.c_[1, 2, 3].T[..., None]
        ),
    ),
    "scans over ranges": (STACK, lambda x, w: scanned(scanned(x, w[:1]), w[::-1][:2])),
    "indexed twice": ((2, *STACK), lambda x, w: layer(layer(x, w[1][2]), w[0][1])),
    "weight in a carry": (SQUARE, carried),
    "stack handed back": (STACK, handed_back),
    "cond": (SQUARE, lambda x, w: lax.cond(x.sum() > -1e9, layer, lambda x, w: x, x, w)),
    "switch": (STACK, branches),
    "ragged_dot": (STACK, ragged),
    "custom_vjp": (SQUARE, opaque_matmul),
    "custom_jvp": (SQUARE, lambda x, w: layer(x, jax.nn.softplus(w))),
    "gradient penalty": (SQUARE, lambda x, w: jax.grad(lambda x: layer(x, w).sum())(x)),
}


def case(shape, f):
    def loss(params, x):
        return jnp.mean(jnp.cos(1 + f(x, params["w"])))

    return loss, normal({"w": shape}), normal((ROWS, STEPS, WIDTH), seed=1, scale=1)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("2x4", dict(stage=3)),
        pytest.param("3x2", dict(secondary_partition=True, overlap=True), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_use_is_exact_and_moves_no_activations(name, mesh, options):
    loss, params, x = case(*SUPPORTED[name])
    zero = zpp.Zero(mesh_of(mesh), min_shard_size=0, strict=True, **options)
    arguments = zero.shard_params(params), zero.shard_batch(x)
    with jax.set_mesh(zero.mesh):
        compiled = compile_step(zero, loss, *arguments)
    assert_close(compiled(*arguments), one_device_step(loss, params, x))
    assert not moved_activations(compiled)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    "name", ["scan over a later dimension", "nested scans", "layer used twice", "fori_loop"]
)
def test_stacks_below_stage_3(name, stage):
    loss, params, x = case(*SUPPORTED[name])
    zero = zpp.Zero(mesh_of("3x2"), stage=stage, min_shard_size=0, strict=True)
    assert_close(sharded_step(zero, loss, params, x), one_device_step(loss, params, x))


def pallas_matmul(x, w):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    def product(x, w):
        shape = jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype)
        return pl.pallas_call(kernel, shape, interpret=True)(x, w)

    matmul = jax.custom_vjp(product)
    matmul.defvjp(
        lambda x, w: (product(x, w), (x, w)),
        lambda saved, g: (product(g, saved[1].T), product(saved[0].T, g)),
    )
    return matmul(x, w)


def sorted_experts(x, w):
    choices = (x[:, 0] > 0).astype(int)
    order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=2)
    return lax.ragged_dot(x[order], jnp.stack([w, w.T]), sizes)[jnp.argsort(order)]


@pytest.mark.parametrize(("f", "explicit"), [(pallas_matmul, False), (sorted_experts, True)])
def test_anything_is_compressed_in_a_users_shard_map_without_check_vma(f, explicit):
    def step(x, w, mean=lambda x: x):
        y = jnp.tanh(f(x, w))
        return y, mean(jnp.mean(y**2))

    def loss(w, x, mapped=True):
        specs = dict(in_specs=(jax.P(axes), jax.P()), out_specs=(jax.P(axes), jax.P()))
        per_device = functools.partial(step, mean=lambda x: lax.pmean(x, axes))
        run = jax.shard_map(per_device, mesh=mesh, check_vma=False, **specs)
        x, sizes = lax.scan(run if mapped else step, x, 2 * w)
        return jnp.mean(jnp.cos(1 + x)) + sizes.sum()

    mesh, axes = own_mesh(explicit, node=2, local=4), ("node", "local")
    w, x = normal((2, 256, 256), scale=0.03), normal((ROWS, 256), seed=1, scale=1)
    got = sharded_step(zpp.Zero(mesh, strict=True), loss, w, x)
    assert_close(got, one_device_step(functools.partial(loss, mapped=False), w, x))
    zero = zpp.Zero.plus_plus(mesh, strict=True)
    bits = hlo.bits_per_parameter(traffic(zero, loss, w, zero.shard_batch(x)), w.size, 2)
    assert bits == pytest.approx(8.125 + 4.25 + FLAG_BITS, abs=0.05)


def test_a_while_loop_gathers_its_weights_once():
    def generate(w, x, iterations):
        return lax.fori_loop(0, iterations, lambda _, x: scanned(x, w), x)

    zero, w, x = (
        zpp.Zero(mesh_of(), min_shard_size=0, strict=True),
        normal(STACK),
        normal((ROWS, WIDTH)),
    )
    got = jax.jit(zero.wrap(generate))(zero.shard_params(w), zero.shard_batch(x), 3)
    assert_close(got, jax.jit(generate)(w, x, 3))


def test_a_while_loop_that_each_row_ends_by_itself_falls_back():
    def f(w, x):
        return jax.vmap(lambda x: lax.while_loop(lambda x: x @ x > 0.1, lambda x: x @ w / 4, x))(x)

    w, x = normal(SQUARE), normal((ROWS, WIDTH), seed=1, scale=1)
    with pytest.warns(zpp.FallbackWarning, match="in while"):
        got = jax.jit(zpp.Zero(mesh_of(), min_shard_size=0).wrap(f))(w, x)
    assert_close(got, jax.jit(f)(w, x))


def test_a_platforms_own_branch_is_never_lowered_for_another():
    def f(x, w):
        return lax.platform_dependent(x, w, cpu=layer, default=lambda x, w: foreign(x) @ w)

    def foreign(x):
        return jax.ffi.ffi_call("not_on_the_cpu", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    loss, params, x = case(SQUARE, f)
    with pytest.warns(zpp.FallbackWarning, match="in cond"):
        got = jax.jit(zpp.Zero(mesh_of(), min_shard_size=0).wrap(loss))(params, x)
    assert_close(got, jax.jit(loss)(params, x))


def moved_activations(compiled, local_size=4):
    found = hlo.collectives(compiled, local_size)
    return [c for c in found if not re.search("weights_|gradients_", c.name) and c.elements > 2]


def attention_in_a_shard_map(q, k, v):
    """With the heads first, so that the rows are not where they came in."""
    rows = ("node", "local")
    attend = jax.shard_map(
        lambda *x: jnp.moveaxis(jax.nn.dot_product_attention(*x), 1, 0),
        mesh=mesh_of(),
        in_specs=jax.P(rows),
        out_specs=jax.P(None, rows),
    )
    return attend(q, k, v)


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, attention_in_a_shard_map])
def test_attention_moves_no_activations(attend):
    def f(x, w):
        q, k, v = (layer(x, v).reshape(ROWS, ROWS, -1, 8) for v in w)
        y = attend(q, k, v)
        return layer(y.reshape(*y.shape[:2], -1, WIDTH), w[0])

    loss, params, x = case(STACK, f)
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    arguments = zero.shard_params(params), zero.shard_batch(x)
    compiled = compile_step(zero, loss, *arguments)
    assert not moved_activations(compiled)
    assert_close(compiled(*arguments), one_device_step(loss, params, x))


def test_a_time_major_batch_moves_no_activations():
    def loss(w, batch):
        h, _ = lax.scan(lambda h, u: (layer(h + u, w), None), jnp.zeros((ROWS, WIDTH)), batch["x"])
        return jnp.mean(layer(batch["x"], w)) + jnp.mean(h.sum(1) * batch["y"])

    w, batch = normal(SQUARE), normal({"x": (STEPS, ROWS, WIDTH), "y": (ROWS,)}, seed=1)
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True, batch_dim=1)
    arguments = zero.shard_params(w), zero.shard_batch(batch)
    assert arguments[1]["x"].addressable_shards[0].data.shape == (STEPS, ROWS // 8, WIDTH)
    compiled = compile_step(zero, loss, *arguments)
    assert not moved_activations(compiled)
    assert_close(compiled(*arguments), one_device_step(loss, w, batch))
    with pytest.raises(ValueError, match="different numbers of rows"):
        zero.shard_batch(batch | {"y": np.ones((ROWS, 8))})


@pytest.mark.parametrize("min_shard_size", [0, 2**14])
def test_stacked_norm_scales_and_biases_pass_strict(min_shard_size):
    def block(x, p):
        return jax.nn.standardize(x) * (1 + p["scale"]) + p["bias"]

    def loss(params, x):
        looped = functools.reduce(
            block, (jax.tree.map(lambda w, i=i: w[i], params) for i in (0, 1)), x
        )
        return jnp.mean(jnp.sin(scanned(x, params, block) + looped))

    params, x = normal({"scale": (40, 512), "bias": (40, 512)}), normal((ROWS, 512))
    zero = zpp.Zero(mesh_of(), min_shard_size=min_shard_size, strict=True)
    assert {leaf.status for leaf in zero.report(loss, params, x).leaves} == {"uncompressed"}
    assert_close(sharded_step(zero, loss, params, x), one_device_step(loss, params, x))


def test_a_leaf_that_is_used_in_an_island_and_in_a_custom_rule_gets_both_gradients():
    loss, params, x = case(
        STACK, lambda x, w: scanned(x, w, lambda x, w: opaque_matmul(layer(x, w), w))
    )
    got = sharded_step(zpp.Zero(mesh_of(), min_shard_size=0), loss, params, x)
    assert_close(got, one_device_step(loss, params, x))


@pytest.mark.parametrize("name", ["recurrence", "stack scanned twice", "layer used twice"])
def test_a_reused_weight_crosses_nodes_once_each_way(name):
    loss, params, x = case(*SUPPORTED[name])
    found = traffic(zpp.Zero(mesh_of(), min_shard_size=0), loss, params, x)
    assert sum(c.cross_node for c in found) == pytest.approx(params["w"].nbytes, abs=64)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(16, (3, 3), use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return nn.Dense(8)(x.mean((1, 2)))


def test_batch_norm_dropout_and_a_contrastive_loss_span_the_global_batch():
    model, x = ConvNet(), normal((ROWS, 6, 6, 3), scale=1)
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), x, False)

    def loss(params, x, stats, key):
        y, stats = model.apply(
            {"params": params, "batch_stats": stats}, x, True, rngs=key, mutable="batch_stats"
        )
        return jnp.mean(jax.nn.logsumexp(y @ y.T, axis=1)), stats

    args = variables["params"], x, variables["batch_stats"], jax.random.key(1)
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    got = sharded_step(zero, loss, *args, has_aux=True)
    assert_close(got, one_device_step(loss, *args, has_aux=True))


def test_an_activation_that_does_not_come_from_the_batch():
    loss, params, x = case(
        SQUARE, lambda x, w: x * layer(jax.random.normal(jax.random.key(0), x.shape), w)
    )
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    assert_close(sharded_step(zero, loss, params, x), one_device_step(loss, params, x))


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_wrap_passes_on_any_arguments_and_results_without_jit(mesh):
    def f(params, key, x, mode, *, scale):
        assert (mode, params["name"], params["none"]) == ("train", "dense", None)
        y = scale * layer(x, params["w"])[:, params["order"]]
        return {"y": y + jax.random.normal(key, y.shape), "w": params["w"].T, "mode": mode}

    params = normal({"w": SQUARE, "unused": (32, 8), "empty": (0, 4)})
    params |= {"name": "dense", "none": None, "order": np.arange(8, dtype=np.int32)}
    args = jax.random.PRNGKey(0), normal((ROWS, WIDTH)), "train"
    zero = zpp.Zero(mesh_of(mesh), min_shard_size=16, strict=True)
    got, want = zero.wrap(f)(zero.shard_params(params), *args, scale=2), f(params, *args, scale=2)
    assert got.pop("mode") == want.pop("mode")
    assert_close(got, want)


def test_wrap_differentiates_a_closed_over_batch_and_other_arguments():
    loss, params, x = case(*SUPPORTED["embedding"])
    zero = zpp.Zero(mesh_of(), min_shard_size=0, strict=True)
    got = jax.jit(jax.grad(lambda p, x: zero.wrap(lambda p: loss(p, x))(p), (0, 1)))(params, x)
    assert_close(got, jax.grad(loss, (0, 1))(params, x))


def test_unused_and_frozen_leaves_get_sharded_zero_gradients_and_send_none():
    def loss(params, x):
        return layer(x, lax.stop_gradient(params["frozen"])).sum()

    zero, x = zpp.Zero(mesh_of(), min_shard_size=0), normal((ROWS, WIDTH))
    params = zero.shard_params(normal({"frozen": SQUARE, "unused": SQUARE}))
    _, grads = jax.jit(zero.value_and_grad(loss))(params, x)
    for name, grad in grads.items():
        assert not np.any(grad)
        assert grad.sharding.is_equivalent_to(params[name].sharding, 2)
    assert not [c for c in traffic(zero, loss, params, x) if "gradients" in c.name]


def test_a_second_derivative_is_refused():
    loss, params, x = case(SQUARE, layer)
    gradient = jax.grad(zpp.Zero(mesh_of()).wrap(loss))
    for inner in (gradient, jax.jit(gradient)):
        with pytest.raises(ValueError, match="differentiated only once"):
            jax.eval_shape(jax.grad(lambda p, inner=inner: inner(p, x)["w"].sum()), params)


@pytest.mark.parametrize("mesh", ["2x4", "1x1"])
def test_a_mutation_that_would_be_lost_is_refused(mesh):
    def f(w, x, state):
        state["mean"] = x.mean()
        return layer(x, w).sum()

    with pytest.raises(ValueError, match=r"changed mean.* would be lost"):
        zpp.Zero(mesh_of(mesh)).wrap(f)(normal(SQUARE), normal((ROWS, WIDTH)), normal({"mean": ()}))
