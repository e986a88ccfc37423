"""Builds the (node, local) mesh from the way in which the devices are connected."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from zeropp_jax import _checks
from zeropp_jax._distributed.initialize import check_launch


def make_mesh(local_size: int | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """Arranges devices as a mesh with the Auto axes `("node", "local")`.

    A node is a host or an NVLink domain on GPU, a slice on TPU and a process on CPU.

    Args:
      local_size: The number of devices in a node, to override that.
      devices: The devices to use, by default all of the job's.

    Example:
      >>> import jax, zeropp_jax as zpp
      >>> dict(zpp.make_mesh(local_size=1, devices=jax.devices()[:1]).shape)
      {'node': 1, 'local': 1}
    """
    check_launch()
    devices = list(jax.devices() if devices is None else devices)
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(
            f"devices has {len(devices)} entries, {len(set(devices))} of them distinct: list at "
            "least one device, and each only once."
        )
    nodes = collections.defaultdict(list)
    for device in devices:
        nodes[node_of(device)].append(device)
    if local_size is None:
        sizes = [len(node) for node in nodes.values()]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"The nodes have {sizes} devices: pass devices= with the same number from each."
            )
        local_size = sizes[0]
    check_local_size(local_size, len(devices))
    table = np.reshape([x for key in sorted(nodes) for x in nodes[key]], (-1, local_size))
    return Mesh(table, ("node", "local"), axis_types=(AxisType.Auto,) * 2)


def check_local_size(local_size: Any, devices: int) -> None:
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    if not _checks.is_integer(local_size) or local_size not in divisors:
        raise ValueError(
            f"local_size={local_size!r} does not divide the {devices} devices into nodes: use "
            f"one of {divisors}."
        )


def node_of(device: Any) -> int:
    """Returns a number that the devices of one node share."""
    # XLA gives one partition index to the GPUs that a host or an NVLink fabric joins, whichever
    # processes own them. GPUs that exist only to compile for all have 0, and one process a host.
    runtime = getattr(getattr(device, "client", None), "runtime_type", None)
    if device.platform == "cpu" or (device.platform == "gpu" and runtime == "compile_only_runtime"):
        return device.process_index
    indices = (getattr(device, name, None) for name in ("partition_index", "slice_index"))
    otherwise = 0 if device.platform == "tpu" else device.process_index
    return next((index for index in indices if index is not None), otherwise)
