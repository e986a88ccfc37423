"""A weight copy follows its masters by quantized differences, and heals by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    assert_close,
    compile_refreshing_step,
    deep,
    jitted,
    mesh_of,
    normal,
    numpy_round_trip,
    one_device_step,
    own_mesh,
    relative_error,
)
from lib import hlo

slow = pytest.mark.slow
SHAPES = {"layers": (3, 128, 128), "head": (128, 256), "bias": (128,)}
PARAMS, X = normal(SHAPES, scale=0.1), normal((24, 128), seed=1, scale=1)
OTHER = normal(SHAPES, seed=2, scale=0.1)
MASK = {"layers": False, "head": True, "bias": True}
ZERO = zpp.Zero(mesh_of("2x2"), secondary_partition=True, strict=True)


def loss(p, x):
    x = x.astype(p["bias"].dtype) + p["bias"]
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["layers"])
    return jnp.mean(jnp.square(x @ p["head"] - 0.5), dtype=jnp.float32)


def moved(by, start=PARAMS):
    return jax.tree.map(lambda x, step: x + np.float32(by) * step, start, OTHER)


def refresher(zero, **options):
    refresh = jax.jit(lambda copy, params: zero.refresh_weight_copy(copy, params, **options))
    return lambda copy, params: refresh(copy, zero.shard_params(params))


STEP, REFRESH = jitted(ZERO, loss), refresher(ZERO)


def assert_holders_agree(copy):
    for x in jax.tree.leaves(copy):
        for shard in x.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(x)[shard.index])


@pytest.mark.parametrize(
    ("options", "bits", "block_size"),
    [({}, 4, 256), (dict(bits=2), 2, 64), (dict(codec=zpp.Codec(8, 32)), 8, 32)],
)
def test_a_refresh_adds_the_rounded_difference_and_small_leaves_are_exact(
    options, bits, block_size
):
    new = moved(0.01)
    copy = refresher(ZERO, **options)(ZERO.init_weight_copy(PARAMS), new)
    rounded, _ = numpy_round_trip(new["layers"] - PARAMS["layers"], bits, block_size)
    assert relative_error(np.ravel(copy.values["layers"] - PARAMS["layers"]), rounded) < 0.003
    np.testing.assert_array_equal(copy.values["bias"], new["bias"])
    got, want = (np.append(x["layers"], x["head"]) for x in (copy.values, new))
    assert float(copy.error) == pytest.approx(relative_error(got, want), rel=1e-3)


@pytest.mark.parametrize(
    ("mesh", "options", "share"),
    [
        (mesh_of(), dict(secondary_partition=True), 1 / 4),
        (mesh_of("2x2"), dict(stage=2), 1),
        (mesh_of("3x2"), dict(secondary_partition=True), 1 / 2),  # Only the layers cross nodes.
        (own_mesh(True, node=2, local=2), {}, 1 / 2),
        pytest.param(mesh_of("3x2"), dict(stage=1), 1, marks=slow),
        pytest.param(
            mesh_of("1x1"),
            dict(quantized_gradients=(None, zpp.Codec()), force_codecs=True),
            1,
            marks=slow,
        ),
        pytest.param(own_mesh(node=2, local=2, model=2), {}, 1 / 2, marks=slow),
        pytest.param(own_mesh(pod=2, node=2, local=2), dict(replica_axis="pod"), 1 / 2, marks=slow),
    ],
)
def test_a_step_computes_with_the_copy_which_all_holders_agree_on(mesh, options, share):
    zero, new = zpp.Zero(mesh, strict=True, **options), moved(0.03)
    first = zero.init_weight_copy(zero.shard_params(PARAMS))
    copy = refresher(zero, bits=2)(first, new)
    assert_holders_agree(copy)
    for x, old in zip(*map(jax.tree.leaves, (copy, first)), strict=True):
        assert x.sharding.is_equivalent_to(old.sharding, x.ndim)
    assert copy.values["head"].addressable_shards[0].data.size == share * PARAMS["head"].size
    assert 0.01 < relative_error(copy.values["layers"], new["layers"]) < 0.03
    got = jitted(zero, loss)(zero.shard_params(new), zero.shard_batch(X), weight_copy=copy)
    want = one_device_step(loss, jax.device_get(copy.values), X)
    assert_close(got, want, 0.01 if zero.force_codecs else 1e-5)


@pytest.mark.parametrize("mesh", ["1x4", "1x1"])
def test_nothing_is_rounded_where_nothing_is_sent(mesh):
    zero = zpp.Zero.plus_plus(mesh_of(mesh))
    copy = refresher(zero, bits=2)(zero.init_weight_copy(PARAMS), OTHER)
    assert_close((copy.values, copy.stale), (OTHER, False), 0)
    report = zero.report(loss, OTHER, X, weight_copy=copy)
    assert report.options["weight differences"].startswith("inactive")


@pytest.mark.parametrize(("bits", "refreshes"), [(4, 6), (2, 24)])
def test_a_bfloat16_copy_reaches_masters_that_rest(bits, refreshes):
    zero = zpp.Zero(mesh_of("2x2"), stage=1, compute_dtype=jnp.bfloat16)
    copy, refresh, new = zero.init_weight_copy(PARAMS), refresher(zero, bits=bits), moved(0.02)
    for _ in range(refreshes):
        copy = refresh(copy, new)
    assert_close(copy.values, optax.tree.cast(new, jnp.bfloat16), 0)
    assert copy.error == 0


@slow
@pytest.mark.parametrize(("bits", "tolerance"), [(4, 0.05), (2, 0.1)])
def test_training_follows_one_devices_path(bits, tolerance):
    zero, tx = zpp.Zero.plus_plus(mesh_of("2x2"), compute_dtype=jnp.bfloat16), optax.adam(1e-3)

    @jax.jit(donate_argnums=(0, 1, 2), compiler_options=zero.compiler_options)
    def step(params, state, copy):
        value, grads = zero.value_and_grad(loss, microbatches=2)(params, X, weight_copy=copy)
        updates, state = zero.shard_optimizer(tx).update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, zero.refresh_weight_copy(copy, params, bits), value

    @jax.jit
    def plain(params, state):
        value, grads = jax.value_and_grad(loss)(params, X)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = zero.shard_params(PARAMS)
    ours = params, zero.shard_optimizer(tx).init(params), zero.init_weight_copy(params)
    theirs = PARAMS, tx.init(PARAMS)
    for _ in range(12):
        (*ours, got), (*theirs, want) = jax.block_until_ready(step(*ours)), plain(*theirs)
    assert want < 0.6 * loss(PARAMS, X)
    assert float(got) == pytest.approx(float(want), rel=tolerance)
    assert_holders_agree(ours[2])


def assert_exact_step(params, copy):
    got = STEP(ZERO.shard_params(params), X, weight_copy=copy)
    assert_close(got, one_device_step(loss, params, X))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_masters_that_were_not_finite_for_a_while_leave_no_trace(bad):
    broken = moved(0.01)
    broken["head"][70, 3] = bad
    for copy in REFRESH(ZERO.init_weight_copy(PARAMS), broken), ZERO.init_weight_copy(broken):
        assert np.isfinite(copy.error)
        assert_exact_step(moved(0.02), copy)
        refreshed = REFRESH(copy, moved(0.02))
        assert_close(refreshed.values, moved(0.02), 0.01)
        assert_holders_agree(refreshed)


def swapped(w):
    w = w.copy()
    w[..., :2] = w[..., 1::-1]
    return w


CHANGES = {
    "loaded": lambda _: OTHER,
    "clipped": lambda p: jax.tree.map(lambda w: w.clip(-0.2, 0.2), p),
    "one leaf": lambda p: p | {"head": OTHER["head"]},
    "two elements": lambda p: p | {"bias": swapped(p["bias"])},
}


@pytest.mark.parametrize("change", CHANGES)
def test_masters_that_changed_without_a_refresh_are_fetched(change):
    assert_exact_step(CHANGES[change](PARAMS), ZERO.init_weight_copy(PARAMS))


def test_no_swap_of_neighbours_goes_unnoticed():
    read = jax.jit(ZERO.wrap(lambda w, x: x * w))
    for seed in range(32):
        w = normal((128,), seed)
        got = read(swapped(w), X, weight_copy=ZERO.init_weight_copy(w))
        np.testing.assert_array_equal(got, X * swapped(w))


@pytest.mark.parametrize(
    ("mesh", "options", "microbatches"),
    [
        (mesh_of("2x2"), dict(stage=2, overlap=True), 2),
        pytest.param(mesh_of("1x1"), {}, 1, marks=slow),
        pytest.param(mesh_of("3x2"), dict(secondary_partition=True), 2, marks=slow),
        pytest.param(own_mesh(True, node=2, local=2), {}, 1, marks=slow),
        pytest.param(own_mesh(node=2, local=2, model=2), dict(stage=1), 1, marks=slow),
    ],
)
def test_a_training_step_heals_trained_and_frozen_leaves_for_good(mesh, options, microbatches):
    zero = zpp.Zero(mesh, strict=True, **options)
    gradient = zero.value_and_grad(loss, trainable=MASK, microbatches=microbatches)

    @jax.jit(donate_argnums=1, compiler_options=zero.compiler_options)
    def step(params, copy, x):
        value, grads = gradient(params, x, weight_copy=copy)
        return value, grads["head"], zero.refresh_weight_copy(copy, params, bits=2)

    copy = zero.init_weight_copy(zero.shard_params(PARAMS), trainable=MASK, include_trained=True)
    *got, copy = step(zero.shard_params(OTHER), copy, zero.shard_batch(X))
    value, grads = one_device_step(loss, OTHER, X)
    assert_close(got, [value, grads["head"]])
    assert_close(copy.values, OTHER, 0)
    assert_holders_agree(copy)


def test_a_copy_can_be_read_inside_a_transformation_and_refreshed_outside():
    @jax.jit
    def step(params, copy):
        grads = jax.grad(jax.checkpoint(lambda p: ZERO.wrap(loss)(p, X, weight_copy=copy)))(params)
        return grads, ZERO.refresh_weight_copy(copy, params).values

    got = step(OTHER, ZERO.init_weight_copy(PARAMS))
    assert_close(got, (one_device_step(loss, OTHER, X)[1], OTHER))


@pytest.mark.parametrize("bits", [4, 2])
@pytest.mark.parametrize("scale", [0, 1, 1e31])
def test_only_a_leaf_that_a_refresh_leaves_far_off_is_sent_exactly(bits, scale):
    old = PARAMS | {"layers": 100 * PARAMS["layers"], "head": np.float32(scale) * PARAMS["head"]}
    new = moved(0.1, old) | {"head": np.float32(scale or 1) * OTHER["head"]}
    copy = refresher(ZERO, bits=bits)(ZERO.init_weight_copy(old), new)
    np.testing.assert_array_equal(copy.values["head"], new["head"])
    assert copy.stale
    assert 0 < relative_error(copy.values["layers"], new["layers"]) < 0.001
    assert_holders_agree(copy)


@pytest.mark.parametrize("bits", [4, 2])
def test_steps_of_a_twentieth_of_the_weights_are_never_sent_exactly(bits):
    copy, refresh, params = ZERO.init_weight_copy(PARAMS), refresher(ZERO, bits=bits), PARAMS
    for seed in range(3, 23):
        params = jax.tree.map(np.add, params, normal(SHAPES, seed, scale=0.005))
        copy = refresh(copy, params)
        assert not copy.stale
        assert 0 < relative_error(copy.values["head"], params["head"]) < 0.05


def test_a_huge_finite_weight_is_no_fault():
    params = PARAMS | {"head": np.where(PARAMS["head"] > 0, np.float32(-1e30), 0)}
    assert not REFRESH(ZERO.init_weight_copy(params), params).stale


@slow
def test_a_donated_copy_is_healed_in_place():
    zero = zpp.Zero(mesh_of(), stage=2, compute_dtype=jnp.bfloat16)
    f, make_params, x = deep(scan=False, wrapper=jax.checkpoint)
    params = zero.abstract(make_params(6))
    copy = jax.eval_shape(zero.init_weight_copy, params)

    def temporary_bytes(gradient):
        def step(params, copy):
            params = jax.tree.map(jnp.subtract, params, gradient(params, x, weight_copy=copy)[1])
            return params, zero.refresh_weight_copy(copy, params)

        step = jax.jit(step, donate_argnums=(0, 1), compiler_options=zero.compiler_options)
        return hlo.temporary_bytes(step.lower(params, copy).compile())

    gradient, held = zero.value_and_grad(f), sum(2 * w.size for w in params)
    assert temporary_bytes(gradient) < temporary_bytes(jax.jit(gradient)) - 0.8 * held


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_masters_of_16_bits_beside_an_integer_leaf(dtype):
    @jax.jit
    def step(params, copy):
        f = ZERO.value_and_grad(lambda p, x: jnp.mean((x @ p["w"] + p["at"]) ** 2))
        value, grads = f(params, X, weight_copy=copy)
        params = params | {"w": optax.apply_updates(params["w"], -jnp.float32(grads["w"]))}
        return params, ZERO.refresh_weight_copy(copy, params), value

    params = ZERO.shard_params({"w": PARAMS["head"].astype(dtype), "at": np.arange(256) % 2})
    params, copy, first = step(params, ZERO.init_weight_copy(params))
    assert step(params, copy)[2] < first


def test_swapped_leaves_are_fetched():
    def f(p, x):
        return jnp.sin(x @ p["a"] @ p["b"].T)

    copy = ZERO.init_weight_copy({"a": PARAMS["head"], "b": OTHER["head"]})
    params = {"a": OTHER["head"], "b": PARAMS["head"]}
    assert_close(jax.jit(ZERO.wrap(f))(params, X, weight_copy=copy), f(params, X))


def test_frozen_leaves_beside_trained_ones_are_never_sent():
    copy = ZERO.init_weight_copy(PARAMS, trainable=MASK, include_trained=True)
    new = moved(0.03) | {"layers": PARAMS["layers"]}
    copy, step = REFRESH(copy, new), jitted(ZERO, loss, trainable=MASK)
    value, grads = step(new, X, weight_copy=copy)
    want = one_device_step(loss, jax.device_get(copy.values), X)
    assert_close((value, grads["head"]), (want[0], want[1]["head"]))
    report = ZERO.report(loss, new, X, trainable=MASK, weight_copy=copy)
    assert 16 * report.cross_node_bytes == (4.125 + 32) * 128 * 256 + 64 * 128


def test_the_report_counts_a_users_cond_but_no_healing():
    def branching(p, x):
        return jax.lax.cond(x.sum() > 0, loss, lambda *_: jnp.float32(0), p, x)

    zero, copy = zpp.Zero(mesh_of("2x2")), ZERO.init_weight_copy(PARAMS)
    got, want = (zero.report(f, PARAMS, X, weight_copy=copy) for f in (branching, loss))
    assert got.cross_node_bytes == want.cross_node_bytes
    assert got.cross_node_bits_per_parameter == pytest.approx(4.125 + 32, abs=0.1)


def test_an_nnx_module():
    model = ZERO.init(lambda: nnx.Linear(128, 128, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, ZERO.shard_optimizer(optax.sgd(0.1)), wrt=nnx.Param)
    gradient = ZERO.value_and_grad(lambda model, x: jnp.mean(model(x) ** 2))

    @nnx.jit
    def step(model, optimizer, copy):
        value, grads = gradient(model, X, weight_copy=copy)
        optimizer.update(model, grads)
        return ZERO.refresh_weight_copy(copy, model), value

    copy, first = step(model, optimizer, ZERO.init_weight_copy(model))
    copy, second = step(model, optimizer, copy)
    assert second < first
    assert 0 < relative_error(copy.values["kernel"], model.kernel[...]) < 0.001


@pytest.mark.parametrize(
    ("bits", "options", "microbatches", "want", "most"),
    [
        (4, {}, 1, 4.125 + 4.25, 8.8),
        (2, {}, 4, 2.5 + 4.25, 7.2),
        (4, dict(stage=1, secondary_partition=False), 1, 4.125 + 4.25, 8.8),
    ],
    ids=str,
)
@slow
def test_cross_node_traffic_in_the_compiled_step(bits, options, microbatches, want, most):
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, strict=True, **options)
    model, tokens = GPT(width=256, context=64, remat=True), jax.ShapeDtypeStruct((32, 9), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    step = compile_refreshing_step(
        zero, model.loss, params, tokens, bits, microbatches=microbatches
    )
    copy = jax.eval_shape(zero.init_weight_copy, params)
    report = zero.report(
        model.loss, params, tokens, weight_copy=copy, refresh=bits, microbatches=microbatches
    )
    sent = hlo.bits_per_parameter(hlo.collectives(step, 4), report.parameters, 2)
    assert want < sent <= most
    assert report.cross_node_bits_per_parameter == pytest.approx(sent, rel=0.005)
    held = 2 if zero.stage == 1 else (2 + 1.016) / 4  # At stage 3, qwZ's int8 form as well.
    assert report.weight_copy_bytes == pytest.approx(held * report.parameters, rel=0.03)


@pytest.mark.quick
def test_queries_leave_the_program_that_reads_and_refreshes_a_copy_as_it_is():
    def program(query):
        def step(params, copy):
            query(params, copy)
            value = ZERO.wrap(loss)(params, X, weight_copy=copy)
            query(params, copy)
            return value, ZERO.refresh_weight_copy(copy, params)

        params = ZERO.abstract(PARAMS)
        return jax.jit(step).lower(params, jax.eval_shape(ZERO.init_weight_copy, params)).as_text()

    def query(params, copy):
        ZERO.report(loss, jax.tree.map(jnp.negative, params), X, weight_copy=copy)
        ZERO.abstract(copy)

    assert program(query) == program(lambda *_: None)


def refresh(params=PARAMS, copy=None, **options):
    return ZERO.refresh_weight_copy(copy or ZERO.init_weight_copy(PARAMS), params, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refresh(bits=5), "bits=5 is not valid: use .*8, 4, 3, 2 or 1 bits"),
        (lambda: refresh(codec="int4"), "codec='int4' .* or a Codec"),
        (lambda: refresh(bits=2, codec=zpp.Codec(4)), "give only one of them"),
        (lambda: refresh(copy=PARAMS), "copy is a dict"),
        (lambda: refresh({"head": PARAMS["head"]}), "params lacks the leaf bias"),
        (
            lambda: refresh(PARAMS | {"bias": X}),
            r"lacks the trained leaf bias, as float32\[24, 128\]",
        ),
        (
            lambda: refresh(copy=ZERO.init_weight_copy(PARAMS, trainable=MASK)),
            "include_trained=True",
        ),
        (lambda: ZERO.init_weight_copy(PARAMS, include_trained=MASK), "use True or False"),
        (lambda: ZERO.report(loss, PARAMS, X, refresh=16), "refresh=16 is not valid"),
        (
            lambda: STEP(
                PARAMS,
                X,
                weight_copy=ZERO.init_weight_copy(PARAMS, trainable=MASK, include_trained=True),
            ),
            "lacks the trained leaf layers",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
