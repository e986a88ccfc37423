"""Traffic, counted in the compiled program."""

import jax
import jax.numpy as jnp
import pytest

import zeropp_jax as zpp
from gpt import GPT
from helpers import FLAG_BITS, GAIN_BITS, mesh_of, mlp, mlp_loss, traffic
from lib import hlo

QWZ, HPZ, QGZ = (
    {name: True} for name in ("quantized_weights", "secondary_partition", "quantized_gradients")
)
PAPER = zpp.Codec(4, 2048), zpp.Codec(4, 2048)


def count(zero, loss, params, batch):
    """Cross-node bits a parameter and the collectives, after checking the report against them."""
    found, report = traffic(zero, loss, params, batch), zero.report(loss, params, batch)
    assert report.cross_node_bytes == pytest.approx(sum(c.cross_node for c in found), rel=0.01)
    assert report.in_node_bytes == pytest.approx(sum(c.in_node for c in found), rel=0.05)
    assert all(c.elements == 1 for c in found if c.kind == "all-reduce")
    return hlo.bits_per_parameter(found, report.parameters, report.nodes), found


def gpt(**options):
    model, tokens = GPT(width=256, context=64, **options), jax.ShapeDtypeStruct((24, 9), jnp.int32)
    return model.loss, jax.eval_shape(model.init, jax.random.key(0), tokens), tokens


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, 16 + 16 + 16),
        (dict(reduce_dtype=jnp.float32), 16 + 16 + 32),
        (dict(stage=0), 16 + 16),
        (dict(stage=1), 16 + 16),
        (dict(stage=2), 16 + 16),
        (QWZ, 8.125 + 8.125 + 16),
        (HPZ, 16 + 16),
        (QGZ, 16 + 16 + 4.25),
        (QWZ | HPZ | QGZ, 8.125 + 4.25),
        (QWZ | HPZ | dict(quantized_gradients=PAPER), 8.125 + 4 + 32 / 2048),
        (QWZ | QGZ | dict(stage=1), 8.125 + 4.25),
    ],
    ids=str,
)
def test_each_option_sends_what_arithmetic_says(options, want):
    zero = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16, **options)
    want += FLAG_BITS * ("quantized_gradients" in options)
    assert count(zero, mlp_loss, *mlp())[0] == pytest.approx(want + GAIN_BITS, abs=0.01)


@pytest.mark.parametrize(
    ("mesh", "model"),
    [
        ("2x4", dict(remat=True)),
        # Mostly the tied embedding.
        pytest.param("2x4", dict(scan=False, vocabulary=8000), marks=pytest.mark.slow),
        pytest.param(
            "3x2", dict(layers=2), marks=pytest.mark.slow
        ),  # Nothing that three nodes divide.
        pytest.param("3x2", dict(layers=3, remat=True), marks=pytest.mark.slow),  # Only the layers.
        pytest.param("8x1", dict(layers=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_zero_plus_plus_sends_at_most_12_8_bits_and_no_weight_backward(mesh, model):
    zero = zpp.Zero.plus_plus(mesh_of(mesh), compute_dtype=jnp.bfloat16, strict=True)
    bits, found = count(zero, *gpt(**model))
    assert 12.375 < bits <= 12.8
    backward = [c for c in found if c.cross_node and "transpose(" in c.name]
    assert backward
    assert all("gradients" in c.name for c in backward)


@pytest.mark.slow
@pytest.mark.parametrize("model", [dict(), dict(remat=True), dict(scan=False, remat=True)], ids=str)
def test_the_baseline_sends_no_more_than_48_bits(model):
    bits, found = count(zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16), *gpt(**model))
    assert 47 < bits <= 48
    assert any(c.cross_node and "transpose(" in c.name and "weights" in c.name for c in found)


def test_one_node_sends_nothing_across_nodes():
    zero = zpp.Zero.plus_plus(mesh_of("1x8"), compute_dtype=jnp.bfloat16)
    found, report = traffic(zero, mlp_loss, *mlp()), zero.report(mlp_loss, *mlp())
    assert sum(c.cross_node for c in found) == report.cross_node_bytes == 0
    assert sum(c.in_node for c in found) == pytest.approx(report.in_node_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("collective", "in_node", "cross_node"),
    [
        (lambda x: jax.lax.all_gather(x, "node", tiled=True), 0, 4),
        (lambda x: jax.lax.all_gather(x, "local", tiled=True), 4 * 3, 0),
        (lambda x: jax.lax.all_to_all(x, "node", 0, 0, tiled=True), 0, 4 / 2),
        (lambda x: jax.lax.psum_scatter(x, "node", tiled=True), 0, 4 / 2),
        (lambda x: jax.lax.psum(x, ("node", "local")), 0, 4 * 2 * 7 / 8),
        (lambda x: jax.lax.ppermute(x, "node", [(0, 1), (1, 0)]), 0, 4),
    ],
)
def test_the_counter_on_collectives_with_known_traffic(collective, in_node, cross_node):
    def thrice(xs):
        return jax.lax.map(collective, xs)

    mesh, spec = mesh_of(), jax.P(None, ("node", "local"))
    f = jax.jit(jax.shard_map(thrice, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    (found,) = hlo.collectives(f.lower(jnp.ones((3, 8 * 16))).compile(), 4)
    assert (found.in_node, found.cross_node) == (3 * 64 * in_node, 3 * 64 * cross_node)


@pytest.mark.parametrize(
    ("collective", "in_node", "cross_node"),
    [
        (lambda x, axes: jax.lax.all_gather(x, axes, tiled=True), 3 * 7, 7),
        (lambda x, axes: jax.lax.all_to_all(x, axes, 0, 0, tiled=True), 4 * 3 / 8, 4 * 4 / 8),
    ],
)
def test_the_counter_with_rings(collective, in_node, cross_node):
    axes = "node", "local"
    specs = dict(mesh=mesh_of(), in_specs=jax.P(axes), out_specs=jax.P(axes), check_vma=False)
    f = jax.jit(jax.shard_map(lambda x: collective(x, axes), **specs))
    module = hlo.Module(f.lower(jnp.ones(8 * 16)).compile(), 4, rings=True)
    (found,) = (c for line in module.lines[module.entry] for c in module.collectives(line))
    assert (found.in_node, found.cross_node) == pytest.approx((64 * in_node, 64 * cross_node))
