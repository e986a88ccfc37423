"""How users split their leaves along axes of their own, such as a tensor-parallel one."""

import collections
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zeropp_jax._pytree.flax_boxes import annotation
from zeropp_jax._pytree.tree import Entry, PyTree, entries
from zeropp_jax._sharding.mesh_info import Axes, Grid, axes_of

Kept = tuple[Axes, ...]


class UserSplits:
    """The splits that a plan has seen. Under `jit`, an array shows none along Auto axes.

    A leaf is known again by its shape and the end of its path, so in a part of its tree, and in
    optimizer state too.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._seen: dict[Any, dict[tuple[str, ...], Kept]] = collections.defaultdict(dict)

    def of(self, path: str, shape: tuple[int, ...]) -> Kept:
        return self._recall(path, shape) or ((),) * len(shape)

    def note(self, tree: PyTree, *, required_size: float = float("inf")) -> None:
        """Learns a tree's splits. Those of traced leaves from this size on must be known."""
        if not self._grid.others:
            return
        found = [(entry, self._find(entry)) for entry in entries(tree)]
        for (path, x, *_), kept in found:
            traced = isinstance(x, jax.core.Tracer)
            if kept is None and traced and x.size >= required_size and self._hidden:
                raise ValueError(
                    f"The plan cannot tell how {path or 'the parameter'} is split along "
                    f"{self._hidden}: jit hides that for Auto axes. Pass the parameters, as the "
                    "loss takes them, through this plan's init, shard_params or abstract first."
                )
            if kept is not None or not traced:
                self.remember(path, x.shape, kept or ((),) * x.ndim)

    def remember(self, path: str, shape: tuple[int, ...], kept: Kept) -> None:
        if any(size % self._grid.count(axes) for size, axes in zip(shape, kept, strict=True)):
            raise ValueError(
                f"{path or 'The parameter'} is to be split as {kept}, but those axes of the mesh "
                f"{dict(self._grid.mesh.shape)} do not divide its shape {shape}: change either."
            )
        parts = _parts(path)
        self._seen[shape].pop(parts, None)  # Among equal matches, the latest wins.
        self._seen[shape][parts] = kept

    @property
    def _hidden(self) -> Axes:
        return tuple(axis for axis in self._grid.others if axis in self._grid.mesh.auto_axes)

    def _find(self, entry: Entry) -> Kept | None:
        x, others = entry.array, self._grid.others
        spec = None if entry.is_scale else annotation(entry.box)
        # Optimizer state may inherit metadata in another shape, and logical names may lack rules.
        named = None if spec is None or len(spec) > x.ndim else axes_of(spec, x.ndim, others)
        if named and any(named):
            return named
        if (shown := self._shown(x)) is not None:
            return axes_of(shown, x.ndim, others)
        return self._recall(entry.path, x.shape) or named

    def _shown(self, x: Any) -> PartitionSpec | None:
        traced = isinstance(x, jax.core.Tracer)
        sharding = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return None
        axes = sharding.mesh.explicit_axes if traced else sharding.mesh.axis_names
        return sharding.spec if set(self._grid.others) <= set(axes) else None

    def _recall(self, path: str, shape: tuple[int, ...]) -> Kept | None:
        if not self._grid.others:
            return None
        parts, seen = _parts(path), self._seen[shape]
        if parts in seen:
            return seen[parts]
        matches = (x for x in reversed(seen) if all(a == b for a, b in zip(x, parts, strict=False)))
        best = max(matches, key=lambda x: min(len(x), len(parts)), default=None)
        return None if best is None else seen[best]


def _parts(path: str) -> tuple[str, ...]:
    """A path's keys, the last one first."""
    return tuple(reversed(path.split("/"))) if path else ()
