"""The reference kernels, in plain JAX. They are `_interface.BlockKernels`.

XLA's GPU back end fuses a reduction with the operations that feed it. Its CPU back end first stores
all of the input in 32 bits, so on a CPU the reductions are spelled as element-wise operations.

A Python loop over layers repeats this code for every weight, and its compile time grows with each
operation here. So the arithmetic is done on whole arrays, which are only then split.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels._compat import FUSES_DECODED_STACK
from pallas_kernels._format import Encoded, pack, scale_and_inverse, unpack

_FUSED_WIDTH = 32  # The longest maximum that the CPU back end does fuse.
_MAX_UNROLL = 8


def quantize(x: jax.Array, *, bits: int) -> Encoded:
    x = x.astype(jnp.float32)
    width = max(x.shape[1] // _MAX_UNROLL, _FUSED_WIDTH)
    scales, inverse = lax.platform_dependent(
        x,
        cpu=lambda x: scale_and_inverse(x, bits, width),
        default=lambda x: scale_and_inverse(x, bits),
    )
    return pack(_scaled(x, inverse), bits), scales


def dequantize_sum(stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
    return lax.platform_dependent(
        *stack,
        cpu=functools.partial(_sum_term_by_term, bits=bits, dtype=dtype),
        default=functools.partial(_sum_at_once, bits=bits, dtype=dtype),
    )


def requantize_sum(stack: Encoded, *, bits: int, out_bits: int) -> Encoded:
    total = dequantize_sum(stack, bits=bits, dtype=jnp.float32)
    # The sum is read twice. Without a barrier, the CPU back end stores all its terms instead.
    total = lax.platform_dependent(total, cpu=lax.optimization_barrier, default=lambda x: x)
    return quantize(total, bits=out_bits)


def _sum_at_once(codes: jax.Array, scales: jax.Array, *, bits: int, dtype: DTypeLike) -> jax.Array:
    return _scaled(jnp.concatenate(unpack(codes, bits), axis=-1), scales).sum(0).astype(dtype)


def _sum_term_by_term(
    codes: jax.Array, scales: jax.Array, *, bits: int, dtype: DTypeLike
) -> jax.Array:
    def decode(codes: jax.Array, scales: jax.Array) -> list[jax.Array]:
        return [_scaled(part, scales) for part in unpack(codes, bits)]

    def add(term: jax.Array, parts: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.map(jnp.add, decode(codes[term, None], scales[term, None]), parts)

    if len(codes) == 1 or (len(codes) <= _MAX_UNROLL and FUSES_DECODED_STACK):
        terms = [jnp.split(part, len(codes), axis=0) for part in decode(codes, scales)]
        parts = [functools.reduce(lambda total, x: x + total, each) for each in terms]
    else:
        first = decode(codes[:1], scales[:1])
        parts = lax.fori_loop(1, len(codes), add, first, unroll=len(codes) <= _MAX_UNROLL)
    # Joined along the last axis, each part would be stored first.
    total = jnp.stack([part.astype(dtype) for part in parts], axis=2)
    return total.reshape(codes.shape[1], len(parts) * codes.shape[2])


def _scaled(blocks: jax.Array, factors: jax.Array) -> jax.Array:
    return blocks * lax.broadcast_in_dim(factors, blocks.shape, range(factors.ndim))
