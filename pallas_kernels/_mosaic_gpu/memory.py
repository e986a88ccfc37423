"""Where a thread's elements, codes and scales are in global memory.

The blocks of all rows are numbered in one sequence, and each program takes the next few. A thread
works out its own addresses, so a block may gather runs from anywhere, and padding is never stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels._format import Encoding
from pallas_kernels._mid_rise import planes
from pallas_kernels._mosaic_gpu import threads
from pallas_kernels._mosaic_gpu.tile import WORD_BYTES, Tile, widen
from pallas_kernels._rows import Cut, Rows

Dims = Sequence[tuple[int, int]]  # Sizes and strides, from the major to the minor.


@dataclasses.dataclass(frozen=True)
class Place:
    """The blocks of one thread. Each array has a column for each.

    Attributes:
      tile: How threads share blocks.
      shape: The number of rows, and of blocks in each.
      program: The number of this thread's program.
      row: The row of each block.
      block: Its number in that row.
      exists: False past the last row, where a thread reads the last block and writes nothing.
    """

    tile: Tile
    shape: tuple[int, int]
    program: jax.Array
    row: jax.Array
    block: jax.Array
    exists: jax.Array | None

    @classmethod
    def of(cls, tile: Tile, shape: tuple[int, int], program: jax.Array) -> Self:
        """Works out which blocks the calling thread has, in the program with this number."""
        (rows, blocks), exists = shape, None
        own = lax.div(threads.thread_index(), np.uint32(tile.lanes)).astype(program.dtype)
        own = _spread(own, np.arange(0, tile.height, tile.height // tile.blocks))
        zeros = threads.constant(np.zeros(tile.blocks), program.dtype)
        if blocks % tile.height == 0:  # One division then serves all of a thread's blocks.
            row, first = _divmod(program, blocks // tile.height)
            row, block = zeros + row, own + first * tile.height
        else:
            number, last = own + program * tile.height, rows * blocks - 1
            exists = number <= last
            row, block = _divmod(jnp.minimum(number, last), blocks)
        return cls(tile, shape, program, zeros if rows == 1 else row, block, exists)

    def columns(self, runs: int, width: int) -> np.ndarray:
        """Returns the starts of a thread's accesses in a block of `runs`, from its first one."""
        step = self.tile.lanes * self.tile.vector
        return np.add.outer(np.arange(runs) * step, np.arange(0, self.tile.vector, width)).ravel()

    def first(self, block_size: int) -> jax.Array:
        """Returns where this thread's shares start in their rows, with blocks of `block_size`."""
        lane = self.tile.lane().astype(self.block.dtype)
        return self.block * block_size + widen(lane * self.tile.vector, self.tile.blocks)


@dataclasses.dataclass(frozen=True)
class Values:
    """The elements of a flat array, as its `rows`."""

    ref: Any
    rows: Rows

    def load(self, place: Place) -> jax.Array:
        """Loads this thread's elements, and zeros for those past the end of a row."""

        def access(width: int, inside: bool) -> jax.Array:
            starts, mask = self._starts(place, width, inside)
            if mask is None:
                return threads.load(self.ref, starts, width, self.ref.dtype)
            x = threads.load(self.ref, jnp.where(mask, starts, 0), width, self.ref.dtype)
            return jnp.where(widen(mask, x.shape[1]), x, 0)

        return self._at_full_width(place, access)

    def store(self, place: Place, x: jax.Array) -> None:
        """Stores this thread's elements, but for those past the end of a row."""
        x = x.astype(self.ref.dtype)

        def access(width: int, inside: bool) -> None:
            starts, mask = self._starts(place, width, inside)
            threads.store(self.ref, starts, x, _both(mask, place.exists, starts.shape[1]))

        self._at_full_width(place, access)

    def _at_full_width(self, place: Place, access: Callable[[int, bool], Any]) -> Any:
        """Calls `access` at its widest. Of a lone row, only the ragged end needs less."""
        tile = place.tile
        width = math.gcd(tile.vector, alignment(self.rows))
        whole = self.rows.size // (tile.height * tile.block_size)
        batched = hasattr(self.ref, "transforms")  # Under `vmap`, other rows precede this one.
        if width == tile.vector or not is_lone(self.rows) or batched or not whole:
            return access(width, False)
        inside = place.program < whole
        return lax.cond(inside, lambda: access(tile.vector, True), lambda: access(width, False))

    def _starts(self, place: Place, width: int, inside: bool) -> tuple[jax.Array, jax.Array | None]:
        """Returns each access's offset, and whether it is inside its row: `None` if all are."""
        rows, tile, mask = self.rows, place.tile, None
        strides, steps, columns = _dims(rows)
        position = _spread(place.first(tile.block_size), place.columns(tile.runs, width))
        count, padded = position.shape[1], place.shape[1] * tile.block_size
        if rows.pieces > 1:
            mask = position < rows.length if padded > rows.length else None
            position += widen(_offset(place.row, steps), count)
        if rows.pieces * padded > rows.size and not inside:
            mask = _both(mask, position < rows.size, count)
        return widen(_offset(place.row, strides), count) + _offset(position, columns), mask


