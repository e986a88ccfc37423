"""Where the rows that are quantized lie in an array, so that a kernel can use them in place."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis that numbers the pieces of a row. Of several, the first is the major one."""

    pieces: int


@dataclasses.dataclass(frozen=True)
class Rows:
    """A view of an array as rows, of shape `(*leading, length)`.

    Attributes:
      shape: What the array is reshaped to.
      axes: For each leading axis, the dimension of `shape` that it is, or a `Cut`. The other
        dimensions, flattened in their order, are a row.
      length: The elements of a row, or of each of its pieces. Zeros fill what is left over.
      room: The elements after each row that are the caller's. A kernel does not touch them.
    """

    shape: tuple[int, ...]
    axes: tuple[int | Cut, ...]
    length: int
    room: int = 0

    @classmethod
    def last_axis(cls, shape: tuple[int, ...], room: int = 0) -> Self:
        """Describes an array whose rows are its last axis, each followed by `room` elements."""
        *leading, length = shape
        return cls((*leading, length + room), tuple(range(len(leading))), length, room)

    def __post_init__(self) -> None:
        if self.pieces * self.length < self.size:
            raise ValueError(
                f"A row of {self.size} elements does not fit in {self.pieces * self.length}."
            )

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(a.pieces if isinstance(a, Cut) else self.shape[a] for a in self.axes)

    @property
    def columns(self) -> tuple[int, ...]:
        """The dimensions that make up a row."""
        return tuple(dim for dim in range(len(self.shape)) if dim not in self.axes)

    @property
    def size(self) -> int:
        """The elements of a row before it is cut or filled."""
        return math.prod(self.shape[dim] for dim in self.columns) - self.room

    @property
    def pieces(self) -> int:
        return math.prod(axis.pieces for axis in self.axes if isinstance(axis, Cut))

    def take(self, x: jax.Array) -> jax.Array:
        """Copies the rows out of the array, into the shape `(*leading, length)`."""
        dims, cuts, places = self._grouped()
        outer = [self.shape[dim] for dim in dims]
        rows = x.reshape(self.shape).transpose(*dims, *self.columns)
        rows = rows.reshape(*outer, self.size + self.room)[..., : self.size]
        rows = pad_to(rows, self.pieces * self.length).reshape(*outer, *cuts, self.length)
        return jnp.moveaxis(rows, range(len(places)), places)

    def put(self, rows: jax.Array) -> jax.Array:
        """Undoes `take`, and returns an array of `shape`. The rows may be longer than `length`."""
        dims, _, places = self._grouped()
        order = (*dims, *self.columns)
        rows = jnp.moveaxis(rows[..., : self.length], places, range(len(places)))
        rows = rows.reshape(*rows.shape[: len(dims)], self.pieces * self.length)[..., : self.size]
        rows = pad_to(rows, self.size + self.room)
        return jnp.moveaxis(rows.reshape([self.shape[d] for d in order]), range(len(order)), order)

    def _grouped(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the axes that are dimensions, the cuts' sizes, and their places in `axes`."""
        return (
            [axis for axis in self.axes if not isinstance(axis, Cut)],
            [axis.pieces for axis in self.axes if isinstance(axis, Cut)],
            sorted(range(len(self.axes)), key=lambda i: isinstance(self.axes[i], Cut)),
        )


def pad_to(rows: jax.Array, length: int) -> jax.Array:
    """Pads the last axis with zeros up to `length`."""
    if rows.shape[-1] == length:
        return rows
    return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, length - rows.shape[-1])])
