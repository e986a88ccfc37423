"""Where one device's gradient is exactly zero, a quantized one is too."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import zeropp_jax as zpp
from helpers import (
    FLAG_BITS,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
    sharded_step,
    traffic,
)
from lib import hlo
from zeropp_jax._sharding.mesh_info import MeshInfo

slow = pytest.mark.slow
ROWS, HEIGHT, WIDTH, LAYERS = 24, 40, 20, 3
AXES = "node", "local"
HADAMARD8, HADAMARD4 = zpp.Codec(8, 128, hadamard=True), zpp.Codec(4, 128, hadamard=True)
_rng = np.random.default_rng(0)
MASK, OTHER_MASK = _rng.random((2, HEIGHT, WIDTH)) < 0.5
LAYER_MASKS = _rng.random((LAYERS, HEIGHT, HEIGHT)) < 0.5
# Most tokens occur on one device only, and no odd one on any.
BATCH = {"x": normal((ROWS, HEIGHT), 1, 1), "ids": 2 * _rng.integers(HEIGHT // 2, size=ROWS)}


def experts(w, x, ids):
    """The last is unused, and each of the others has rows and columns that it never uses."""
    routes = jax.nn.one_hot(ids % 3, 4)[..., None]
    rows, columns = (np.arange(n) % 4 != np.arange(4)[:, None] for n in w.shape[1:])
    return jnp.einsum("bed,edf->bef", routes * x[:, None] * rows, w) * columns


def scanned(ws, x, _):
    layer = jax.checkpoint(lambda x, pair: (jnp.tanh(x @ (pair[0] * pair[1])), None))
    return lax.scan(layer, x, (ws, LAYER_MASKS))[0]


def looped(ws, x, _):
    return jnp.tanh(x @ jnp.triu(ws[0])) @ ws[2, :, :7]


def recurrent(w, x, _):
    return lax.scan(lambda x, _: (jnp.tanh(x @ (w * LAYER_MASKS[0])), None), x, length=2)[0]


def branch(w, x, _):
    return lax.cond(x.max() > 0, lambda: x @ (w * MASK), lambda: x @ (w * OTHER_MASK))


def causal(w, x, _):
    mask = np.arange(9).reshape(3, 3, 1, 1) < 4
    numbers = "NHWC", "HWIO", "NHWC"
    images = x.reshape(-1, 2, 4, 5)
    return lax.conv_general_dilated(images, w * mask, (1, 1), "SAME", dimension_numbers=numbers)


def signed(w, x, _):
    """A backward pass from ones would find no gradient anywhere."""
    return x @ (w * MASK - (w * MASK).mean(0))


TABLE, STACK = (HEIGHT, WIDTH), (LAYERS, HEIGHT, HEIGHT)
# Each has a shape, and a function of the weight, some numbers and some tokens.
USES = {
    "look-up": (TABLE, lambda w, x, ids: w[ids]),
    "one-hot": (TABLE, lambda w, x, ids: jax.nn.one_hot(ids, HEIGHT) @ w),
    "padded vocabulary": (TABLE, lambda w, x, ids: (x @ w)[:, :13]),
    "positions": (TABLE, lambda w, x, ids: x[:, :11, None] + w[:11]),
    "experts": ((4, HEIGHT, WIDTH), experts),
    "pruned": (TABLE, lambda w, x, ids: x @ (w * MASK)),
    "scanned": (STACK, scanned),
    "tied": (TABLE, lambda w, x, ids: w[ids] + x @ (w * MASK)),
    "where": (TABLE, lambda w, x, ids: x[:, :WIDTH] @ jnp.where(MASK, w, 0).T),
    "einsum": (TABLE, lambda w, x, ids: jnp.einsum("bd,df,df->bf", x, w, MASK.astype("f"))),
    "looped": (STACK, looped),
    "recurrent": ((HEIGHT, HEIGHT), recurrent),
    "branch": (TABLE, branch),
    "causal": ((3, 3, 5, 8), causal),
    "signed": (TABLE, signed),
    "two masks": (TABLE, lambda w, x, ids: x @ (w * MASK) + x**2 @ (w * OTHER_MASK)),
    "blocks": (TABLE, lambda w, x, ids: x[:, :20] @ w[:20, :10] + x[:, 20:] @ w[20:, 10:]),
    "flat slice": (TABLE, lambda w, x, ids: x @ w.ravel()[3:403].reshape(HEIGHT, -1)),
    "flat table": ((HEIGHT * WIDTH,), lambda w, x, ids: w.reshape(TABLE)[ids]),
    "flat experts": (
        (HEIGHT, 4 * WIDTH),
        lambda w, *batch: experts(w.reshape(HEIGHT, 4, -1).swapaxes(0, 1), *batch),
    ),
    "pairs": (TABLE, lambda w, x, ids: w[ids, ids % 7]),
    "masked bias": (TABLE, lambda w, x, ids: jnp.where(MASK, x[..., None] + w, 0)),
    "narrow tables": ((20, HEIGHT, 4), lambda w, x, ids: w[ids % 19, ids]),
}
COMMON = ["one-hot", "experts", "pruned", "scanned", "masked bias"]


def model(names):
    def loss(params, batch):
        results = (USES[name][1](params[name], batch["x"], batch["ids"]) for name in names)
        return sum(jnp.sin(y + 1).mean() for y in results)

    return loss, normal({name: USES[name][0] for name in names}, scale=0.1)


def plan(mesh="2x4", **options):
    mesh = mesh_of(mesh) if isinstance(mesh, str) else own_mesh(**mesh)
    defaults = dict(quantized_gradients=True, min_shard_size=0, strict=True)
    return zpp.Zero(mesh, **defaults | options)


def assert_same_zeros(got, want, most=0.25):
    """The other elements are quantized, and so hardly ever zero, but close."""
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (b == 0).any(), path
        assert not a[b == 0].any(), path
        assert 1e-4 < relative_error(a, b) < most, path


def check(zero, names, most=0.25, **options):
    loss, params = model(names)
    got = sharded_step(zero, loss, params, BATCH, **options)[1]
    assert_same_zeros(got, one_device_step(loss, params, BATCH)[1], most)


def test_rows_columns_and_masks():
    check(plan(), [*COMMON, "look-up", "padded vocabulary", "positions", "tied"])


@slow
@pytest.mark.parametrize("overlap", [False, True])
def test_other_uses(overlap):
    check(plan("2x2", overlap=overlap), list(USES)[7:])


@pytest.mark.parametrize(
    ("options", "microbatches"),
    [
        (dict(mesh="3x2", overlap=True), 1),  # Copies of shards, and nodes that own layers.
        (dict(mesh="2x2", secondary_partition=True), 2),
        pytest.param(dict(overlap=True, secondary_partition=True), 1, marks=slow),
        pytest.param(dict(mesh="2x2", stage=1), 3, marks=slow),
        pytest.param(dict(mesh="2x3", stage=2, overlap=True), 1, marks=slow),
        pytest.param(dict(mesh="2x2", replica_axis="node", overlap=True), 2, marks=slow),
        pytest.param(dict(mesh=dict(node=2, local=2, model=2)), 1, marks=slow),
        pytest.param(dict(mesh="1x4"), 1, marks=slow),
        pytest.param(dict(mesh="4x1", overlap=True), 1, marks=slow),
    ],
    ids=str,
)
def test_plans(options, microbatches):
    check(plan(**options), COMMON, microbatches=microbatches)


@pytest.mark.parametrize(
    "options", [dict(mesh="3x2", overlap=True), pytest.param(dict(mesh="2x2"), marks=slow)], ids=str
)
def test_codes_without_a_zero_level(options):
    codecs = zpp.RECIPES["g2w1"]["quantized_gradients"]
    check(plan(quantized_gradients=codecs, **options), COMMON, most=0.6)


@slow
@pytest.mark.parametrize("codecs", ["paper", (HADAMARD8, None), (None, HADAMARD4)], ids=str)
def test_codecs(codecs):
    check(plan("2x2", quantized_gradients=codecs), COMMON[:3], most=0.4)


@slow
def test_inside_a_tpu_slice(monkeypatch):
    monkeypatch.setattr(MeshInfo, "is_torus", property(lambda mesh_info: mesh_info.local_size > 1))
    jax.clear_caches()
    check(plan("2x2"), COMMON[:3])
    jax.clear_caches()


@slow
def test_a_weight_that_the_user_splits_too():
    loss, params = model(COMMON[:3])
    zero = plan(dict(node=2, local=2, model=2), overlap=True)
    columns = (jax.P(*[None] * (x.ndim - 1), "model") for x in params.values())
    split = [jax.NamedSharding(zero.mesh, spec) for spec in columns]
    got = sharded_step(
        zero, loss, jax.device_put(params, dict(zip(params, split, strict=True))), BATCH
    )
    assert_same_zeros(got[1], one_device_step(loss, params, BATCH)[1])


def test_masks_that_are_arguments_or_frozen_leaves():
    def loss(params, x, mask):
        a, b, c = params["w"]
        y = x @ (a * mask) + x @ (b * params["numbers"]) + x @ jnp.where(params["truths"], c, 0)
        return jnp.sin(y + 1).mean()

    masks = {"numbers": OTHER_MASK.astype("f"), "truths": ~MASK}
    ws, zero = normal([TABLE] * 3, scale=0.1), plan("2x2", quantized_weights=True)
    trainable = {"w": True, "numbers": False, "truths": False}
    _, got = sharded_step(zero, loss, masks | {"w": ws}, BATCH["x"], MASK, trainable=trainable)
    _, want = one_device_step(lambda ws: loss(masks | {"w": ws}, BATCH["x"], MASK), ws)
    assert_same_zeros(got["w"], want)


@slow
def test_a_mask_that_looks_like_part_of_the_batch():
    def loss(w, x, mask):
        return jnp.sin(x[:, :ROWS] @ (w * mask)).mean()

    arguments = normal((ROWS, WIDTH), scale=0.1), BATCH["x"], MASK[:ROWS]
    _, got = sharded_step(plan("2x2"), loss, *arguments)
    assert_same_zeros(got, one_device_step(loss, *arguments)[1])


@slow
def test_each_micro_batch_may_have_its_own_mask():
    """As in DropConnect. A quarter of the weights is left out of both."""

    def loss(w, x, key):
        return jnp.sin(x @ (w * jax.random.bernoulli(key, shape=TABLE))).mean()

    arguments = normal(TABLE, scale=0.1), BATCH["x"], jax.random.key(0)
    plans = (plan("2x2", secondary_partition=True, quantized_gradients=x) for x in (True, False))
    got, want = (sharded_step(zero, loss, *arguments, microbatches=2)[1] for zero in plans)
    assert np.mean(want == 0) == pytest.approx(0.25, abs=0.06)
    assert_same_zeros(got, want)


@slow
def test_a_mask_inside_the_users_shard_map():
    zero, w, rows = plan("2x2"), normal(TABLE, scale=0.1), jax.P(AXES)

    def layer(w, x):
        return x @ (w * MASK)

    own = jax.shard_map(
        layer, mesh=zero.mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False
    )
    _, got = sharded_step(zero, lambda w, x: jnp.sin(own(w, x)).mean(), w, BATCH["x"])
    assert_same_zeros(
        got, one_device_step(lambda w, x: jnp.sin(layer(w, x)).mean(), w, BATCH["x"])[1]
    )


def test_a_penalty_and_a_nan_come_through():
    def loss(params, x):
        y = x[:, :30] @ params["sliced"][:30] + x @ (params["pruned"] * MASK)
        return jnp.sin(y).mean() + sum(jnp.square(w).sum() for w in params.values())

    params, zero = normal({"sliced": TABLE, "pruned": TABLE}), plan("2x2")
    step = jax.jit(zero.value_and_grad(loss))
    _, got = jax.device_get(step(params, BATCH["x"]))
    np.testing.assert_array_equal(got["sliced"][30:], 2 * params["sliced"][30:])
    np.testing.assert_array_equal(got["pruned"][~MASK], 2 * params["pruned"][~MASK])

    x = BATCH["x"].copy()
    x[5, 3] = np.inf
    (_, got), (_, want) = jax.device_get(step(params, x)), one_device_step(loss, params, x)
    for name in params:
        assert np.isnan(want[name]).any()
        assert not np.isfinite(got[name][np.isnan(want[name])]).any()


@slow
def test_adam_leaves_unreached_weights_as_they_were():
    loss, start = model(COMMON[:3])
    zero = zpp.Zero.plus_plus(mesh_of("2x2"), min_shard_size=0, compute_dtype=jnp.bfloat16)
    tx, params = zero.shard_optimizer(optax.adam(1e-2)), zero.shard_params(start)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(zero.value_and_grad(loss)(params, BATCH)[1], state)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(3):
        params, state = jax.block_until_ready(step(params, state))
    for name, gradient in one_device_step(loss, start, BATCH)[1].items():
        moved = np.asarray(params[name]) != start[name]
        assert not moved[gradient == 0].any()
        assert moved[gradient != 0].mean() > 0.95


@pytest.mark.parametrize("shape", [(24, 50), (8, 10, 12), (200,)], ids=str)
def test_the_collectives(shape):
    live = np.arange(shape[0]) % 3 > 0
    if len(shape) > 1:
        live = np.multiply.outer(live, np.ones(shape[1:], bool)) & (np.arange(shape[-1]) != 7)
        live[1, 2] &= len(shape) == 2
    terms = normal((4, *shape)) * live
    terms[1:, 1] = 0  # One device's term is enough.
    link = zpp.collectives.reduce_gradients(min_size=1e0)

    @jax.jit
    @jax.shard_map(
        mesh=mesh_of("2x2"), in_specs=jax.P(AXES), out_specs=[jax.P(AXES), jax.P(AXES), jax.P()]
    )
    def sums(term):
        shard = zpp.collectives.reduce_scatter(term[0])
        _, transposed = jax.vjp(zpp.collectives.all_gather, jnp.ones_like(shard))
        return [shard, *transposed(term[0]), 4 * link.update(term[0], link.init(term[0]))[0]]

    assert_same_zeros(jax.device_get(sums(terms)), [terms.sum(0)] * 3)


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=slow)])
def test_a_mask_adds_no_traffic_and_flags_no_collective(overlap):
    w, x = jax.ShapeDtypeStruct((256, 256), jnp.float32), normal((8, 256))
    zero = zpp.Zero.plus_plus(mesh_of(), overlap=overlap)
    found = traffic(zero, lambda w, x: jnp.sin(x @ jnp.tril(w)).sum(), w, x)
    assert hlo.bits_per_parameter(found, w.size, 2) == pytest.approx(12.375 + FLAG_BITS, abs=0.01)
    assert sum("gradients" in c.name for c in found) == 2


def test_flags_take_at_most_a_bit_however_many_devices_hold_a_shard():
    zero = zpp.Zero.plus_plus(mesh_of("8x1"), replica_axis="node")
    w, x = jax.ShapeDtypeStruct((8192, 4), jnp.float32), normal((8, 8192))
    report = zero.report(lambda w, x: jnp.sin(x @ w).sum(), w, x)
    assert report.cross_node_bits_per_parameter == pytest.approx(12.375 + 1, abs=0.01)
