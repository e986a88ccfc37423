"""Overlapping collectives with compute changes neither the results nor the bytes."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    EXACT_PLANS,
    assert_close,
    compile_step,
    mesh_of,
    normal,
    one_device_step,
    sharded_step,
    traffic,
)
from lib import hlo, steps

slow = pytest.mark.slow
needs_scanned_refs = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="JAX 0.10 cannot differentiate this scan over a Ref"
)
WIDTH = 32
X = normal((24, WIDTH), seed=1, scale=1)


def plan(name, mesh="2x2", **options):
    options = dict(overlap=True, min_shard_size=64, strict=True) | options
    return zpp.Zero(mesh_of(mesh), **EXACT_PLANS[name], **options)


def layer(x, p):
    return x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]


def layer_shapes(*stack):
    shapes = {"up": (WIDTH, 48), "bias": (48,), "down": (48, WIDTH)}
    return {name: (*stack, *shape) for name, shape in shapes.items()}


def scanned(length=3, wrapper=jax.checkpoint, **options):
    """The scan also takes an input that is no weight, and gives an output for each layer."""

    def body(x, entries):
        x = wrapper(layer)(x, entries[0]) * entries[1]
        return x, jnp.mean(x**2)

    def loss(p, x):
        gains = 1 / jnp.arange(1, length + 1)
        x, sizes = lax.scan(body, x @ p["tied"], (p["layers"], gains), **options)
        return jnp.mean(jnp.cos(1 + x @ p["tied"].T)) + sizes @ gains

    return loss, normal({"tied": (WIDTH, WIDTH), "layers": layer_shapes(length)}, scale=0.2)


def looped(wrapper=jax.checkpoint):
    """Its leaves are not used in the order of their tree, and one layer is used twice."""

    def loss(p, x):
        for i in (3, 0, 4, 1, 0, 2):
            x = wrapper(layer)(x, p[i])
        return jnp.mean(jnp.cos(1 + x))

    return loss, normal([layer_shapes()] * 5, scale=0.1)


MODELS = {
    "scan": scanned(),
    "loop": looped(),
    "one layer": scanned(1),
    "two layers": scanned(2),
    "reverse": scanned(reverse=True),
    "unrolled by two": scanned(4, unroll=2),
    "unrolled": scanned(unroll=True),
    "scan without remat": scanned(wrapper=lambda f: f),
    "loop without remat": looped(lambda f: f),
}
QUICK = {
    *((model, name) for model in ("scan", "loop") for name in ("stage2", "stage3", "hpZ")),
    ("one layer", "hpZ"),
    ("reverse", "stage3"),
    ("reverse", "hpZ"),
    ("unrolled", "stage3"),
}


@pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param(model, name, marks=() if (model, name) in QUICK else slow)
        for model in MODELS
        for name in (EXACT_PLANS if model in ("scan", "loop") else ("stage3", "hpZ"))
    ],
)
def test_results_are_one_devices(model, name):
    loss, params = MODELS[model]
    assert_close(sharded_step(plan(name), loss, params, X), one_device_step(loss, params, X))


@pytest.mark.parametrize("name", ["stage2", pytest.param("stage3", marks=slow), "hpZ"])
def test_micro_batches_give_one_devices_results(name):
    loss, params = MODELS["scan"]
    got = sharded_step(plan(name), loss, params, X, microbatches=3)
    assert_close(got, one_device_step(loss, params, X))


@pytest.mark.parametrize(
    ("model", "name", "mesh"),
    [
        ("scan", "hpZ", "2x2"),
        pytest.param("scan", "stage3", "2x2", marks=slow),
        pytest.param("scan", "stage2", "3x2", marks=slow),
        pytest.param("loop", "hpZ", "2x2", marks=slow),
    ],
)
def test_quantized_results_and_bytes_are_those_without_overlap(model, name, mesh):
    loss, params = MODELS[model]
    results, sent = [], []
    for overlap in (True, False):
        zero = plan(name, mesh, overlap=overlap, quantized_weights=True, quantized_gradients=True)
        arguments = zero.shard_params(params), zero.shard_batch(X)
        compiled = compile_step(zero, loss, *arguments)
        results.append(compiled(*arguments))
        sent.append(sum(c.cross_node for c in hlo.collectives(compiled, 2)))
        assert zero.report(loss, params, X).cross_node_bytes == pytest.approx(sent[-1], rel=0.01)
    assert_close(*results)
    assert sent[0] == pytest.approx(sent[1], rel=0.001)


@pytest.mark.parametrize("model", ["scan", pytest.param("loop", marks=slow)])
def test_other_derivatives_pass_through(model):
    def derivatives(f, params, x):
        first, *others = jax.tree.leaves(params)
        return (
            jax.jvp(lambda x: f(params, x), (x,), (jnp.sin(x),)),
            jax.grad(lambda x, w: f(jax.tree.structure(params).unflatten([w, *others]), x), (0, 1))(
                x, first
            ),
        )

    loss, params = MODELS[model]
    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(plan("hpZ").wrap(loss), params, X), run(loss, params, X))


def over(f, x, stack):
    return lax.scan(lambda x, p: (f(x, p), None), x, stack)[0]


def split_at_zero(p, x):
    return over(layer, over(layer, x, jax.tree.map(lambda w: w[:0], p)), p)


def with_a_ref(p, x):
    def body(x, entries):
        entries[1][...] = lax.stop_gradient(x.mean())
        return layer(x, entries[0])

    means = jax.new_ref(jnp.zeros(3))
    return over(body, x, (p, means)) + means[...].sum()


def over_a_whole_weights_rows(p, x):
    return x @ p + lax.map(lambda row: jnp.sum(row**2), p).mean()


def with_a_teacher(p, x):
    def body(xs, p):
        return layer(xs[0], p[0]), lax.stop_gradient(layer(xs[1], p[1]))

    xs = x, x
    if isinstance(p, tuple):
        return jnp.subtract(*over(body, xs, p))
    for pair in p:
        xs = body(xs, pair)
    return jnp.subtract(*xs)


def with_a_scanned_penalty(p, x):
    return over(layer, x, p) + over(lambda total, p: total + jnp.mean(p["up"] ** 2), 0.0, p)


STACK, LAYER = (normal(layer_shapes(*stack), scale=0.1) for stack in [(3,), ()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "params", "name"),
    [
        (split_at_zero, STACK, "hpZ"),
        pytest.param(with_a_ref, STACK, "hpZ", marks=needs_scanned_refs),
        (over_a_whole_weights_rows, normal((WIDTH, WIDTH)), "stage1"),
        (with_a_teacher, (STACK, jax.tree.map(jnp.negative, STACK)), "hpZ"),
        (with_a_teacher, [(LAYER, jax.tree.map(jnp.negative, LAYER))] * 2, "stage3"),
        (with_a_scanned_penalty, STACK, "hpZ"),
    ],
    ids=["no layers", "ref", "rows", "scanned teacher", "looped teacher", "penalty"],
)
def test_an_unusual_scan_or_an_unused_gradient_adds_no_bytes(f, params, name):
    def loss(p, x):
        return jnp.mean(jnp.cos(1 + f(p, x)))

    on, off = (plan(name, overlap=overlap).report(loss, params, X) for overlap in (True, False))
    assert on.cross_node_bytes == off.cross_node_bytes > 0
    assert_close(sharded_step(plan(name), loss, params, X), one_device_step(loss, params, X))


def test_a_layers_leaves_cross_nodes_in_one_collective_each_way():
    def count(overlap):
        found = traffic(plan("hpZ", overlap=overlap, min_shard_size=0), loss, params, X)
        return sum(c.times for c in found if "cross_node" in c.name)

    def loss(p, x):
        return over(layer, x, p).sum()

    params = normal(layer_shapes(4))
    assert (count(True), count(False)) == (2 * 4, 2 * 4 * len(params))


@pytest.mark.parametrize("name", ["stage1", "stage3"])
def test_small_leaves_share_their_collectives(name):
    def loss(p, x):
        return sum(jnp.sin(x[:, : len(w)] @ w).mean() for w in p)

    zero = zpp.Zero(mesh_of("2x2"), **EXACT_PLANS[name])
    params = normal([(4 * n, n) for n in range(1, 9)])
    hops = [c for c in traffic(zero, loss, params, X) if c.kind != "all-reduce"]
    assert len(hops) == 4
    assert_close(sharded_step(zero, loss, params, X), one_device_step(loss, params, X))


def test_every_hop_and_codec_has_a_name_for_the_profiler():
    zero = plan("hpZ", quantized_weights=True, quantized_gradients=True)
    compiled = compile_step(zero, *MODELS["scan"], X)
    names = set(re.findall(r"\b(?:weights|gradients)_[a-z_]+", compiled.as_text()))
    stages = ("encode", "cross_node", "in_node", "decode")
    assert names >= {f"{what}_{stage}" for what in ("weights", "gradients") for stage in stages}
    hops = [c for c in hlo.collectives(compiled, 2) if c.kind != "all-reduce"]
    assert all(("cross_node" if c.cross_node else "in_node") in c.name for c in hops)


def test_on_one_device_the_program_is_plain_jits():
    def operations(lowered):
        return sorted(re.findall(r"stablehlo\.\w+", lowered.as_text()))

    zero = zpp.Zero.plus_plus(mesh_of("1x1"), compute_dtype=jnp.bfloat16)
    model = GPT(width=32, context=8, remat=True)
    plain = operations(steps.lower_plain(zero, model, pinned=False))
    assert "stablehlo.dot_general" in plain
    assert operations(steps.lower(zero, model)) == plain
    assert operations(steps.lower(dataclasses.replace(zero, force_codecs=True), model)) != plain
    assert zero.compiler_options == {}
