"""Mid-rise codes have no zero level and no spare value, yet keep the promises of the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
import zeropp_jax as zpp
from gpt import GPT
from helpers import (
    compile_refreshing_step,
    mesh_of,
    normal,
    one_device_step,
    relative_error,
    sharded_step,
)
from lib import hlo

# The relative L2 error of an unbiased quantizer whose mean squared error is Max's, on a Gaussian.
ERRORS = {bits: (x / (1 - x)) ** 0.5 for bits, x in {1: 0.3634, 2: 0.1188, 3: 0.03744}.items()}


@pytest.mark.parametrize("bits", ERRORS)
def test_the_error_is_the_theorys_at_any_magnitude_and_has_no_bias(bits):
    x = normal((3, 2**14), scale=1) * np.float32([[1], [1e-30], [1e30]])
    q = pk.quantize(x, bits=bits, block_size=256, mid_rise=True)
    assert q.codes.nbytes + q.scales.nbytes == x.size * (bits + 16 / 256) / 8
    for got, want in zip(np.float64(pk.dequantize(q)), np.float64(x), strict=True):
        got, want = got / np.abs(want).max(), want / np.abs(want).max()
        assert relative_error(got, want) == pytest.approx(ERRORS[bits], rel=0.03)
        assert got @ want == pytest.approx(want @ want, rel=1e-3)


def loss(w, x):
    return jnp.sum(jnp.sin(x @ w))


@pytest.mark.parametrize(
    ("mesh", "options", "microbatches"),
    [
        ("2x2", dict(overlap=True), 1),
        ("4x1", {}, 2),
        pytest.param("2x4", dict(overlap=True), 2, marks=pytest.mark.slow),
    ],
)
def test_an_owner_does_not_round_its_own_nodes_term(mesh, options, microbatches):
    zero = zpp.Zero.from_recipe(mesh_of(mesh), "g2w1", quantized_weights=False, **options)
    w, x, nodes = normal((256, 256), scale=0.1), normal((256, 256), 1, 1), zero.mesh.shape["node"]
    x[len(x) // nodes :] = 0  # Only the first node has a gradient.
    got = sharded_step(zero, loss, w, x, microbatches=microbatches)[1]
    want = one_device_step(loss, w, x)[1]
    shards = [y.reshape(zero.mesh.shape["local"], nodes, -1).swapaxes(0, 1) for y in (got, want)]
    own, *others = map(relative_error, *shards)
    assert own < 0.01
    assert others == pytest.approx([ERRORS[2]] * (nodes - 1), rel=0.1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_reaches_every_shard_that_it_is_in(bad):
    zero, x = zpp.Zero.from_recipe(mesh_of("2x2"), "g3w1"), normal((8, 256), 1, 1)
    x[-1, [5, 70]] = bad  # One of those rows of the gradient belongs to each node.
    got = sharded_step(zero, lambda w, x: jnp.sum(x @ w), normal((256, 256)), x)[1]
    assert list(np.flatnonzero(~np.isfinite(got).all(1))) == [5, 70]


def test_a_sign_coded_copy_follows_its_masters_and_heals():
    zero = zpp.Zero.from_recipe(mesh_of("2x2"), "g2w1", compute_dtype=jnp.bfloat16)
    w, refresh = normal((256, 256), scale=0.05), jax.jit(zero.refresh_weight_copy)
    copy = zero.init_weight_copy(zero.shard_params(w))
    for seed in range(1, 30):
        w = w + normal(w.shape, seed, 3e-4)
        copy = refresh(copy, zero.shard_params(w))
        assert not copy.stale
    assert 0.003 < relative_error(copy.values[""], w) < 0.012  # It has moved by 3%.
    copy = refresh(copy, zero.shard_params(-w))
    assert copy.stale
    np.testing.assert_array_equal(copy.values[""], (-w).astype(jnp.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "mesh", "microbatches", "most"),
    [("g3w1", "2x4", 1, 4.7), ("g2w1", "2x4", 4, 3.7), ("g2w1", "3x2", 1, 7)],
)
def test_a_gpts_compiled_step(recipe, mesh, microbatches, most):
    zero = zpp.Zero.from_recipe(mesh_of(mesh), recipe, compute_dtype=jnp.bfloat16, strict=True)
    model, (nodes, local_size) = GPT(width=256, layers=4), zero.mesh.axis_sizes
    tokens = zero.shard_batch(np.zeros((zero.mesh.size * microbatches, 33), np.int32))
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    compiled = compile_refreshing_step(
        zero, model.loss, params, tokens, None, microbatches=microbatches
    )
    size = sum(x.size for x in jax.tree.leaves(params))
    assert hlo.bits_per_parameter(hlo.collectives(compiled, local_size), size, nodes) <= most


@pytest.mark.quick
def test_recipes_are_plans_with_overrides():
    mesh = mesh_of()
    assert zpp.Zero.from_recipe(mesh, "default", overlap=True) == zpp.Zero.plus_plus(
        mesh, overlap=True
    )
    zero = zpp.Zero.from_recipe(mesh, "g2w1")
    w, x = (
        jax.ShapeDtypeStruct((256, 256), jnp.float32),
        jax.ShapeDtypeStruct((8, 256), jnp.float32),
    )
    options = zero.report(loss, w, x, weight_copy=jax.eval_shape(zero.init_weight_copy, w)).options
    assert options["weight differences"] == "signs/128"
    assert options["qgZ cross-node"] == "2-bit mid-rise/64 Hadamard"
    assert zero.report(loss, w, x).options["weight differences"].startswith("inactive")
    with pytest.raises(ValueError, match=r"name='g1w1' .* one of .*'g2w1'"):
        zpp.Zero.from_recipe(mesh, "g1w1")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zpp.Codec(4, mid_rise=True), "mid_rise=True with bits=4"),
        (lambda: zpp.Codec(1, 2048), "from 32 to 1024"),
        (lambda: zpp.Codec(True), "bits=True"),
        (lambda: zpp.Zero(mesh_of(), weight_differences=5), "weight_differences=5"),
        (
            lambda: jax.eval_shape(
                lambda x: pk.requantize_sum(jax.vmap(pk.quantize)(x), bits=3),
                np.ones((2, 256), "f"),
            ),
            "neither reads nor writes mid-rise",
        ),
    ],
)
def test_bad_formats_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
