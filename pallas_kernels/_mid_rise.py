"""Codes of 1 to 3 bits whose levels lie halfway between whole numbers, and so have no zero.

At so few bits, a level for zero and a step that reaches the block's peak both waste too much. The
step here suits Gaussian values of the block's root mean square, and larger ones are clipped. The
scale is then chosen so that the decoded block's projection on the original is the original: sums
over many nodes and steps would otherwise shrink.

`fit` is the arithmetic of every back end. The rest is `_interface.BlockKernels` in plain JAX.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels._format import ROUNDER, SMALLEST_NORMAL, Encoded

# By bits: the step with the least squared error for a unit Gaussian (Max, 1960).
_STEPS = {2: 0.9957, 3: 0.586}
_MAX_UNROLL = 8
Columns = Callable[[jax.Array], jax.Array]


def planes(bits: int) -> list[tuple[int, int]]:
    """Lists the parts of a code that are packed by themselves: their bits, and their lowest one."""
    return [(2, 1), (1, 0)] if bits == 3 else [(bits, 0)]


def fit(x: jax.Array, bits: int, block_size: int, total: Columns, spread: Columns) -> Encoded:
    """Returns the codes of float32 blocks, in the low bits of uint32, and their bfloat16 scales.

    A NaN or an infinity gives a non-finite scale, and a block of zeros a scale of zero.

    Args:
      x: The elements.
      bits: Of a code.
      block_size: The elements that share a scale.
      total: Sums the elements of each block.
      spread: Repeats a number for each element of its block.
    """
    size = total(jnp.abs(x))
    x = x * spread(1 / jnp.maximum(size, SMALLEST_NORMAL))  # So that no square overflows.
    squares = total(x * x)
    if bits == 1:
        return _bits(x) >> 31, (2 * squares * size).astype(jnp.bfloat16)
    top = 2 ** (bits - 1)
    inverse = lax.rsqrt(jnp.maximum(squares, SMALLEST_NORMAL)) * (
        math.sqrt(block_size) / _STEPS[bits]
    )
    steps = jnp.minimum(jnp.maximum(x * spread(inverse) - 0.5, -top), top - 1)
    codes = _bits(steps + ROUNDER) & (2 * top - 1)
    # Twice each level, made in a mantissa, since a GPU converts integers slowly.
    doubled = _float((codes ^ top) << 1 | 0x4B00_0001) - (2.0**23 + 2 * top)
    ratio = 2 * squares / jnp.maximum(total(x * doubled), SMALLEST_NORMAL)
    return codes, (ratio * size).astype(jnp.bfloat16)


def quantize(x: jax.Array, *, bits: int) -> Encoded:
    def total(x: jax.Array) -> jax.Array:
        return lax.platform_dependent(
            x,
            cpu=lambda x: x @ np.ones((x.shape[1], 1), np.float32),  # Twice as fast as its sum.
            default=lambda x: x.sum(1, keepdims=True),
        )

    codes, scales = fit(x.astype(jnp.float32), bits, x.shape[1], total, lambda x: x)
    packed = []
    for width, lowest in planes(bits):
        fields = jnp.split(
            ((codes >> lowest) & (2**width - 1)).astype(jnp.uint8), 8 // width, axis=1
        )
        packed.append(functools.reduce(lambda high, low: high << width | low, reversed(fields)))
    return lax.bitcast_convert_type(jnp.concatenate(packed, axis=1), jnp.int8), scales[:, 0]


def dequantize_sum(stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
    terms = (unpack(stack[0], bits) + 0.5) * stack[1].astype(jnp.float32)[..., None]
    # The CPU back end would store all terms before it reduces them.
    total = functools.reduce(jnp.add, terms) if len(terms) <= _MAX_UNROLL else terms.sum(0)
    return total.astype(dtype)


def unpack(packed: jax.Array, bits: int) -> jax.Array:
    """Returns the signed codes of blocks, as whole numbers in float32."""
    size, start, codes = packed.shape[-1] // bits, 0, None
    for width, _ in planes(bits):
        plane = packed[..., None, start : start + size * width].astype(jnp.int32)
        to_top = np.arange(32 - width, 24 - width, -width, dtype=np.int32)[:, None]
        fields, start = lax.collapse(plane << to_top >> (32 - width), -2), start + size * width
        codes = fields if codes is None else 2 * codes - fields
    assert codes is not None
    return codes.astype(jnp.float32)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
