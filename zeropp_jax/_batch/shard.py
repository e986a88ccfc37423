"""Implements `Zero.shard_batch`: joins each process's part of a batch into global arrays."""

import functools
import numbers
import zlib
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._batch import peers
from zeropp_jax._pytree import tree
from zeropp_jax._pytree.tree import PyTree
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, spec_of


def shard_batch(mesh_info: MeshInfo, batch: PyTree, batch_dim: int) -> PyTree:
    """Splits each array of `batch` over the batch axes, along `batch_dim`.

    In a job of several processes, each one gives its own rows. A description of the batch is also
    sent to the first process, which ends the job if the processes disagree.
    """
    arrays = tree.named_arrays(batch)
    if any(isinstance(x, jax.core.Tracer) for _, x in arrays):
        raise ValueError("shard_batch got a traced batch: call it outside jit, on real arrays.")
    if mesh_info.mesh.is_multi_process and jax.distributed.is_initialized():
        peers.report(mesh_info, *_described(mesh_info, batch, batch_dim))
    shardings, found, copied = [], {}, False
    for path, x in arrays:
        dim = tree.batch_dim_of(x, batch_dim, keys=True)
        sharding = split = mesh_info.sharding(mesh_info.batch_spec(dim))
        if dim is not None and not (isinstance(x, jax.Array) and x.sharding == split):
            own = multihost.is_own(mesh_info, x)
            sharding = _sharding(mesh_info, path, x.shape[dim], dim, own)
            found[x.shape[dim]] = path
            copied |= own and sharding != split
        shardings.append(sharding)
    if len(found) > 1 and (batch_dim or copied):  # One of them may have no rows to join.
        raise ValueError(
            f"With batch_dim={batch_dim}, the batch's leaves have different numbers of rows, "
            f"{ {path: rows for rows, path in found.items()} }: move each one's rows there, and "
            "pass what has none beside the batch."
        )
    return tree.split_arrays(batch)[1](
        (multihost.from_rows if multihost.is_own(mesh_info, x) else jax.device_put)(x, sharding)
        for (_, x), sharding in zip(arrays, shardings, strict=True)
    )


def _sharding(mesh_info: MeshInfo, path: str, rows: int, dim: int, own: bool) -> NamedSharding:
    """Returns the sharding for an array with this many rows along `dim`.

    Rows that the devices cannot share equally are replicated, but only within the process that has
    them. `own` says that they are this process's alone, and not the global batch's.
    """
    name = f"batch leaf {path}" if path else "batch"
    if rows == 0:
        raise ValueError(f"{name} has no rows: skip that batch, or pad and mask it.")
    held = _held(mesh_info, mesh_info.batch_axes)
    parts = len(held[jax.process_index()]) if own else mesh_info.size
    if rows % parts == 0:
        return mesh_info.sharding(mesh_info.batch_spec(dim))
    if not own:
        return mesh_info.sharding(jax.P())
    for axes in (mesh_info.batch_axes[:count] for count in range(len(mesh_info.batch_axes))):
        is_aligned = _is_even(mesh_info) and _held(mesh_info, axes) == held
        is_aligned &= not (
            mesh_info.data_axis and mesh_info.node in axes
        )  # No spec names half of it.
        if is_aligned and rows % (parts * mesh_info.count(axes) // mesh_info.size) == 0:
            return mesh_info.sharding(spec_of([()] * dim + [axes]))
    below = rows - rows % parts
    raise ValueError(
        f"{name} has {rows} rows, which this process's {parts} devices cannot share equally, and "
        f"other processes have devices in their node: use a multiple of {parts}, such as "
        f"{f'{below} or ' if below else ''}{below + parts}, or pad and mask it."
    )


@functools.cache
def _held(mesh_info: MeshInfo, axes: Axes) -> dict[int, set[int]]:
    """Returns the rows that each process holds, if `axes` split a batch of one row a device."""
    held: dict[int, set[int]] = {}
    indices: Any = mesh_info.sharding(spec_of([axes])).devices_indices_map((mesh_info.size,))
    for device, (rows,) in indices.items():
        held.setdefault(device.process_index, set()).update(range(mesh_info.size)[rows])
    return held


@functools.cache
def _is_even(mesh_info: MeshInfo) -> bool:
    """Returns whether all processes hold equal shares of a batch."""
    return len(set(map(len, _held(mesh_info, mesh_info.batch_axes).values()))) == 1


def _described(
    mesh_info: MeshInfo, batch: PyTree, batch_dim: int
) -> tuple[dict[str, str], int | None]:
    """Describes a batch for comparison between processes.

    Returns:
      For each leaf's path, its dtype and shape, or its value if it is a scalar. Leaves that are not
      numbers, such as file names, may differ and are left out. Then a checksum of the rows, if the
      first process holds the same ones as another process and this is one of them.
    """
    held = _held(mesh_info, mesh_info.batch_axes)
    own = held[jax.process_index()]

    def describe(x: Any) -> str:
        if not tree.is_array(x):
            return repr(x)
        shape = list(x.shape)
        dtype: Any = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        if not multihost.is_own(mesh_info, x):
            return f"a global {dtype}{shape}"
        if (dim := tree.batch_dim_of(x, batch_dim, keys=True)) is None:
            value = multihost.on_host(x)
            return f"{dtype}({value if tree.is_key(x) else value.astype(dtype)!s})"
        if not _is_even(mesh_info):
            shape[dim] = shape[dim] * mesh_info.size // len(own)
            return f"a part of {dtype}{shape}"
        return f"{dtype}{shape}"

    leaves = {
        tree.path_name(path): describe(x)
        for path, x in jax.tree.leaves_with_path(batch)
        if tree.is_array(x) or isinstance(x, numbers.Number)
    }
    if own != held[min(held)] or [*held.values()].count(own) == 1:
        return leaves, None
    sums = [
        multihost.checksum(x) for _, x in tree.named_arrays(batch) if multihost.is_own(mesh_info, x)
    ]
    return leaves, zlib.crc32(np.array(sums, np.uint32).data)
