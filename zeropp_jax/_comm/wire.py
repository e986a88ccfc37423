"""The two formats in which arrays are communicated: `Plain` numbers, and `Packed` quantized bytes.

Both encode each row (a shard, or one layer of it) by itself, as the last axis of the *wire* array.
A gradient's row ends in its zero flags: `encode` leaves room, and `zero_flags.attach` fills it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import _internal
from pallas_kernels._internal import ALIGNMENT, DTYPES, Encoding, Rows, pad_to
from zeropp_jax._comm.codec import Codec, untransformed


@dataclasses.dataclass(frozen=True)
class Plain:
    """Unquantized numbers, sent as integers because XLA's CPU back end would widen bfloat16.

    Attributes:
      dtype: What they are rounded to.
      scattered: Whether a reduce-scatter sums them, so that one term is received instead of one
        from each peer.
      flags: How many zero flags follow a row: as bits, or as numbers if they are summed.
    """

    dtype: jnp.dtype
    scattered: bool = False
    flags: int = 0
    block_size = 1

    @property
    def room(self) -> int:
        """The bytes of a row's flags."""
        return self.flags * self.dtype.itemsize if self.scattered else flag_bytes(self.flags)

    def row_bytes(self, size: int) -> int:
        """Returns the bytes of an encoded row of `size` numbers, with its flags."""
        return math.ceil(size * jax.dtypes.itemsize_bits(self.dtype) / 8) + self.room

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        """Encodes the rows of `x`, into the shape `(*rows.leading, n)`."""
        wire = _as_integers(rows.take(x).astype(self.dtype))
        return pad_to(wire, self.row_bytes(rows.length) // wire.itemsize)

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        """Sums the terms along the first axis in `dtype`, into the shape `rows.shape`."""
        terms = _from_integers(wire, self.dtype, rows.length).astype(dtype)
        total = terms[0] if len(terms) == 1 else terms.sum(0)
        return rows.put(total.reshape(*rows.leading, rows.length))


@dataclasses.dataclass(frozen=True)
class Packed:
    """Quantized bytes: a row's codes, padded to whole blocks, its scales, and zeros up to 16 bytes.

    On a GPU each method is one kernel, which reads or writes the rows where they lie.

    Attributes:
      codec: How a row is quantized.
      flags: How many zero flags follow a row, as bits.
    """

    codec: Codec
    flags: int = 0

    @property
    def block_size(self) -> int:
        return self.codec.block_size

    @property
    def room(self) -> int:
        """The bytes of a row's flags."""
        return flag_bytes(self.flags)

    @property
    def encoding(self) -> Encoding:
        """This format as the kernels take it."""
        return Encoding(**dataclasses.asdict(self.codec), joined=True, room=self.room)

    def row_bytes(self, size: int) -> int:
        """Returns the bytes of an encoded row of `size` numbers, with its flags."""
        return self.encoding.row_bytes(size)

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        """Quantizes the rows of `x`, into the shape `(*rows.leading, bytes)`."""
        x = x.astype(_kernel_dtype(x.dtype))
        return _internal.quantize(x, rows=rows, encoding=self.encoding)[0]

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        """Sums the terms along the first axis in float32, into the shape `rows.shape`."""
        stack = (wire.reshape(len(wire), *rows.leading, self.row_bytes(rows.length)),)
        out = _kernel_dtype(dtype)
        total = _internal.dequantize_sum(stack, rows=rows, encoding=self.encoding, dtype=out)
        return total.astype(dtype)

    def encode_difference(
        self, target: jax.Array, base: jax.Array, rows: Rows, row: jax.Array
    ) -> jax.Array:
        """Quantizes `target`, rounded to the dtype of `base`, minus row number `row` of `base`."""
        [wire] = _internal.quantize_difference(target, base, row, rows=rows, encoding=self.encoding)
        return wire

    def add_difference(self, base: jax.Array, wire: jax.Array, rows: Rows) -> jax.Array:
        """Decodes a difference for each row of `base`, and returns `base` with those added."""
        wire = wire.reshape(*rows.leading, self.row_bytes(rows.length))
        return _internal.add_difference(base, (wire,), rows=rows, encoding=self.encoding)


Format = Plain | Packed


def payload_bytes(form: Format, size: int) -> int:
    """Returns the bytes that a peer receives for one row of `size` numbers, with all padding."""
    return math.ceil(form.row_bytes(size) / ALIGNMENT) * ALIGNMENT


def between(source: Format, target: Format) -> tuple[Format, Format]:
    """Returns the formats in which to decode one hop and encode the next.

    The Hadamard transform is linear. If both hops have it, it is neither undone nor repeated.
    """
    match source, target:
        case Packed(Codec(hadamard=True) as first), Packed(Codec(hadamard=True) as second):
            flags = source.flags
            return Packed(untransformed(first), flags), Packed(untransformed(second), flags)
    return source, target


def sum_and_recode(
    wire: jax.Array, length: int, source: Format, target: Format, dtype: DTypeLike
) -> jax.Array:
    """Sums rows of `length` numbers over the first axis in `dtype`, and encodes that as `target`.

    That is one kernel if the two formats are codecs that differ only in their bits, and
    neither is mid-rise.
    """
    source, target = between(source, target)
    rows = Rows.last_axis((*wire.shape[1:-1], length))
    if isinstance(source, Packed) and isinstance(target, Packed):
        encoding, bits = source.encoding, target.codec.bits
        is_mid_rise = source.codec.mid_rise or target.codec.mid_rise
        if not is_mid_rise and dataclasses.replace(source.codec, bits=bits) == target.codec:
            return _internal.requantize_sum((wire,), rows=rows, encoding=encoding, bits=bits)[0]
    return target.encode(source.decode_sum(wire, rows, dtype), rows)


def flag_bytes(flags: int) -> int:
    """Returns the bytes that so many flags take as bits, padded to a multiple of 16."""
    return math.ceil(flags / (8 * ALIGNMENT)) * ALIGNMENT


def _as_integers(x: jax.Array) -> jax.Array:
    """Returns the bits of `x`. Elements of less than a byte share bytes along the last axis."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if bits >= 8:
        return x.view(f"uint{bits}")
    codes = lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(jnp.uint8)
    shifts = jnp.arange(0, 8, bits, jnp.uint8)
    codes = pad_to(codes, math.ceil(x.shape[-1] / len(shifts)) * len(shifts))
    return (codes.reshape(*x.shape[:-1], -1, len(shifts)) << shifts).sum(-1, jnp.uint8)


def _from_integers(wire: jax.Array, dtype: jnp.dtype, length: int) -> jax.Array:
    bits = jax.dtypes.itemsize_bits(dtype)
    if bits >= 8:
        return wire[..., :length].view(dtype)
    codes = (wire[..., None] >> jnp.arange(0, 8, bits, jnp.uint8)) & (2**bits - 1)
    codes = lax.collapse(codes, -2)[..., :length].astype(f"uint{bits}")
    return lax.bitcast_convert_type(codes, dtype)


def _kernel_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(dtype if jnp.dtype(dtype) in DTYPES else jnp.float32)
