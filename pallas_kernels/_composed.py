"""The five operations in plain JAX, round a back end that knows only `(blocks, block_size)`.

An encoded array is a tuple, as `Encoding.types` gives it. `kernels` is the back end's module.
"""

import dataclasses
import math
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import _difference, _hadamard
from pallas_kernels._format import SCALE_BYTES, Encoded, Encoding
from pallas_kernels._rows import Rows, pad_to


def quantize(kernels: ModuleType, x: jax.Array, *, rows: Rows, encoding: Encoding) -> Encoded:
    """Encodes each row by itself."""
    blocks = encoding.blocks(rows.length)
    x = pad_to(rows.take(x), blocks * encoding.block_size).reshape(-1, encoding.block_size)
    if encoding.hadamard:
        x = _hadamard.transform(x)
    codes, scales = kernels.quantize(x, bits=encoding.bits)
    return _encoded(codes, scales, rows, encoding)


def dequantize_sum(
    kernels: ModuleType, stack: Encoded, *, rows: Rows, encoding: Encoding, dtype: DTypeLike
) -> jax.Array:
    """Sums over the first axis in float32, into the array that `rows` describes."""
    terms, summed = split(stack, rows, encoding), jnp.float32 if encoding.hadamard else dtype
    total = kernels.dequantize_sum(*terms, bits=encoding.bits, dtype=summed)
    if encoding.hadamard:
        total = _hadamard.inverse(total).astype(dtype)
    return rows.put(total.reshape(*rows.leading, encoding.blocks(rows.length) * total.shape[1]))


def requantize_sum(
    kernels: ModuleType, stack: Encoded, *, rows: Rows, encoding: Encoding, bits: int
) -> Encoded:
    """Sums over the first axis in float32, and encodes that to `bits` in the same blocks."""
    terms = split(stack, rows, encoding)
    codes, scales = kernels.requantize_sum(*terms, bits=encoding.bits, out_bits=bits)
    return _encoded(codes, scales, rows, dataclasses.replace(encoding, bits=bits))


def quantize_difference(
    kernels: ModuleType,
    target: jax.Array,
    base: jax.Array,
    row: jax.Array,
    *,
    rows: Rows,
    encoding: Encoding,
) -> Encoded:
    """Encodes `target`, rounded to the dtype of `base`, less the row of `base` with that number."""
    own = base.reshape(rows.shape)
    for dim, index in zip(rows.axes, jnp.unravel_index(row, rows.leading), strict=True):
        assert isinstance(dim, int)
        own = lax.dynamic_index_in_dim(own, index, dim)
    # Without the barrier, XLA may skip a rounding that is followed by a cast back.
    target = lax.optimization_barrier(target.astype(base.dtype))
    difference = _difference.subtract(target.ravel(), own.ravel())
    return quantize(kernels, difference, rows=Rows.last_axis((rows.size,)), encoding=encoding)


def add_difference(
    kernels: ModuleType, base: jax.Array, encoded: Encoded, *, rows: Rows, encoding: Encoding
) -> jax.Array:
    """`base`, with a decoded difference added to each of its rows."""
    stack = tuple(x[None] for x in encoded)
    difference = dequantize_sum(kernels, stack, rows=rows, encoding=encoding, dtype=jnp.float32)
    return _difference.add(base, difference.reshape(base.shape))


def _encoded(codes: jax.Array, scales: jax.Array, rows: Rows, encoding: Encoding) -> Encoded:
    *leading, blocks = shape = encoding.blocks_shape(rows)
    if not encoding.joined:
        return codes.reshape(*shape, encoding.code_bytes), scales.reshape(shape)
    parts = [codes, lax.bitcast_convert_type(scales, jnp.int8)]
    parts = [x.reshape(*leading, blocks * x.shape[1]) for x in parts]
    if spare := encoding.row_bytes(rows.length) - sum(x.shape[-1] for x in parts):
        parts.append(jnp.zeros((*leading, spare), jnp.int8))
    return (jnp.concatenate(parts, axis=-1),)


def split(stack: Encoded, rows: Rows, encoding: Encoding) -> tuple[jax.Array, jax.Array]:
    """Codes as `(terms, blocks, bytes)` and scales as `(terms, blocks)`."""
    shape = len(stack[0]), math.prod(encoding.blocks_shape(rows))
    if encoding.joined:
        sizes = encoding.code_bytes, encoding.code_bytes + SCALE_BYTES
        ends = [encoding.blocks(rows.length) * size for size in sizes]
        codes, scales, _ = jnp.split(stack[0], ends, axis=-1)
        scales = lax.bitcast_convert_type(scales.reshape(*shape, SCALE_BYTES), jnp.float32)
    else:
        codes, scales = stack
    return codes.reshape(*shape, encoding.code_bytes), scales.reshape(shape)
