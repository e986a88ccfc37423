"""What `Zero.report` says. Its traffic is checked beside the compiled program's."""

import jax
import jax.numpy as jnp
import optax
import pytest

import zeropp_jax as zpp
from helpers import mesh_of, mlp, mlp_loss, normal


@pytest.mark.parametrize(
    ("mesh", "options", "inactive"),
    [
        ("2x4", {}, set()),
        ("1x8", {}, {"hpZ", "qgZ cross-node"}),
        ("8x1", {}, {"qgZ in-node"}),
        ("1x1", {}, {"qwZ", "hpZ", "qgZ in-node", "qgZ cross-node"}),
        ("1x1", dict(force_codecs=True), {"hpZ"}),
        ("2x4", dict(min_shard_size=2**20), {"qwZ", "hpZ", "qgZ in-node", "qgZ cross-node"}),
    ],
)
def test_options_that_do_nothing_are_shown_as_inactive(mesh, options, inactive):
    report = zpp.Zero.plus_plus(mesh_of(mesh), **options).report(mlp_loss, *mlp())
    assert {name for name, state in report.options.items() if "inactive" in state} == inactive
    assert str(report).count("inactive") == len(inactive)


def test_the_moments_of_a_16_bit_leaf_count_as_the_optimizer_holds_them():
    zero, (params, x) = zpp.Zero(mesh_of()), mlp()
    params["layers"][0] = params["layers"][0].astype(jnp.bfloat16)
    state = zero.shard_optimizer(optax.adam(1)).init(params).tx_state[0]
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state.mu))
    assert zero.report(mlp_loss, params, x).moment_bytes == held


def test_true_stands_for_the_documented_recipes():
    options = zpp.Zero.plus_plus(mesh_of()).report(mlp_loss, *mlp()).options
    recipes = [options[name] for name in ("qwZ", "qgZ in-node", "qgZ cross-node")]
    assert recipes == ["int8/256", "int8/128 Hadamard", "int4/128 Hadamard"]
    assert set(zpp.Zero(mesh_of()).report(mlp_loss, *mlp()).options.values()) == {"off"}


def test_each_leaf_is_described_from_abstract_arrays_even_under_strict():
    def loss(p, x):
        y = jnp.tanh(x @ p["dense"] + p["bias"]) @ jnp.sort(p["sorted"])
        return (y @ p["narrow"]).sum() + (x[:, :131] @ p["odd"]).sum(), "aux"

    shapes = {"dense": (192, 192), "bias": (192,), "sorted": (192, 128), "narrow": (128, 128)}
    params = normal(shapes | {"odd": (131, 131), "unused": (6,)})
    zero = zpp.Zero.plus_plus(mesh_of("3x2"), strict=True)
    report = zero.report(loss, zero.abstract(params), jax.ShapeDtypeStruct((6, 192), jnp.float32))
    assert {leaf.path: (leaf.shards, leaf.status, leaf.fallbacks) for leaf in report.leaves} == {
        "dense": (6, "compressed", ()),
        "bias": (6, "uncompressed", ()),
        "sorted": (6, "fallback", ("sort",)),
        "narrow": (2, "compressed", ()),
        "odd": (1, "compressed", ()),
        "unused": (6, "local", ()),
    }
    on_device = (x.addressable_shards[0].data for x in jax.tree.leaves(zero.shard_params(params)))
    assert report.parameter_bytes == sum(x.nbytes for x in on_device)
    lines = {line.split()[0]: line for line in str(report).splitlines() if line}
    assert "replicated" in lines["odd"]
    assert "3 copies" in lines["narrow"]
    assert "test_report.py" in lines["sorted"]
    assert "at least" in lines["cross-node"]
    assert lines["kernels"].split() == ["kernels", "xla"]


@pytest.mark.quick
def test_a_leafs_note_gives_the_reasons_for_its_route():
    def loss(p, x):
        return (x @ p["tied"] @ p["once"] @ p["tied"] + p["bias"]).sum()

    params = normal({"bias": (128,), "once": (128, 128), "tied": (128, 128)})
    report = zpp.Zero(mesh_of()).report(loss, params, normal((8, 128)))
    notes = [leaf.note for leaf in report.leaves]
    assert notes == ["small", "", "used more than once, so kept whole in each node"]


@pytest.mark.quick
def test_a_report_leaks_no_tracer():
    with jax.checking_leaks():
        report = zpp.Zero(mesh_of()).report(mlp_loss, *mlp(), trainable=False)
    assert report.trained_bytes == 0


@pytest.mark.parametrize(
    ("options", "copies", "buffers"),
    [
        (dict(stage=1), 2, 4),
        (dict(stage=2), 2, 0),
        (dict(stage=3), 2 / 8, 0),
        (dict(secondary_partition=True), 2 / 4, 0),
        (dict(secondary_partition=True, quantized_weights=True), (1 + 4 / 256) / 4, 0),
    ],
    ids=str,
)
def test_memory_in_bytes_a_parameter(options, copies, buffers):
    report = zpp.Zero(mesh_of(), compute_dtype=jnp.bfloat16, **options).report(mlp_loss, *mlp())
    got = report.parameter_bytes, report.weight_copy_bytes, report.gradient_buffer_bytes
    assert [n / report.parameters for n in got] == pytest.approx([4 / 8, copies, buffers], abs=1e-3)
