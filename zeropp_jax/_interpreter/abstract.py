"""What analysis knows of a value that is made of weights."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from jax.extend import core

from zeropp_jax._interpreter.batch_dims import Rows
from zeropp_jax._interpreter.operation import Step
from zeropp_jax._interpreter.usage import Cuts, Source


@dataclasses.dataclass(frozen=True)
class Axis:
    """The dimension of a leaf behind one of a value's, and the entries that the value has of it."""

    dim: int
    entries: range


@dataclasses.dataclass(frozen=True)
class Part:
    """A weight in a value.

    Attributes:
      source: The weight.
      axes: For each of the value's dimensions, its own, or `None`.
      cuts: Where masks and slices may have left out some of it.
    """

    source: Source
    axes: tuple[Axis | None, ...]
    cuts: Cuts = frozenset()


@dataclasses.dataclass(frozen=True)
class AbstractWeight:
    """A value that is made of weights and constants, and has not met an activation.

    Attributes:
      parts: The weights.
      separable: The dimensions along which an entry can be made from entries of those.
      moved_by: An operation in it that would move data if it were applied to the masters.
      opaque: Whether it is a leaf that no hop can carry, such as a PRNG key.
    """

    parts: tuple[Part, ...]
    separable: frozenset[int]
    moved_by: core.JaxprEqn | None = None
    opaque: bool = False

    @classmethod
    def of_leaf(cls, leaf: int, shape: tuple[int, ...], *, opaque: bool) -> Self:
        axes = tuple(Axis(dim, range(size)) for dim, size in enumerate(shape))
        separable = frozenset(() if opaque else range(len(shape)))
        return cls((Part(Source(leaf), axes),), separable, opaque=opaque)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(part.source for part in self.parts))

    def cuts(self, source: Source) -> Cuts:
        return frozenset().union(*(part.cuts for part in self.parts if part.source == source))

    def cut(self, dims: Sequence[int]) -> Self:
        """The same, if only some entries along these of its dimensions are used."""

        def cut(part: Part) -> Part:
            axes = (part.axes[dim] for dim in dims)
            return dataclasses.replace(part, cuts=part.cuts | {x.dim if x else None for x in axes})

        return dataclasses.replace(self, parts=tuple(map(cut, self.parts)))

    def pick(self, dim: int, index: int | None, *, depth: int, in_remat: bool, scan: bool) -> Self:
        """One entry along `dim`, which stays with size 1. `index` is `None` if it is computed.

        Args:
          dim: A separable dimension.
          index: The entry.
          depth: How many loops enclose the operation that picks.
          in_remat: Whether the backward pass runs that again.
          scan: Whether it is a scan, which takes all entries in turn.
        """
        site = object()

        def picked(part: Part) -> Part:
            source, axis = part.source, part.axes[dim]
            if axis is None:
                return part
            in_loop = source.in_loop or ((scan or index is not None) and depth > source.depth)
            source = Source(
                source.leaf,
                source.picks | {(axis.dim, axis.entries if index is None else axis.entries[index])},
                site=site,
                depth=depth + scan,
                repeats=source.repeats or in_loop or in_remat,
                in_loop=in_loop,
                scanned=scan,
            )
            return Part(source, (*part.axes[:dim], None, *part.axes[dim + 1 :]), part.cuts)

        return dataclasses.replace(self, parts=tuple(map(picked, self.parts)))


def combine(step: Step, ndim: int, operands: Sequence[object]) -> AbstractWeight:
    """The result of a step, with `ndim` dimensions, of which some operands are lazy."""
    lazies = {i: x for i, x in enumerate(operands) if isinstance(x, AbstractWeight)}
    lanes = {
        out: lane
        for out, lane in step.lanes.items()
        if all(lane.dims[i] is None or lane.dims[i] in x.separable for i, x in lazies.items())
    }

    def axis(i: int, part: Part, out: int) -> Axis | None:
        dim = lanes[out].dims[i] if out in lanes else None
        before = None if dim is None else part.axes[dim]
        return before and Axis(before.dim, before.entries[lanes[out].window])

    parts = (
        Part(part.source, tuple(axis(i, part, out) for out in range(ndim)), part.cuts)
        for i, lazy in lazies.items()
        for part in lazy.parts
    )
    moved_by = next((x.moved_by for x in lazies.values() if x.moved_by is not None), None)
    return AbstractWeight(tuple(dict.fromkeys(parts)), frozenset(lanes), moved_by=moved_by)


Fact = AbstractWeight | Rows  # All that analysis knows of a value.


def lazies_in(facts: Iterable[Fact]) -> list[AbstractWeight]:
    return [fact for fact in facts if isinstance(fact, AbstractWeight)]
