"""The abstract values of the analysis: what it knows of each value without computing it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jax.extend import core

from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin
from zeropp_jax._interpreter.operation import DeferredOp
from zeropp_jax._interpreter.usage import Cuts, Source


class LeafDim(NamedTuple):
    """The dimension of a leaf that one of a value's comes from, and the entries taken along it."""

    dim: int
    entries: range


class LeafView(NamedTuple):
    """One leaf's contribution to an expression of weights.

    Attributes:
      source: The leaf, or a layer of it.
      dims: For each dimension of the expression, the leaf's, or `None` if there is no such one.
      cuts: The leaf's dimensions along which masks and slices may have left out entries.
      is_stopped: Whether `stop_gradient` keeps all derivatives from the leaf.
    """

    source: Source
    dims: tuple[LeafDim | None, ...]
    cuts: Cuts = frozenset()
    is_stopped: bool = False


@dataclasses.dataclass(frozen=True)
class AbstractWeight:
    """A value that is computed from weights and constants alone, such as `w.T * mask`.

    Attributes:
      views: The weights in it.
      separable: The dimensions along which one entry needs only one entry of each weight. Along
        these, a layer can be sliced from the shards before anything is computed.
      moved_by: An equation in it that would move data between devices if XLA applied it to the
        masters.
      opaque: Whether it is a leaf that the collectives cannot send, such as a PRNG key.
      has_data: Whether the batch or random numbers went into it.
    """

    views: tuple[LeafView, ...]
    separable: frozenset[int]
    moved_by: core.JaxprEqn | None = None
    opaque: bool = False
    has_data: bool = False

    @classmethod
    def of_leaf(cls, leaf: int, shape: tuple[int, ...], *, opaque: bool) -> Self:
        """Describes the parameter at position `leaf`, before any operation."""
        dims = tuple(LeafDim(dim, range(size)) for dim, size in enumerate(shape))
        separable = frozenset(() if opaque else range(len(shape)))
        return cls((LeafView(Source(leaf), dims),), separable, opaque=opaque)

    @classmethod
    def derived(cls, leaves: Iterable[int], shape: tuple[int, ...]) -> Self:
        """Describes a weight that has been computed from these leaves, whole on each device."""
        dims = tuple(LeafDim(dim, range(size)) for dim, size in enumerate(shape))
        views = tuple(LeafView(Source(i, is_derived=True), dims) for i in sorted(set(leaves)))
        return cls(views, frozenset(range(len(shape))))

    @property
    def is_derived(self) -> bool:
        return any(view.source.is_derived for view in self.views)

    @property
    def is_crossed(self) -> bool:
        """Whether it combines weights in different orientations, as `w - w.T` does."""
        orders = ([x.dim for x in view.dims if x] for view in self.views)
        return len({x == sorted(x) for x in orders if len(x) > 1}) > 1

    def stopped(self) -> Self:
        return dataclasses.replace(
            self, views=tuple(x._replace(is_stopped=True) for x in self.views)
        )

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(view.source for view in self.views))

    def with_cuts(self, dims: Sequence[int]) -> Self:
        """Notes that only some entries along these dimensions of the value are used."""

        def cut(view: LeafView) -> LeafView:
            own = (view.dims[dim] for dim in dims)
            return view._replace(cuts=view.cuts | {x.dim if x else None for x in own})

        return dataclasses.replace(self, views=tuple(map(cut, self.views)))

    def layer(self, dim: int, index: int | None, *, depth: int, in_remat: bool, scan: bool) -> Self:
        """Describes one entry along `dim`. That dimension stays, with size 1.

        Args:
          dim: A separable dimension.
          index: The entry, or `None` if it is computed at run time.
          depth: How many loops enclose the equation that takes it.
          in_remat: Whether the backward pass runs that equation again.
          scan: Whether that equation is a scan, which takes every entry, one per iteration.
        """
        site = object()

        def sliced(view: LeafView) -> LeafView:
            source, own = view.source, view.dims[dim]
            if own is None:
                return view
            in_loop = source.in_loop or ((scan or index is not None) and depth > source.depth)
            source = Source(
                source.leaf,
                source.picks | {(own.dim, own.entries if index is None else own.entries[index])},
                site=site,
                depth=depth + 1 if scan else depth,
                repeats=source.repeats or in_loop or in_remat,
                in_loop=in_loop,
                scanned=scan,
                is_derived=source.is_derived,
            )
            return view._replace(
                source=source, dims=(*view.dims[:dim], None, *view.dims[dim + 1 :])
            )

        return dataclasses.replace(self, views=tuple(map(sliced, self.views)))


AbstractValue = AbstractWeight | AbstractArray


def weights_in(values: Iterable[AbstractValue]) -> dict[int, AbstractWeight]:
    """Selects the weights among some values, by their positions."""
    return {i: x for i, x in enumerate(values) if isinstance(x, AbstractWeight)}


def depends_on_data(values: Sequence[AbstractValue]) -> bool:
    return Origin.DATA in values or any(x.has_data for x in weights_in(values).values())


def abstract_eval(op: DeferredOp, operands: Sequence[AbstractValue]) -> AbstractWeight:
    """Describes the result of an operation of which at least one operand is a weight."""
    weights = weights_in(operands)
    dim_maps = {
        out: mapped
        for out, mapped in op.dim_maps.items()
        if all(mapped.dims[i] in (None, *x.separable) for i, x in weights.items())
    }

    def leaf_dim(i: int, view: LeafView, out: int) -> LeafDim | None:
        dim = dim_maps[out].dims[i] if out in dim_maps else None
        before = None if dim is None else view.dims[dim]
        return before and LeafDim(before.dim, before.entries[dim_maps[out].window])

    views = (
        view._replace(dims=tuple(leaf_dim(i, view, out) for out in range(op.ndim)))
        for i, weight in weights.items()
        for view in weight.views
    )
    moved_by = next((x.moved_by for x in weights.values() if x.moved_by is not None), None)
    return AbstractWeight(
        tuple(dict.fromkeys(views)),
        frozenset(dim_maps),
        moved_by,
        has_data=depends_on_data(operands),
    )
