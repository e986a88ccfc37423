"""Rounds to a narrower floating-point type in a way that XLA cannot optimize away."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the nearest values that `dtype` holds, in float32 or a wider type.

    XLA may drop a cast there and back. This is elementwise, so it needs no array of its own either.
    """
    wide, info = x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32), jnp.finfo(dtype)
    if x.dtype == dtype:
        return wide
    normal = lax.reduce_precision(wide, info.nexp, info.nmant)
    if info.nexp >= jnp.finfo(wide.dtype).nexp:
        return normal
    unit = float(info.smallest_subnormal)  # `reduce_precision` has no subnormal numbers.
    return jnp.where(jnp.abs(wide) < float(info.tiny), jnp.round(wide / unit) * unit, normal)
