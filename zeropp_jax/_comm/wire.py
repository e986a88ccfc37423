"""Arrays as they travel. Each row is encoded by itself, and is the last axis on the wire.

A gradient's row ends in its flags. `encode` leaves room for them, and `mark` fills that in.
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
    """Numbers in `dtype`, disguised as integers: XLA's CPU back end would widen bfloat16.

    Attributes:
      dtype: What they travel in.
      scattered: Whether a reduce-scatter sums them on the way, so that one term arrives.
      flags: How many follow a row: as bits, or as numbers if they are summed on the way.
    """

    dtype: jnp.dtype
    scattered: bool = False
    flags: int = 0
    block_size = 1

    @property
    def room(self) -> int:
        """The bytes of a row's flags."""
        return self.flags * self.dtype.itemsize if self.scattered else _bit_bytes(self.flags)

    def row_bytes(self, size: int) -> int:
        return size * self.dtype.itemsize + self.room

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        integer = jnp.dtype(f"uint{8 * self.dtype.itemsize}")
        wire = rows.take(x).astype(self.dtype).view(integer)
        return pad_to(wire, rows.length + self.room // integer.itemsize) if self.flags else wire

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        terms = wire[..., : rows.length].view(self.dtype).astype(dtype)
        total = terms[0] if len(terms) == 1 else terms.sum(0)
        return rows.put(total.reshape(*rows.leading, rows.length))


@dataclasses.dataclass(frozen=True)
class Packed:
    """Bytes: a row's codes, padded to whole blocks, its scales, and zeros up to 16 bytes.

    On a GPU each method is one kernel, which reads or writes the rows where they lie.

    Attributes:
      codec: How a row is quantized.
      flags: How many follow a row, as bits.
    """

    codec: Codec
    flags: int = 0

    @property
    def block_size(self) -> int:
        return self.codec.block_size

    @property
    def room(self) -> int:
        """The bytes of a row's flags."""
        return _bit_bytes(self.flags)

    @property
    def encoding(self) -> Encoding:
        codec = self.codec
        return Encoding(
            codec.bits, self.block_size, codec.hadamard, True, self.room, codec.implementation
        )

    def row_bytes(self, size: int) -> int:
        return self.encoding.row_bytes(size)

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        x = x.astype(_kernel_dtype(x.dtype))
        return _internal.quantize(x, rows=rows, encoding=self.encoding)[0]

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        """The sum over the first axis, taken in float32, in the shape `rows.shape`."""
        wire = wire.reshape(len(wire), *rows.leading, self.row_bytes(rows.length))
        total = _internal.dequantize_sum(
            (wire,), rows=rows, encoding=self.encoding, dtype=_kernel_dtype(dtype)
        )
        return total.astype(dtype)

    def encode_difference(
        self, target: jax.Array, base: jax.Array, rows: Rows, row: jax.Array
    ) -> jax.Array:
        """From the row of `base` with that number to `target`, rounded to the dtype of `base`."""
        return _internal.quantize_difference(target, base, row, rows=rows, encoding=self.encoding)[
            0
        ]

    def add_difference(self, base: jax.Array, wire: jax.Array, rows: Rows) -> jax.Array:
        wire = wire.reshape(*rows.leading, self.row_bytes(rows.length))
        return _internal.add_difference(base, (wire,), rows=rows, encoding=self.encoding)


Format = Plain | Packed


@jax.named_scope("flags")
def mark(wire: jax.Array, flags: jax.Array, form: Format) -> jax.Array:
    """`wire`, with each row's flags in the room at its end."""
    if isinstance(form, Plain) and form.scattered:
        return with_end(wire, flags.astype(form.dtype).view(wire.dtype))
    return with_end(wire, jnp.packbits(pad_to(flags, 8 * form.room), axis=-1).view(wire.dtype))


@jax.named_scope("flags")
def marked(wire: jax.Array, form: Format) -> jax.Array:
    """The flags that any term along the first axis has set."""
    end = wire[..., -(form.room // wire.dtype.itemsize) :]
    if isinstance(form, Plain) and form.scattered:
        return end.any(0)
    bits = lax.reduce_or(end, (0,)).view(jnp.uint8)
    return jnp.unpackbits(bits, axis=-1, count=form.flags).astype(bool)


def with_end(rows: jax.Array, end: jax.Array) -> jax.Array:
    """Overwrites the end of each row, which XLA does in place."""
    return lax.dynamic_update_slice_in_dim(rows, end, rows.shape[-1] - end.shape[-1], -1)


def payload_bytes(form: Format, size: int) -> int:
    """What `send` gives a peer for one row of `size` numbers."""
    return math.ceil(form.row_bytes(size) / ALIGNMENT) * ALIGNMENT


def between(source: Format, target: Format) -> tuple[Format, Format]:
    """How to decode one hop and encode the next: a transform that both have stays in place."""
    match source, target:
        case Packed(Codec(hadamard=True) as first), Packed(Codec(hadamard=True) as second):
            flags = source.flags
            return Packed(untransformed(first), flags), Packed(untransformed(second), flags)
    return source, target


def sum_and_recode(
    wire: jax.Array, length: int, source: Format, target: Format, dtype: DTypeLike
) -> jax.Array:
    """Sums rows of `length` over the first axis in `dtype`, and encodes the result.

    That is one kernel if the codecs differ only in their bits.
    """
    source, target = between(source, target)
    rows = Rows.last_axis((*wire.shape[1:-1], length))
    if (
        isinstance(source, Packed)
        and isinstance(target, Packed)
        and dataclasses.replace(source.codec, bits=target.codec.bits) == target.codec
    ):
        return _internal.requantize_sum(
            (wire,), rows=rows, encoding=source.encoding, bits=target.codec.bits
        )[0]
    return target.encode(source.decode_sum(wire, rows, dtype), rows)


def _bit_bytes(flags: int) -> int:
    return math.ceil(flags / (8 * ALIGNMENT)) * ALIGNMENT


def _kernel_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(dtype if jnp.dtype(dtype) in DTYPES else jnp.float32)
