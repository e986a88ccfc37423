"""Reads the options of `Zero` that say which axes of a mesh are the plan's."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from zeropp_jax._distributed.mesh import check_local_size, node_of
from zeropp_jax._sharding.mesh_info import MeshInfo


def mesh_info_of(
    mesh: Any, node_axis: Any, local_axis: Any, replica_axis: Any, data_axis: Any, local_size: Any
) -> MeshInfo:
    """Checks those options, which `Zero` documents."""
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh={mesh!r} is not a jax.sharding.Mesh: use make_mesh().")
    if data_axis is not None:
        if node_axis not in ("node", None) or local_axis not in ("local", None):
            raise ValueError(
                f"data_axis={data_axis!r} takes the place of node_axis and local_axis: "
                "give either it or them."
            )
        return _split(mesh, data_axis, local_size, replica_axis)
    if local_size is not None:
        raise ValueError(
            f"local_size={local_size!r} needs data_axis=: name that axis, or pass local_size "
            "to make_mesh."
        )
    sizes = dict(mesh.shape)
    named = [axis for axis in (node_axis, local_axis) if axis is not None]
    if node_axis == local_axis or any(axis not in mesh.axis_names for axis in named):
        raise ValueError(
            f"mesh has the axes {sizes}, but node_axis={node_axis!r} and local_axis={local_axis!r} "
            "must name two of them, or one of them and None: set those, or data_axis if one axis "
            "spans the nodes and their devices, or use make_mesh()."
        )
    if replica_axis is not None and (
        replica_axis == local_axis or replica_axis not in mesh.axis_names
    ):
        raise ValueError(
            f"replica_axis={replica_axis!r} must name an axis of the mesh, {sizes}, that runs "
            "across nodes: use node_axis itself, or another one than local_axis."
        )
    return MeshInfo(
        mesh, None if node_axis == replica_axis else node_axis, local_axis, replica_axis
    )


def _split(mesh: Mesh, axis: Any, local_size: Any, replica: Any) -> MeshInfo:
    """Splits one axis into nodes and their devices, and leaves every device where it is."""
    sizes, names, types = dict(mesh.shape), mesh.axis_names, mesh.axis_types
    if axis not in names:
        raise ValueError(f"data_axis={axis!r} must name an axis of the mesh, {sizes}.")
    if replica is not None and (replica == axis or replica not in names):
        raise ValueError(
            f"replica_axis={replica!r} must name another axis of the mesh, {sizes}, than "
            "data_axis. For a copy of the state in each node, use make_mesh() and "
            "replica_axis='node'."
        )
    at = names.index(axis)
    local_size = _local_size(mesh, at) if local_size is None else local_size
    check_local_size(local_size, sizes[axis])
    if local_size in (1, sizes[axis]):
        node, local = (None, axis) if local_size > 1 else (axis, None)
        return MeshInfo(mesh, node, local, replica)
    halves = f"{axis}_node", f"{axis}_local"
    devices = mesh.devices.reshape(
        *mesh.axis_sizes[:at], -1, local_size, *mesh.axis_sizes[at + 1 :]
    )
    split = Mesh(
        devices, (*names[:at], *halves, *names[at + 1 :]), axis_types=types[: at + 1] + types[at:]
    )
    return MeshInfo(split, *halves, replica, axis)


def _local_size(mesh: Mesh, at: int) -> int:
    """Counts a node's devices along an axis, in which they must be neighbours."""
    nodes = np.moveaxis(np.vectorize(node_of)(mesh.devices), at, -1).reshape(
        -1, mesh.axis_sizes[at]
    )
    size = int(np.sum(nodes[0] == nodes[0, 0]))
    counts = {len(set(line)) * size for line in nodes}
    if counts != {nodes.shape[1]} or np.ptp(nodes.reshape(-1, size), axis=1).any():
        raise ValueError(
            f"Along data_axis={mesh.axis_names[at]!r} the devices are in the nodes "
            f"{nodes.tolist()}, but each node must have the same number, side by side: order "
            "them as make_mesh().devices does, or pass local_size=."
        )
    return size
