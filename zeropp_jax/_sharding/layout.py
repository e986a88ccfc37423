"""Describes how one leaf is sharded, and where each of its shards lies in the whole leaf."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from pallas_kernels._internal import Rows, pad_to
from zeropp_jax._sharding.alignment import send_aligned
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo, spec_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """A leaf's shape, and the dimensions that are split inside a node and across nodes.

    A shard is communicated as one flat *row*. If the leaf stacks layers, each layer is a row of its
    own, so that one layer can be taken from a stack that is already encoded.

    Attributes:
      mesh_info: The devices.
      shape: The whole leaf's shape, or that of one device's part if the user splits it too.
      user_spec: For each dimension, the user's own axes that split it.
      local_dim: The dimension split inside a node, or `None` if all its devices hold the same.
      node_dim: The same across nodes. If it equals `local_dim`, the node is the minor index, so
        that neither all-gather has to reorder anything. Along a `data_axis` it is the major one.
      stack: The dimensions that number layers, ascending.
      lined_up: Whether the nodes did split a dimension that numbers layers, which has since been
        all-gathered. `node_dim` is then `None`, but each node still sums only its own layers.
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
        across = tuple(x for x in mesh_info.inter_node_axes if not (split and x == mesh_info.node))
        return mesh_info.intra_node_axes if self.local_dim is None else (), across

    @property
    def copies(self) -> tuple[int, int]:
        """The number of devices that hold the same shard, inside a node and across nodes."""
        inside, across = self.copy_axes
        return self.mesh_info.count(inside), self.mesh_info.count(across)

    @property
    def replicated_user_axes(self) -> Axes:
        """The user's axes that replicate the leaf. Each device along them sends a slice of it."""
        return tuple(x for x in self.mesh_info.user_axes if x not in sum(self.user_spec, ()))

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The shape of what one device holds of the master."""
        shape = list(self.shape)
        for dim, parts in zip((self.local_dim, self.node_dim), self.parts, strict=True):
            if dim is not None:
                shape[dim] //= parts
        return tuple(shape)

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """The shape of a flat shard: its stack dimensions, then what a device sends of a layer."""
        size = math.ceil(self._layer_size / self.mesh_info.count(self.replicated_user_axes))
        return (*(self.shard_shape[dim] for dim in self.stack), size)

    @property
    def _layer_size(self) -> int:
        return math.prod(n for dim, n in enumerate(self.shard_shape) if dim not in self.stack)

    @property
    def rows(self) -> Rows:
        """Where the codec's rows, one for each layer of each shard, lie in `to_rows`' result."""
        if self.replicated_user_axes:
            return Rows.last_axis((*self.parts, *self.rows_shape))
        return self.rows_in_leaf

    @property
    def rows_in_leaf(self) -> Rows:
        """Where the codec's rows lie in the leaf itself, so that no copy has to line them up."""
        # Each split becomes a dimension of its own, just before the one that it divides.
        ranks = (1, 0) if self.mesh_info.data_axis else (0, 1)
        places = [(self.local_dim or 0, ranks[0]), (self.node_dim or 0, ranks[1])]
        places += [(dim, 2) for dim in range(len(self.shape))]
        order, sizes = sorted(places), (*self.parts, *self.shard_shape)
        axes = (*places[:2], *((dim, 2) for dim in self.stack))
        shape = tuple(sizes[places.index(place)] for place in order)
        return Rows(shape, tuple(map(order.index, axes)), self._layer_size)

    @property
    def spec(self) -> PartitionSpec:
        """The master's sharding."""
        axes, mesh_info = list(self.user_spec), self.mesh_info
        splits = [(mesh_info.local, self.local_dim), (mesh_info.node, self.node_dim)]
        for axis, dim in reversed(splits) if mesh_info.data_axis else splits:
            if axis and dim is not None:
                axes[dim] += (axis,)
        return spec_of(axes)

    @property
    def whole_spec(self) -> PartitionSpec:
        """The all-gathered leaf's sharding, which only the user's axes split."""
        return spec_of(self.user_spec)

    def shard(self) -> Self:
        """Returns the layout of one shard, as a leaf that is not split."""
        return dataclasses.replace(self, shape=self.shard_shape, local_dim=None, node_dim=None)

    def node_part(self) -> Self:
        """Returns the layout of one device's part of its node's copy, split only across nodes."""
        shape = dataclasses.replace(self, node_dim=None).shard_shape
        return dataclasses.replace(self, shape=shape, local_dim=None)

    def with_layers_gathered(self) -> Self:
        """Returns the layout after the layers that `node_dim` numbers have been all-gathered."""
        return dataclasses.replace(self, node_dim=None, lined_up=True)

    def without(self, dim: int) -> Self:
        """Returns the layout of one slice along `dim`."""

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

    def to_rows(self, leaf: jax.Array) -> jax.Array:
        """Returns the array that `self.rows` describes, which a kernel then reads in place.

        That is the leaf itself, unless it has replicated user axes. Then it is a copy of this
        device's slice of each row.
        """
        if not (axes := self.replicated_user_axes):
            return leaf
        size = self.rows_shape[-1]
        rows = pad_to(self.rows_in_leaf.take(leaf), size * self.mesh_info.count(axes))
        return lax.dynamic_slice_in_dim(rows, lax.axis_index(axes) * size, size, -1)

    def from_rows(self, x: jax.Array) -> jax.Array:
        """Undoes `to_rows`, with an all-gather of the slices along any replicated user axes."""
        if axes := self.replicated_user_axes:
            with jax.named_scope("replicated_user_axes"):
                x = send_aligned(lambda x: lax.all_gather(x, axes, axis=x.ndim - 1), x)
            x = self.rows_in_leaf.put(lax.collapse(x, -2))
        return x.reshape(self.shape)


def merge_dim(x: jax.Array, axis: int, *, into: int) -> jax.Array:
    """Concatenates the entries of `axis` along the later dimension `into`. `axis` keeps size 1."""
    x = jnp.swapaxes(jnp.expand_dims(x, into), axis, into)
    return x.reshape(*x.shape[:into], -1, *x.shape[into + 2 :])
