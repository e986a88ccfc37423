"""The public functions on the XLA back end, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import codec_cases
import pallas_kernels as pk
from helpers import mesh_of, normal, numpy_round_trip, relative_error


def stacked(arrays):
    return jax.tree.map(lambda *x: jnp.stack(x), *arrays)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize(
    ("shape", "block_size", "dtype"),
    [
        ((), 256, jnp.float32),
        ((3,), 8, jnp.bfloat16),
        ((7, 13), 32, jnp.float16),
        ((2305,), 128, jnp.float32),
        ((5, 3, 1000), 2048, jnp.bfloat16),
        ((64, 256), 256, jnp.float16),
    ],
)
def test_round_trip_is_numpys(shape, block_size, dtype, bits):
    x = jnp.asarray(normal(shape), dtype)
    q = pk.quantize(x, bits=bits, block_size=block_size)
    got = pk.dequantize(q)
    assert (got.shape, got.dtype, q.block_size) == (shape, jnp.float32, block_size)
    assert q.codes.nbytes == -(-x.size // block_size) * block_size * bits // 8
    want, scales = numpy_round_trip(x, bits, block_size)
    error = np.abs(np.ravel(got) - np.asarray(x, np.float64).ravel())
    assert (error <= 0.5001 * scales).all()
    assert np.mean(np.abs(np.ravel(got) - want) > 1e-4 * scales) < 0.02  # Halfway goes either way.
    np.testing.assert_array_equal(pk.dequantize(q, dtype=dtype), got.astype(dtype))


def test_int4_packs_each_element_with_the_one_half_a_block_later():
    q = pk.quantize(jnp.array([1.0, -2, 3, -7, 7, 0, -1, 5]), bits=4, block_size=8)
    assert np.asarray(q.codes).view(np.uint8).tolist() == [[0x71, 0x0E, 0xF3, 0x59]]
    np.testing.assert_allclose(q.scales, [1], rtol=1e-6)


def test_int2_packs_four_elements_a_quarter_of_a_block_apart():
    q = pk.quantize(jnp.array([3.0, -2, 1, 3, -3, 0, 2, -1]), bits=2, block_size=8)
    assert np.asarray(q.codes).view(np.uint8).tolist() == [[0b01_11_00_01, 0b00_00_01_11]]


def test_the_hadamard_format_is_the_documented_one():
    signs = [1 - 2 * (0xD2227888 >> i & 1) for i in range(32)]
    matrix = np.diag(signs) @ scipy.linalg.hadamard(32)
    x = normal((9, 64)) * np.logspace(-2, 2, 64, dtype=np.float32)
    rounded, _ = numpy_round_trip(x.reshape(-1, 32) @ matrix / 32, 4, 64)
    got = pk.dequantize(pk.quantize(x, bits=4, block_size=64, hadamard=True))
    assert relative_error(got.reshape(-1, 32), rounded.reshape(-1, 32) @ matrix.T) < 1e-6


@pytest.mark.parametrize("peak", [1e-30, 1, 1e38])
@pytest.mark.parametrize("shape", [(), (7, 13), (2305,)])
def test_hadamard_sums_keep_any_shape_and_magnitude(shape, peak):
    x = (1 + normal((2, *shape))) * np.float32(peak / 4)
    stack = stacked([pk.quantize(part, hadamard=True) for part in x])
    assert relative_error(pk.dequantize_sum(stack), x.sum(0)) < 0.01
    assert relative_error(pk.dequantize(pk.requantize_sum(stack, bits=4)), x.sum(0)) < 0.11


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_hadamard_keeps_groups_of_zeros_and_non_finite_blocks(bad):
    x = normal((2, 128))
    x[0, 32:64], x[1, 7] = 0, bad
    got = pk.dequantize(pk.quantize(x, bits=4, block_size=128, hadamard=True))
    np.testing.assert_array_equal(got[0, 32:64], 0)
    assert np.isfinite(got).sum(1).tolist() == [128, 0]


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros_and_an_empty_array_stays_empty(bits):
    x = np.zeros(600, np.float32)
    x[0] = 3
    np.testing.assert_array_equal(pk.dequantize(pk.quantize(x, bits=bits))[1:], 0)
    assert pk.dequantize(pk.quantize(jnp.zeros((0, 3)), bits=bits)).shape == (0, 3)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("peak", [1e-34, 1e-12, 3e38])
def test_extreme_magnitudes_keep_their_precision(peak, bits):
    x = np.linspace(-1, 1, 256, dtype=np.float32) * np.float32(peak)
    got = np.asarray(pk.dequantize(pk.quantize(x, bits=bits)), np.float64)
    assert np.abs(got - x).max() <= 0.501 * peak / (2 ** (bits - 1) - 1)


def test_the_largest_float16_stays_finite():
    x = jnp.full(8, 65504, jnp.float16)
    np.testing.assert_array_equal(pk.dequantize(pk.quantize(x), dtype=jnp.float16), x)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_block_and_no_other(bad, bits):
    x = normal((2, 64, 256))
    x[1, 5, 200] = bad
    stack = stacked([pk.quantize(part, bits=bits) for part in x])
    for y in (
        pk.dequantize(stack)[1],
        pk.dequantize_sum(stack),
        pk.dequantize(pk.requantize_sum(stack, bits=4)),
    ):
        assert np.isfinite(y).sum(1).tolist() == [0 if row == 5 else 256 for row in range(64)]


@pytest.mark.parametrize(("bits", "out_bits"), [(8, 4), (4, 4), (4, 8), (2, 4), (8, 2)])
def test_sums_are_taken_in_float32(bits, out_bits):
    terms = [pk.quantize(x, bits=bits, block_size=128) for x in normal((8, 9, 77))]
    want = sum(np.asarray(pk.dequantize(q), np.float64) for q in terms)
    np.testing.assert_allclose(pk.dequantize_sum(stacked(terms)), want, atol=1e-6)
    fused = pk.requantize_sum(stacked(terms), bits=out_bits)
    _, scales = numpy_round_trip(want, out_bits, 128)
    assert (fused.bits, fused.shape) == (out_bits, (9, 77))
    assert (np.abs(pk.dequantize(fused) - want).ravel() <= 0.501 * scales).all()


@pytest.mark.parametrize("name", codec_cases.CASES)
def test_the_operations_on_rows_match_numpy(name):
    case = codec_cases.named(name)
    case.verify(case.function("xla")(*case.operands))


def test_it_works_under_vmap_and_in_a_checked_shard_map():
    def round_trip(x):
        return pk.dequantize(pk.quantize(x, bits=4, block_size=32))

    x, rows = normal((8, 50)), jax.P(("node", "local"))
    want = np.stack([round_trip(row) for row in x])
    np.testing.assert_allclose(jax.vmap(round_trip)(x), want, rtol=1e-6)
    mapped = jax.shard_map(round_trip, mesh=mesh_of(), in_specs=rows, out_specs=rows)
    np.testing.assert_allclose(jax.jit(mapped)(x), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bits=5), "bits=5 .* use 1, 2, 3, 4 or 8"),
        (dict(hadamard=True, block_size=16), "hadamard=True .* blocks of 32 or more"),
        (dict(bits=8.0, block_size=512), "bits=8.0 "),
        (dict(hadamard=32), "hadamard=32 "),
        (dict(block_size=0), "block_size=0 .* power of two from 8 to 4096"),
        (dict(bits=4, block_size=255), "block_size=255"),
        (dict(implementation="triton"), "implementation='triton' .* use 'mosaic_gpu', 'xla'"),
        (dict(implementation="mosaic_tpu"), "'mosaic_tpu' cannot run here: it needs a TPU"),
        (dict(implementation="mosaic_gpu"), "'mosaic_gpu' cannot run here: it needs .* Use 'xla'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pk.quantize(jnp.ones(8), **options)


@pytest.mark.quick
def test_numpys_scalars_name_the_same_format():
    def traced(bits, block_size, hadamard):
        def f(x):
            q = pk.quantize(x, bits=bits, block_size=block_size, hadamard=hadamard)
            return pk.requantize_sum(jax.tree.map(lambda x: x[None], q), bits=bits)

        jax.clear_caches()  # Equal arguments would share one trace.
        program = jax.jit(f).trace(np.ones(256, np.float32))
        return str(program.jaxpr), repr(program.out_info)

    assert traced(np.int64(4), np.int32(128), np.True_) == traced(4, 128, True)


def test_bad_arrays_are_refused():
    with pytest.raises(ValueError, match=r"x\.dtype=int32 .* use float32"):
        pk.quantize(jnp.arange(8))
    q = pk.quantize(jnp.ones(8))
    with pytest.raises(ValueError, match="dtype=int8"):
        pk.dequantize(q, dtype=jnp.int8)
    with pytest.raises(ValueError, match="nothing to sum over"):
        pk.dequantize_sum(q)
    with pytest.raises(ValueError, match="one scale for each block"):
        pk.dequantize(pk.Quantized(q.codes, jnp.ones(2), q.shape, q.bits))
    with pytest.raises(ValueError, match="257 elements does not fit in 256"):
        pk.dequantize(pk.Quantized(q.codes, q.scales, (257,), q.bits))


@pytest.mark.parametrize("implementation", [None, "xla", "mosaic_tpu"])
def test_a_straight_through_estimator_works_on_every_back_end(implementation):
    def loss(x):
        q = pk.quantize(x, implementation=implementation)
        rounded = pk.dequantize(q, implementation=implementation)
        return jnp.sum(x + jax.lax.stop_gradient(rounded - x))

    assert jax.eval_shape(jax.grad(loss), jnp.ones(256)).shape == (256,)
