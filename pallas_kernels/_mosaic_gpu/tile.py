"""How the threads of one program share its blocks, and the arithmetic on them.

A block stays inside one warp, so that its peak and its transform need only shuffles, unless it is
too long for a warp's registers. The elements whose codes share a byte are in the same thread.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import _mid_rise
from pallas_kernels._format import ROUNDER, scale_of_peak
from pallas_kernels._hadamard import _SIGNS, POINTS
from pallas_kernels._mosaic_gpu.threads import (
    THREADS,
    WARP,
    and_xor,
    constant,
    exchange,
    take,
    thread_index,
)

WORD_BYTES = 4
_MANTISSA, _BIAS = 23, 127  # Of float32.


@dataclasses.dataclass(frozen=True)
class Tile:
    """A block is `(runs, lanes, vector)` elements, and a thread holds `(blocks, runs, vector)`.

    Attributes:
      block_size: The elements of a block.
      lanes: The neighbouring threads that share a block: part of a warp, or the whole program.
      vector: The consecutive elements that one of them holds.
      blocks: The blocks that each thread has a share of.
    """

    block_size: int
    lanes: int
    vector: int
    blocks: int

    @classmethod
    def of(cls, block_size: int, bits: int, vector: int, elements: int) -> "Tile":
        """Picks the tile for codes of `bits` or more, with about `elements` in each thread."""
        code_bytes = block_size * bits // 8
        if block_size >= THREADS * elements:
            return cls(block_size, THREADS, min(vector, code_bytes // THREADS), 1)
        vector = min(vector, code_bytes)
        lanes = min(WARP, code_bytes // vector)
        return cls(block_size, lanes, vector, max(1, elements * lanes // block_size))

    @property
    def runs(self) -> int:
        return self.block_size // (self.lanes * self.vector)

    @property
    def elements(self) -> int:
        """The elements that one thread holds."""
        return self.blocks * self.runs * self.vector

    @property
    def height(self) -> int:
        """The blocks of one program."""
        return self.blocks * THREADS // self.lanes

    @property
    def word(self) -> jnp.dtype:
        """What a thread's codes are packed in."""
        return jnp.dtype(f"uint{8 * min(self.vector, WORD_BYTES)}")

    def lane(self) -> jax.Array:
        """Returns this thread's number among those that share its blocks."""
        return thread_index() & (self.lanes - 1)

    def transform(self, x: jax.Array) -> jax.Array:
        """Applies the Hadamard transform of `_hadamard.transform`, in registers."""
        return self._butterflies(x * self._signs(1 / POINTS))

    def inverse(self, x: jax.Array) -> jax.Array:
        """Undoes `transform`."""
        return self._butterflies(x) * self._signs(1)

    def encode(self, x: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
        """Quantizes this thread's elements. Returns its words of codes, and its blocks' scales."""
        scales, inverse = scale_of_peak(self._peaks(x), bits)
        rounded = _bits(x * widen(inverse, self.elements) + ROUNDER)
        # Summing signed codes into a word that starts at half of each one's range never borrows.
        word, shift = self._places(bits)
        members = np.argsort(word, kind="stable").reshape(word.max() + 1, -1)
        total = _fold(jnp.add, rounded << constant(shift, jnp.uint32), members)
        ones = sum(1 << n for n in shift[members[0]].tolist())
        halves, rounder = ones << (bits - 1), ones * int(np.float32(ROUNDER).view(np.uint32))
        words = (total + np.uint32((halves - rounder) % 2**32)) ^ np.uint32(halves)
        return words.astype(self.word), scales

    def decode(self, words: jax.Array, scales: jax.Array, bits: int) -> jax.Array:
        """Dequantizes words of codes."""
        return self._codes(words, bits) * widen(scales, self.elements)

    def encode_mid_rise(self, x: jax.Array, bits: int) -> tuple[list[jax.Array], jax.Array]:
        """Does what `encode` does for mid-rise codes, with words for each of their planes."""
        spread = functools.partial(widen, columns=self.elements)
        codes, scales = _mid_rise.fit(x, bits, self.block_size, self._sums, spread)
        words = []
        for width, lowest in _mid_rise.planes(bits):
            word, shift = self._places(width)
            members = np.argsort(word, kind="stable").reshape(word.max() + 1, -1)
            fields = (codes >> lowest & (2**width - 1)) << constant(shift, jnp.uint32)
            words.append(_fold(jnp.bitwise_or, fields, members).astype(self.word))
        return words, scales

    def decode_mid_rise(
        self, words: Sequence[jax.Array], scales: jax.Array, bits: int
    ) -> jax.Array:
        """Undoes `encode_mid_rise`. A last plane has the lowest bit, which reads as -1 if set."""
        first, *last = (
            self._codes(x, width)
            for x, (width, _) in zip(words, _mid_rise.planes(bits), strict=True)
        )
        scales = widen(scales.astype(jnp.float32), self.elements)
        return (2 * first - last[0] if last else first) * scales + 0.5 * scales

    def _sums(self, x: jax.Array) -> jax.Array:
        """Returns each block's sum. The block must be inside a warp."""
        sums = _fold(jnp.add, x, np.arange(self.elements).reshape(self.blocks, -1))
        for distance in _powers_below(self.lanes):
            sums += exchange(sums, distance)
        return sums

    def _codes(self, words: jax.Array, bits: int) -> jax.Array:
        """Unpacks signed codes. Converting integers is slow, so each is put in a mantissa."""
        word, shift = self._places(bits)
        upper, shift, half = shift & 16, shift & 15, 1 << (bits - 1)
        exponent = _MANTISSA - shift  # Then the code's lowest bit is worth one.
        x = take(words.astype(jnp.uint32), word) >> constant(upper, jnp.uint32)
        x = and_xor(x, (2**bits - 1) << shift, (_BIAS + exponent) << _MANTISSA | half << shift)
        return _float(x) - constant(2.0**exponent + half, jnp.float32)

    def _peaks(self, x: jax.Array) -> jax.Array:
        """Returns each block's largest magnitude. Unlike most, Mosaic's maximum keeps a NaN."""
        peaks = _fold(jnp.maximum, jnp.abs(x), np.arange(self.elements).reshape(self.blocks, -1))
        if self.lanes == THREADS:
            return jnp.maximum(peaks, _float(_bits(peaks).max()))
        for distance in _powers_below(self.lanes):
            peaks = jnp.maximum(peaks, exchange(peaks, distance))
        return peaks

    def _places(self, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each of a thread's elements the word of its code, and its lowest bit."""
        parts = 8 // bits
        shape = self.blocks, parts, self.runs * self.vector // parts
        block, part, byte = np.indices(shape).reshape(3, -1)
        word, byte = np.divmod(block * shape[2] + byte, self.word.itemsize)
        return word, 8 * byte + bits * part

    def _signs(self, magnitude: float) -> jax.Array:
        """Returns `magnitude`, with the sign that the transform gives each element."""
        run, element = np.divmod(np.arange(self.elements), self.vector)
        own = (run * self.lanes * self.vector + element) % POINTS
        flips = np.uint32(_SIGNS) >> (self.lane() * self.vector & (POINTS - 1))
        return _signed(magnitude, widen(flips, self.elements) >> constant(own, jnp.uint32))

    def _butterflies(self, x: jax.Array) -> jax.Array:
        """Multiplies each group of `POINTS` elements by Sylvester's Hadamard matrix."""
        columns = np.arange(self.elements)
        for distance in _powers_below(POINTS):
            if self.vector <= distance < self.vector * self.lanes:
                step = distance // self.vector
                signs = _signed(1, thread_index() >> (step.bit_length() - 1))
                x = exchange(x, step) + x * widen(signs, self.elements)
            else:
                step = distance if distance < self.vector else distance // self.lanes
                signs = constant(np.where(columns & step, -1, 1), jnp.float32)
                x = take(x, columns ^ step) + x * signs
        return x


def widen(x: jax.Array, columns: int) -> jax.Array:
    """Repeats each column equally often."""
    return take(x, np.arange(columns) // (columns // x.shape[1]))


def _fold(combine: Callable[..., jax.Array], x: jax.Array, groups: np.ndarray) -> jax.Array:
    """Combines the columns that each row of `groups` names."""
    while groups.shape[1] > 1:
        first, second = np.split(groups, 2, axis=1)
        x, groups = combine(take(x, first), take(x, second)), np.arange(first.size)
        groups = groups.reshape(first.shape)
    return take(x, groups)


def _signed(magnitude: float, flips: jax.Array) -> jax.Array:
    """Returns `magnitude`, negated where the lowest bit of `flips` is set."""
    return _float(flips << 31 | np.float32(magnitude).view(np.uint32))


def _powers_below(n: int) -> list[int]:
    return [1 << i for i in range(n.bit_length() - 1)]


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
