"""Operations on weights as values, so that they can be applied later, after the all-gather."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr import primitives
from zeropp_jax._jaxpr.parallel_dims import OperandDims
from zeropp_jax._jaxpr.primitives import Tag, has_tag, rules_of, shape_of
from zeropp_jax._sharding.mesh_info import only


@dataclasses.dataclass(frozen=True)
class Operation:
    """A primitive with one result. It is hashable, so that equal islands are traced once."""

    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, primitive: core.Primitive, params: Mapping[str, Any]) -> Self:
        """Makes an operation without the shardings in `params`, which are wrong in an island."""
        items = ((k, None if k.endswith("sharding") else v) for k, v in params.items())
        return cls(primitive, tuple(items))

    def resized(self, dim: int, size: int) -> Self:
        """Adapts it to compute only `size` entries along a parallel dimension of its result."""
        params = dict(self.params)
        return self.of(self.primitive, params | rules_of(self).resize(params, dim, size))

    def __call__(self, *operands: Any) -> Any:
        return self.primitive.bind(*operands, **dict(self.params))


@dataclasses.dataclass(frozen=True)
class Placement:
    """A sharding constraint on a weight. The plan overrides it, except along the user's axes."""

    spec: Any

    def resized(self, dim: int, size: int) -> Self:
        entries = (None if d == dim else entry for d, entry in enumerate(self.spec or ()))
        return type(self)(jax.P(*entries))

    def __call__(self, x: jax.Array) -> jax.Array:
        mesh = jax.sharding.get_abstract_mesh()
        spec = only(self.spec or jax.P(), mesh.auto_axes if mesh.manual_axes else ())
        return lax.with_sharding_constraint(x, spec) if spec else x


class DimMap(NamedTuple):
    """Where the entries along one dimension of a result come from.

    Attributes:
      dims: The dimension of each operand, or `None` for an operand that every entry needs whole.
      window: Which entries along those dimensions, in order.
    """

    dims: OperandDims
    window: slice = slice(None)


class DeferredOp(NamedTuple):
    """An operation in an expression of weights.

    Attributes:
      operation: Computes the result.
      dim_maps: The dimensions of the result along which it can be computed entry by entry.
      ndim: The result's rank.
    """

    operation: Operation | Placement
    dim_maps: Mapping[int, DimMap]
    ndim: int


def deferred_ops(eqn: core.JaxprEqn) -> list[list[DeferredOp]]:
    """Lists, for each result of a splittable equation, the chain of operations that makes it."""
    name, params, ndim = eqn.primitive.name, eqn.params, len(shape_of(eqn.outvars[0]))
    if name in ("split", "unstack"):
        shape, axis = shape_of(eqn.invars[0]), params["axis"]
        sizes = params.get("sizes", [1] * shape[axis])
        ends = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
        last = [squeeze(len(shape), axis)] if name == "unstack" else []
        return [[_slice_along(shape, axis, *x), *last] for x in ends]
    if name == "slice":
        return [[_slice(**params)]]
    # A ragged product is parallel only in an island, which computes each part's group sizes.
    parallel = {} if name == "ragged_dot_general" else primitives.parallel_dims(eqn)
    dim_maps = {out: DimMap(dims) for out, dims in parallel.items()}
    if name == "rev":
        dim_maps |= {dim: DimMap((dim,), slice(None, None, -1)) for dim in params["dimensions"]}
    if has_tag(eqn, Tag.PLACEMENT):
        return [[DeferredOp(Placement(primitives.placement_spec(eqn)), dim_maps, ndim)]]
    return [[DeferredOp(Operation.of(eqn.primitive, params), dim_maps, ndim)]]


def squeeze(ndim: int, dim: int) -> DeferredOp:
    """Makes the operation that removes `dim` from an operand of rank `ndim`."""
    dim_maps = dict(enumerate(DimMap((d,)) for d in range(ndim) if d != dim))
    return DeferredOp(Operation.of(lax.squeeze_p, {"dimensions": (dim,)}), dim_maps, ndim - 1)


def expand(shape: tuple[int, ...], dim: int) -> DeferredOp:
    """Makes the inverse of `squeeze`, for an operand of this shape."""
    sources = [*range(dim), None, *range(dim, len(shape))]
    params = {"new_sizes": (*shape[:dim], 1, *shape[dim:]), "dimensions": None, "sharding": None}
    dim_maps = {out: DimMap((d,)) for out, d in enumerate(sources)}
    return DeferredOp(Operation.of(lax.reshape_p, params), dim_maps, len(sources))


def _slice_along(shape: tuple[int, ...], dim: int, start: int, limit: int) -> DeferredOp:
    starts = tuple(start if d == dim else 0 for d in range(len(shape)))
    limits = (*shape[:dim], limit, *shape[dim + 1 :])
    return _slice(start_indices=starts, limit_indices=limits, strides=None)


def _slice(**params: Any) -> DeferredOp:
    strides = params["strides"] or itertools.repeat(1)
    windows = map(slice, params["start_indices"], params["limit_indices"], strides)
    dim_maps = {dim: DimMap((dim,), window) for dim, window in enumerate(windows)}
    return DeferredOp(Operation.of(lax.slice_p, params), dim_maps, len(dim_maps))
