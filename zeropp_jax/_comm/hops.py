"""The all-gather of weights and the reduce-scatter of gradients, each in two hops.

Weights are all-gathered across nodes and then inside each node, so that a byte enters a node once.
Gradients are reduced in the opposite order. Each of their hops is an all-to-all and then a float32
sum, because a reduce-scatter would sum in the wire's dtype and cannot carry quantized codes.

Everything here runs per device, inside a `shard_map`. What a device holds at each level:

    level     weight                                 gradient (partial sums)
    SHARD     encoded, (1, 1, *stack, bytes)         its shard
    NODE      encoded, (1, nodes, *stack, bytes)     (nodes, *stack, piece and flags)
    DEVICE    the whole leaf                         the whole leaf

A *piece* is the part of a gradient that one device sums. That is its shard, unless several devices
hold copies of the shard: they then sum a part each, and all-gather the results.

If both of its hops have the Hadamard transform, a gradient stays transformed at the node level.
Its zero flags are numbers there, which stay above zero when partial sums are added.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from pallas_kernels._internal import Cut, Rows, inverse_hadamard, pad_to
from zeropp_jax._comm import zero_flags
from zeropp_jax._comm.codec import Codec
from zeropp_jax._comm.route import Level, Route
from zeropp_jax._comm.wire import Format, Packed, Plain, between, sum_and_recode
from zeropp_jax._sharding.alignment import send_aligned
from zeropp_jax._sharding.layout import Layout
from zeropp_jax._sharding.mesh_info import Axes, MeshInfo


class Kept(NamedTuple):
    """What a device knows of its own piece of a gradient, and so does not send.

    Attributes:
      mask: Which elements the model's masks leave in, if the route is masked.
      term: Its node's sum, unrounded, if that replaces the one among the received terms.
    """

    mask: jax.Array | None
    term: jax.Array | None = None


def encode_shard(shard: jax.Array, route: Route) -> jax.Array:
    """Encodes a master's shard as a weight at the shard level. It is never rounded again."""
    return _encode_weights(shard, route.layout.shard(), route.weights)


def encode_copy(part: jax.Array, route: Route) -> jax.Array:
    """Encodes a device's part of its node's persistent copy as a weight at the node level."""
    return _encode_weights(part, route.layout.node_part(), route.weights)


@jax.named_scope("weights_encode")
def _encode_weights(leaf: jax.Array, layout: Layout, weights: Format) -> jax.Array:
    return weights.encode(layout.to_rows(leaf), layout.rows)


