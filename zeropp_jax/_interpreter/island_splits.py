"""Decides whether an equation that uses weights can be an island, and how that is split."""

from collections.abc import Sequence

from jax.extend import core

from zeropp_jax._interpreter.abstract import AbstractValue, weights_in
from zeropp_jax._interpreter.actions import Island
from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin
from zeropp_jax._jaxpr.primitives import Tag, has_tag, parallel_dims, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo

Operands = Sequence[AbstractValue]


def is_user_island(mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Operands) -> bool:
    """Says whether it is a `shard_map` in which each device has whole weights and its own gradient.

    With `check_vma` the body sums those gradients itself, so they could not be compressed.
    """
    params, meshes = eqn.params, (mesh_info.mesh, mesh_info.auto_mesh)
    return (
        eqn.primitive.name == "shard_map"
        and not (params["check_vma"] or eqn.effects or mesh_info.user_axes)
        and params["mesh"] in (*meshes, *(mesh.abstract_mesh for mesh in meshes))
        and params["newly_manual_axes"] == set(mesh_info.mesh.axis_names)
        and not any(any(params["in_specs"][i]) for i in weights_in(operands))
    )


def along_batch(devices: int, eqn: core.JaxprEqn, dim: AbstractArray) -> Island | None:
    """Splits an equation along its result's batch dimension, if that is parallel and divisible."""
    return _splits(devices, eqn).get(dim) if isinstance(dim, int) else None


def without_batch(
    devices: int, batch_size: int | None, eqn: core.JaxprEqn, operands: Operands
) -> Island | None:
    """Splits an equation that makes an activation, although no operand has a known batch dimension.

    Examples are noise, tokens that were sent to experts, and a weight that is repeated for each
    example. The split is along a dimension that the weights do not have.
    """
    is_product, shape = has_tag(eqn, Tag.PRODUCT), shape_of(eqn.outvars[0])
    is_lookup = eqn.primitive.name == "gather" and operands[1] is Origin.DATA
    if not (is_product or is_lookup or grows(eqn, operands)):
        return None
    splits, weights = _splits(devices, eqn), weights_in(operands)
    free = [d for d, x in splits.items() if all(x.operand_dims[i] is None for i in weights)]
    is_constant = not is_product and Origin.DATA not in operands and batch_size is not None
    if is_constant or has_tag(eqn, Tag.REPEAT):
        # Unless it looks like a batch, every device will need all of it.
        free = [dim for dim in free if shape[dim] == batch_size and dim < 2]
    return splits[min(free, key=lambda d: shape[d] % (batch_size or 1) != 0)] if free else None


def grows(eqn: core.JaxprEqn, operands: Operands) -> bool:
    """Says whether the result is larger than the weights in it, and so may be an activation."""
    size = sum(size_of(eqn.invars[i]) for i in weights_in(operands))
    return eqn.primitive.name != "pad" and size_of(eqn.outvars[0]) > size


def _splits(devices: int, eqn: core.JaxprEqn) -> dict[int, Island]:
    shape, parallel = shape_of(eqn.outvars[0]), parallel_dims(eqn).items()
    return {dim: Island(dims, dim) for dim, dims in parallel if shape[dim] % devices == 0}
