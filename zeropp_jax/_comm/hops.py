"""The hops: weights go up across nodes and then inside them, and gradients come down in reverse.

Everything here runs per device, inside a `shard_map`. What a device holds at each level:

    level     value                                  gradient (partial sums)
    SHARD     encoded, (1, 1, *stack, bytes)         its shard
    NODE      encoded, (1, nodes, *stack, bytes)     (nodes, *stack, piece and flags)
    DEVICE    the whole leaf                         the whole leaf

If both of its hops have the Hadamard transform, a gradient stays transformed at the node level.
Its flags are numbers there, which stay above zero when partial sums are added.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from pallas_kernels._internal import Cut, Rows, pad_to
from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.codec import Codec
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import (
    Format,
    Packed,
    Plain,
    between,
    mark,
    marked,
    sum_and_recode,
    with_end,
)
from zeropp_jax._sharding.alignment import send
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo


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
    layout, mesh_info = route.layout, route.mesh_info
    if start < Level.NODE <= stop and layout.node_dim is not None:
        with jax.named_scope("weights_cross_node"), set_xla_metadata(is_pipelineable=True):
            value = send(lambda x: lax.all_gather(x, mesh_info.node, tiled=True), value[0])[None]
    if start < Level.DEVICE <= stop and layout.local_dim is not None:
        first = layout.node_dim is None
        with jax.named_scope("weights_in_node"), set_xla_metadata(is_pipelineable=first):
            value = send(lambda x: lax.all_gather(x, mesh_info.local, tiled=True), value)
    return value


def reduce(terms: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """Sums partial gradients from one level down to another. Both are as in `Route.sink_shape`."""
    if start == stop:
        return terms.astype(route.sum_dtype)
    if stop == Level.NODE:
        total = _sum_in_node(_exchange_inside(terms[0], route), route)
        if not route.masked:
            return total[None]
        return jnp.stack([total, pad_to(_node_reach(terms, route), total.shape[-1])])
    if start == Level.DEVICE and _is_idle(route.cross_node, route.mesh_info.nodes):
        wire, form = _exchange_inside(terms[0], route), route.in_node
    else:
        wire, form = (
            all_to_all_cross_node(encode_node_sum(terms, route, start), route.mesh_info),
            route.cross_node,
        )
    return _sum_to_shard(wire, route, form, own_reach(terms, route, start))[None]


def encode_node_sum(terms: jax.Array, route: Route, start: Level) -> jax.Array:
    """The node's sum of a gradient, encoded: `(nodes, *stack, bytes)`."""
    gradient, formats = terms[0], (route.in_node, route.cross_node)
    if start == Level.NODE:
        with jax.named_scope("gradients_encode"):
            wire = between(*formats)[1].encode(gradient, route.node_rows)
            flags = gradient[..., route.piece_size :] != 0
            return wire if route.spans is None else mark(wire, flags, route.cross_node)
    if _is_idle(route.in_node, route.mesh_info.local_size):
        return _encode_pieces(gradient, route, route.cross_node)[0]
    arrived = _exchange_inside(gradient, route)
    with jax.named_scope("gradients_sum"):
        wire = sum_and_recode(arrived, route.piece_size, *formats, route.sum_dtype)
        if route.spans is None:
            return wire
        return mark(wire, marked(arrived, route.in_node), route.cross_node)


def own_reach(terms: jax.Array, route: Route, level: Level) -> jax.Array | None:
    """The reach of the piece that this device has to sum, if the leaf is masked."""
    if not route.masked:
        return None
    pieces = terms[1, ..., : route.piece_size] if level == Level.NODE else _node_reach(terms, route)
    return _own(pieces, route.mesh_info.inter_node_axes) != 0


def _node_reach(terms: jax.Array, route: Route) -> jax.Array:
    """From the device level, the reach of the pieces that this device sums for its node."""
    pieces = _piece_rows(route).take(_holder(terms[1], route.layout))
    return _own(_by_device(pieces), route.mesh_info.intra_node_axes).astype(route.sum_dtype)


def _own(entries: jax.Array, axes: Axes) -> jax.Array:
    index = lax.axis_index(axes) if len(entries) > 1 else 0
    return lax.dynamic_index_in_dim(entries, index, keepdims=False, allow_negative_indices=False)


@jax.named_scope("gradients_sum")
def _sum_in_node(wire: jax.Array, route: Route) -> jax.Array:
    form, rows = between(route.in_node, route.cross_node)[0], route.node_rows
    total = form.decode_sum(wire, rows, route.sum_dtype)
    if route.spans is None:
        return total
    return with_end(total, pad_to(marked(wire, form), rows.room).astype(total.dtype))


@jax.named_scope("gradients_cross_node")
def all_to_all_cross_node(wire: jax.Array, mesh_info: MeshInfo) -> jax.Array:
    return _exchange(wire, mesh_info.inter_node_axes)


