"""A leaf's route: the levels that it is held at, its formats on the wire, and its schedule."""

import dataclasses
import enum
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels._internal import Rows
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


class Schedule(enum.Enum):
    """When a leaf's compute weight is made from the shards, and its gradient sink is reduced.

    Attributes:
      BUCKETED: Once, outside the function, in collectives that it shares with other small leaves.
      HOISTED: Once, outside the function, with all layers of a stack together.
      HOISTED_OVERLAPPED: The same. What each use still has to send, because a level is below
        `DEVICE`, is ordered by barriers to run beside the neighbouring layer's compute.
      PER_LAYER: For each layer of a stack, where the function takes that layer.
      PREFETCHED: For each layer, during the compute of the layer before it.
    """

    BUCKETED = enum.auto()
    HOISTED = enum.auto()
    HOISTED_OVERLAPPED = enum.auto()
    PER_LAYER = enum.auto()
    PREFETCHED = enum.auto()

    @property
    def is_hoisted(self) -> bool:
        return self not in (Schedule.PER_LAYER, Schedule.PREFETCHED)

    @property
    def is_overlapped(self) -> bool:
        return self in (Schedule.HOISTED_OVERLAPPED, Schedule.PREFETCHED)


@dataclasses.dataclass(frozen=True)
class Route:
    """Everything that is decided about how one leaf is communicated.

    Routes are static arguments of `jit` and keys of buckets. So the last two fields, which change
    none of a leaf's own operations, are left out of `==` and `hash`.

    Attributes:
      layout: How the master is split.
      dtype: The dtype of the compute weight.
      sum_dtype: The dtype in which its gradient is summed.
      weights: The format of its weights in both all-gathers.
      in_node: The format of its gradient inside a node.
      cross_node: The format of its gradient across nodes.
      compute_level: The level at which the compute weight is kept between uses.
      grad_sink_level: The level at which the gradients of its uses are summed. `None` if frozen.
      copy_level: If the compute weight is made from a persistent copy, the level of that.
      split_unknown: Whether the source may be split across nodes, although `layout` is not. XLA,
        which knows, then runs the cross-node hop.
      schedule: When its collectives run.
      spans: What the zero flags of its gradient span. `None` unless a hop quantizes the gradient.
      masked: Whether its partial gradients come with a mask of their shape, which is zero where
        the model's masks and slices leave an element out. Every device computes the same mask, so
        it is never sent.
      prefetch_group: If it is overlapped and no scan takes it, the number of its group of leaves.
      reasons: Why it is routed differently from most leaves, in the words of the report.
    """

    layout: Layout
    dtype: jnp.dtype
    sum_dtype: jnp.dtype
    weights: Format
    in_node: Format
    cross_node: Format
    compute_level: Level = Level.SHARD
    grad_sink_level: Level | None = Level.SHARD
    copy_level: Level | None = None
    split_unknown: bool = False
    schedule: Schedule = Schedule.HOISTED
    spans: zero_flags.Spans | None = None
    masked: bool = False
    prefetch_group: int | None = dataclasses.field(default=None, compare=False)
    reasons: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def because(self, reason: str) -> Self:
        return dataclasses.replace(self, reasons=(*self.reasons, reason))

    def with_compute_level(self, level: Level) -> Self:
        return dataclasses.replace(self, compute_level=level)

    def with_sink_level(self, level: Level | None) -> Self:
        return dataclasses.replace(self, grad_sink_level=level)

    def with_layout(self, layout: Layout) -> Self:
        return dataclasses.replace(self, layout=layout)

    def with_flags(self, spans: zero_flags.Spans, *, masked: bool = False) -> Self:
        """Adds zero flags if the gradient is quantized. They take at most a bit an element."""
        formats = self.in_node, self.cross_node
        if all(isinstance(x, Plain) for x in formats):
            return self
        flags = zero_flags.count(self.layout, spans)
        if spans == zero_flags.ELEMENTS or flags >= self.piece_size:
            spans, flags, masked = zero_flags.ELEMENTS, self.piece_size, False
        inside, across = (dataclasses.replace(x, flags=flags) for x in formats)
        flagged = dataclasses.replace(self, spans=spans, masked=masked)
        return dataclasses.replace(flagged, in_node=inside, cross_node=across)

    @property
    def mesh_info(self) -> MeshInfo:
        return self.layout.mesh_info

    @property
    def is_whole(self) -> bool:
        """Whether each device keeps all of the leaf, so that its uses send nothing."""
        return self.compute_level == Level.DEVICE and self.grad_sink_level in (Level.DEVICE, None)

    @property
    def crosses_once(self) -> bool:
        """Whether it is all-gathered across nodes when it is made, not at each use or never."""
        from_shards = self.copy_level is None and self.layout.node_dim is not None
        return from_shards and self.compute_level > Level.SHARD

    @property
    def keeps_own_term(self) -> bool:
        """Whether a shard's owner sums its own node's term unrounded. That pays at few bits."""
        is_mid_rise = isinstance(self.cross_node, Packed) and self.cross_node.codec.mid_rise
        return is_mid_rise and self.mesh_info.nodes > 1

    @property
    def piece_size(self) -> int:
        """The elements of one layer's gradient that one device sums, with their padding."""
        block = max(self.in_node.block_size, self.cross_node.block_size)
        return math.ceil(self.layout.rows_shape[-1] / math.prod(self.layout.copies) / block) * block

    @property
    def compute_spec(self) -> PartitionSpec:
        """The sharding of the compute weight as a global array."""
        layout, level = self.layout, self.compute_level
        if level == Level.DEVICE:
            return layout.whole_spec
        local = None if layout.local_dim is None else self.mesh_info.local
        node = None if layout.node_dim is None or level == Level.NODE else self.mesh_info.node
        return self._flat_spec(local, node)

    @property
    def sink_spec(self) -> PartitionSpec:
        """The sharding of the gradient sink, which has an entry for each part of the batch."""
        if self.grad_sink_level == Level.NODE:
            return self._flat_spec(self.mesh_info.batch_axes, None)
        return jax.P(self.mesh_info.batch_axes, *self.layout.whole_spec)

    def _flat_spec(self, *leading: Axes | str | None) -> PartitionSpec:
        return jax.P(*leading, *[None] * len(self.layout.stack), self.mesh_info.user_axes or None)

    @property
    def sink_shape(self) -> tuple[int, ...]:
        """One device's part of the gradient sink. If `masked`, the mask is a second entry."""
        if self.grad_sink_level == Level.SHARD:
            return (1, *self.layout.shard_shape)
        shape = self.node_rows.shape if self.grad_sink_level == Level.NODE else self.layout.shape
        return (2 if self.masked else 1, *shape)

    @property
    def node_rows(self) -> Rows:
        """The rows of a node-level gradient, with room for one number for each zero flag."""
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
    """Makes a route whose two levels are `SHARD`, with a format for each hop.

    Args:
      layout: How the master is split.
      master_dtype: Its dtype. Gradients are summed in float32, or in float64 for such a master.
      dtype: The dtype of the compute weight.
      codec: The codec of the weights, if any.
      gradient_codecs: Those of the gradient, inside a node and across nodes.
      reduce_dtype: The dtype in which an unquantized gradient is sent, if not `dtype`.
      force_codecs: Whether to quantize even on a hop that has no peers to send to.
    """
    mesh_info, (in_node, cross_node) = layout.mesh_info, gradient_codecs
    sum_dtype = jnp.dtype(jnp.float32)
    if jnp.dtype(master_dtype) == jnp.float64:
        sum_dtype = jax.dtypes.canonicalize_dtype(master_dtype)

    def wire_format(codec: Codec | None, has_peers: bool, plain: DTypeLike) -> Format:
        return Packed(codec) if codec and (has_peers or force_codecs) else Plain(jnp.dtype(plain))

    def gradient_format(codec: Codec | None, peers: int) -> Format:
        return wire_format(codec, peers > 1, (reduce_dtype or dtype) if peers > 1 else sum_dtype)

    inside = gradient_format(in_node, mesh_info.local_size)
    if mesh_info.is_torus:  # The collective sums in the dtype that it sends.
        inside = Plain(jnp.dtype(reduce_dtype or sum_dtype), scattered=True)
    weights = wire_format(codec, layout.parts != (1, 1), dtype)
    across = gradient_format(cross_node, mesh_info.nodes)
    return Route(layout, dtype, sum_dtype, weights, inside, across)
