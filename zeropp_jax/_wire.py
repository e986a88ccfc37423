"""Arrays as they travel. Each row is encoded by itself, and is the last axis on the wire."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels._backend import run
from pallas_kernels._format import ALIGNMENT, DTYPES, Encoding
from pallas_kernels._rows import Rows, pad_to
from zeropp_jax._codec import Codec, untransformed


@dataclasses.dataclass(frozen=True)
class Plain:
    """Numbers in `dtype`, disguised as integers: XLA's CPU back end would widen bfloat16.

    Attributes:
      dtype: What they travel in.
      scattered: Whether a reduce-scatter sums them on the way, so that one term arrives.
    """

    dtype: jnp.dtype
    scattered: bool = False
    block_size = 1

    def row_bytes(self, size: int) -> int:
        return size * self.dtype.itemsize

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        integer = jnp.dtype(f"uint{8 * self.dtype.itemsize}")
        return rows.take(x).astype(self.dtype).view(integer)

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        terms = wire.view(self.dtype).astype(dtype)
        total = terms[0] if len(terms) == 1 else terms.sum(0)
        return rows.put(total.reshape(*rows.leading, rows.length))


@dataclasses.dataclass(frozen=True)
class Packed:
    """Bytes: a row's codes, padded to whole blocks, its scales, and zeros up to 16 bytes.

    On a GPU each method is one kernel, which reads or writes the rows where they lie.
    """

    codec: Codec

    @property
    def block_size(self) -> int:
        return self.codec.block_size

    @property
    def _encoding(self) -> Encoding:
        return Encoding(self.codec.bits, self.block_size, self.codec.hadamard, joined=True)

    def row_bytes(self, size: int) -> int:
        return self._encoding.row_bytes(size)

    def encode(self, x: jax.Array, rows: Rows) -> jax.Array:
        return self._run("quantize", x.astype(_kernel_dtype(x.dtype)), rows=rows)[0]

    def decode_sum(self, wire: jax.Array, rows: Rows, dtype: DTypeLike) -> jax.Array:
        """The sum over the first axis, taken in float32, in the shape `rows.shape`."""
        wire = wire.reshape(len(wire), *rows.leading, self.row_bytes(rows.length))
        total = self._run("dequantize_sum", (wire,), rows=rows, dtype=_kernel_dtype(dtype))
        return total.astype(dtype)

    def encode_difference(
        self, target: jax.Array, base: jax.Array, rows: Rows, row: jax.Array
    ) -> jax.Array:
        """From the row of `base` with that number to `target`, rounded to the dtype of `base`."""
        return self._run("quantize_difference", target, base, row, rows=rows)[0]

    def add_difference(self, base: jax.Array, wire: jax.Array, rows: Rows) -> jax.Array:
        wire = wire.reshape(*rows.leading, self.row_bytes(rows.length))
        return self._run("add_difference", base, (wire,), rows=rows)

    def _run(self, operation: str, *operands: Any, **options: Any) -> Any:
        implementation = self.codec.implementation
        return run(operation, implementation, *operands, encoding=self._encoding, **options)


Format = Plain | Packed


def send(
    collective: Callable[[jax.Array], jax.Array], wire: jax.Array, parts: int = 1
) -> jax.Array:
    """`collective(wire)`, in which each peer gets one of `parts` and a multiple of 16 bytes.

    Packed rows have such a size already. Others are padded on their last axis, if they need it.
    """
    if wire.size * wire.dtype.itemsize // parts % ALIGNMENT == 0:
        return collective(wire)
    length, unit = wire.shape[-1], ALIGNMENT // wire.dtype.itemsize
    return collective(pad_to(wire, length + -length % unit))[..., :length]


def payload_bytes(form: Format, size: int) -> int:
    """What `send` gives a peer for one row of `size` numbers."""
    return math.ceil(form.row_bytes(size) / ALIGNMENT) * ALIGNMENT


def between(source: Format, target: Format) -> tuple[Format, Format]:
    """How to decode one hop and encode the next: a transform that both have stays in place."""
    match source, target:
        case Packed(Codec(hadamard=True) as first), Packed(Codec(hadamard=True) as second):
            return Packed(untransformed(first)), Packed(untransformed(second))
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
        return source._run("requantize_sum", (wire,), rows=rows, bits=target.codec.bits)[0]
    return target.encode(source.decode_sum(wire, rows, dtype), rows)


def _kernel_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(dtype if jnp.dtype(dtype) in DTYPES else jnp.float32)
