"""Builds the five operations from kernels that know only contiguous blocks, with plain JAX."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import _hadamard, _mid_rise, _xla
from pallas_kernels._difference import add_to_base, subtract_base
from pallas_kernels._format import Encoded, Encoding
from pallas_kernels._interface import BlockKernels
from pallas_kernels._rows import Rows, pad_to


@dataclasses.dataclass(frozen=True)
class Composed:
    """A `Backend` in which XLA does the reshapes, the padding, the transform and mid-rise codes."""

    kernels: BlockKernels

    def _kernels(self, encoding: Encoding) -> Any:
        return _mid_rise if encoding.mid_rise else self.kernels

    def quantize(self, x: jax.Array, *, rows: Rows, encoding: Encoding) -> Encoded:
        blocks = encoding.blocks(rows.length)
        x = pad_to(rows.take(x), blocks * encoding.block_size).reshape(-1, encoding.block_size)
        if encoding.hadamard:
            x = _hadamard.transform(x)
        return _to_rows(self._kernels(encoding).quantize(x, bits=encoding.bits), rows, encoding)

    def dequantize_sum(
        self, stack: Encoded, *, rows: Rows, encoding: Encoding, dtype: DTypeLike
    ) -> jax.Array:
        terms = to_blocks(stack, rows, encoding)
        summed = jnp.float32 if encoding.hadamard else dtype
        total = self._kernels(encoding).dequantize_sum(terms, bits=encoding.bits, dtype=summed)
        if encoding.hadamard:
            total = _hadamard.inverse(total).astype(dtype)
        return rows.put(total.reshape(*rows.leading, encoding.blocks(rows.length) * total.shape[1]))

    def requantize_sum(
        self, stack: Encoded, *, rows: Rows, encoding: Encoding, bits: int
    ) -> Encoded:
        terms = to_blocks(stack, rows, encoding)
        total = self.kernels.requantize_sum(terms, bits=encoding.bits, out_bits=bits)
        return _to_rows(total, rows, dataclasses.replace(encoding, bits=bits))

    def quantize_difference(
        self, target: jax.Array, base: jax.Array, row: jax.Array, *, rows: Rows, encoding: Encoding
    ) -> Encoded:
        own = base.reshape(rows.shape)
        for dim, index in zip(rows.axes, jnp.unravel_index(row, rows.leading), strict=True):
            assert isinstance(dim, int)
            own = lax.dynamic_index_in_dim(own, index, dim)
        # Without the barrier, XLA may skip a rounding that is followed by a cast back.
        target = lax.optimization_barrier(target.astype(base.dtype))
        difference = subtract_base(target.ravel(), own.ravel())
        return self.quantize(difference, rows=Rows.last_axis((rows.size,)), encoding=encoding)

    def add_difference(
        self, base: jax.Array, encoded: Encoded, *, rows: Rows, encoding: Encoding
    ) -> jax.Array:
        stack = tuple(x[None] for x in encoded)
        difference = self.dequantize_sum(stack, rows=rows, encoding=encoding, dtype=jnp.float32)
        return add_to_base(base, difference.reshape(base.shape))


XLA = Composed(_xla)


def _to_rows(encoded: Encoded, rows: Rows, encoding: Encoding) -> Encoded:
    """Arranges the codes and scales of `BlockKernels` as `encoding` stores them."""
    codes, scales = encoded
    *leading, blocks = shape = encoding.blocks_shape(rows)
    if not encoding.joined:
        return codes.reshape(*shape, encoding.code_bytes), scales.reshape(shape)
    parts = [codes, lax.bitcast_convert_type(scales, jnp.int8)]
    parts = [x.reshape(*leading, blocks * x.shape[1]) for x in parts]
    if padding := encoding.row_bytes(rows.length) - sum(x.shape[-1] for x in parts):
        parts.append(jnp.zeros((*leading, padding), jnp.int8))
    return (jnp.concatenate(parts, axis=-1),)


def to_blocks(stack: Encoded, rows: Rows, encoding: Encoding) -> Encoded:
    """Returns a stack's codes as `(terms, blocks, bytes)` and its scales as `(terms, blocks)`."""
    shape = len(stack[0]), math.prod(encoding.blocks_shape(rows))
    if encoding.joined:
        sizes = encoding.code_bytes, encoding.block_bytes
        ends = [encoding.blocks(rows.length) * size for size in sizes]
        codes, scales, _ = jnp.split(stack[0], ends, axis=-1)
        scales = lax.bitcast_convert_type(
            scales.reshape(*shape, encoding.scale_dtype.itemsize), encoding.scale_dtype
        )
    else:
        codes, scales = stack
    return codes.reshape(*shape, encoding.code_bytes), scales.reshape(shape)
