"""Finds how users split their leaves along axes of their own, such as a tensor-parallel one.

A rule can state that. Else it is read from a leaf's metadata or sharding, and has to be remembered,
since under `jit` an array shows no split along Auto axes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zeropp_jax._pytree.flax_boxes import annotation
from zeropp_jax._pytree.tree import Entry, PyTree, entries
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, axes_of, spec_of
from zeropp_jax._sharding.rules import Rule, ruled

UserSpec = tuple[Axes, ...]  # For each dimension, the user's axes that split it.
# By mesh and shape, and then by a path's keys, the last one first.
Table = dict[tuple[MeshInfo, tuple[int, ...]], dict[tuple[str, ...], UserSpec]]


@dataclasses.dataclass(frozen=True)
class UserSpecs:
    """The user's splits, as one plan knows them.

    A leaf is known again by its shape and the end of its path, so in a part of its tree, and in
    optimizer state too.

    Attributes:
      mesh_info: The plan's.
      rules: The plan's. They come before all else.
      large: The size from which a leaf's split must not be guessed.
      tables: What has been learned, in order of precedence. `learn` writes to the first.
    """

    mesh_info: MeshInfo
    rules: Sequence[Rule]
    large: int
    tables: tuple[Table, ...]

    def __post_init__(self) -> None:
        own = [x for x in self.mesh_info.mesh.axis_names if x not in self.mesh_info.batch_axes]
        for rule in self.rules:
            named = jax.tree.leaves(tuple(rule.spec or ()))
            if len(set(named) & set(own)) < len(named):
                raise ValueError(
                    f"The rule for {rule.pattern!r} has spec={rule.spec}, but your own axes of the "
                    f"mesh are {own}: name only those, each once. Use dim= for the plan's axes."
                )

    def of(self, path: str, shape: tuple[int, ...]) -> UserSpec:
        """Returns a leaf's split. One that nothing is known of has none."""
        return self._stated(path, shape) or self._recall(path, shape) or ((),) * len(shape)

    def knows(self, path: str, shape: tuple[int, ...]) -> bool:
        return (self._stated(path, shape) or self._recall(path, shape)) is not None

    def learn(self, tree: PyTree, *, new: bool = False, in_use: bool = False) -> None:
        """Remembers the splits in a tree, in place of any earlier ones of the same leaves.

        Args:
          tree: Parameters or optimizer state.
          new: Whether masters are being made from it. It is then a second model, and a large leaf
            must be split like any other of its path and shape, since `jit` would confuse them.
          in_use: Whether a loss is being called on it. A large leaf's split must then be known.
        """
        if not self.mesh_info.user_axes:
            return
        known = dataclasses.replace(self, tables=self.tables[:1]) if new else self
        unstated = (x for x in entries(tree) if self._stated(x.path, x.array.shape) is None)
        for (path, x, *_), spec in [(entry, known._find(entry)) for entry in unstated]:
            hidden = self._hidden_axes if x.size >= self.large else ()
            name = path or "the parameter"
            if spec is None and isinstance(x, jax.core.Tracer):
                if hidden and in_use:
                    raise ValueError(
                        f"The plan cannot tell how {name} is split along {hidden}: jit hides that "
                        "for Auto axes. State it with Rule(spec=), or first pass the parameters, "
                        "as the loss takes them, through the plan's init, shard_params or abstract."
                    )
                continue
            spec = spec or ((),) * x.ndim
            if not self._divides(spec, x.shape):
                raise ValueError(
                    f"{name} is to be split as {spec}, but those axes of the mesh "
                    f"{dict(self.mesh_info.user_mesh.shape)} do not divide its shape {x.shape}: "
                    "change either."
                )
            seen = self.tables[0].setdefault((self.mesh_info, x.shape), {})
            if new and hidden and seen.get(_keys(path), spec) != spec:
                raise ValueError(
                    f"{name} is split as {spec_of(spec)}, but this plan has a leaf of the same "
                    f"path and shape that is split as {spec_of(seen[_keys(path)])}, and under jit "
                    "it could not tell them apart. Make another Zero for these parameters, or give "
                    "each model a key of its own in one tree."
                )
            seen[_keys(path)] = spec

    def overlaid(self) -> Self:
        """Returns a copy whose new facts win over these, and are forgotten with it."""
        return dataclasses.replace(self, tables=({}, *self.tables))

    def keep_as_last_resort(self) -> None:
        """Copies what an overlay has learned to the last table, where it overrides no split."""
        for key, specs in self.tables[0].items():
            kept = self.tables[-1].setdefault(key, {})
            kept |= {keys: spec for keys, spec in specs.items() if not any(kept.get(keys, ()))}

    @property
    def _hidden_axes(self) -> Axes:
        return tuple(x for x in self.mesh_info.user_axes if x in self.mesh_info.mesh.auto_axes)

    def _divides(self, spec: UserSpec, shape: tuple[int, ...]) -> bool:
        parts = map(self.mesh_info.count, spec)
        return len(spec) == len(shape) and not any(n % k for n, k in zip(shape, parts, strict=True))

    def _stated(self, path: str, shape: tuple[int, ...]) -> UserSpec | None:
        """A rule's spec, if it fits: optimizer state may have another shape than its parameter."""
        if (given := ruled(self.rules, path, "spec")) is None:
            return None
        spec = axes_of(given, len(shape), self.mesh_info.user_axes)
        return spec if self._divides(spec, shape) else None

    def _find(self, entry: Entry) -> UserSpec | None:
        x, axes = entry.array, self.mesh_info.user_axes
        spec = None if entry.is_scale else annotation(entry.box)
        # Optimizer state may inherit metadata in another shape, and logical names may lack rules.
        named = None if spec is None or len(spec) > x.ndim else axes_of(spec, x.ndim, axes)
        if named and any(named):
            return named
        if (shown := self._shown(x)) is not None:
            return axes_of(shown, x.ndim, axes)
        return self._recall(entry.path, x.shape) or named

    def _shown(self, x: Any) -> PartitionSpec | None:
        traced = isinstance(x, jax.core.Tracer)
        sharding = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return None
        axes = sharding.mesh.explicit_axes if traced else sharding.mesh.axis_names
        return sharding.spec if set(self.mesh_info.user_axes) <= set(axes) else None

    def _recall(self, path: str, shape: tuple[int, ...]) -> UserSpec | None:
        """The split of the known leaf of this shape whose path ends most like `path`."""
        keys = _keys(path)
        for seen in (table.get((self.mesh_info, shape), {}) for table in self.tables):
            if keys in seen:
                return seen[keys]
            matches = [x for x in seen if x[: len(keys)] == keys[: len(x)]]
            if matches:
                return seen[max(reversed(matches), key=lambda x: min(len(x), len(keys)))]
        return None


def _keys(path: str) -> tuple[str, ...]:
    return tuple(reversed(path.split("/"))) if path else ()
