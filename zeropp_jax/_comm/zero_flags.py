"""Flags the rows and columns of a gradient that are not zero, so that the others stay exactly zero.

Quantization spreads its rounding error over neighbouring elements, and Adam would turn that noise
into full steps for weights that the loss never reaches, such as an unused token's embedding. So
flags are sent with each term of a shard, and its owner clears what no device has flagged.
Everything here runs per device.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels._internal import Rows, pad_to
from zeropp_jax._comm.wire import Format, Plain, flag_bytes
from zeropp_jax._sharding.layout import Layout

Spans = tuple[int, ...]  # For each kind of flag, the dimension of a layer that it spans.
ELEMENTS: Spans = ()  # Each element has a flag of its own.

_SHORTEST_ROW, _SHORTEST_OTHER = 4, 8  # A flag costs one bit for all that it spans.


def rows_and_columns(shape: Sequence[int]) -> Spans:
    """Chooses what flags span: a layer's two longest dimensions, and others if that is cheap.

    A short first dimension numbers experts or the like, so it gets no flag that spans it.
    """
    dims = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: (shape[d], d))
    if len(dims) < 2:
        return ELEMENTS
    shortest = [math.inf, *[_SHORTEST_OTHER] * (len(shape) - 2), _SHORTEST_ROW]
    return tuple(d for d in sorted(dims) if d in dims[-2:] or shape[d] >= shortest[d])


def count(layout: Layout, spans: Spans) -> int:
    """Returns the number of flags for one layer of a shard."""
    return sum(_of_kind(layout.shard().rows_in_leaf, span).size for span in spans)


def nonzero(gradient: jax.Array, layout: Layout, spans: Spans) -> jax.Array:
    """Computes the flags of each shard of a gradient: `(*parts, *stack, count)`. NaN sets them."""
    rows = layout.rows_in_leaf
    # XLA's CPU back end has a faster maximum of bytes than of booleans.
    found = (gradient.reshape(rows.shape) != 0).astype(jnp.uint8)
    kinds = [_of_kind(rows, span).take(found.max(rows.columns[span])) for span in spans]
    return jnp.concatenate(kinds, axis=-1).astype(bool)


def flagged(flags: jax.Array, layout: Layout, spans: Spans) -> jax.Array:
    """Returns for each element of a shard whether all its flags, of `(*stack, count)`, are set."""
    rows = layout.shard().rows_in_leaf
    kinds = [_of_kind(rows, span) for span in spans]
    parts = jnp.split(flags, list(itertools.accumulate(x.size for x in kinds[:-1])), axis=-1)
    found = (kind.put(part[None, None]) for kind, part in zip(kinds, parts, strict=True))
    return functools.reduce(jnp.logical_and, found).reshape(layout.shard_shape)


@jax.named_scope("flags")
def attach(wire: jax.Array, flags: jax.Array, form: Format) -> jax.Array:
    """Writes each row's boolean flags into the room at its end."""
    if isinstance(form, Plain) and form.scattered:
        return with_end(wire, flags.astype(form.dtype))
    return with_end(wire, _pack(flags))


@jax.named_scope("flags")
def received(wire: jax.Array, form: Format) -> jax.Array:
    """Returns the flags that any term along the first axis has set, packed into bits."""
    end = wire[..., -(form.room // wire.dtype.itemsize) :]
    if isinstance(form, Plain) and form.scattered:
        return _pack(end.any(0))
    return lax.reduce_or(end, (0,)).view(jnp.uint8)


@jax.named_scope("flags")
def unpack(packed: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` flags of each row as booleans, given them packed into bits."""
    shape = (*packed.shape, 8)
    bits = lax.broadcast_in_dim(packed, shape, range(packed.ndim)) & _bit_values(shape)
    return lax.collapse(bits != 0, -2)[..., :count]


def with_end(rows: jax.Array, end: jax.Array) -> jax.Array:
    """Overwrites the end of each row with the bytes of `end`.

    A GPU does that in place, after the kernel that wrote the rows. On a CPU the rows come from a
    concatenation, which XLA merges with this one.
    """
    end = end.view(rows.dtype)
    start = rows.shape[-1] - end.shape[-1]
    return lax.platform_dependent(
        cpu=lambda: jnp.concatenate([rows[..., :start], end], axis=-1),
        default=lambda: lax.dynamic_update_slice_in_dim(rows, end, start, -1),
    )


def _pack(flags: jax.Array) -> jax.Array:
    """Packs each row's boolean flags into bits, from the highest down, and pads to 16 bytes."""
    size = flag_bytes(flags.shape[-1])
    bits = pad_to(flags, 8 * size).reshape(*flags.shape[:-1], size, 8)
    return lax.reduce_or(bits.astype(jnp.uint8) * _bit_values(bits.shape), (flags.ndim,))


def _bit_values(shape: tuple[int, ...]) -> jax.Array:
    """Spells these out, because `jnp.packbits` computes them, which is slower to compile."""
    return lax.broadcast_in_dim(np.uint8([128, 64, 32, 16, 8, 4, 2, 1]), shape, [len(shape) - 1])


def _of_kind(rows: Rows, span: int) -> Rows:
    """Describes the flags that span one dimension: `rows`, with that dimension of size 1."""
    shape = tuple(1 if dim == rows.columns[span] else n for dim, n in enumerate(rows.shape))
    return dataclasses.replace(rows, shape=shape, length=math.prod(shape[d] for d in rows.columns))
