"""How one leaf is split over devices, and the reshapes between a whole leaf and its pieces."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from pallas_kernels._internal import Rows, pad_to
from zeropp_jax._sharding.alignment import send
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, spec_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """A leaf's shape, and the dimensions that are split inside a node and across nodes.

    On the wire a shard is flat, but each layer of a stack stays a row of its own. A layer can then
    be taken from a stack that is already encoded.

    Attributes:
      mesh_info: The devices.
      shape: The whole leaf's shape, or that of one device's part if the user splits it too.
      user_spec: For each dimension, the user's own axes that split it.
      local_dim: The dimension split inside a node, or `None` if all its devices hold the same.
      node_dim: The same across nodes. If it equals `local_dim`, the node is the minor index, so
        that neither gather has to reorder anything.
      stack: The dimensions that number layers, ascending.
      lined_up: Whether `node_dim` numbered layers, and all of those have since been gathered.
    """

    mesh_info: MeshInfo
    shape: tuple[int, ...]
    user_spec: tuple[Axes, ...]
    local_dim: int | None = None
    node_dim: int | None = None
    stack: tuple[int, ...] = ()
    lined_up: bool = False

    @property
    def parts(self) -> tuple[int, int]:
        """The number of different shards inside a node and across nodes."""
        return (
            1 if self.local_dim is None else self.mesh_info.local_size,
            1 if self.node_dim is None else self.mesh_info.nodes // self.mesh_info.replicas,
        )

    @property
    def copy_axes(self) -> tuple[Axes, Axes]:
        """The axes along which devices hold the same shard, inside a node and across nodes."""
        mesh_info, split = self.mesh_info, self.node_dim is not None or self.lined_up
        return (
            mesh_info.intra_node_axes if self.local_dim is None else (),
            tuple(
                axis for axis in mesh_info.inter_node_axes if not (split and axis == mesh_info.node)
            ),
        )

    @property
    def copies(self) -> tuple[int, int]:
        inside, across = self.copy_axes
        return self.mesh_info.count(inside), self.mesh_info.count(across)

    @property
    def replicated_user_axes(self) -> Axes:
        """The user's axes that leave this leaf whole. Devices along them divide up its hops."""
        return tuple(
            a for a in self.mesh_info.user_axes if not any(a in axes for axes in self.user_spec)
        )

    @property
    def shard_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        for dim, parts in zip((self.local_dim, self.node_dim), self.parts, strict=True):
            if dim is not None:
                shape[dim] //= parts
        return tuple(shape)

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """The shape of a flat shard: its stack dimensions, then what a device sends of a layer."""
        size = math.ceil(
            math.prod(self._layer_shape) / self.mesh_info.count(self.replicated_user_axes)
        )
        return (*(self.shard_shape[dim] for dim in self.stack), size)

    @property
    def _layer_shape(self) -> tuple[int, ...]:
        return tuple(n for dim, n in enumerate(self.shard_shape) if dim not in self.stack)

    @property
    def rows(self) -> Rows:
        """Where `cut` finds its rows, so that a kernel can use them in place.

        With spare axes, these are rows of what `cut` has already copied out.
        """
        if self.replicated_user_axes:
            return Rows.last_axis((*self.parts, *self.rows_shape))
        return self.rows_in_leaf

    @property
    def rows_in_leaf(self) -> Rows:
        """Each layer of each shard as a row of the whole leaf."""
        # Each split becomes a dimension of its own, just before the one that it divides.
        splits = enumerate((self.local_dim, self.node_dim))
        places = [(dim or 0, axis) for axis, dim in splits]
        places += [(dim, 2) for dim in range(len(self.shape))]
        order, sizes = sorted(places), (*self.parts, *self.shard_shape)
        axes = (*places[:2], *((dim, 2) for dim in self.stack))
        shape = tuple(sizes[places.index(place)] for place in order)
        return Rows(shape, tuple(map(order.index, axes)), math.prod(self._layer_shape))

    @property
    def spec(self) -> PartitionSpec:
        """The master as a global array."""
        splits = ((self.mesh_info.local, self.local_dim), (self.mesh_info.node, self.node_dim))
        return spec_of(
            [
                (*user_spec, *(axis for axis, d in splits if axis and d == dim))
                for dim, user_spec in enumerate(self.user_spec)
            ]
        )

    @property
    def whole_spec(self) -> PartitionSpec:
        """The gathered leaf as a global array."""
        return spec_of(self.user_spec)

    def shard(self) -> Self:
        """The layout of one shard, as a leaf that is not split."""
        return dataclasses.replace(self, shape=self.shard_shape, local_dim=None, node_dim=None)

    def node_part(self) -> Self:
        """The layout of one device's part of its node's copy, which only the nodes split."""
        shape = tuple(
            n // self.parts[0] if d == self.local_dim else n for d, n in enumerate(self.shape)
        )
        return dataclasses.replace(self, shape=shape, local_dim=None)

    def without(self, dim: int) -> Self:
        """The layout of one slice along `dim`."""

        def moved(d: int | None) -> int | None:
            return None if d is None or d == dim else d - (d > dim)

        return dataclasses.replace(
            self,
            shape=self.shape[:dim] + self.shape[dim + 1 :],
            user_spec=self.user_spec[:dim] + self.user_spec[dim + 1 :],
            local_dim=moved(self.local_dim),
            node_dim=moved(self.node_dim),
            stack=tuple(d - (d > dim) for d in self.stack if d != dim),
        )

    def flatten(self, shards: jax.Array) -> jax.Array:
        """`(a, b, *shard_shape)` to `(a, b, *rows_shape)`."""
        shards = jnp.moveaxis(shards, [2 + d for d in self.stack], range(2, 2 + len(self.stack)))
        rows = shards.reshape(*shards.shape[: 2 + len(self.stack)], -1)
        if spare := self.replicated_user_axes:
            size = self.rows_shape[-1]
            rows = pad_to(rows, size * self.mesh_info.count(spare))
            rows = lax.dynamic_slice_in_dim(rows, lax.axis_index(spare) * size, size, -1)
        return rows

    def unflatten(self, rows: jax.Array) -> jax.Array:
        if spare := self.replicated_user_axes:
            with jax.named_scope("spare_axes"):
                rows = send(lambda x: lax.all_gather(x, spare, axis=x.ndim - 1), rows)
            rows = lax.collapse(rows, -2)[..., : math.prod(self._layer_shape)]
        shards = rows.reshape(*rows.shape[:-1], *self._layer_shape)
        return jnp.moveaxis(shards, range(2, 2 + len(self.stack)), [2 + d for d in self.stack])

    def shards(self, whole: jax.Array) -> jax.Array:
        """The whole leaf as all of its shards: `(*parts, *shard_shape)`."""
        shards = whole[None, None]
        for axis, dim in enumerate((self.local_dim, self.node_dim)):
            if dim is not None:
                shards = split_dim(shards, 2 + dim, self.parts[axis], into=axis)
        return shards

    def merge(self, shards: jax.Array) -> jax.Array:
        """The inverse of `shards`."""
        for axis, dim in ((1, self.node_dim), (0, self.local_dim)):
            if dim is not None:
                shards = merge_dim(shards, axis, into=2 + dim)
        return shards.reshape(self.shape)

    def cut(self, whole: jax.Array) -> jax.Array:
        """The whole leaf as all of its flat shards: `(*parts, *rows_shape)`."""
        return self.flatten(self.shards(whole))

    def join(self, rows: jax.Array) -> jax.Array:
        """The inverse of `cut`."""
        return self.merge(self.unflatten(rows))


def split_dim(x: jax.Array, dim: int, parts: int, *, into: int) -> jax.Array:
    """Cuts `dim` into `parts` ranges, and numbers them along the earlier, size-1 axis `into`."""
    x = x.reshape(*x.shape[:dim], parts, x.shape[dim] // parts, *x.shape[dim + 1 :])
    return jnp.swapaxes(x, into, dim).squeeze(dim)


def merge_dim(x: jax.Array, axis: int, *, into: int) -> jax.Array:
    """The inverse of `split_dim`: concatenates the entries of `axis` along dimension `into`."""
    x = jnp.swapaxes(jnp.expand_dims(x, into), axis, into)
    return x.reshape(*x.shape[:into], -1, *x.shape[into + 2 :])
