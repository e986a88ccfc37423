"""What runs on one device runs under a plan, and rounding and overflow lose nothing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import zeropp_jax as zpp
from helpers import assert_close, jitted, mesh_of, normal, one_device_step, own_mesh, sharded_step

slow = pytest.mark.slow
X = normal((8, 16), seed=1, scale=1)
FREQUENCIES = (1e4 ** -np.linspace(0, 1, 16)).astype(np.float32)
POSITIONS = np.arange(4000, 4008, dtype=np.float32)[:, None]


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=slow), pytest.param(12, marks=slow)])
def test_wrap_takes_any_number_of_rows(rows):
    def f(p, tokens):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), p["table"][tokens], p["layers"])[0]
        return x @ p["table"].T

    params = normal({"table": (48, 16), "layers": (2, 16, 16)})
    zero, tokens = zpp.Zero(mesh_of(), min_shard_size=0, strict=True), np.arange(5 * rows) % 48
    got = jax.jit(zero.wrap(f))(zero.shard_params(params), zero.shard_batch(tokens.reshape(-1, 5)))
    assert_close(got, f(params, tokens.reshape(-1, 5)))


def test_a_gradient_of_rows_that_the_devices_cannot_share_is_exact_and_names_them():
    zero, w, x = zpp.Zero(mesh_of(), min_shard_size=0), normal((16, 16)), X[:3]
    loss = lambda w, x: jnp.tanh(x @ w).mean()  # noqa: E731
    with pytest.warns(zpp.FallbackWarning, match="3 rows, which 8 devices cannot share"):
        got = jax.jit(jax.value_and_grad(zero.wrap(loss)))(w, x)
    assert_close(got, one_device_step(loss, w, x))


@pytest.mark.parametrize("start", [9, -20])
def test_a_slice_that_starts_out_of_range_is_moved_back(start):
    def loss(w, x, table, i):
        take = lambda table: lax.dynamic_slice_in_dim(table, i, len(x))  # noqa: E731
        y = x @ w * jax.jit(take)(table) + x * take(w[:12])
        return jnp.sum(lax.dynamic_update_slice_in_dim(table, y, i, 0) * table)

    zero, w, table = zpp.Zero(mesh_of("2x2")), normal((16, 16)), normal((12, 16), seed=2)
    got = sharded_step(zero, loss, w, X, table, start)
    assert_close(got, one_device_step(loss, w, X, table, start))


def stack_of_layers():
    keys = jax.random.split(jax.random.key(0), 2)
    return nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(keys)


def test_a_state_that_the_loss_merges_may_go_through_nnx_transforms():
    graph, state = nnx.split(stack_of_layers())
    layer = nnx.remat(lambda x, linear: jnp.tanh(linear(x)))
    run = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)

    def loss(state, x):
        return jnp.mean(run(x, nnx.merge(graph, state)) ** 2)

    zero = zpp.Zero(mesh_of("2x2"), min_shard_size=0, strict=True)
    assert_close(jitted(zero, loss)(zero.shard_params(state), X), one_device_step(loss, state, X))


def normalizer():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


def statistics(model):
    return jax.device_get(nnx.to_pure_dict(nnx.state(model, (nnx.BatchStat, nnx.RngCount))))


def test_what_the_loss_sets_in_a_merged_state_is_kept():
    graph, params, rest = nnx.split(normalizer(), nnx.Param, ...)
    f = lambda params, x, rest: nnx.merge(graph, params, rest)(x).sum()  # noqa: E731
    zpp.Zero(mesh_of("2x2")).wrap(f)(params, X, rest)
    plain = normalizer()
    plain(X)
    assert_close(statistics(nnx.merge(graph, params, rest)), statistics(plain))


@pytest.mark.parametrize(
    ("mesh", "way"),
    [
        (mesh_of("2x2"), "value_and_grad"),
        (mesh_of("1x1"), "microbatches"),
        pytest.param(mesh_of("2x2"), "wrap", marks=slow),
        pytest.param(own_mesh(True, node=2, local=2), "microbatches", marks=slow),
    ],
)
def test_a_step_with_a_non_finite_loss_leaves_the_statistics(mesh, way):
    zero, loss = zpp.Zero(mesh, min_shard_size=16), lambda model, x: jnp.mean(model(x) ** 2)
    step = zero.value_and_grad(loss, microbatches=2 if way == "microbatches" else 1)
    step = nnx.jit(nnx.value_and_grad(zero.wrap(loss)) if way == "wrap" else step)
    model, broken = zero.init(normalizer), X.copy()
    broken[0, 0] = np.inf
    step(model, zero.shard_batch(X))
    _, norm, dropout = ({}, *statistics(model)["layers"].values())
    assert not np.isfinite(step(model, zero.shard_batch(broken))[0])
    after = statistics(model)["layers"]
    assert_close(after[1], norm, 0)
    assert np.all(norm["mean"] != 0)
    assert after[2]["rngs"]["count"] > dropout["rngs"]["count"]


def test_without_a_loss_statistics_stay_finite_and_a_metric_shows_the_fault():
    def f(model, x, metric):
        metric.update(values=(y := model(x)))
        return y

    model, metric = normalizer(), nnx.metrics.Average()
    zpp.Zero(mesh_of("1x1")).wrap(f)(model, X * np.inf, metric)
    assert_close(statistics(model)["layers"][1], statistics(normalizer())["layers"][1], 0)
    assert np.isnan(metric.compute())


def rotate(frequencies, positions):
    return jnp.cos(positions * frequencies.astype(jnp.float32))


USES = {
    "cast": lambda f, x: rotate(f[0], x),
    "promoted": lambda f, x: jnp.cos(x * f[1, None]),
    "in a product": lambda f, x: jnp.cos(x @ jnp.concatenate([f[:1], f[1:]], axis=1))[:, :16],
    "in layers": lambda f, x: lax.map(jax.checkpoint(jax.jit(lambda f: rotate(f, x))), f)[0],
    "looked up": lambda f, x: jax.jit(rotate)(f[(x[:, 0] > 0).astype(int)], x),
}


@pytest.mark.parametrize(
    ("use", "mesh", "options"),
    [
        ("cast", mesh_of("1x1"), {}),
        ("promoted", mesh_of("2x2"), dict(min_shard_size=0)),
        ("in a product", mesh_of("2x2"), {}),
        ("in layers", mesh_of("2x2"), dict(overlap=True)),
        pytest.param("in layers", mesh_of("1x1"), {}, marks=slow),
        pytest.param("looked up", mesh_of("2x2"), {}, marks=slow),
        pytest.param("in layers", own_mesh(True, node=2, local=2), {}, marks=slow),
    ],
)
@pytest.mark.parametrize("copied", [False, pytest.param(True, marks=slow)])
def test_a_frozen_leaf_that_is_cast_to_float32_is_not_rounded(use, mesh, options, copied):
    def loss(p, x):
        cosines = USES[use](p["frequencies"], x)
        return jnp.sum(cosines.astype(p["frequencies"].dtype) @ p["w"]), cosines

    zero = zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16, **options)
    params = zero.shard_params({"w": normal((16, 16)), "frequencies": np.stack([FREQUENCIES] * 2)})
    mask = {"w": True, "frequencies": False}
    copy = zero.init_weight_copy(params, trainable=mask) if copied else None
    step = jitted(zero, loss, has_aux=True, trainable=mask, microbatches=1 + copied)
    (value, cosines), _ = step(params, zero.shard_batch(POSITIONS), weight_copy=copy)
    found = np.sort(np.reshape(np.asarray(cosines), (8, 16)), axis=0)
    np.testing.assert_allclose(found, np.sort(np.cos(POSITIONS * FREQUENCIES), axis=0), atol=1e-3)
    assert value.dtype == jnp.bfloat16
    if copied and options.get("min_shard_size") != 0:
        report = zero.report(loss, params, POSITIONS, trainable=mask, weight_copy=copy)
        assert re.match(r"frozen, with a \w+ copy", report.leaves[0].note)


def test_a_trained_leaf_is_rounded_as_its_frozen_equal_is():
    def f(p, x):
        return {name: (x @ w["matrix"].astype(jnp.float32)) * w["scale"] for name, w in p.items()}

    zero = zpp.Zero.plus_plus(mesh_of("2x2"), compute_dtype=jnp.bfloat16, min_shard_size=64)
    model = normal({"matrix": (16, 16), "scale": (16,)})
    params, mask = {"policy": model, "reference": model}, {"policy": True, "reference": False}
    got = jax.jit(zero.wrap(f, mask))(params, X)
    np.testing.assert_array_equal(got["policy"], got["reference"])
    statuses = {x.path: x.status for x in zero.report(f, params, X, trainable=mask).leaves}
    assert statuses["reference/matrix"] == "compressed"