@dataclasses.dataclass(frozen=True)
class Codes:
    """The words and scales of an encoded array, or of a stack of those."""

    refs: Sequence[Any]
    encoding: Encoding

    def load(self, place: Place, term: Any = 0) -> tuple[list[jax.Array], jax.Array]:
        """Loads this thread's words of each plane of codes, and its scales, from a stack's term."""
        *codes, scales = self._starts(place, place.row + term * place.shape[0])
        return (
            [threads.load(self.refs[0], *plane, place.tile.word) for plane in codes],
            threads.load(self.refs[-1], *scales, self.encoding.scale_dtype),
        )

    def store(self, place: Place, words: Sequence[jax.Array], scales: jax.Array) -> None:
        """Stores this thread's words of codes. The first thread of a block stores its scale."""
        *codes, (scale_starts, _) = self._starts(place, place.row)
        for (starts, _), plane in zip(codes, words, strict=True):
            threads.store(self.refs[0], starts, plane, _both(None, place.exists, starts.shape[1]))
        mask = _both(place.tile.lane() == 0, place.exists, scale_starts.shape[1])
        threads.store(self.refs[-1], scale_starts, scales, mask)
        if self.encoding.joined:
            self._fill(place)

    def _fill(self, place: Place) -> None:
        """Writes the zeros at the end of a row, which would else be whatever memory held."""
        blocks = place.shape[1]
        used, pitch = blocks * self.encoding.block_bytes, self._pitch(place)
        if used < (end := pitch - self.encoding.room):
            width = math.gcd(WORD_BYTES, used)
            starts = _spread(place.row * pitch, np.arange(used, end, width))
            zeros = threads.constant(np.zeros(starts.shape[1]), f"uint{8 * width}")
            last = _both(place.block == blocks - 1, place.exists, starts.shape[1])
            mask = _both(place.tile.lane() == 0, last, starts.shape[1])
            threads.store(self.refs[0], starts, zeros, mask)

    def _pitch(self, place: Place) -> int:
        """Returns the bytes from one row's codes to the next's."""
        blocks, encoding = place.shape[1], self.encoding
        if encoding.joined:
            return encoding.row_bytes(blocks * encoding.block_size)
        return blocks * encoding.code_bytes

    def _starts(self, place: Place, row: jax.Array) -> list[tuple[jax.Array, int]]:
        """Returns the offsets and width of the accesses to each plane of codes, then to scales."""
        blocks, size, pitch = place.shape[1], self.encoding.code_bytes, self._pitch(place)
        if self.encoding.joined:
            scale_bytes = self.encoding.scale_dtype.itemsize
            width = math.gcd(scale_bytes, blocks * size)
            first = row * pitch + blocks * size + place.block * scale_bytes
            scales = _spread(first, np.arange(0, scale_bytes, width)), width
        else:
            scales = row * blocks + place.block, 1
        width, first, bits = (
            math.gcd(place.tile.vector, pitch),
            row * pitch + place.first(size),
            self.encoding.bits,
        )
        codes = []
        for own, lowest in planes(bits):
            before = (bits - own - lowest) * self.encoding.block_size // 8
            codes.append(
                (_spread(first, before + place.columns(place.tile.runs * own // 8, width)), width)
            )
        return [*codes, scales]


def is_lone(rows: Rows) -> bool:
    """Returns whether there is only one row."""
    return math.prod(rows.leading) == 1


def alignment(rows: Rows) -> int:
    """Returns the longest run of elements that is always consecutive, aligned and in one piece."""
    strides, steps, (*outer, (size, stride)) = _dims(rows)
    distances = (n for _, n in (*strides, *steps, *outer))
    return math.gcd(size if stride == 1 else 1, rows.room, *distances)


def _dims(rows: Rows) -> tuple[Dims, Dims, Dims]:
    """Maps a row's number to its offset and to its piece's start, and a position to its offset."""
    strides = [math.prod(rows.shape[dim + 1 :]) for dim in range(len(rows.shape))]
    offsets, steps, step = [], [], rows.pieces * rows.length
    for axis, size in zip(rows.axes, rows.leading, strict=True):
        step //= size if isinstance(axis, Cut) else 1
        offsets.append((size, 0 if isinstance(axis, Cut) else strides[axis]))
        steps.append((size, step if isinstance(axis, Cut) else 0))
    columns = [(rows.shape[dim], strides[dim]) for dim in rows.columns]
    return _merged(offsets), _merged(steps), _merged(columns) or [(1, 1)]


def _merged(dims: Dims) -> Dims:
    """Merges neighbouring dimensions where it can, since each costs a division."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if size > 1:
            joins = merged and merged[-1][1] == size * stride
            merged.append((merged.pop()[0] * size if joins else size, stride))
    return merged


def _offset(index: jax.Array, dims: Dims) -> jax.Array:
    if len(dims) < 2:
        return index * (dims[0][1] if dims else 0)
    size, stride = dims[-1]
    major, minor = _divmod(index, size)
    return _offset(major, dims[:-1]) + minor * stride


def _divmod(x: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    quotient = lax.div(x, x.dtype.type(n))
    return quotient, x - quotient * n


def _spread(x: jax.Array, steps: np.ndarray) -> jax.Array:
    """Adds each of `steps` to each column."""
    all_steps = np.tile(steps, x.shape[1])
    return widen(x, len(all_steps)) + threads.constant(all_steps, x.dtype)


def _both(first: jax.Array | None, second: jax.Array | None, columns: int) -> jax.Array | None:
    masks = [widen(mask, columns) for mask in (first, second) if mask is not None]
    return functools.reduce(jnp.logical_and, masks) if masks else None