def gather(weight: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """All-gathers a weight from the level `start` to `stop`, and decodes it if it is then whole."""
    weight = gather_encoded(weight, route, start, stop)
    if start < Level.DEVICE <= stop:
        with jax.named_scope("weights_decode"):
            weight = route.weights.decode_sum(weight[None], route.layout.rows, route.dtype)
        return route.layout.from_rows(weight)
    return weight


def gather_encoded(wire: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """Runs the all-gathers between two levels, and decodes nothing.

    A leaf's first all-gather is marked, so that in a loop XLA may start it an iteration early.
    """
    layout, mesh_info = route.layout, route.mesh_info
    if start < Level.NODE <= stop and layout.node_dim is not None:
        with jax.named_scope("weights_cross_node"), set_xla_metadata(is_pipelineable=True):
            wire = _all_gather(wire[0], mesh_info.node)[None]
    if start < Level.DEVICE <= stop and layout.local_dim is not None:
        first = layout.node_dim is None
        with jax.named_scope("weights_in_node"), set_xla_metadata(is_pipelineable=first):
            wire = _all_gather(wire, mesh_info.local)
    return wire


def reduce(terms: jax.Array, route: Route, start: Level, stop: Level) -> jax.Array:
    """Sums the devices' partial gradients from the level `start` down to `stop`.

    Args:
      terms: This device's partial gradient, on a first axis. If the route is masked, a second entry
        there is the gradient's mask: zero where the model's masks or slices leave an element out.
      route: The leaf's layout and formats.
      start: The level of `terms`.
      stop: The level of the result.

    Returns:
      The sum, in the shape that `Route.sink_shape` gives for the level `stop`.
    """
    if start == stop:
        return terms.astype(route.sum_dtype)
    if stop == Level.NODE:
        total = _sum_in_node(_send_in_node(terms[0], route), route)
        if not route.masked:
            return total[None]
        return jnp.stack([total, pad_to(_node_mask(terms, route), total.shape[-1])])
    if start == Level.DEVICE and _is_noop(route.cross_node, route.mesh_info.nodes):
        kept = Kept(_own_mask(terms, route, start))
        return sum_received(_send_in_node(terms[0], route), route, kept, route.in_node)[None]
    wire, kept = encode_node_sum(terms, route, start)
    return sum_received(all_to_all_cross_node(wire, route.mesh_info), route, kept)[None]


def encode_node_sum(terms: jax.Array, route: Route, start: Level) -> tuple[jax.Array, Kept]:
    """Sums a gradient inside the node, and encodes it as `(nodes, *stack, bytes)` for the others.

    If `start` is the node level, it is summed already.
    """
    if not route.keeps_own_term:
        return _encoded(terms, route, start), Kept(_own_mask(terms, route, start))
    terms = reduce(terms, route, start, Level.NODE)
    own = _own(terms[0], route.mesh_info.inter_node_axes)[..., : route.piece_size]
    if between(route.in_node, route.cross_node)[1] != route.cross_node:
        own = inverse_hadamard(own)
    return _encoded(terms, route, Level.NODE), Kept(_own_mask(terms, route, Level.NODE), own)


def _encoded(terms: jax.Array, route: Route, start: Level) -> jax.Array:
    gradient, formats = terms[0], (route.in_node, route.cross_node)
    if start == Level.NODE:
        with jax.named_scope("gradients_encode"):
            wire = between(*formats)[1].encode(gradient, route.node_rows)
            if route.spans is None:
                return wire
            return zero_flags.attach(wire, gradient[..., route.piece_size :] != 0, route.cross_node)
    if _is_noop(route.in_node, route.mesh_info.local_size):
        return _encode_pieces(gradient, route, route.cross_node)[0]
    received = _send_in_node(gradient, route)
    with jax.named_scope("gradients_sum"):
        wire = sum_and_recode(received, route.piece_size, *formats, route.sum_dtype)
        if route.spans is None:
            return wire
        return zero_flags.with_end(wire, zero_flags.received(received, route.in_node))


@jax.named_scope("gradients_cross_node")
def all_to_all_cross_node(wire: jax.Array, mesh_info: MeshInfo) -> jax.Array:
    """Sends entry `i` of `wire` to node `i`, and returns the entry received from each node."""
    return _all_to_all(wire, mesh_info.inter_node_axes)


def sum_received(
    wire: jax.Array, route: Route, kept: Kept, form: Format | None = None
) -> jax.Array:
    """Sums the received terms of this device's piece, and returns its shard of the gradient.

    Elements that the zero flags or the mask rule out are set to zero. Devices that hold copies of
    a shard then all-gather their pieces, across nodes first.

    Args:
      wire: The terms, along the first axis.
      route: The leaf's layout and formats.
      kept: From `encode_node_sum`.
      form: The terms' format, if it is not that of the cross-node hop.
    """
    form, pieces, length = form or route.cross_node, 1, route.piece_size
    mask, own = kept
    if route.spans is not None:
        flagged = _flagged_piece(wire, form, route)
        mask = flagged if mask is None else flagged & mask
    if own is not None:
        index = lax.axis_index(route.mesh_info.inter_node_axes)
        wire = wire[(index + jnp.arange(1, len(wire))) % len(wire)]

    @jax.named_scope("gradients_decode")
    def decode(form: Format, into: Rows) -> jax.Array:
        rows = Rows(into.shape, (Cut(pieces), *into.axes), length)
        total = form.decode_sum(wire, rows, route.sum_dtype)
        if own is not None:
            total += rows.put(own.reshape(*rows.leading, length)).astype(total.dtype)
        if mask is None:
            return total
        # A NaN stays: on one device a mask does not remove it either.
        stays = rows.put(mask.reshape(*rows.leading, length)) | ~jnp.isfinite(total)
        return lax.select(stays, total, jnp.zeros_like(total))

    inside, across = route.layout.copy_axes
    for axes, outward in (across, route.cross_node), (inside, route.in_node):
        if route.mesh_info.count(axes) > 1:
            rows = Rows.last_axis((*route.layout.rows_shape[:-1], pieces * length))
            piece = decode(form, rows)
            form = copies_format(outward)
            with jax.named_scope("gradients_encode"):
                wire = form.encode(piece, rows)
            with jax.named_scope("gradients_to_copies"):
                # The sender decodes its own piece too, so that all copies stay the same.
                all_gather = functools.partial(lax.all_gather, axis_name=axes, to="invarying")
                wire, mask, own = send_aligned(all_gather, wire)[None], None, None
            pieces, length = route.mesh_info.count(axes), rows.length
    shard = route.layout.shard()
    return shard.from_rows(decode(form, shard.rows))


def copies_format(outward: Format) -> Format:
    """Returns the format for the all-gather of a summed gradient among a shard's replicas.

    `outward` is the format of the reduce-scatter before it. If that is quantized, this one is int8
    without a transform: it adds next to no error, and zeros stay zeros without flags. After
    mid-rise codes, whose own error is far larger, int4 does the same.
    """
    if isinstance(outward, Plain):
        return dataclasses.replace(outward, flags=0)
    bits, block_size = (4, 128) if outward.codec.mid_rise else (8, max(outward.block_size, 256))
    return Packed(Codec(bits, block_size, implementation=outward.codec.implementation))


def _own_mask(terms: jax.Array, route: Route, level: Level) -> jax.Array | None:
    """Returns this device's piece of the gradient's mask, or `None` if the route is not masked.

    All devices work out the same mask, so it is never communicated.
    """
    if not route.masked:
        return None
    pieces = terms[1, ..., : route.piece_size] if level == Level.NODE else _node_mask(terms, route)
    return _own(pieces, route.mesh_info.inter_node_axes) != 0


def _node_mask(terms: jax.Array, route: Route) -> jax.Array:
    """Cuts out of a whole leaf's mask the pieces that this device sums for its node."""
    pieces = _piece_rows(route).take(route.layout.to_rows(terms[1]))
    return _own(_by_device(pieces), route.mesh_info.intra_node_axes).astype(route.sum_dtype)


def _own(entries: jax.Array, axes: Axes) -> jax.Array:
    """Picks this device's entry, given one for each device along `axes`."""
    index = lax.axis_index(axes) if len(entries) > 1 else 0
    return lax.dynamic_index_in_dim(entries, index, keepdims=False, allow_negative_indices=False)


def _send_in_node(gradient: jax.Array, route: Route) -> jax.Array:
    """Runs a whole gradient's in-node hop, and returns the terms that this device has to sum."""
    wire, axes = _encode_pieces(gradient, route, route.in_node), route.mesh_info.intra_node_axes
    with jax.named_scope("gradients_in_node"):
        if not (isinstance(route.in_node, Plain) and route.in_node.scattered):
            return _all_to_all(wire, axes)
        terms = wire.view(route.in_node.dtype)
        total = send_aligned(lambda x: lax.psum_scatter(x, axes, tiled=True), terms, len(terms))
        return total.view(wire.dtype)


@jax.named_scope("gradients_sum")
def _sum_in_node(wire: jax.Array, route: Route) -> jax.Array:
    """Sums the terms of the in-node hop into a gradient at the node level."""
    form, rows = between(route.in_node, route.cross_node)[0], route.node_rows
    total = form.decode_sum(wire, rows, route.sum_dtype)
    if route.spans is None:
        return total
    flags = zero_flags.unpack(zero_flags.received(wire, form), rows.room)
    return zero_flags.with_end(total, flags.astype(total.dtype))


def _is_noop(form: Format, peers: int) -> bool:
    """Returns whether a hop neither sends nor rounds, so that it needs no pass over memory."""
    return peers == 1 and isinstance(form, Plain)


def _all_gather(wire: jax.Array, axis: str | None) -> jax.Array:
    return send_aligned(lambda x: lax.all_gather(x, axis, tiled=True), wire)


def _all_to_all(wire: jax.Array, axes: Axes) -> jax.Array:
    if len(wire) == 1:
        return wire
    return send_aligned(lambda x: lax.all_to_all(x, axes, 0, 0, tiled=True), wire, len(wire))


@jax.named_scope("gradients_encode")
def _encode_pieces(gradient: jax.Array, route: Route, form: Format) -> jax.Array:
    """Encodes a whole gradient as a piece for each device: `(local_size, nodes, *stack, bytes)`."""
    wire = form.encode(route.layout.to_rows(gradient), _piece_rows(route))
    if route.spans is not None:
        wire = zero_flags.attach(wire, _piece_flags(gradient, route), form)
    return _by_device(wire)


def _piece_rows(route: Route) -> Rows:
    """Describes the pieces of a whole gradient. Each shard is cut into one for each copy."""
    layout = route.layout
    (local, node, *stack), (inside, across) = layout.rows.axes, map(Cut, layout.copies)
    return Rows(layout.rows.shape, (local, inside, node, across, *stack), route.piece_size)


def _by_device(pieces: jax.Array) -> jax.Array:
    """Merges the first four axes of `_piece_rows` into one inside a node and one across nodes."""
    return lax.collapse(lax.collapse(pieces, 2, 4), 0, 2)


@jax.named_scope("flags")
def _piece_flags(gradient: jax.Array, route: Route) -> jax.Array:
    """Returns each piece's flags: those of its elements, or of its shard's rows and columns."""
    layout, rows = route.layout, _piece_rows(route)
    if not route.spans:
        return rows.take(layout.to_rows(gradient != 0))
    flags = zero_flags.nonzero(gradient, layout, route.spans)[:, None, :, None]
    return jnp.broadcast_to(flags, (*rows.leading, flags.shape[-1]))


@jax.named_scope("flags")
def _flagged_piece(wire: jax.Array, form: Format, route: Route) -> jax.Array:
    """Returns which elements of this device's piece the flags of its received terms keep."""
    flags = zero_flags.unpack(zero_flags.received(wire, form), form.flags)
    if not route.spans:
        return flags
    layout, shard = route.layout, route.layout.shard()
    copies = Cut(math.prod(layout.copies))
    rows = Rows(shard.rows.shape, (copies, *shard.rows.axes), route.piece_size)
    pieces = rows.take(shard.to_rows(zero_flags.flagged(flags, layout, route.spans)))
    return _own(pieces, sum(layout.copy_axes, ()))[0, 0]
