"""Accumulated gradients are those of one batch, or of a plain loop, for one batch's traffic."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    EXACT_PLANS,
    assert_close,
    compile_step,
    deep,
    jitted,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
    sharded_step,
    traffic,
)
from lib import hlo

slow = pytest.mark.slow
PARAMS = normal({"table": (48, 16), "layers": (3, 16, 16), "bias": (16,)})


def masked_loss(p, batch):
    """A tied table, a scanned stack, a small leaf and a penalty. Without tokens it is NaN."""
    x = p["table"][batch["tokens"]] + p["bias"]
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["layers"])
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ p["table"].T, batch["tokens"])
    return jnp.sum(losses * batch["mask"]) / batch["mask"].sum() + 0.01 * jnp.sum(p["layers"] ** 2)


def masked_batch(devices):
    """Eight rows a device, of which the third and fourth are all padding."""
    rng = np.random.default_rng(0)
    mask = rng.random((devices, 8, 5)) < np.linspace(0.2, 1, 8)[:, None]
    mask[:, 2:4] = False
    return {"tokens": rng.integers(48, size=(8 * devices, 5)), "mask": mask.reshape(-1, 5)}


def tokens_in(batch):
    return batch["mask"].sum()


def parts(x, devices, count):
    """The rows of each micro-batch."""
    return [
        y.reshape(-1, *x.shape[1:])
        for y in np.split(x.reshape(devices, -1, *x.shape[1:]), count, 1)
    ]


@pytest.mark.parametrize(
    ("mesh", "devices", "options"),
    [
        *((mesh_of("2x2"), 4, plan) for plan in EXACT_PLANS.values()),
        (mesh_of("1x1"), 1, {}),
        (mesh_of("3x2"), 6, EXACT_PLANS["hpZ"]),  # Only the layers divide by the nodes.
        (own_mesh(True, node=2, local=2), 4, EXACT_PLANS["hpZ"]),
        pytest.param(own_mesh(node=2, local=2, model=2), 4, EXACT_PLANS["hpZ"], marks=slow),
        pytest.param(mesh_of(), 8, dict(secondary_partition=True, replica_axis="node"), marks=slow),
        pytest.param(
            mesh_of(), 8, dict(secondary_partition=True, accumulate_in_node=False), marks=slow
        ),
    ],
)
def test_four_times_two_rows_give_the_masked_mean_of_eight(mesh, devices, options):
    zero, batch = zpp.Zero(mesh, min_shard_size=64, strict=True, **options), masked_batch(devices)
    step = jitted(zero, masked_loss, microbatches=4, microbatch_weight=tokens_in)
    params = zero.shard_params(PARAMS)
    with jax.set_mesh(mesh):
        copy = zero.init_weight_copy(params) if mesh.explicit_axes else None
        got = step(params, zero.shard_batch(batch), weight_copy=copy)
    assert_close(got, one_device_step(masked_loss, PARAMS, batch))
    for gradient, master in zip(*map(jax.tree.leaves, (got[1], params)), strict=True):
        assert gradient.sharding.is_equivalent_to(master.sharding, master.ndim)


def test_without_weights_micro_batches_count_the_same_and_aux_is_stacked():
    def loss(w, x, power):
        return jnp.mean(jnp.std(x @ w, axis=0) ** power), {"rows": x, "name": "kept"}

    zero, w, x = zpp.Zero(mesh_of("2x2")), normal((8, 8)), normal((24, 8), seed=1)
    (value, aux), gradient = zero.value_and_grad(loss, has_aux=True, microbatches=3)(w, x, power=3)
    want = one_device_step(lambda w: sum(loss(w, y, 3)[0] for y in parts(x, 4, 3)) / 3, w)
    assert_close((value, gradient), want)
    np.testing.assert_array_equal(aux["rows"], parts(x, 4, 3))
    assert aux["name"] == "kept"


def test_a_batch_without_tokens_gives_what_it_gives_in_one_piece():
    def loss(w, mask, least):
        return jnp.sum(mask * w.sum()) / jnp.maximum(mask.sum(), least) + jnp.sum(w**2)

    step = jitted(zpp.Zero(mesh_of("1x1")), loss, microbatches=2, microbatch_weight=jnp.sum)
    w, mask = np.ones(3, np.float32), np.zeros(4)
    assert_close(step(w, mask, 1), one_device_step(loss, w, mask, 1))
    assert np.isnan(step(w, mask, 0)[0])


@pytest.mark.parametrize("mesh", ["2x2", "1x1"])
@pytest.mark.parametrize("master", [jnp.float32, jnp.bfloat16])
def test_micro_batches_are_summed_in_float32(mesh, master):
    zero = zpp.Zero(mesh_of(mesh), compute_dtype=jnp.bfloat16, min_shard_size=0)
    x = np.zeros((zero.mesh.size, 4, 8), jnp.bfloat16)
    x[0] = np.array([256, 1, -256, 1])[:, None]  # In bfloat16, 256 + 1 is 256.
    w = np.zeros((8, 8), master)
    _, got = sharded_step(zero, lambda w, x: jnp.sum(x @ w), w, x.reshape(-1, 8), microbatches=4)
    assert_close(got, np.full_like(w, 2), 0)


def test_parts_of_a_stack_and_two_scans_over_it_add_up():
    def loss(ws, x):
        def layers(x, ws):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]

        x = layers(layers(x, ws[1:]), ws[::-1]) @ ws[2]
        return jax.checkpoint(layers)(x, ws).mean()

    ws, x = normal((4, 16, 16)), normal((16, 8, 16), seed=1)
    zero = zpp.Zero(mesh_of("2x2"), secondary_partition=True, min_shard_size=0, batch_dim=1)
    assert_close(sharded_step(zero, loss, ws, x, microbatches=2), one_device_step(loss, ws, x))


def test_each_micro_batch_gets_its_own_keys():
    def loss(w, batch, typed, raw, several):
        keys = batch["shared"], typed, raw, several[0], several[1]
        draws = jnp.stack([jax.random.bits(key) for key in keys])
        return jnp.sum(batch["x"] @ w), (draws, jax.vmap(jax.random.bits)(batch["each"]))

    zero, keys = zpp.Zero(mesh_of("2x2")), jax.random.split(jax.random.key(0), 16)
    batch = {"x": np.ones((12, 4)), "each": keys[:12], "shared": keys[12]}
    step = jitted(zero, loss, has_aux=True, microbatches=3)
    (_, (draws, by_row)), _ = step(np.ones(4), batch, keys[13], jax.random.PRNGKey(1), keys[14:])
    assert len(np.unique(draws)) == 3 * 5
    np.testing.assert_array_equal(
        by_row, parts(np.asarray(jax.vmap(jax.random.bits)(keys[:12])), 4, 3)
    )


class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.average = nnx.Variable(jnp.eye(8))  # Large enough to be all-gathered as a weight.

    def loss(self, x, rngs):
        y = self.dropout(self.norm(self.linear(x))) @ self.average[...]
        self.average[...] *= 0.9
        return jnp.mean((y - x + rngs.normal(x.shape)) ** 2)


def state_of(*objects):
    def data(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.device_get(jax.tree.map(data, nnx.state(objects)))


@pytest.mark.parametrize(
    "mesh",
    [
        mesh_of("2x2"),
        *(pytest.param(x, marks=slow) for x in (mesh_of("1x1"), own_mesh(True, node=2, local=2))),
    ],
)
def test_nnx_state_goes_from_one_micro_batch_to_the_next(mesh):
    zero, x = zpp.Zero(mesh, min_shard_size=64), normal((24, 8), scale=1)
    model, rngs = zero.init(lambda: Net(nnx.Rngs(0))), nnx.Rngs(1)
    got = nnx.jit(zero.value_and_grad(Net.loss, microbatches=3))(model, zero.shard_batch(x), rngs)
    plain, plain_rngs, step = Net(nnx.Rngs(0)), nnx.Rngs(1), nnx.jit(nnx.value_and_grad(Net.loss))
    steps = [step(plain, part, plain_rngs) for part in parts(x, mesh.size, 3)]
    assert_close(got, jax.tree.map(lambda *x: sum(x) / 3, *steps))
    assert_close(state_of(model, rngs), state_of(plain, plain_rngs))


def test_a_variable_that_the_function_adds_is_stacked():
    def loss(model, x):
        model.sow(nnx.Intermediate, "peak", x.max())
        return model(x).sum()

    model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), np.arange(4.0)[:, None]
    step = ZERO.value_and_grad(loss, microbatches=2)
    step(model, x)
    np.testing.assert_array_equal(model.peak.get_value(), [[1, 3]])
    with pytest.raises(ValueError, match=r"changes peak from .* remove it first"):
        step(model, x)


def test_linen_statistics_are_carried_by_hand():
    model = nn.Sequential([nn.Dense(8, use_bias=False), nn.BatchNorm(False, momentum=0.5)])

    def loss(params, x, stats):
        y, new = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return jnp.mean((y - x) ** 2), new["batch_stats"]

    x = normal((24, 8), scale=1)
    variables = model.init(jax.random.key(0), x)
    params, stats = variables["params"], variables["batch_stats"]
    options = dict(has_aux=True, microbatches=3, microbatch_carry=lambda new, old: (new,))
    (_, got), _ = sharded_step(zpp.Zero(mesh_of("2x2")), loss, params, x, stats, **options)
    for part in parts(x, 4, 3):
        _, stats = jax.jit(loss)(params, part, stats)
    assert_close(jax.tree.map(lambda x: x[-1], got), stats)


def test_quantized_gradients_are_rounded_to_int4_once_and_keep_a_nan():
    def loss(w, x):
        return jnp.mean(jnp.sin(x @ w))

    zero, w, x = (
        zpp.Zero.plus_plus(mesh_of("2x2")),
        normal((128, 128), scale=0.1),
        normal((64, 128), 1),
    )
    step = jitted(zero, loss, microbatches=4)
    got, whole = step(w, x)[1], jitted(zero, loss)(w, x)[1]
    assert 0.05 < relative_error(got, jax.grad(loss)(w, x)) < 0.12
    assert relative_error(got, whole) < 0.05  # Most elements are even rounded the same way.
    x[5, 0] = np.nan
    assert np.isnan(step(w, x)[1]).all()


@pytest.mark.parametrize(
    ("options", "microbatches", "once", "each"),
    [
        ({}, 16, 12.375, 0),
        pytest.param({}, 4, 12.375, 0, marks=slow),
        pytest.param(dict(stage=1, secondary_partition=False), 16, 12.375, 0, marks=slow),
        pytest.param(dict(stage=2, secondary_partition=False), 4, 8.125, 4.25, marks=slow),
        pytest.param(dict(accumulate_in_node=False), 4, 8.125, 4.25, marks=slow),
    ],
    ids=str,
)
def test_cross_node_traffic_in_the_compiled_step(options, microbatches, once, each):
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True, **options)
    model = GPT(width=256, context=64, remat=True)
    tokens = jax.ShapeDtypeStruct((8 * microbatches, 9), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    found = traffic(zero, model.loss, params, tokens, microbatches=microbatches)
    report = zero.report(model.loss, params, tokens, microbatches=microbatches)
    bits = hlo.bits_per_parameter(found, report.parameters, 2)
    assert bits == pytest.approx(once + each * microbatches, rel=0.03)
    assert report.cross_node_bits_per_parameter == pytest.approx(bits, rel=0.01)
    assert report.in_node_bytes == pytest.approx(sum(c.in_node for c in found), rel=0.01)


@pytest.mark.parametrize("scan", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(("stage", "share"), [(1, 1), (2, 1 / 8)])
def test_stage_1_holds_one_whole_gradient_and_stage_2_a_shard(stage, share, scan):
    zero, (loss, make_params, _) = zpp.Zero(mesh_of(), stage=stage), deep(scan)
    params, x, whole = make_params(16), normal((32, 512)), 16 * 4 * 512**2
    held = hlo.temporary_bytes(compile_step(zero, loss, params, x, microbatches=4)) / whole
    # Beside the weights. JAX 0.10 does not reuse the 1/L of them that the first hop has gathered.
    margin = 1 / 4 + 1 / 16 if jax.__version_info__ < (0, 11) else 0.17
    assert share - 0.17 < held - 1 < share + margin


def test_the_report_shows_what_summing_in_the_node_costs():
    (loss, make_params, _), x = deep(True), normal((32, 512))
    summed, declined = (
        zpp.Zero.plus_plus(mesh_of(), accumulate_in_node=flag).report(
            loss, make_params(8), x, microbatches=4
        )
        for flag in (True, False)
    )
    flags = 8 * 2 * 640 * 4  # A number for each row and column of two shards, in whole 128s.
    assert summed.gradient_buffer_bytes == summed.parameters + flags
    assert declined.gradient_buffer_bytes == 0
    assert "4, summed in each node" in str(summed)
    assert re.search("4, whose gradients .* one by one", str(declined))


ZERO, W, X = zpp.Zero(mesh_of("1x1")), np.ones((4, 4), np.float32), np.ones((8, 4), np.float32)


def run(*args, loss=lambda w, x, *_: w.sum(), zero=ZERO, microbatches=2, **options):
    return zero.value_and_grad(loss, microbatches=microbatches, **options)(*args)


def halve(model, x):
    model["w"][...] /= 2
    return jnp.sum(x @ model["w"][...])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(W, X, microbatches=0), "microbatches=0 is not valid"),
        (lambda: run(W, X, microbatches=2.0), "microbatches=2.0 is not valid"),
        (lambda: run(W, X, microbatches=3), "8 rows, .* multiple of 3 rows"),
        (lambda: run(W, X, zero=zpp.Zero(mesh_of())), "8 rows, .* multiple of 16 rows"),
        (lambda: run(W, 1.0), "needs a batch to split"),
        (lambda: run(W, {"x": X, "table": W}), "different numbers of rows, {'table': 4, 'x': 8}"),
        (lambda: run(W, X, microbatch_weight=3), "microbatch_weight=3 is not valid: use a func"),
        (lambda: run(W, X, microbatch_weight=lambda x: x[0]), r"\(4,\) .* return one number"),
        (lambda: run(W, X, microbatch_carry=print), "needs has_aux=True"),
        (lambda: run(W, X, loss=lambda w, x: x @ w), "needs one floating-point number"),
        (lambda: run(nnx.Dict(w=nnx.Param(jnp.eye(4))), X, loss=halve), "trained parameter w"),
        (
            lambda: run(
                W,
                X,
                W,
                loss=lambda w, x, s: (w.sum(), s),
                has_aux=True,
                microbatch_carry=lambda a, s: a,
            ),
            "must return a tuple like",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_carried_state_is_stacked_for_one_micro_batch_too():
    options = dict(has_aux=True, microbatches=1, microbatch_carry=lambda new, old: (new,))
    (_, aux), _ = run(W, X, W, loss=lambda w, x, state: (w.sum(), 2 * state), **options)
    np.testing.assert_array_equal(aux, [2 * W])
