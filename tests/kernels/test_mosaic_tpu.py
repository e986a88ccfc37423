"""The TPU kernels without a TPU: in Pallas's interpreters, and lowered for one."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
import zeropp_jax as zpp
from helpers import assert_close, deep, mesh_of, mlp, mlp_loss, normal, numpy_round_trip, own_mesh

TPU = dict(implementation="mosaic_tpu")


# The simulator models a TPU's memories, and fills what no one has written with NaN. It is slow.
SIMULATOR, PLAIN = pltpu.InterpretParams(), True


@pytest.fixture
def interpreter(request):
    with pltpu.force_tpu_interpret_mode(getattr(request, "param", PLAIN)):
        yield


def numpy_decode(q):
    codes = np.asarray(q.codes).view(np.uint8).astype(np.int64)
    fields = np.concatenate([codes >> shift for shift in range(0, 8, q.bits)], -1) % 2**q.bits
    signed = np.where(fields < 2 ** (q.bits - 1), fields, fields - 2**q.bits)
    return signed * np.asarray(q.scales, np.float64)[..., None]


def assert_encodes(q, x):
    _, scales = numpy_round_trip(x, q.bits, q.block_size)
    np.testing.assert_allclose(np.repeat(q.scales, q.block_size), scales, rtol=1e-5)
    assert (np.abs(numpy_decode(q) - np.asarray(x, np.float64)).ravel() <= 0.501 * scales).all()


def stacked(terms, **options):
    return jax.tree.map(lambda *x: jnp.stack(x), *(pk.quantize(x, **options) for x in terms))


def kernel_calls(f, *args):
    """The kernels in `f` when it is lowered for a TPU, by name."""
    text = jax.jit(f).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return collections.Counter(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text))


# Part of a tile, a whole one, and several of which the last is ragged.
@pytest.mark.parametrize(
    ("interpreter", "shape", "dtype", "bits"),
    [
        (PLAIN, (3, 8), jnp.float16, 2),
        (PLAIN, (128, 256), jnp.bfloat16, 8),
        (SIMULATOR, (2100, 128), jnp.float32, 4),
        (PLAIN, (130, 4096), jnp.bfloat16, 2),
    ],
    indirect=["interpreter"],
)
def test_quantize_and_dequantize_are_numpys(interpreter, shape, dtype, bits):
    x = (normal(shape) * np.logspace(-2, 2, shape[0])[:, None]).astype(dtype)
    x[1] = 0
    q = pk.quantize(x, bits=bits, block_size=shape[1], **TPU)
    assert_encodes(q, x)
    got = pk.dequantize(q, dtype=dtype, **TPU)
    np.testing.assert_array_equal(
        got, numpy_decode(q).astype(np.float32).astype(dtype), strict=True
    )


@pytest.mark.parametrize(
    ("interpreter", "shape", "bits", "out_bits"),
    [(PLAIN, (19, 5, 128), 8, 4), (SIMULATOR, (2, 131, 2048), 4, 8), (PLAIN, (3, 9, 32), 2, 2)],
    indirect=["interpreter"],
)
def test_the_sums_are_numpys(interpreter, shape, bits, out_bits):
    stack = stacked(normal(shape), bits=bits, block_size=shape[2], implementation="xla")
    want = numpy_decode(stack).sum(0)
    np.testing.assert_allclose(pk.dequantize_sum(stack, **TPU), want, atol=1e-5)
    assert_encodes(pk.requantize_sum(stack, bits=out_bits, **TPU), want)


def test_a_non_finite_value_spoils_its_block_and_no_other(interpreter):
    x = normal((2, 32, 128))
    x[0, 3, 100], x[1, 9, 1] = np.nan, -np.inf
    stack = stacked(x, block_size=128, **TPU)
    y = pk.dequantize(pk.requantize_sum(stack, bits=4, **TPU), **TPU)
    assert np.isfinite(y).sum(1).tolist() == [0 if row in (3, 9) else 128 for row in range(32)]


def all_kernels(x, bits=8, block_size=256, terms=3, implementation="mosaic_tpu"):
    q = pk.quantize(x, bits=bits, block_size=block_size, implementation=implementation)
    stack = jax.tree.map(lambda part: jnp.broadcast_to(part, (terms, *part.shape)), q)
    return (
        pk.dequantize(q, dtype=x.dtype, implementation=implementation),
        pk.requantize_sum(stack, bits=4, implementation=implementation).codes,
    )


EACH_ONCE = {"quantize": 1, "dequantize": 1, "requantize_sum": 1}


@pytest.mark.parametrize(
    ("block_size", "dtype", "bits"),
    [(8, jnp.float16, 2), (64, jnp.float32, 8), (128, jnp.bfloat16, 4), (4096, jnp.float32, 2)],
)
def test_the_formats_lower_for_a_tpu(block_size, dtype, bits):
    x = jax.ShapeDtypeStruct((3001, 307), dtype)
    assert kernel_calls(lambda x: all_kernels(x, bits, block_size, terms=512), x) == EACH_ONCE


def test_the_kernels_hold_nothing_of_64_bits_in_64_bit_mode(monkeypatch, capsys):
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, debug=True))
    with jax.enable_x64(True):
        kernel_calls(all_kernels, jax.ShapeDtypeStruct((300, 256), jnp.bfloat16))
    widths = re.findall(r"(?:constant \S+ : |\dx)[if](\d+)", capsys.readouterr().out)
    assert max(map(int, widths)) == 32


def test_they_work_under_vmap(interpreter):
    x = normal((3, 2, 256))
    q = jax.vmap(lambda x: pk.quantize(x, **TPU))(x)
    assert_encodes(q, x)
    got = jax.vmap(lambda q: pk.dequantize(q, **TPU))(q)
    np.testing.assert_array_equal(got, numpy_decode(q).astype(np.float32))


def test_a_sharded_array_needs_a_shard_map():
    sharding = jax.NamedSharding(mesh_of(), jax.P("local"))
    with pytest.raises(NotImplementedError, match="shard_map"):
        kernel_calls(all_kernels, jax.ShapeDtypeStruct((8, 256), jnp.float32, sharding=sharding))


def test_they_run_only_by_name_and_only_on_a_tpu():
    x = normal((2, 256))
    assert not kernel_calls(lambda x: all_kernels(x, implementation=None), x)
    with pltpu.force_tpu_interpret_mode(PLAIN):
        jax.eval_shape(all_kernels, x)
    for f in all_kernels, jax.vmap(all_kernels):
        with pytest.raises(ValueError, match="'mosaic_tpu' cannot run here: it needs a TPU"):
            f(x)


def test_results_vary_as_the_input_does_in_a_checked_shard_map():
    @jax.shard_map(mesh=mesh_of(), in_specs=jax.P("local"), out_specs=jax.P("local"))
    def f(x):
        results = all_kernels(x)
        assert [jax.typeof(y).manual_axis_type.varying for y in results] == [{"local"}] * 2
        return results

    assert kernel_calls(f, jax.ShapeDtypeStruct((4, 8192), jnp.bfloat16)) == EACH_ONCE


def step_of(zero):
    params, batch = mlp(layers=1, width=128)
    return zero.value_and_grad(mlp_loss), zero.shard_params(params), zero.shard_batch(batch)


def test_an_interpreted_step_is_the_xla_paths():
    def run(implementation):
        f, *args = step_of(zpp.Zero.plus_plus(mesh_of("2x2"), implementation=implementation))
        return jax.device_get(jax.jit(f)(*args))

    # The simulator calls back to Python, which `jax.checkpoint` refuses.
    with pltpu.force_tpu_interpret_mode(PLAIN):
        got = run("mosaic_tpu")
    assert_close(got, run("xla"))


@pytest.mark.parametrize("axes", [dict(node=2, local=4), dict(node=2, local=2, model=2)])
def test_a_step_lowers_for_tpus(axes):
    zero = zpp.Zero.plus_plus(own_mesh(**axes), compute_dtype=jnp.bfloat16, **TPU)
    f, *args = step_of(zero)
    assert kernel_calls(f, *args).keys() == EACH_ONCE.keys()
    assert zero.report(mlp_loss, *args).backend == "mosaic_tpu"


def test_a_scanned_rematerialized_step_with_microbatches_lowers_for_tpus():
    zero = zpp.Zero.plus_plus(mesh_of(), compute_dtype=jnp.bfloat16, **TPU)
    loss, params, _ = deep(scan=True, wrapper=jax.checkpoint)
    f, batch = zero.value_and_grad(loss, microbatches=2), zero.shard_batch(normal((16, 512)))
    assert kernel_calls(f, zero.abstract(params(3)), batch).keys() >= {"quantize", "dequantize"}


def test_a_codecs_own_choice_comes_before_the_plans():
    on_xla = zpp.Codec(implementation="xla")
    zero = zpp.Zero.plus_plus(mesh_of(), quantized_gradients=(on_xla, on_xla), **TPU)
    f, *args = step_of(zero)
    assert kernel_calls(f, *args).keys() == {"quantize", "dequantize"}
    assert zero.report(mlp_loss, *args).backend == "mosaic_tpu, xla"


def test_weight_differences_run_on_the_plans_kernels():
    zero = zpp.Zero(mesh_of(), secondary_partition=True, **TPU)
    _, params, _ = step_of(zero)
    copy = jax.eval_shape(zero.init_weight_copy, params)
    assert kernel_calls(zero.refresh_weight_copy, copy, params) == {"quantize": 1, "dequantize": 1}


def test_a_sum_returns_to_its_copies_on_the_codecs_kernels():
    link = zpp.collectives.reduce_gradients(codecs=(None, zpp.Codec(4, 64, **TPU)))

    @jax.shard_map(mesh=mesh_of(), in_specs=jax.P(("node", "local")), out_specs=jax.P())
    def f(gradient):
        return link.update(gradient, link.init(gradient))[0]

    calls = kernel_calls(f, jax.ShapeDtypeStruct((512, 512), jnp.float32))
    assert calls == {"quantize": 2, "dequantize": 2}
