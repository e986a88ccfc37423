"""Each of the five operations on rows, with arguments, and a check of its results in NumPy."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from pallas_kernels import _internal
from pallas_kernels._format import BITS, Encoding
from pallas_kernels._rows import Cut, Rows

SPECIAL = np.nan, -np.inf, 0
HADAMARD = np.diag([1 - 2 * (0xD2227888 >> i & 1) for i in range(32)]) @ scipy.linalg.hadamard(32)


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    operands: tuple
    options: dict
    check: Callable

    def function(self, implementation, **changed):
        return bound(self.operation, implementation, **self.options | changed)

    def verify(self, results):
        with np.errstate(invalid="ignore"):
            self.check(*jax.tree.leaves(results))


def bound(operation, implementation, *, encoding, **options):
    """One of the five operations on one back end, as a function of its operands."""
    encoding = dataclasses.replace(encoding, implementation=implementation)
    return functools.partial(getattr(_internal, operation), encoding=encoding, **options)


def positions(rows, encoding):
    """`(*leading, padded length)`: where each element is in the flat array, or -1 for padding."""
    numbers = np.arange(math.prod(rows.shape)).reshape(rows.shape)
    found = np.full(
        (*rows.leading, -(-rows.length // encoding.block_size) * encoding.block_size), -1
    )
    for row in np.ndindex(rows.leading):
        index, piece = [slice(None)] * numbers.ndim, 0
        for axis, i in zip(rows.axes, row, strict=True):
            if isinstance(axis, Cut):
                piece = piece * axis.pieces + i
            else:
                index[axis] = i
        own = numbers[tuple(index)].ravel()[piece * rows.length :][: rows.length]
        found[row][: len(own)] = own
    return found


def gathered(x, where):
    return np.append(np.asarray(x, np.float64), 0)[where]


def scattered(values, where):
    flat = np.zeros(where.max() + 2)
    flat[where] = values
    return flat[:-1]


def levels(encoded, encoding, length):
    """The signed codes, `(..., blocks, block_size)`, and the scales, `(..., blocks, 1)`."""
    bits, size = encoding.bits, encoding.block_size * encoding.bits // 8
    codes, scales = np.asarray(encoded[0]), np.asarray(encoded[-1])
    if encoding.joined:
        blocks = -(-length // encoding.block_size)
        used = blocks * (size + (2 if encoding.mid_rise else 4))
        assert codes.shape[-1] == 16 * math.ceil(used / 16)
        codes, scales, rest = np.split(codes, [blocks * size, used], axis=-1)
        assert not rest.any()
        scales = scales.copy().view(scale_dtype(encoding))
    codes = codes.reshape(*scales.shape, size).astype(int)

    def fields(codes, bits):
        return np.concatenate([codes >> shift for shift in range(0, 8, bits)], axis=-1) % 2**bits

    if bits == 3:
        upper, lowest = np.split(codes, [2 * size // 3], axis=-1)
        codes = 2 * fields(upper, 2) + fields(lowest, 1)
    else:
        codes = fields(codes, bits)
    signed = (codes + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    return signed + 0.5 * encoding.mid_rise, scales[..., None].astype(float)


def scale_dtype(encoding):
    return jnp.bfloat16 if encoding.mid_rise else np.float32


def decoded(encoded, encoding, length):
    codes, scales = levels(encoded, encoding, length)
    x = (codes * scales).reshape(*codes.shape[:-2], -1)
    return (x.reshape(-1, 32) @ HADAMARD.T).reshape(x.shape) if encoding.hadamard else x


def assert_encodes(encoded, x, encoding):
    """Each scale is its block's, or as non-finite as that is, and each code is a nearest level."""
    codes, scales = levels(encoded, encoding, x.shape[-1])
    x = (x.reshape(-1, 32) @ HADAMARD / 32 if encoding.hadamard else x).reshape(codes.shape)
    peaks = np.abs(x).max(-1, keepdims=True)
    good, top = np.isfinite(peaks), 2 ** (encoding.bits - 1) - 1
    np.testing.assert_array_equal(np.isfinite(scales), good)
    if encoding.mid_rise:
        return assert_mid_rise(
            codes[good[..., 0]], scales[good][:, None], x[good[..., 0]], encoding.bits
        )
    np.testing.assert_allclose(scales[good] * top, peaks[good], rtol=1e-5)
    assert (np.abs(codes * scales - x) <= 0.5005 * scales)[good[..., 0]].all()


