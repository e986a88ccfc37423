"""Follows the batch dimension through a program.

Results never depend on it: an island is exact along any parallel dimension. Along another one than
the batch's, however, XLA has to move activations between devices.
"""

import enum
import math
from collections.abc import Sequence

import jax
from jax.extend import core

from zeropp_jax._jaxpr.parallel_dims import parallel_dims
from zeropp_jax._jaxpr.primitives import PLACEMENTS, REDUCTIONS, placement_spec, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo, axes_of


class Origin(enum.Enum):
    """All that is known of an array in which no dimension is known to be the batch's."""

    CONSTANT = enum.auto()
    DATA = enum.auto()  # The batch or random numbers went into it, so it may have hidden rows.


Rows = int | Origin


def follow(mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[object]) -> list[Rows]:
    """The batch dimension of each result, given those of the operands. Larger ones come first."""
    batched = [(i, dim) for i, dim in enumerate(operands) if isinstance(dim, int)]
    batched.sort(key=lambda pair: (-size_of(eqn.invars[pair[0]]), pair[1]))
    data = batched or Origin.DATA in operands or eqn.primitive.name == "random_bits"

    def rows(result: int) -> Rows:
        dims = [_declared(mesh_info, eqn, result)]
        dims += [_moved(eqn, i, dim, shape_of(eqn.outvars[result])) for i, dim in batched]
        origin = Origin.DATA if data else Origin.CONSTANT
        return next((dim for dim in dims if dim is not None), origin)

    return [rows(result) for result in range(len(eqn.outvars))]


def _declared(mesh_info: MeshInfo, eqn: core.JaxprEqn, result: int) -> int | None:
    """The dimension that the user's own `shard_map` or constraint splits as a batch is split."""
    if eqn.primitive.name == "shard_map":
        spec = eqn.params["out_specs"][result]
    elif eqn.primitive.name in PLACEMENTS and len(eqn.outvars) == 1:
        spec = placement_spec(eqn)
    else:
        return None
    splits = enumerate(axes_of(spec or jax.P(), 0, mesh_info.batch_axes))
    return next(
        (dim for dim, axes in splits if axes and mesh_info.count(axes) == mesh_info.size), None
    )


def _moved(eqn: core.JaxprEqn, operand: int, dim: int, after: tuple[int, ...]) -> int | None:
    name, before = eqn.primitive.name, shape_of(eqn.invars[operand])
    for out, operand_dims in parallel_dims(eqn).items():
        if operand_dims[operand] == dim:
            return out
    if name == "reshape":
        outer = math.prod(before[:dim])
        starts = (d for d, size in enumerate(after) if size > 1 and math.prod(after[:d]) == outer)
        return next(starts, None)
    if name in REDUCTIONS or name in ("dot_general", "gather", "squeeze", "unstack"):
        return None
    # Sorting, pooling, scatters and most kernels leave the rows where they are.
    return dim if after[dim : dim + 1] == before[dim : dim + 1] else None
