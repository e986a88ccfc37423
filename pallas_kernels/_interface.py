"""What a back end has to provide.

A `Backend` has the five operations that a training step needs. They read and write *rows* that may
lie anywhere in an array (see `Rows`), and an encoded array is the tuple that `Encoding.types`
describes. A simpler back end provides only `BlockKernels`, and `Composed` builds the rest round it.
"""

from typing import Protocol

import jax
from jax.typing import DTypeLike

from pallas_kernels._format import Encoded, Encoding
from pallas_kernels._rows import Rows


class Backend(Protocol):
    """The five operations. A module with these functions will do."""

    def quantize(self, x: jax.Array, *, rows: Rows, encoding: Encoding) -> Encoded:
        """Encodes each row of `x` by itself."""

    def dequantize_sum(
        self, stack: Encoded, *, rows: Rows, encoding: Encoding, dtype: DTypeLike
    ) -> jax.Array:
        """Decodes a stack of terms and sums them in float32, into an array of `rows.shape`."""

    def requantize_sum(
        self, stack: Encoded, *, rows: Rows, encoding: Encoding, bits: int
    ) -> Encoded:
        """Sums a stack of terms in float32, and encodes the sum to `bits` in the same blocks.

        Neither format is mid-rise.
        """

    def quantize_difference(
        self, target: jax.Array, base: jax.Array, row: jax.Array, *, rows: Rows, encoding: Encoding
    ) -> Encoded:
        """Rounds `target` to the dtype of `base`, subtracts row number `row`, and encodes that."""

    def add_difference(
        self, base: jax.Array, encoded: Encoded, *, rows: Rows, encoding: Encoding
    ) -> jax.Array:
        """Adds a decoded difference to each row of `base`."""


class BlockKernels(Protocol):
    """Kernels for contiguous blocks: values are `(blocks, block_size)`, and scales `(blocks,)`.

    Codes are `(blocks, bytes)`. A stack of terms has one more axis in front.
    """

    def quantize(self, x: jax.Array, *, bits: int) -> Encoded:
        """Returns the codes and the scales."""

    def dequantize_sum(self, stack: Encoded, *, bits: int, dtype: DTypeLike) -> jax.Array:
        """Decodes a stack of codes and scales, and sums its terms in float32."""

    def requantize_sum(self, stack: Encoded, *, bits: int, out_bits: int) -> Encoded:
        """Returns the codes and the scales of that sum."""