def assert_mid_rise(codes, scales, x, bits):
    """Each level is the nearest at a Gaussian's best step, and the scale makes a block unbiased."""
    squares, top = (x * x).sum(1, keepdims=True), 2 ** (bits - 1) - 0.5
    step = {1: 1, 2: 0.9957, 3: 0.586}[bits] * np.sqrt(squares / x.shape[1]) + 1e-300
    assert (np.abs(np.clip(x / step, -top, top) - codes) <= 0.5005).all()
    np.testing.assert_allclose((codes * scales * x).sum(1, keepdims=True), squares, rtol=2**-7.9)
    assert not scales[squares == 0].any()


def assert_rounds(got, want):
    eps, got, good = float(jnp.finfo(got.dtype).eps), np.ravel(got).astype(float), np.isfinite(want)
    np.testing.assert_array_equal(np.isfinite(got), good)
    peak = np.abs(want[good]).max(initial=0)
    np.testing.assert_allclose(got[good], want[good], rtol=eps, atol=1e-6 * peak)


def random_values(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) * rng.lognormal(size=shape), dtype)


def random_codes(leading, length, encoding):
    rng, blocks = np.random.default_rng(0), (*leading, -(-length // encoding.block_size))
    codes = rng.integers(-128, 128, (*blocks, encoding.block_size * encoding.bits // 8), np.int8)
    scales = rng.uniform(0.01, 0.1, blocks).astype(scale_dtype(encoding))
    for block, special in zip(range(1, math.prod(blocks[-2:]) - 1), SPECIAL, strict=False):
        scales.ravel()[block] = special
    if not encoding.joined:
        return codes, scales
    row = np.concatenate([codes.reshape(*leading, -1), scales.view(np.int8)], axis=-1)
    return (np.pad(row, [(0, 0)] * len(leading) + [(0, -row.shape[-1] % 16)]),)


def quantize(rows, encoding, dtype):
    x, where = random_values(rows.shape, dtype), positions(rows, encoding)
    for block, special in zip(where.reshape(-1, encoding.block_size)[1:-1], SPECIAL, strict=False):
        x.ravel()[block[block >= 0][-1 if special else 0 :]] = special

    def check(*encoded):
        assert_encodes(encoded, gathered(x, where), encoding)

    return Case("quantize", (x,), dict(rows=rows, encoding=encoding), check)


def dequantize_sum(rows, encoding, dtype, terms=1):
    stack = random_codes((terms, *rows.leading), rows.length, encoding)

    def check(total):
        want = decoded(stack, encoding, rows.length).sum(0)
        assert_rounds(total, scattered(want, positions(rows, encoding)))

    options = dict(rows=rows, encoding=encoding, dtype=jnp.dtype(dtype))
    return Case("dequantize_sum", (stack,), options, check)


def requantize_sum(rows, encoding, bits, terms):
    stack = random_codes((terms, *rows.leading), rows.length, encoding)
    source = dataclasses.replace(encoding, hadamard=False)

    def check(*encoded):
        total = decoded(stack, source, rows.length).sum(0)
        assert_encodes(encoded, total, dataclasses.replace(source, bits=bits))

    return Case("requantize_sum", (stack,), dict(rows=rows, encoding=encoding, bits=bits), check)


def quantize_difference(rows, encoding, dtype):
    base, target = random_values(rows.shape, dtype), random_values(rows.size, np.float32, seed=1)
    where = positions(rows, encoding).reshape(math.prod(rows.leading), -1)
    row = len(where) * 2 // 3
    base.ravel()[where[row, 0]] = np.nan

    def check(*encoded):
        new = np.pad(target.astype(dtype).astype(float), (0, where.shape[1] - rows.size))
        assert_encodes(encoded, new - np.nan_to_num(gathered(base, where[row])), encoding)

    options = dict(rows=rows, encoding=encoding)
    return Case("quantize_difference", (target, base, np.int32(row)), options, check)


def add_difference(rows, encoding, dtype):
    base, encoded = (
        random_values(rows.shape, dtype),
        random_codes(rows.leading, rows.length, encoding),
    )
    base.ravel()[-1] = np.inf

    def check(moved):
        difference = scattered(decoded(encoded, encoding, rows.length), positions(rows, encoding))
        old = base.astype(float).ravel()
        assert_rounds(moved, sum(np.where(np.isfinite(x), x, 0) for x in (old, difference)))

    return Case("add_difference", (base, encoded), dict(rows=rows, encoding=encoding), check)


def wire(bits, block_size, hadamard=False):
    return Encoding(bits, block_size, hadamard, joined=True)


def mid_rise(bits, block_size, hadamard=False, joined=True):
    return Encoding(bits, block_size, hadamard, joined=joined, mid_rise=True)


FLAT = Rows.last_axis((9001,))  # Its last program is ragged.
ROWS = Rows.last_axis((2, 4096))  # Whole tiles.
COLUMNS = Rows((20, 3, 2, 40), (1, 2), 800)  # Blocks span several runs, and the last is partial.
ODD = Rows((2, 7, 3, 33), (2, 0), 231)  # A stack, whose runs are not aligned.
PIECES = Rows((9, 2, 100), (1, Cut(3)), 384)  # The last piece is mostly padding.
UNEVEN = Rows((2, 1000), (Cut(2), 0), 520)  # Each piece is padded too.

# A function above, and its arguments.
CASES = {
    "quantize-flat": (quantize, FLAT, Encoding(8, 256, False), jnp.bfloat16),
    "quantize-hadamard": (quantize, COLUMNS, wire(8, 128, True), jnp.bfloat16),
    "quantize-hadamard-float32": (quantize, PIECES, wire(4, 128, True), jnp.float32),
    "quantize-odd": (quantize, ODD, wire(2, 8), jnp.float16),
    "quantize-longest": (quantize, Rows((3, 9000), (0,), 9000), wire(4, 4096), jnp.bfloat16),
    "dequantize-flat": (dequantize_sum, FLAT, Encoding(4, 128, False), jnp.float16),
    "dequantize-columns": (dequantize_sum, COLUMNS, wire(8, 256), jnp.bfloat16),
    "sum-hadamard": (dequantize_sum, UNEVEN, wire(4, 128, True), jnp.float32, 19),
    "sum-odd": (dequantize_sum, ODD, wire(2, 32, True), jnp.float32, 2),
    "requantize": (requantize_sum, ROWS, wire(8, 128, True), 4, 8),
    "requantize-long": (requantize_sum, FLAT, wire(4, 2048), 4, 4),
    "requantize-wider": (requantize_sum, ODD, Encoding(2, 64, False), 8, 3),
    "difference": (quantize_difference, COLUMNS, wire(4, 256), jnp.bfloat16),
    "2-bit": (quantize, PIECES, mid_rise(2, 64, True), jnp.float32),
    "3-bit": (quantize, COLUMNS, mid_rise(3, 64, True), jnp.bfloat16),
    "3-bit-odd": (quantize, ODD, mid_rise(3, 32), jnp.float16),
    "signs-longest": (quantize, FLAT, mid_rise(1, 1024, joined=False), jnp.bfloat16),
    "sum-2-bit": (dequantize_sum, UNEVEN, mid_rise(2, 64, True), jnp.float32, 11),
    "sum-3-bit": (dequantize_sum, ODD, mid_rise(3, 64, True, joined=False), jnp.float32, 3),
    "sign-difference": (quantize_difference, COLUMNS, mid_rise(1, 128), jnp.bfloat16),
    "add-signs": (add_difference, COLUMNS, mid_rise(1, 128), jnp.bfloat16),
    "add-difference": (add_difference, COLUMNS, wire(2, 64), jnp.bfloat16),
}


def named(name):
    make, *arguments = CASES[name]
    return make(*arguments)


def of_format(block_size, bits):
    """Over all formats, each operation, dtype and kind of alignment occurs several times."""
    index = 3 * block_size.bit_length() + BITS.index(bits)
    encoding = Encoding(bits, block_size, block_size >= 32 and index % 2 == 0, joined=index % 7 > 1)
    rows = Rows((131, 3, 40 + index % 4), (1,), 131 * (40 + index % 4))
    dtype = [jnp.float32, jnp.bfloat16, jnp.float16][index // 2 % 3]
    make, *arguments = [
        (quantize, dtype),
        (dequantize_sum, dtype, 9),
        (requantize_sum, 4, 3),
        (quantize_difference, dtype),
        (add_difference, dtype),
    ][index % 5]
    return make(rows, encoding, *arguments)
