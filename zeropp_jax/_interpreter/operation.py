"""Operations as values, to be applied later and per device."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import lax
from jax.extend import core

from zeropp_jax._jaxpr.parallel_dims import OperandDims, parallel_dims, resized
from zeropp_jax._jaxpr.primitives import PLACEMENTS, placement_spec, shape_of
from zeropp_jax._sharding.mesh_info import only


@dataclasses.dataclass(frozen=True)
class Operation:
    """A primitive with one result. It is hashable, so that equal islands are traced once."""

    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, primitive: core.Primitive, params: Mapping[str, Any]) -> Self:
        """Drops the shardings among `params`, which hold only outside an island."""
        items = ((k, None if k.endswith("sharding") else v) for k, v in params.items())
        return cls(primitive, tuple(items))

    def resized(self, dim: int, size: int) -> Self:
        return self.of(self.primitive, resized(self.primitive.name, dict(self.params), dim, size))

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


@dataclasses.dataclass(frozen=True)
class Lane:
    """Where the entries along one dimension of a result come from.

    Attributes:
      dims: The dimension of each operand, or `None` for one that every entry needs whole.
      window: Which entries along those, in order.
    """

    dims: OperandDims
    window: slice = dataclasses.field(default_factory=lambda: slice(None))


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation in an expression, and the dimensions along which it can be taken apart."""

    operation: Operation | Placement
    lanes: Mapping[int, Lane]


def steps_of(eqn: core.JaxprEqn) -> list[list[Step]]:
    """For each result of a deferrable equation, the steps that make it, one after another."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("split", "unstack"):
        shape, axis = shape_of(eqn.invars[0]), params["axis"]
        sizes = params.get("sizes", [1] * shape[axis])
        ends = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
        last = [squeeze(len(shape), axis)] if name == "unstack" else []
        return [[_slice(shape, axis, start, stop), *last] for start, stop in ends]
    # A ragged product is parallel only where its group sizes are made anew.
    parallel = {} if name == "ragged_dot_general" else parallel_dims(eqn)
    lanes = {out: Lane(dims) for out, dims in parallel.items()}
    if name == "rev":
        lanes |= {dim: Lane((dim,), slice(None, None, -1)) for dim in params["dimensions"]}
    if name == "slice":
        lanes = _windows(params)
    if name in PLACEMENTS:
        return [[Step(Placement(placement_spec(eqn)), lanes)]]
    return [[Step(Operation.of(eqn.primitive, params), lanes)]]


def squeeze(ndim: int, dim: int) -> Step:
    lanes = {out: Lane((out + (out >= dim),)) for out in range(ndim - 1)}
    return Step(Operation.of(lax.squeeze_p, {"dimensions": (dim,)}), lanes)


def expand(shape: tuple[int, ...], dim: int) -> Step:
    """The inverse of `squeeze`, for an operand of this shape."""
    lanes = {
        out: Lane((None if out == dim else out - (out > dim),)) for out in range(len(shape) + 1)
    }
    params = {"new_sizes": (*shape[:dim], 1, *shape[dim:]), "dimensions": None, "sharding": None}
    return Step(Operation.of(lax.reshape_p, params), lanes)


def _slice(shape: tuple[int, ...], dim: int, start: int, stop: int) -> Step:
    params = {
        "start_indices": tuple(start if d == dim else 0 for d in range(len(shape))),
        "limit_indices": (*shape[:dim], stop, *shape[dim + 1 :]),
        "strides": None,
    }
    return Step(Operation.of(lax.slice_p, params), _windows(params))


def _windows(params: Mapping[str, Any]) -> dict[int, Lane]:
    strides = params["strides"] or itertools.repeat(1)
    windows = map(slice, params["start_indices"], params["limit_indices"], strides)
    return {dim: Lane((dim,), window) for dim, window in enumerate(windows)}
