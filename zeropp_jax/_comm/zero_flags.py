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

from pallas_kernels._internal import Rows
from zeropp_jax._sharding.layout import Layout

Spans = tuple[int, ...]  # For each kind of flag, the dimension of a layer that it spans.
ELEMENTS: Spans = ()  # Each element has a flag of its own, which needs nothing in this file.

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


def _of_kind(rows: Rows, span: int) -> Rows:
    """Describes the flags that span one dimension: `rows`, with that dimension of size 1."""
    shape = tuple(1 if dim == rows.columns[span] else n for dim, n in enumerate(rows.shape))
    return dataclasses.replace(rows, shape=shape, length=math.prod(shape[d] for d in rows.columns))
