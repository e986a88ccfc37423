"""The quantized format, and the arithmetic that every back end shares."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels._hadamard import POINTS
from pallas_kernels._rows import Rows

Implementation = Literal["mosaic_gpu", "mosaic_tpu", "xla"]

BITS, MID_RISE_BITS = (2, 4, 8), (1, 2, 3)
DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16")))
# A GPU kernel keeps a block in the registers of one program, which bounds its size.
BLOCK_SIZES = tuple(2**n for n in range(3, 13))
MID_RISE_BLOCK_SIZES = BLOCK_SIZES[2:-2]  # From a word of signs, to what one warp holds.
# NCCL copies this many bytes at a time if a peer's part is aligned to that, and else one element.
ALIGNMENT = 16
SMALLEST_NORMAL = 2.0**-126
# Adding this to a small float32 rounds it and leaves it, in two's complement, in the low bits.
ROUNDER = 1.5 * 2.0**23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """An array, flattened, padded with zeros to whole blocks, and quantized.

    Stacking or gathering several of these as pytrees puts leading axes on `codes` and `scales`.

    Attributes:
      codes: int8, `(..., blocks, n)` for `n = block_size * bits // 8`. Byte `i` of a block holds
        the elements `i`, `i + n` and so on, from its lowest bits up. Of 3-bit codes, the upper two
        bits are packed so, and after them the lowest ones.
      scales: float32, `(..., blocks)`. An element is its signed code times its block's scale.
      shape: The shape of the array that was quantized.
      bits: 1, 2, 3, 4 or 8.
      hadamard: Whether the elements are the array's Hadamard transform, in groups of 32.
      mid_rise: Whether each signed code stands for half a step more, and the scales are bfloat16.
    """

    codes: jax.Array
    scales: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    bits: int = dataclasses.field(metadata={"static": True})
    hadamard: bool = dataclasses.field(default=False, metadata={"static": True})
    mid_rise: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def block_size(self) -> int:
        """The number of elements that share a scale."""
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def size(self) -> int:
        """The number of elements in `shape`."""
        return math.prod(self.shape)


Encoded = tuple[jax.Array, ...]  # Codes and scales, or one array that joins them.


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How rows are quantized and stored.

    Attributes:
      bits: Of each code.
      block_size: The number of elements that share a scale.
      hadamard: Whether the Hadamard transform comes before rounding.
      joined: Whether a row is one run of bytes, so that one collective carries it: its codes, its
        scales, and zeros up to a multiple of `ALIGNMENT`. Else it is two arrays, as in `Quantized`.
      room: The bytes after a joined row that are the caller's, a multiple of `ALIGNMENT`. A kernel
        does not touch them, so that filling them in takes no copy of the row.
      implementation: The back end that encodes and decodes. `None` picks it by the platform.
      mid_rise: Whether the codes are those of `_mid_rise`, and not scaled by a block's peak.
    """

    bits: int
    block_size: int
    hadamard: bool
    joined: bool = False
    room: int = 0
    implementation: Implementation | None = None
    mid_rise: bool = False

    @property
    def scale_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.bfloat16 if self.mid_rise else jnp.float32)

    @property
    def block_bytes(self) -> int:
        """The bytes of one block's codes and its scale."""
        return self.code_bytes + self.scale_dtype.itemsize

    @property
    def code_bytes(self) -> int:
        """The bytes of one block's codes."""
        return self.block_size * self.bits // 8

    def blocks(self, length: int) -> int:
        """Returns the number of blocks in a row of `length` elements."""
        return -(-length // self.block_size)

    def blocks_shape(self, rows: Rows) -> tuple[int, ...]:
        return (*rows.leading, self.blocks(rows.length))

    def row_bytes(self, length: int) -> int:
        """Returns the bytes of a joined row of `length` elements, with its padding and room."""
        size = self.blocks(length) * self.block_bytes
        return size + -size % ALIGNMENT + self.room

    def types(self, blocks_shape: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        """Describes the arrays that hold `(*leading, blocks)` blocks."""
        *leading, blocks = blocks_shape
        if self.joined:
            size = self.row_bytes(blocks * self.block_size)
            return [jax.ShapeDtypeStruct((*leading, size), jnp.int8)]
        return [
            jax.ShapeDtypeStruct((*leading, blocks, self.code_bytes), jnp.int8),
            jax.ShapeDtypeStruct((*leading, blocks), self.scale_dtype),
        ]


def check_format(
    bits: int, block_size: int, hadamard: bool = False, mid_rise: bool = False
) -> None:
    """Raises a `ValueError` unless the kernels support this format."""
    is_integer = isinstance(bits, int | np.integer) and not isinstance(bits, bool)
    if not is_integer or bits not in BITS + MID_RISE_BITS:
        raise ValueError(f"bits={bits!r} is not supported: use 1, 2, 3, 4 or 8.")
    if not isinstance(mid_rise, bool | np.bool_) or (mid_rise and bits not in MID_RISE_BITS):
        raise ValueError(
            f"mid_rise={mid_rise!r} with bits={bits} is not supported: use False, or True with "
            "3 bits or fewer."
        )
    sizes = MID_RISE_BLOCK_SIZES if is_mid_rise(bits, mid_rise) else BLOCK_SIZES
    if not isinstance(block_size, int | np.integer) or block_size not in sizes:
        raise ValueError(
            f"block_size={block_size!r} is not supported: use a power of two from "
            f"{sizes[0]} to {sizes[-1]}, such as 128 or 256."
        )
    if not isinstance(hadamard, bool | np.bool_) or (hadamard and block_size < POINTS):
        raise ValueError(
            f"hadamard={hadamard!r} with block_size={block_size} is not supported: use False, or "
            f"True with blocks of {POINTS} or more."
        )


def is_mid_rise(bits: int, asked: bool) -> bool:
    """Says which kind of codes these are. Only those of two bits come in both kinds."""
    return bool(asked) or bits not in BITS


def scale_and_inverse(
    blocks: jax.Array, bits: int, width: int = BLOCK_SIZES[-1]
) -> tuple[jax.Array, jax.Array]:
    """Returns each float32 block's scale, and the factor that turns its elements into codes.

    A NaN or an infinity gives a non-finite scale, so that the whole block decodes as non-finite.
    Blocks are folded in half, element by element, until at most `width` are left to reduce.
    """
    # Magnitudes order like their bit patterns, with NaN on top. A float maximum may drop NaN.
    magnitudes = lax.bitcast_convert_type(blocks, jnp.int32) & 0x7FFFFFFF
    while magnitudes.shape[1] > width:
        magnitudes = jnp.maximum(*jnp.split(magnitudes, 2, axis=1))
    return scale_of_peak(lax.bitcast_convert_type(magnitudes.max(axis=1), jnp.float32), bits)


def scale_of_peak(peak: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Returns each block's scale and its inverse, given the block's largest magnitude."""
    scale = peak * (1 / (2 ** (bits - 1) - 1))
    return scale, 1 / jnp.maximum(scale, SMALLEST_NORMAL)


def pack(scaled: jax.Array, bits: int) -> jax.Array:
    """Rounds scaled blocks to codes. Each byte takes one from each of `8 // bits` column ranges."""
    rounded = lax.bitcast_convert_type(scaled + ROUNDER, jnp.int32)
    *lower, byte = jnp.split(rounded, 8 // bits, axis=1)
    for code in reversed(lower):
        byte = (byte << bits) | (code & (2**bits - 1))
    return byte.astype(jnp.int8)


def unpack(codes: jax.Array, bits: int) -> list[jax.Array]:
    """Undoes `pack`, and returns the ranges of columns as whole numbers in float32."""
    codes = codes.astype(jnp.int32)
    parts = [(codes << (32 - end)) >> (32 - bits) for end in range(bits, 8, bits)]
    parts.append(codes if bits == 8 else codes >> (8 - bits))
    return [part.astype(jnp.float32) for part in parts]
