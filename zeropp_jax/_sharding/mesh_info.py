"""What each axis of a mesh is for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class MeshInfo:
    """A mesh, and the axes along which devices share the batch. The others are the user's.

    Attributes:
      mesh: The user's mesh. Inside their `shard_map` it is abstract.
      node: The axis across the nodes that share one copy of the state, if there is one.
      local: The same inside a node.
      replica: The axis across nodes that hold the same state.
    """

    mesh: Any
    node: str | None
    local: str | None
    replica: str | None = None

    @property
    def intra_node_axes(self) -> Axes:
        """The axes of the in-node hop: `local`, if there is one."""
        return _present(self.local)

    @property
    def inter_node_axes(self) -> Axes:
        """The axes of the cross-node hop of a gradient, which replicas take part in too."""
        return _present(self.node, self.replica)

    @property
    def batch_axes(self) -> Axes:
        """The data-parallel axes, in the order in which they split a batch."""
        return _present(self.replica, self.node, self.local)

    @functools.cached_property
    def user_axes(self) -> Axes:
        """The user's own axes, such as a tensor-parallel one."""
        return tuple(a for a, n in self.mesh.shape.items() if n > 1 and a not in self.batch_axes)

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def nodes(self) -> int:
        return self.count(self.inter_node_axes)

    @property
    def replicas(self) -> int:
        return self.count(_present(self.replica))

    @property
    def local_size(self) -> int:
        return self.count(self.intra_node_axes)

    @property
    def size(self) -> int:
        """The number of parts that a batch is split into."""
        return self.count(self.batch_axes)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def is_torus(self) -> bool:
        """Whether a node is a TPU slice, where an all-to-all costs several reduce-scatters."""
        device = self.mesh.abstract_mesh.abstract_device
        return device is not None and device.platform == "tpu" and self.local_size > 1

    @functools.cached_property
    def auto_mesh(self) -> Mesh:
        """The mesh with Auto axes only, on which this package does its own work."""
        names = self.mesh.axis_names
        return Mesh(self.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))

    def batch_spec(self, dim: int | None = 0) -> PartitionSpec:
        """Returns the spec that splits `dim` as a batch is split. `None` replicates."""
        return jax.P() if dim is None else jax.P(*[None] * dim, self.batch_axes)

    def sharding(self, spec: PartitionSpec, *, on_host: bool = False) -> NamedSharding:
        """Returns a sharding on the user's own mesh, for the arrays that they hold."""
        return NamedSharding(self.mesh, spec, memory_kind="pinned_host" if on_host else None)

    def constrain(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Constrains the sharding of an array that only this package sees, on `auto_mesh`."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.auto_mesh, spec))

    @property
    def own_spec(self) -> PartitionSpec:
        """The spec that gives every device its own entry along an array's first dimension."""
        return jax.P(self.mesh.axis_names)

    def per_device(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over all axes of the mesh."""
        return _shard_map(f, self.auto_mesh, self.mesh.axis_names, in_specs, out_specs)

    def per_batch_shard(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over the batch axes. XLA partitions it along the others."""
        axes = [axis for axis in self.mesh.axis_names if axis not in self.user_axes]
        return _shard_map(f, self.auto_mesh, axes, in_specs, out_specs)

    def per_user_shard(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over the user's axes, for use inside `per_batch_shard`."""
        return _shard_map(f, None, self.user_axes, in_specs, out_specs) if self.user_axes else f


def check_axes(mesh: Any, node: Any, local: Any, replica: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh={mesh!r} is not a jax.sharding.Mesh: use make_mesh().")
    sizes = dict(mesh.shape)
    named = [axis for axis in (node, local) if axis is not None]
    if node == local or any(axis not in mesh.axis_names for axis in named):
        raise ValueError(
            f"mesh has the axes {sizes}, but node_axis={node!r} and local_axis={local!r} must name "
            "two of them, or one of them and None: set those, or use make_mesh()."
        )
    if replica is not None and (replica == local or replica not in mesh.axis_names):
        raise ValueError(
            f"replica_axis={replica!r} must name an axis of the mesh, {sizes}, that runs across "
            "nodes: use node_axis itself, or another one than local_axis."
        )


def axes_of(spec: PartitionSpec, ndim: int, among: Collection[str]) -> tuple[Axes, ...]:
    """Returns, for each of at least `ndim` dimensions, the axes in `among` that split it."""
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    entries += [()] * (ndim - len(entries))
    return tuple(tuple(axis for axis in entry if axis in among) for entry in entries)


def spec_of(axes: Sequence[Axes]) -> PartitionSpec:
    """Builds a spec from the axes of each dimension."""
    entries = [entry or None for entry in axes]
    while entries and entries[-1] is None:
        entries.pop()
    return jax.P(*entries)


def only(spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    """Drops from `spec` all axes but these."""
    return spec_of(axes_of(spec, 0, axes))


def _present(*axes: str | None) -> Axes:
    return tuple(axis for axis in axes if axis is not None)


def _shard_map(
    f: Any, mesh: Mesh | None, axes: Sequence[str], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    in_specs, out_specs = jax.tree.map(lambda spec: only(spec, axes), (in_specs, out_specs))
    return jax.shard_map(
        f, mesh=mesh, axis_names=set(axes), in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