def _exchange_inside(gradient: jax.Array, route: Route) -> jax.Array:
    wire = _encode_pieces(gradient, route, route.in_node)
    with jax.named_scope("gradients_in_node"):
        if isinstance(route.in_node, Plain) and route.in_node.scattered:
            return _reduce_scatter(wire, route.mesh_info.intra_node_axes, route.in_node.dtype)
        return _exchange(wire, route.mesh_info.intra_node_axes)


def _is_idle(form: Format, peers: int) -> bool:
    """Whether a hop neither sends nor rounds, so that it needs no pass over memory."""
    return peers == 1 and isinstance(form, Plain)


def _holder(leaf: jax.Array, layout: Layout) -> jax.Array:
    """The array that `layout.rows` lie in."""
    return layout.cut(leaf) if layout.replicated_user_axes else leaf


def _leaf(holder: jax.Array, layout: Layout) -> jax.Array:
    """The inverse of `_holder`."""
    return layout.join(holder) if layout.replicated_user_axes else holder.reshape(layout.shape)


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
    wire = form.encode(_holder(gradient, route.layout), _piece_rows(route))
    return _by_device(wire if route.spans is None else mark(wire, _nonzero(gradient, route), form))


@jax.named_scope("flags")
def _nonzero(gradient: jax.Array, route: Route) -> jax.Array:
    """Each piece's flags: those of its elements, or of its whole shard's rows and columns."""
    layout, rows = route.layout, _piece_rows(route)
    if not route.spans:
        return rows.take(_holder(gradient != 0, layout))
    flags = zero_flags.nonzero(gradient, layout, route.spans)[:, None, :, None]
    return jnp.broadcast_to(flags, (*rows.leading, flags.shape[-1]))


def _piece_rows(route: Route) -> Rows:
    layout = route.layout
    (local, node, *stack), (inside, across) = layout.rows.axes, map(Cut, layout.copies)
    return Rows(layout.rows.shape, (local, inside, node, across, *stack), route.piece_size)


def _by_device(pieces: jax.Array) -> jax.Array:
    """Joins the axes of `_piece_rows` into one inside a node and one across nodes."""
    return lax.collapse(lax.collapse(pieces, 2, 4), 0, 2)


def sum_received(wire: jax.Array, route: Route, reach: jax.Array | None) -> jax.Array:
    """This device's shard of the gradient, from the terms of the piece that it has to sum."""
    return _sum_to_shard(wire, route, route.cross_node, reach)


def _sum_to_shard(
    wire: jax.Array, route: Route, form: Format, reach: jax.Array | None
) -> jax.Array:
    """After the sum, the holders of a shard's copies share their pieces: across nodes first."""
    pieces, length = 1, route.piece_size
    if route.spans is not None:
        flagged = _flagged_piece(marked(wire, form), route)
        reach = flagged if reach is None else flagged & reach

    @jax.named_scope("gradients_decode")
    def decode(into: Rows) -> jax.Array:
        rows = Rows(into.shape, (Cut(pieces), *into.axes), length)
        total = form.decode_sum(wire, rows, route.sum_dtype)
        if reach is None:
            return total
        # A NaN stays: on one device a mask does not stop it either.
        reached = rows.put(reach.reshape(*rows.leading, length)) | ~jnp.isfinite(total)
        return jnp.where(reached, total, 0)

    inside, across = route.layout.copy_axes
    for axes, outward in (across, route.cross_node), (inside, route.in_node):
        if route.mesh_info.count(axes) > 1:
            rows = Rows.last_axis((*route.layout.rows_shape[:-1], pieces * length))
            piece = decode(rows)
            form = copies_format(outward)
            with jax.named_scope("gradients_encode"):
                wire = form.encode(piece, rows)
            with jax.named_scope("gradients_to_copies"):
                # The sender decodes its own piece too, so that all copies stay the same.
                wire = send(functools.partial(lax.all_gather, axis_name=axes, to="invarying"), wire)
            wire, reach = wire[None], None
            pieces, length = route.mesh_info.count(axes), rows.length
    shard = route.layout.shard()
    return _leaf(decode(shard.rows), shard)


@jax.named_scope("flags")
def _flagged_piece(flags: jax.Array, route: Route) -> jax.Array:
    """The elements of this device's piece that its flags keep."""
    if not route.spans:
        return flags
    layout, shard = route.layout, route.layout.shard()
    rows = Rows(
        shard.rows.shape, (Cut(math.prod(layout.copies)), *shard.rows.axes), route.piece_size
    )
    pieces = rows.take(_holder(zero_flags.flagged(flags, layout, route.spans), shard))
    return _own(pieces, sum(layout.copy_axes, ()))[0, 0]


def copies_format(outward: Format) -> Format:
    """A finished sum returns as int8, so that it loses next to nothing more, and no zero."""
    if isinstance(outward, Plain):
        return dataclasses.replace(outward, flags=0)
    block_size = max(outward.block_size, 256)
    return Packed(Codec(8, block_size, implementation=outward.codec.implementation))


leave_node = encode_node_sum
exchange_across = all_to_all_cross_node
sum_arrivals = sum_received
returning = copies_format
