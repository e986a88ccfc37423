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
      mesh: The user's mesh, with any `data_axis` split in two. In their `shard_map` it is abstract.
      node: The axis across the nodes that share one copy of the state, if there is one.
      local: The same inside a node.
      replica: The axis across nodes that hold the same state.
      data_axis: The one axis that stands for `node` and `local` in the user's own mesh, if any.
    """

    mesh: Any
    node: str | None
    local: str | None
    replica: str | None = None
    data_axis: str | None = None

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
    def user_mesh(self) -> Mesh:
        """The mesh as the user made it."""
        if self.data_axis is None:
            return self.mesh
        names, types, at = (
            self.mesh.axis_names,
            self.mesh.axis_types,
            self.mesh.axis_names.index(self.node),
        )
        devices = self.mesh.devices.reshape(
            *self.mesh.axis_sizes[:at], -1, *self.mesh.axis_sizes[at + 2 :]
        )
        return Mesh(
            devices,
            (*names[:at], self.data_axis, *names[at + 2 :]),
            axis_types=types[:at] + types[at + 1 :],
        )

    @functools.cached_property
    def auto_mesh(self) -> Mesh:
        """The user's mesh with Auto axes only, on which this package does its own work."""
        return _with_auto_axes(self.user_mesh)

    def user_names(self, spec: PartitionSpec) -> PartitionSpec:
        """Rewrites a spec for `user_mesh`. It must have both halves of a `data_axis` or neither."""
        return (
            _renamed(spec, {self.node: (self.data_axis,), self.local: ()})
            if self.data_axis
            else spec
        )

    def own_names(self, spec: PartitionSpec) -> PartitionSpec:
        """Undoes `user_names`."""
        return _renamed(spec, {self.data_axis: (self.node, self.local)}) if self.data_axis else spec

    def batch_spec(self, dim: int | None = 0) -> PartitionSpec:
        """Returns the spec that splits `dim` as a batch is split. `None` replicates."""
        return jax.P() if dim is None else jax.P(*[None] * dim, self.batch_axes)

    def sharding(self, spec: PartitionSpec, *, on_host: bool = False) -> NamedSharding:
        """Returns a sharding on the user's own mesh, for the arrays that they hold."""
        return NamedSharding(
            self.user_mesh, self.user_names(spec), memory_kind="pinned_host" if on_host else None
        )

    def constrain(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Constrains the sharding of an array that only this package sees, on `auto_mesh`."""
        sharding = NamedSharding(_with_auto_axes(self.mesh), self.own_names(spec))
        return self._on_own_mesh(lambda x: jax.lax.with_sharding_constraint(x, sharding))(x)

    @property
    def own_spec(self) -> PartitionSpec:
        """The spec that gives every device its own entry along an array's first dimension."""
        return jax.P(self.mesh.axis_names)

    def per_device(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over all axes of the mesh."""
        return self._over(self.mesh.axis_names, f, in_specs, out_specs)

    def per_batch_shard(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over the batch axes. XLA partitions it along the others."""
        axes = [axis for axis in self.mesh.axis_names if axis not in self.user_axes]
        return self._over(axes, f, in_specs, out_specs)

    def in_each_node(self, f: Any) -> Callable[..., Any]:
        """Makes each node run `f` on whole arrays. XLA partitions it over that node's devices."""
        return self._over(_present(self.node), f, jax.P(), jax.P())

    def per_user_shard(self, f: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `f` in a `shard_map` over the user's axes, for use inside `per_batch_shard`."""
        if not self.user_axes:
            return f
        mesh = None
        if self.data_axis:  # By default JAX would lower it on the mesh that the user has set.
            mesh = self.mesh.update(axis_types=jax.sharding.get_abstract_mesh().axis_types)
        return _shard_map(f, mesh, self.user_axes, in_specs, out_specs)

    def _over(
        self, axes: Sequence[str], f: Any, in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        return self._on_own_mesh(
            _shard_map(f, _with_auto_axes(self.mesh), axes, in_specs, out_specs)
        )

    def _on_own_mesh(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that names the halves of a `data_axis`, for arrays on `auto_mesh`."""
        if self.data_axis is None:
            return f
        own = _with_auto_axes(self.mesh)

        def moved(mesh: Mesh, tree: Any) -> Any:  # On Auto axes this changes only the types.
            return jax.tree.map(
                lambda x: jax.sharding.reshard(x, NamedSharding(mesh, jax.P())), tree
            )

        def call(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(own.abstract_mesh):
                out = f(*moved(own, args))
            with jax.sharding.use_abstract_mesh(self.auto_mesh.abstract_mesh):
                return moved(self.auto_mesh, out)

        return call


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


def _renamed(spec: PartitionSpec, names: dict[Any, Any]) -> PartitionSpec:
    entries = axes_of(spec, 0, jax.tree.leaves(tuple(spec)))
    return spec_of([sum((names.get(axis, (axis,)) for axis in axes), ()) for axes in entries])


@functools.cache
def _with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _present(*axes: str | None) -> Axes:
    return tuple(axis for axis in axes if axis is not None)


def _shard_map(
    f: Any, mesh: Mesh | None, axes: Sequence[str], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    in_specs, out_specs = jax.tree.map(lambda spec: only(spec, axes), (in_specs, out_specs))
    return jax.shard_map(
        f, mesh=mesh, axis_names=set(axes), in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
