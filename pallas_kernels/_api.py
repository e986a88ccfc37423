"""The public functions, which check their arguments and treat an array of any shape as one row."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import _internal
from pallas_kernels._format import (
    DTYPES,
    Encoded,
    Encoding,
    Implementation,
    Quantized,
    check_format,
    is_mid_rise,
)
from pallas_kernels._rows import Rows


@functools.partial(
    jax.jit, static_argnames=("bits", "block_size", "hadamard", "mid_rise", "implementation")
)
def quantize(
    x: ArrayLike,
    *,
    bits: int = 8,
    block_size: int = 256,
    hadamard: bool = False,
    mid_rise: bool = False,
    implementation: Implementation | None = None,
) -> Quantized:
    """Quantizes `x` symmetrically, in blocks of consecutive elements.

    A block's largest magnitude maps to `2**(bits - 1) - 1`, and zeros stay zeros. A NaN or an
    infinity makes its whole block non-finite. The derivative is zero. Call this inside a
    `shard_map` if `x` is sharded.

    Args:
      x: A float32, bfloat16 or float16 array of any shape.
      bits: 8, 4 for two codes in a byte, or 2 for four codes of three levels. 3 and 1 are mid-rise.
      block_size: The number of elements that share a scale: a power of two, 8 to 4096.
      hadamard: Whether to mix each 32 consecutive elements first, which decoding undoes. Outliers
        then cost less, but a zero stays zero only if all 32 are.
      mid_rise: Whether the levels lie halfway between whole numbers, and follow the block's root
        mean square. Only a block of zeros then stays zero. It needs blocks of 32 to 1024.
      implementation: `"mosaic_gpu"`, `"mosaic_tpu"` or `"xla"`. `None` picks by the device being
        compiled for, but never the TPU kernels, which have yet to run on a TPU.

    Example:
      >>> import jax.numpy as jnp, pallas_kernels
      >>> q = pallas_kernels.quantize(jnp.array([7.0, -2.2, 0.0]), bits=4)
      >>> print(pallas_kernels.dequantize(q, dtype=jnp.float16))
      [ 7. -2.  0.]
    """
    check_format(bits, block_size, hadamard, mid_rise)
    x = jax.lax.stop_gradient(jnp.asarray(x))
    _check_dtype("x.dtype", x.dtype)
    encoding = Encoding(
        int(bits),
        int(block_size),
        bool(hadamard),
        implementation=implementation,
        mid_rise=is_mid_rise(bits, mid_rise),
    )
    codes, scales = _internal.quantize(x, rows=Rows.last_axis((x.size,)), encoding=encoding)
    return Quantized(codes, scales, x.shape, encoding.bits, encoding.hadamard, encoding.mid_rise)


@functools.partial(jax.jit, static_argnames=("dtype", "implementation"))
def dequantize(
    q: Quantized, *, dtype: DTypeLike = jnp.float32, implementation: Implementation | None = None
) -> jax.Array:
    """Decodes `q` to float32, bfloat16 or float16. A stack keeps its leading axes."""
    stack = jax.tree.map(lambda x: x[None], q)
    return dequantize_sum(stack, dtype=dtype, implementation=implementation)


@functools.partial(jax.jit, static_argnames=("dtype", "implementation"))
def dequantize_sum(
    stack: Quantized,
    *,
    dtype: DTypeLike = jnp.float32,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Decodes a stack of quantized arrays and sums over its first axis in float32."""
    _check_dtype("dtype", dtype)
    terms, rows, encoding = _terms(stack, implementation)
    total = _internal.dequantize_sum(terms, rows=rows, encoding=encoding, dtype=jnp.dtype(dtype))
    return total.reshape((*rows.leading, *stack.shape))


@functools.partial(jax.jit, static_argnames=("bits", "implementation"))
def requantize_sum(
    stack: Quantized, *, bits: int, implementation: Implementation | None = None
) -> Quantized:
    """Quantizes `dequantize_sum(stack)` to `bits` in the same blocks, without storing the sum.

    A Hadamard transform is linear, so it is neither undone nor repeated.
    """
    check_format(bits, stack.block_size)
    terms, rows, encoding = _terms(stack, implementation)
    if encoding.mid_rise or is_mid_rise(bits, False):
        raise ValueError(
            "requantize_sum neither reads nor writes mid-rise codes: quantize what dequantize_sum "
            "returns."
        )
    codes, scales = _internal.requantize_sum(terms, rows=rows, encoding=encoding, bits=int(bits))
    return Quantized(codes, scales, stack.shape, int(bits), stack.hadamard)


def _terms(
    stack: Quantized, implementation: Implementation | None
) -> tuple[Encoded, Rows, Encoding]:
    """Checks that a stack's arrays fit together, since kernels check no bounds, and unpacks it."""
    if stack.scales.ndim < 2 or len(stack.scales) == 0:
        raise ValueError(
            f"stack has scales of shape {stack.scales.shape}, so there is nothing to sum over. "
            "Stack quantized arrays first: jax.tree.map(lambda *x: jnp.stack(x), *arrays)."
        )
    if stack.codes.shape[:-1] != stack.scales.shape:
        raise ValueError(
            f"stack has codes of shape {stack.codes.shape} and scales of shape "
            f"{stack.scales.shape}, but needs one scale for each block of codes."
        )
    check_format(stack.bits, stack.block_size, stack.hadamard, stack.mid_rise)
    encoding = Encoding(
        stack.bits,
        stack.block_size,
        stack.hadamard,
        implementation=implementation,
        mid_rise=is_mid_rise(stack.bits, stack.mid_rise),
    )
    terms = stack.codes.astype(jnp.int8), stack.scales.astype(encoding.scale_dtype)
    *leading, blocks = stack.scales.shape[1:]
    rows = Rows((*leading, stack.size), tuple(range(len(leading))), blocks * stack.block_size)
    return terms, rows, encoding


def _check_dtype(name: str, dtype: DTypeLike) -> None:
    if jnp.dtype(dtype) not in DTYPES:
        raise ValueError(
            f"{name}={jnp.dtype(dtype).name} is not supported: use float32, bfloat16 or float16."
        )
