"""Follows the batch dimension through a program.

Results never depend on finding it, since an island is exact along any parallel dimension. If an
island is split along another one, however, XLA has to move activations between devices.
"""

import enum
import math
from collections.abc import Sequence

import jax
from jax.extend import core

from zeropp_jax._jaxpr import primitives
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo, axes_of


class Origin(enum.Enum):
    """Where an array comes from, if it has no known batch dimension."""

    CONSTANT = enum.auto()
    DATA = enum.auto()  # The batch or random numbers went into it, so it may be an activation.


# What the analysis knows of a value that is no weight: its batch dimension, or else its origin.
AbstractArray = int | Origin


def follow_batch(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[object]
) -> list[AbstractArray]:
    """Finds each result's batch dimension. If the operands disagree, the largest one decides."""
    batched = [(i, dim) for i, dim in enumerate(operands) if isinstance(dim, int)]
    batched.sort(key=lambda pair: (-size_of(eqn.invars[pair[0]]), pair[1]))
    is_data = batched or Origin.DATA in operands or eqn.primitive.name == "random_bits"
    origin = Origin.DATA if is_data else Origin.CONSTANT

    def batch_dim(result: int) -> AbstractArray:
        dims = [_declared(mesh_info, eqn, result)]
        dims += [_moved(eqn, i, dim, shape_of(eqn.outvars[result])) for i, dim in batched]
        dim = next((dim for dim in dims if dim is not None), None)
        if dim is None:
            return origin
        return Origin.DATA if shape_of(eqn.outvars[result])[dim] % mesh_info.size else dim

    return list(map(batch_dim, range(len(eqn.outvars))))


def join(options: Sequence[object]) -> AbstractArray:
    """Describes an array that may be any of these. A weight among them counts as a constant."""
    origin = Origin.DATA if Origin.DATA in options else Origin.CONSTANT
    return next((x for x in options if isinstance(x, int)), origin)


def scanned(stack: object) -> AbstractArray:
    """Describes what one iteration of a scan gets of a stack."""
    if isinstance(stack, int):
        return stack - 1 if stack else Origin.DATA
    return join([stack])


def _declared(mesh_info: MeshInfo, eqn: core.JaxprEqn, result: int) -> int | None:
    """Finds the dimension that the user's `shard_map` or constraint splits as a batch is split."""
    if eqn.primitive.name == "shard_map":
        spec = eqn.params["out_specs"][result]
    elif has_tag(eqn, Tag.PLACEMENT) and len(eqn.outvars) == 1:
        spec = primitives.placement_spec(eqn)
    else:
        return None
    splits = enumerate(axes_of(mesh_info.own_names(spec or jax.P()), 0, mesh_info.batch_axes))
    return next((dim for dim, x in splits if x and mesh_info.count(x) == mesh_info.size), None)


def _moved(eqn: core.JaxprEqn, operand: int, dim: int, after: tuple[int, ...]) -> int | None:
    """Finds where an operand's dimension ends up in a result of shape `after`."""
    before = shape_of(eqn.invars[operand])
    for out, operand_dims in primitives.parallel_dims(eqn).items():
        if operand_dims[operand] == dim:
            return out
    if eqn.primitive.name == "reshape":
        outer = math.prod(before[:dim])
        starts = (d for d, size in enumerate(after) if size > 1 and math.prod(after[:d]) == outer)
        return next(starts, None)
    if has_tag(eqn, Tag.REDUCTION | Tag.INDEX) or eqn.primitive.name == "dot_general":
        return None
    # Sorting, pooling, scatters and most kernels leave the batch dimension where it is.
    return dim if after[dim : dim + 1] == before[dim : dim + 1] else None
