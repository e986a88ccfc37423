"""A sharded model that is passed after the batch, or closed over, is fetched as weights are."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import zeropp_jax as zpp
from helpers import (
    assert_close,
    compile_step,
    jitted,
    mesh_of,
    normal,
    one_device_step,
    own_mesh,
    relative_error,
)
from lib import hlo

WIDTH = 128
SHAPES = {"stack": (3, WIDTH, WIDTH), "bias": (WIDTH,), "head": (WIDTH, WIDTH)}


def model(params, x):
    x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])
    return (x + params["bias"]) @ params["head"]


def distil(w, x, teacher):
    return jnp.mean((x @ w - model(teacher, x)) ** 2)


def inputs(rows=64):
    return normal((WIDTH, WIDTH), 2, 0.1), normal((rows, WIDTH), 1, 1), normal(SHAPES, scale=0.1)


def sharded(zero, w, x, teacher):
    return zero.shard_params(w), zero.shard_batch(x), zero.shard_params(teacher)


def cross_node(compiled):
    return sum(x.cross_node for x in hlo.collectives(compiled, 4))


def outside(report):
    return [leaf.path for leaf in report.leaves if leaf.outside]


@pytest.mark.parametrize(
    ("mesh", "options", "microbatches"),
    [
        (mesh_of, dict(overlap=True), 1),
        (lambda: mesh_of("3x2"), dict(secondary_partition=True), 2),
        pytest.param(mesh_of, dict(stage=2), 1, marks=pytest.mark.slow),
        pytest.param(lambda: own_mesh(True, node=2, local=4), {}, 2, marks=pytest.mark.slow),
        pytest.param(lambda: own_mesh(node=2, local=2, model=2), {}, 1, marks=pytest.mark.slow),
        pytest.param(
            lambda: own_mesh(True, fsdp=8),
            dict(data_axis="fsdp", local_size=4),
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_step_is_one_devices(mesh, options, microbatches):
    zero, given = zpp.Zero(mesh(), strict=True, **options), inputs(48)
    arguments = sharded(zero, *given)
    assert len(outside(zero.report(distil, *arguments, microbatches=microbatches))) == 3
    got = jitted(zero, distil, microbatches=microbatches)(*arguments)
    assert_close(got, one_device_step(distil, *given))


def test_a_teacher_is_neither_cast_nor_quantized():
    zero, (w, x, teacher) = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16), inputs()
    got = jax.jit(zero.wrap(lambda _, x, t: model(t, x)))(*sharded(zero, w, x, teacher))
    assert relative_error(got, model(teacher, x)) < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_it_crosses_nodes_once_a_step_and_the_report_counts_that(dtype):
    # As many rows as it has, so that only its use can tell it from a second batch.
    zero, (w, x, teacher) = zpp.Zero.plus_plus(mesh_of(), strict=True), inputs(WIDTH)
    teacher = jax.tree.map(lambda x: x.astype(dtype), teacher)
    arguments, size = sharded(zero, w, x, teacher), sum(x.nbytes for x in teacher.values())
    alone = cross_node(compile_step(zero, lambda w, x: jnp.mean((x @ w) ** 2), *arguments[:2]))
    for microbatches in 1, 8:
        sent = cross_node(compile_step(zero, distil, *arguments, microbatches=microbatches))
        report = zero.report(distil, *arguments, microbatches=microbatches)
        assert sent == pytest.approx(alone + size / 2, rel=0.01)
        assert report.cross_node_bytes == pytest.approx(sent, rel=0.01)
    assert outside(report) == ["args/1/bias", "args/1/head", "args/1/stack"]
    assert report.parameters == w.size
    assert zero.audit(zero.value_and_grad(distil), *arguments).unplanned_bytes < 100


def test_one_that_the_loss_closes_over():
    zero, given = zpp.Zero(mesh_of(), strict=True), inputs()

    def step(w, x, teacher):
        return zero.value_and_grad(lambda w, x: distil(w, x, teacher), microbatches=4)(w, x)

    w, x, teacher = sharded(zero, *given)
    compiled = jax.jit(step).lower(w, x, teacher).compile()
    assert_close(compiled(w, x, teacher), one_device_step(distil, *given))
    assert cross_node(compiled) == pytest.approx(
        cross_node(compile_step(zero, distil, w, x, teacher, microbatches=4))
    )
    assert len(outside(zero.report(functools.partial(distil, teacher=teacher), w, x))) == 3


def test_a_replicated_one_never_crosses_nodes():
    zero, (w, x, teacher) = zpp.Zero.plus_plus(mesh_of()), inputs()
    teacher = jax.device_put(teacher, jax.NamedSharding(zero.mesh, jax.P()))
    arguments = zero.shard_params(w), zero.shard_batch(x), teacher
    report = zero.report(distil, *arguments)
    assert cross_node(compile_step(zero, distil, *arguments)) == pytest.approx(
        report.cross_node_bytes, rel=0.01
    )
    assert report.cross_node_bits_per_parameter < 13.5
    assert not outside(report)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, y: jnp.mean((x @ w - y) ** 2),
        lambda w, x, y: jnp.mean((x @ w) ** 2) + jnp.mean((y @ w) ** 2),
        lambda w, x, y: jnp.mean(jnp.tanh((x @ w) @ (y @ w).T)),
    ],
    ids=["labels", "second batch", "contrastive"],
)
def test_data_after_the_batch_is_no_weight(loss):
    zero, (w, x, _) = zpp.Zero(mesh_of(), strict=True), inputs(WIDTH)
    arguments = zero.shard_params(w), zero.shard_batch(x), zero.shard_batch(x[::-1])
    assert not outside(zero.report(loss, *arguments))


def test_it_has_a_gradient_if_the_user_asks_for_one():
    zero, given = zpp.Zero.plus_plus(mesh_of(), quantized_weights=False, overlap=True), inputs()
    got = jax.jit(jax.grad(jax.jit(zero.wrap(distil)), 2))(*sharded(zero, *given))
    assert_close(got, jax.jit(jax.grad(distil, 2))(*given))

    def forward(f, w, x, teacher):
        return jax.jvp(functools.partial(f, w, x), (teacher,), (teacher,))

    got = jax.jit(functools.partial(forward, zero.wrap(distil)))(*sharded(zero, *given))
    assert_close(got, forward(distil, *given))


def test_an_nnx_teacher_as_a_keyword():
    def loss(student, x, *, teacher):
        return jnp.mean((student(x) - teacher(x)) ** 2)

    zero, x = zpp.Zero(mesh_of(), strict=True), normal((16, WIDTH))
    ours, theirs = (nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    arguments, teacher = (zero.shard_params(ours), zero.shard_batch(x)), zero.shard_params(theirs)
    got = nnx.jit(zero.value_and_grad(loss))(*arguments, teacher=teacher)
    assert_close(got, nnx.value_and_grad(lambda a, b: loss(a, x, teacher=b))(ours, theirs))
    assert re.search(
        r"teacher/kernel .* frozen, outside", str(zero.report(loss, *arguments, teacher=teacher))
    )


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.uint4, jnp.int4])
@pytest.mark.parametrize("shape", [(256, 256), (3, 255, 256)])
def test_frozen_codes_pass_strict_and_are_sent_in_their_own_bits(dtype, shape):
    book, bits = jnp.linspace(-1, 1, 16), jax.dtypes.itemsize_bits(dtype)

    def loss(params, x):
        base = book[params["codes"].reshape(-1).astype("int32")].reshape(-1, 256)
        return jnp.mean(((x @ base.T) * params["gain"]) ** 2)

    codes = np.random.default_rng(0).integers(16, size=shape).astype(dtype)
    params, x = {"codes": codes, "gain": np.float32(0.5)}, normal((8, 256))
    zero = zpp.Zero.plus_plus(mesh_of(), strict=True)
    compiled = compile_step(zero, loss, params, zero.shard_batch(x))
    value, grads = jitted(zero, loss)(zero.shard_params(params), zero.shard_batch(x))
    want = jax.value_and_grad(lambda gain: loss(params | {"gain": gain}, x))(params["gain"])
    assert_close((value, grads["gain"]), want)
    assert cross_node(compiled) == pytest.approx(codes.size * bits / 8 / 2, rel=0.02)
