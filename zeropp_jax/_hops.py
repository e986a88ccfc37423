"""The hops: weights go up across nodes and then inside them, and gradients come down in reverse.

Everything here runs per device, inside a `shard_map`. What a device holds at each level:

    level     value                                  gradient (partial sums)
    SHARD     encoded, (1, 1, *stack, bytes)         its shard
    NODE      encoded, (1, nodes, *stack, bytes)     (nodes, *stack, piece)
    DEVICE    the whole leaf                         the whole leaf

If both of its hops have the Hadamard transform, a gradient stays transformed at the node level.
"""

import dataclasses
import enum
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels._rows import Cut, Rows
from zeropp_jax._codec import Codec, CodecPair
from zeropp_jax._grid import Axes, Grid
from zeropp_jax._layout import Layout
from zeropp_jax._wire import Format, Packed, Plain, between, send, sum_and_recode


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

    def with_layout(self, layout: Layout) -> Self:
        return dataclasses.replace(self, layout=layout)

    @property
    def grid(self) -> Grid:
        return self.layout.grid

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
        layout, grid = self.layout, self.grid
        if self.value == Level.DEVICE:
            return layout.whole_spec
        return self._flat_spec(
            None if layout.local_dim is None else grid.local,
            None if layout.node_dim is None or self.value == Level.NODE else grid.node,
        )

    @property
    def sink_spec(self) -> PartitionSpec:
        """The sink as a global array, with an entry for each part of the batch."""
        if self.sink == Level.NODE:
            return self._flat_spec(self.grid.row_axes, None)
        return jax.P(self.grid.row_axes, *self.layout.whole_spec)

    def _flat_spec(self, *leading: Axes | str | None) -> PartitionSpec:
        return jax.P(*leading, *[None] * len(self.layout.stack), self.grid.others or None)

    @property
    def sink_shape(self) -> tuple[int, ...]:
        """One device's partial gradient."""
        if self.sink == Level.NODE:
            return (self.grid.nodes, *self.layout.rows_shape[:-1], self.piece_size)
        return self.layout.shape if self.sink == Level.DEVICE else self.layout.shard_shape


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
    grid, (in_node, cross_node) = layout.grid, gradient_codecs
    sum_dtype = jnp.dtype(jnp.float32)
    if jnp.dtype(master_dtype) == jnp.float64:
        sum_dtype = jax.dtypes.canonicalize_dtype(master_dtype)

    def wire_format(codec: Codec | None, travels: bool, plain: DTypeLike) -> Format:
        return Packed(codec) if codec and (travels or force_codecs) else Plain(jnp.dtype(plain))

    def gradient_format(codec: Codec | None, peers: int) -> Format:
        return wire_format(codec, peers > 1, (reduce_dtype or dtype) if peers > 1 else sum_dtype)

    inside = gradient_format(in_node, grid.local_size)
    if grid.is_torus:  # The collective sums in the dtype that travels.
        inside = Plain(jnp.dtype(reduce_dtype or sum_dtype), scattered=True)
    return Route(
        layout,
        dtype,
        sum_dtype,
        weights=wire_format(codec, layout.parts != (1, 1), dtype),
        in_node=inside,
        cross_node=gradient_format(cross_node, grid.nodes),
    )


def encode_shard(shard: jax.Array, route: Route) -> jax.Array:
    """A master's shard as a value at the shard level. This is the one time that it is rounded."""
    return _encode_weights(shard, route.layout.shard(), route.weights)


def encode_copy(part: jax.Array, route: Route) -> jax.Array:
    """A device's part of its node's lasting copy, as a value at the node level."""
    return _encode_weights(part, route.layout.node_part(), route.weights)


