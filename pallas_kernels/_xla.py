"""The reference back end, in plain JAX. Arrays are `(blocks, block_size)`, or stacks of those.

XLA's GPU back end fuses a reduction with what it reads. Its CPU back end first stores all of that
in 32 bits, so on a CPU the reductions are spelled as element-wise operations.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels._format import Encoded, pack, scale_and_inverse, unpack

_FUSED_WIDTH = 32  # The longest maximum that the CPU back end does fuse.
_MAX_UNROLL = 8


def quantize(x: jax.Array, *, bits: int) -> Encoded:
    x = x.astype(jnp.float32)
    slices = min(max(x.shape[1] // _FUSED_WIDTH, 1), _MAX_UNROLL)
    scales, inverse = lax.platform_dependent(
        x,
        cpu=lambda x: scale_and_inverse(jnp.split(x, slices, axis=1), bits),
        default=lambda x: scale_and_inverse([x], bits),
    )
    return pack(jnp.split(x * inverse[:, None], 8 // bits, axis=-1)), scales


def dequantize_sum(stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
    return lax.platform_dependent(
        *stack,
        cpu=functools.partial(_sum_term_by_term, bits=bits, dtype=dtype),
        default=functools.partial(_sum_at_once, bits=bits, dtype=dtype),
    )


def requantize_sum(stack: Encoded, *, bits: int, out_bits: int) -> Encoded:
    return quantize(dequantize_sum(stack, bits=bits, dtype=jnp.float32), bits=out_bits)


def _sum_at_once(codes: jax.Array, scales: jax.Array, *, bits: int, dtype: DTypeLike) -> jax.Array:
    terms = jnp.concatenate(unpack(codes, bits), axis=-1) * scales[..., None]
    return terms.sum(0).astype(dtype)


def _sum_term_by_term(
    codes: jax.Array, scales: jax.Array, *, bits: int, dtype: DTypeLike
) -> jax.Array:
    def decode(term: int | jax.Array) -> list[jax.Array]:
        return [part * scales[term][:, None] for part in unpack(codes[term], bits)]

    def add(term: jax.Array, parts: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.map(jnp.add, decode(term), parts)

    parts = decode(0)
    if len(codes) > 1:  # An empty loop leaves empty arrays, which crash JAX 0.11's partitioner.
        parts = lax.fori_loop(1, len(codes), add, parts, unroll=len(codes) <= _MAX_UNROLL)
    # Joined along the last axis, each part would be stored first.
    return lax.collapse(jnp.stack([part.astype(dtype) for part in parts], axis=1), 1)
