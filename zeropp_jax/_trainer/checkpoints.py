"""A folder of plain Orbax checkpoints, each with the items `params`, `opt_state` and `run`."""

import collections
import concurrent.futures.thread  # noqa: F401 (Its exit hook must be older than the one below.)
import json
import threading
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding

from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import PyTree, is_array, path_name
from zeropp_jax._trainer.state import TrainState

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ImportError as error:
    raise ImportError('Checkpoints need Orbax: pip install "zeropp-jax[checkpoint]".') from error

# The saves that may still be running. They are the process's: two trainers can share a folder.
_running: dict[str, ocp.CheckpointManager] = {}


def _storable(tree: PyTree) -> PyTree:
    """Returns what Orbax takes of a tree: its arrays that have elements, in a container."""
    pure = jax.tree.map(lambda x: x if is_array(x) and x.size else None, Graph(tree).pure)
    names = collections.Counter(
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(pure)
    )
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"Orbax would store two arrays as {twice[0]}: rename a key with a dot.")
    return {"value": pure} if is_array(pure) else pure


def write(folder: str, state: TrainState, run: dict[str, Any], keep: int | None) -> None:
    """Copies this process's shards to host memory, and writes them while training goes on."""
    trees = {"params": _storable(state.params), "opt_state": _storable(state.opt_state)}
    items = {name: ocp.args.StandardSave(x) for name, x in trees.items() if jax.tree.leaves(x)}
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(keep),
        cleanup_tmp_directories=True,  # What a killed save has left.
    )
    wait(folder)
    _running[folder] = manager = ocp.CheckpointManager(folder, options=options)
    args = ocp.args.Composite(**items, run=ocp.args.JsonSave(run))
    manager.save(state.step, args=args, force=True)


def wait(folder: str | None = None) -> None:
    """Returns once the last save into `folder`, or into any, is whole."""
    for name in [x for x in _running if folder in (None, x)]:
        _running.pop(name).close()


# A script may end during a save. `atexit` would be too late: Orbax's threads need an executor,
# which Python shuts down through this earlier hook.
threading._register_atexit(wait)  # type: ignore[attr-defined]


def whole_steps(folder: str) -> dict[int, epath.Path]:
    """Lists a folder's finished checkpoints. It changes nothing, so a job may be writing there."""
    wait(folder)
    path = epath.Path(folder)
    if path.exists() and not path.is_dir():
        raise ValueError(f"{folder} is a file: name a folder of checkpoints.")
    if (path / "_CHECKPOINT_METADATA").exists():
        raise ValueError(f"{folder} is one checkpoint: name the folder that holds it, and step=.")
    found = ocp.utils.checkpoint_steps_paths(path) if path.exists() else []
    return {ocp.utils.step_from_checkpoint_name(x.name): x for x in found}


def read_run(step: epath.Path) -> dict[str, Any]:
    if not (step / "params").exists():
        raise ValueError(f"{step} is another program's checkpoint: it has no item named params.")
    file = step / "run" / "metadata"
    return json.loads(file.read_bytes()) if file.exists() else {}


class Item:
    """One saved tree, of which any arrays can be read into any shardings.

    Attributes:
      types: The shape and dtype of each array, by its path.
    """

    def __init__(self, step: epath.Path, name: str) -> None:
        self._path, self._reader = step / name, ocp.PyTreeCheckpointHandler()
        exists = self._path.exists()
        self._tree = self._reader.metadata(self._path).tree if exists else {}
        leaves = jax.tree.leaves_with_path(self._tree)
        self.types = {path_name(p): x for p, x in leaves if getattr(x, "shape", None) is not None}

    def read(self, wanted: Mapping[str, NamedSharding]) -> dict[str, jax.Array]:
        def target(path: Any, _: Any) -> Any:
            return 0 if path_name(path) in wanted else ocp.PLACEHOLDER

        def args(path: Any, _: Any) -> Any:
            return ocp.ArrayRestoreArgs(sharding=wanted.get(path_name(path)))

        if not wanted:
            return {}
        trees = (jax.tree.map_with_path(f, self._tree) for f in (target, args))
        restored = self._reader.restore(self._path, args=ocp.args.PyTreeRestore(*trees))
        found = {path_name(path): x for path, x in jax.tree.leaves_with_path(restored)}
        return {path: found[path] for path in wanted}