def gather(value: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """Brings a value up from one level to another. It stays encoded until it is whole."""
    value, layout = gather_encoded(value, route, start, stop), route.layout
    if start < Level.DEVICE <= stop:
        with jax.named_scope("weights_decode"):
            value = route.weights.decode_sum(value[None], layout.rows, route.dtype)
        return _leaf(value, layout)
    return value


def gather_encoded(value: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """The collectives of `gather`. In a loop, XLA may run a leaf's first one a turn early."""
    layout, grid = route.layout, route.grid
    if start < Level.NODE <= stop and layout.node_dim is not None:
        with jax.named_scope("weights_cross_node"), set_xla_metadata(is_pipelineable=True):
            value = send(lambda x: lax.all_gather(x, grid.node, tiled=True), value[0])[None]
    if start < Level.DEVICE <= stop and layout.local_dim is not None:
        first = layout.node_dim is None
        with jax.named_scope("weights_in_node"), set_xla_metadata(is_pipelineable=first):
            value = send(lambda x: lax.all_gather(x, grid.local, tiled=True), value)
    return value


def reduce(gradient: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """Sums partial gradients from one level down to another."""
    if start == stop:
        return gradient.astype(route.sum_dtype)
    if stop == Level.NODE:
        wire, form = _exchange_inside(gradient, route), between(route.in_node, route.cross_node)[0]
        with jax.named_scope("gradients_sum"):
            rows = Rows.last_axis((*wire.shape[1:-1], route.piece_size))
            return form.decode_sum(wire, rows, route.sum_dtype)
    if start == Level.DEVICE and _is_idle(route.cross_node, route.grid.nodes):
        return _sum_to_shard(_exchange_inside(gradient, route), route, route.in_node)
    return sum_arrivals(exchange_across(leave_node(gradient, route, start), route.grid), route)


def leave_node(gradient: jax.Array, route: Route, start: Level) -> jax.Array:
    """The node's sum of a gradient, encoded: `(nodes, *stack, bytes)`."""
    formats = route.in_node, route.cross_node
    if start == Level.NODE:
        with jax.named_scope("gradients_encode"):
            return between(*formats)[1].encode(gradient, Rows.last_axis(gradient.shape))
    if _is_idle(route.in_node, route.grid.local_size):
        return _encode_pieces(gradient, route, route.cross_node)[0]
    wire = _exchange_inside(gradient, route)
    with jax.named_scope("gradients_sum"):
        return sum_and_recode(wire, route.piece_size, *formats, route.sum_dtype)


@jax.named_scope("gradients_cross_node")
def exchange_across(wire: jax.Array, grid: Grid) -> jax.Array:
    return _exchange(wire, grid.across)


def _exchange_inside(gradient: jax.Array, route: Route) -> jax.Array:
    wire = _encode_pieces(gradient, route, route.in_node)
    with jax.named_scope("gradients_in_node"):
        if isinstance(route.in_node, Plain) and route.in_node.scattered:
            return _reduce_scatter(wire, route.grid.inside, route.in_node.dtype)
        return _exchange(wire, route.grid.inside)


def _is_idle(form: Format, peers: int) -> bool:
    """Whether a hop neither sends nor rounds, so that it needs no pass over memory."""
    return peers == 1 and isinstance(form, Plain)


def _holder(leaf: jax.Array, layout: Layout) -> jax.Array:
    """The array that `layout.rows` lie in."""
    return layout.cut(leaf) if layout.spare_axes else leaf


def _leaf(holder: jax.Array, layout: Layout) -> jax.Array:
    """The inverse of `_holder`."""
    return layout.join(holder) if layout.spare_axes else holder.reshape(layout.shape)


@jax.named_scope("weights_encode")
def _encode_weights(leaf: jax.Array, layout: Layout, weights: Format) -> jax.Array:
    return weights.encode(_holder(leaf, layout), layout.rows)


def _exchange(wire: jax.Array, axes: Axes) -> jax.Array:
    """Sends entry i to device i. Unlike a reduce-scatter, this leaves the sum to float32."""
    if len(wire) == 1:
        return wire
    return send(lambda x: lax.all_to_all(x, axes, 0, 0, tiled=True), wire, parts=len(wire))


def _reduce_scatter(wire: jax.Array, axes: Axes, dtype: jnp.dtype) -> jax.Array:
    """Gives device i the sum of all devices' entries i, as a stack of one term."""
    terms = wire.view(dtype)
    total = send(lambda x: lax.psum_scatter(x, axes, tiled=True), terms, parts=len(terms))
    return total.view(wire.dtype)


@jax.named_scope("gradients_encode")
def _encode_pieces(gradient: jax.Array, route: Route, form: Format) -> jax.Array:
    """A whole gradient as one piece for each device: `(local_size, nodes, *stack, bytes)`.

    Devices that hold copies of one shard divide the work of summing it.
    """
    layout = route.layout
    (local, node, *stack), (inside, across) = layout.rows.axes, map(Cut, layout.copies)
    rows = Rows(layout.rows.shape, (local, inside, node, across, *stack), route.piece_size)
    wire = form.encode(_holder(gradient, layout), rows)
    return lax.collapse(lax.collapse(wire, 2, 4), 0, 2)


def sum_arrivals(wire: jax.Array, route: Route) -> jax.Array:
    """This device's shard of the gradient, from the terms of the piece that it has to sum."""
    return _sum_to_shard(wire, route, route.cross_node)


def _sum_to_shard(wire: jax.Array, route: Route, form: Format) -> jax.Array:
    """After the sum, the holders of a shard's copies share their pieces: across nodes first."""
    pieces, length = 1, route.piece_size

    @jax.named_scope("gradients_decode")
    def decode(into: Rows) -> jax.Array:
        rows = Rows(into.shape, (Cut(pieces), *into.axes), length)
        return form.decode_sum(wire, rows, route.sum_dtype)

    inside, across = route.layout.copy_axes
    for axes, outward in (across, route.cross_node), (inside, route.in_node):
        if route.grid.count(axes) > 1:
            rows = Rows.last_axis((*route.layout.rows_shape[:-1], pieces * length))
            piece = decode(rows)
            form = returning(outward)
            with jax.named_scope("gradients_encode"):
                wire = form.encode(piece, rows)
            with jax.named_scope("gradients_to_copies"):
                # The sender decodes its own piece too, so that all copies stay the same.
                wire = send(functools.partial(lax.all_gather, axis_name=axes, to="invarying"), wire)
            wire = wire[None]
            pieces, length = route.grid.count(axes), rows.length
    shard = route.layout.shard()
    return _leaf(decode(shard.rows), shard)


def returning(outward: Format) -> Format:
    """A finished sum returns as int8, so that it loses next to nothing more."""
    if isinstance(outward, Plain):
        return outward
    block_size = max(outward.block_size, 256)
    return Packed(Codec(8, block_size, implementation=outward.codec.implementation))
