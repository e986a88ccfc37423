"""Lists the arrays in an Orbax checkpoint, and reads them a few at a time into host memory."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from zeropp_jax._pytree.tree import path_name

# Each read pays for the whole tree's metadata, so small tensors are read together.
_READ_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array in a checkpoint.

    Attributes:
      path: Its item's name, if the checkpoint has several, and its keys, joined by `/`.
      shape: Its whole shape, however it was sharded.
      dtype: What it was saved in.
      item: The folder of its tree.
      index: Its place among that tree's leaves.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    item: epath.Path
    index: int


class Checkpoint:
    """One saved step: the folder that was named, or the latest complete one in a manager's folder.

    Attributes:
      folder: The step's folder.
      arrays: All its arrays. Listing them reads only metadata.
    """

    def __init__(self, name: str) -> None:
        self.folder = _find_step(epath.Path(name if "://" in name else os.path.abspath(name)))
        self._reader = ocp.PyTreeCheckpointer()
        items = _items(self.folder)
        try:
            self._trees = {item: self._reader.metadata(item).item_metadata.tree for item in items}
        except Exception as error:
            raise self._damaged(error) from None
        prefixes = {item: item.name if len(items) > 1 else "" for item in items}
        self.arrays = [
            Stored(_join(prefixes[item], path_name(keys)), x.shape, x.dtype, item, i)
            for item, tree in self._trees.items()
            for i, (keys, x) in enumerate(jax.tree.leaves_with_path(tree))
            if getattr(x, "shape", None) is not None
        ]

    def under(self, trees: Sequence[str]) -> dict[str, Stored]:
        """Returns the arrays in these trees, by the names under which they are exported.

        With one tree, a name is the path within it. With several, it starts with the tree's last
        key, or with its whole path if two trees end alike.
        """
        starts = [tree.rpartition("/")[2] if len(trees) > 1 else "" for tree in trees]
        found: dict[str, Stored] = {}
        for tree, start in zip(trees, starts, strict=True):
            if not (arrays := [x for x in self.arrays if _within(x.path, tree)]):
                known = self.outline()
                raise ValueError(f"{self.folder} has no arrays in {tree!r}: it has {known}")
            for x in arrays:
                inside = x.path.removeprefix(tree).strip("/")
                name = _join(tree if starts.count(start) > 1 else start, inside)
                if found.setdefault(name or tree.rpartition("/")[2], x) is not x:
                    raise ValueError(f"{self.folder} has two arrays whose keys join to {x.path}")
        return found

    def outline(self, beside: Sequence[str] = ()) -> str:
        """Lists the outermost trees that hold none of the trees `beside`, for a message."""
        names: dict[str, None] = {}
        for x in self.arrays:
            parents = itertools.accumulate(x.path.split("/"), _join)
            outside = (p for p in parents if not any(_within(tree, p) for tree in beside))
            if not any(_within(x.path, tree) for tree in beside):
                names[next(outside)] = None
        return ", ".join(list(names)[:12]) + (", ..." if len(names) > 12 else "")

    def read(self, arrays: Sequence[Stored]) -> Iterator[np.ndarray]:
        """Yields the values in order, and keeps no reference to those that it has yielded."""
        for group in _groups(arrays):
            values = self._restore(group)
            while values:
                yield values.pop(0)

    def _restore(self, group: Sequence[Stored]) -> list[np.ndarray]:
        """Reads some arrays of one item, and skips its others."""
        tree = self._trees[group[0].item]
        wanted, index = {x.index for x in group}, itertools.count()
        target = jax.tree.map(lambda _: 0 if next(index) in wanted else ocp.PLACEHOLDER, tree)
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        try:
            restored = self._reader.restore(group[0].item, ocp.args.PyTreeRestore(target, as_numpy))
        except Exception as error:  # Orbax and TensorStore raise many kinds, the plainest too.
            raise self._damaged(error) from None
        values = jax.tree.leaves(restored)
        return [np.asarray(values[x.index]) for x in group]

    def _damaged(self, error: BaseException) -> ValueError:
        """Turns the innermost cause of Orbax's error into one line."""
        while error.__cause__:
            error = error.__cause__
        reason = str(error).strip().partition("\n")[0].partition(" [")[0][:300]
        return ValueError(f"Orbax cannot read {self.folder}, which may be damaged: {reason}")


def _find_step(folder: epath.Path) -> epath.Path:
    """Returns `folder` if it is a complete checkpoint, or else the latest one in it."""
    if not folder.is_dir():
        raise ValueError(f"there is no checkpoint folder {folder}")
    if not _items(folder):
        steps = [step for step in ocp.utils.checkpoint_steps_paths(folder) if _items(step)]
        if not steps:
            raise ValueError(f"{folder} holds no whole Orbax checkpoint")
        return max(steps, key=lambda step: ocp.utils.step_from_checkpoint_name(step.name))
    if ocp.utils.TMP_DIR_SUFFIX in str(folder) or not ocp.utils.is_checkpoint_finalized(folder):
        raise ValueError(f"{folder} is a save that never finished: name a whole checkpoint")
    return folder


def _items(folder: epath.Path) -> list[epath.Path]:
    """Returns the folders of a step's trees, or `folder` itself if it is one tree's."""
    if (folder / "_METADATA").exists():
        return [folder]
    if not (folder / "_CHECKPOINT_METADATA").exists():
        return []
    return sorted(x for x in folder.iterdir() if x.is_dir() and (x / "_METADATA").exists())


def _within(path: str, tree: str) -> bool:
    return not tree or f"{path}/".startswith(f"{tree}/")


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _groups(arrays: Sequence[Stored]) -> Iterator[list[Stored]]:
    """Splits the arrays into runs that are small enough to read together."""
    group: list[Stored] = []
    size = 0
    for x in arrays:
        own = math.prod(x.shape) * x.dtype.itemsize
        if group and (size + own > _READ_BYTES or x.item != group[0].item):
            yield group
            group, size = [], 0
        group.append(x)
        size += own
    yield group
