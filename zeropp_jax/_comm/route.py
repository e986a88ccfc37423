"""How one leaf travels: its levels, and the formats of its hops."""

import dataclasses
import enum
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels._rows import Rows
from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.codec import Codec, CodecPair
from zeropp_jax._comm.wire import Format, Packed, Plain
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo


class Level(enum.IntEnum):
    """How much of a leaf a device holds: its shard, its share of its node's copy, or all of it."""

    SHARD = 0
    NODE = 1
    DEVICE = 2


@dataclasses.dataclass(frozen=True)
class Route:
    """All that is decided about how one leaf travels.

    Attributes:
      layout: How the master is split.
      dtype: What the leaf is computed in.
      sum_dtype: What its gradient is summed in.
      weights: The format of its value on both hops.
      in_node: The format of its gradient inside a node.
      cross_node: The format of its gradient across nodes.
      value: The level at which its value is kept between uses.
      sink: The level at which the gradients of its uses are summed. `None` if it is frozen.
      early: Whether a stack is brought to those levels whole, instead of layer by layer.
      copy: The level of a lasting copy that its value is made from, instead of from the master.
      spans: What the flags of its gradient span. `None` unless a hop quantizes that.
      masked: Whether its partial gradients come with their *reach*: an array of the same shape
        that is zero where masks and slices keep the loss from the leaf. All devices work out the
        same, so it never travels.
    """

    layout: Layout
    dtype: jnp.dtype
    sum_dtype: jnp.dtype
    weights: Format
    in_node: Format
    cross_node: Format
    value: Level = Level.SHARD
    sink: Level | None = Level.SHARD
    early: bool = False
    copy: Level | None = None
    spans: zero_flags.Spans | None = None
    masked: bool = False

    def with_layout(self, layout: Layout) -> Self:
        return dataclasses.replace(self, layout=layout)

    def with_flags(self, spans: zero_flags.Spans, *, masked: bool = False) -> Self:
        """The same with flags, if the gradient is quantized. They take at most a bit an element."""
        if isinstance(self.in_node, Plain) and isinstance(self.cross_node, Plain):
            return self
        flags = zero_flags.count(self.layout, spans)
        if spans == zero_flags.ELEMENTS or flags >= self.piece_size:
            spans, flags, masked = zero_flags.ELEMENTS, self.piece_size, False
        return dataclasses.replace(
            self,
            in_node=dataclasses.replace(self.in_node, flags=flags),
            cross_node=dataclasses.replace(self.cross_node, flags=flags),
            spans=spans,
            masked=masked,
        )

    @property
    def mesh_info(self) -> MeshInfo:
        return self.layout.mesh_info

    @property
    def is_whole(self) -> bool:
        """Whether each device keeps all of the leaf, so that its uses send nothing."""
        return self.value == Level.DEVICE and self.sink in (Level.DEVICE, None)

    @property
    def crosses_once(self) -> bool:
        """Whether its value crosses nodes as it is made, and not at each use or never."""
        return self.value > Level.SHARD and self.copy is None and self.layout.node_dim is not None

    @property
    def piece_size(self) -> int:
        """The elements of one layer's gradient that one device sums, with their padding."""
        block = max(self.in_node.block_size, self.cross_node.block_size)
        return math.ceil(self.layout.rows_shape[-1] / math.prod(self.layout.copies) / block) * block

    @property
    def value_spec(self) -> PartitionSpec:
        """The value as a global array."""
        layout, mesh_info = self.layout, self.mesh_info
        if self.value == Level.DEVICE:
            return layout.whole_spec
        return self._flat_spec(
            None if layout.local_dim is None else mesh_info.local,
            None if layout.node_dim is None or self.value == Level.NODE else mesh_info.node,
        )

    @property
    def sink_spec(self) -> PartitionSpec:
        """The sink as a global array, with an entry for each part of the batch."""
        if self.sink == Level.NODE:
            return self._flat_spec(self.mesh_info.batch_axes, None)
        return jax.P(self.mesh_info.batch_axes, *self.layout.whole_spec)

    def _flat_spec(self, *leading: Axes | str | None) -> PartitionSpec:
        return jax.P(*leading, *[None] * len(self.layout.stack), self.mesh_info.user_axes or None)

    @property
    def sink_shape(self) -> tuple[int, ...]:
        """One device's partial gradient, and after it on a first axis any reach."""
        if self.sink == Level.SHARD:
            return (1, *self.layout.shard_shape)
        shape = self.node_rows.shape if self.sink == Level.NODE else self.layout.shape
        return (1 + self.masked, *shape)

    @property
    def node_rows(self) -> Rows:
        """A gradient at the node level, with a number for each bit that its flags take."""
        layout = self.layout
        shape = layout.parts[1] * layout.copies[1], *layout.rows_shape[:-1], self.piece_size
        return Rows.last_axis(shape, room=8 * self.cross_node.room)


def make_route(
    layout: Layout,
    master_dtype: DTypeLike,
    dtype: jnp.dtype,
    codec: Codec | None,
    gradient_codecs: CodecPair,
    *,
    reduce_dtype: DTypeLike | None = None,
    force_codecs: bool = False,
) -> Route:
    """A route from shard to shard. A hop with no peers rounds nothing, unless that is forced."""
    mesh_info, (in_node, cross_node) = layout.mesh_info, gradient_codecs
    sum_dtype = jnp.dtype(jnp.float32)
    if jnp.dtype(master_dtype) == jnp.float64:
        sum_dtype = jax.dtypes.canonicalize_dtype(master_dtype)

    def wire_format(codec: Codec | None, travels: bool, plain: DTypeLike) -> Format:
        return Packed(codec) if codec and (travels or force_codecs) else Plain(jnp.dtype(plain))

    def gradient_format(codec: Codec | None, peers: int) -> Format:
        return wire_format(codec, peers > 1, (reduce_dtype or dtype) if peers > 1 else sum_dtype)

    inside = gradient_format(in_node, mesh_info.local_size)
    if mesh_info.is_torus:  # The collective sums in the dtype that travels.
        inside = Plain(jnp.dtype(reduce_dtype or sum_dtype), scattered=True)
    return Route(
        layout,
        dtype,
        sum_dtype,
        weights=wire_format(codec, layout.parts != (1, 1), dtype),
        in_node=inside,
        cross_node=gradient_format(cross_node, mesh_info.nodes),
    )
