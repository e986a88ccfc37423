"""Saves and restores how far each process has read its data."""

import json
from typing import Any

import jax
import numpy as np

from zeropp_jax import _checks
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.mesh_info import MeshInfo

_METHODS = ("get_state", "set_state"), ("state_dict", "load_state_dict")


def check_data(data: Any) -> None:
    if not (data is None or isinstance(data, np.random.Generator) or _methods(data)):
        remedy = "a Grain iterator, a NumPy Generator, or an object with get_state and set_state"
        raise _checks.invalid("data", data, remedy)


def saved(mesh_info: MeshInfo, data: Any) -> dict[str, Any]:
    """Returns the position as JSON: under `data` if it holds for any number of processes."""
    if data is None:
        return {}
    is_generator = isinstance(data, np.random.Generator)
    own = data.bit_generator.state if is_generator else _methods(data)[0]()
    own = json.loads(json.dumps(own.decode() if isinstance(own, bytes) else own, default=_listed))
    states = list(multihost.from_each_process(mesh_info, own).values())
    # Equal states are not enough: each process may have read as many rows of its own part.
    is_global = is_generator or (isinstance(own, dict) and list(own) == ["global_next_index"])
    return {"data": own} if is_global and all(x == own for x in states) else {"data_parts": states}


def restore(mesh_info: MeshInfo, data: Any, run: dict[str, Any]) -> None:
    """Moves `data` to the position that `saved` has put into `run`."""
    processes = sorted({device.process_index for device in mesh_info.mesh.devices.flat})
    if "data" not in run and "data_parts" not in run:
        raise ValueError("The checkpoint has no position of the data: restore it without data=.")
    if len(parts := run.get("data_parts", processes)) != len(processes):
        raise ValueError(
            f"The checkpoint has a position of the data for each of {len(parts)} processes, and "
            f"this job has {len(processes)}: resume with as many, or without data=. The position "
            "of Grain's ElasticIterator holds for any number."
        )
    own = run["data"] if "data" in run else parts[processes.index(jax.process_index())]
    try:
        if isinstance(data, np.random.Generator):
            data.bit_generator.state = own
        else:
            get, put = _methods(data)
            put(own.encode() if isinstance(own, str) and isinstance(get(), bytes) else own)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The checkpoint's position does not fit this {type(data).__name__} ({error!r}): "
            "read the data as the saved run did, or restore without data=."
        ) from error


def _methods(data: Any) -> Any:
    pairs = ([getattr(data, name, None) for name in names] for names in _METHODS)
    return next((pair for pair in pairs if all(pair)), None)


def _listed(x: Any) -> Any:
    if not isinstance(x, np.ndarray | np.generic):
        raise ValueError(f"The data's state holds a {type(x).__name__}, which JSON cannot store.")
    return x.tolist()
