"""Takes and adds back the element-wise difference from a base, the same way on every back end."""

import jax
import jax.numpy as jnp


def _finite(base: jax.Array) -> jax.Array:
    """Replaces non-finite elements by zero, or no difference could ever repair them."""
    return jnp.where(_is_finite(base), base, 0)


def subtract_base(target: jax.Array, base: jax.Array) -> jax.Array:
    """Returns `target - base` in float32. A non-finite element of `base` counts as zero."""
    wide = jnp.promote_types(base.dtype, jnp.float32)
    return (target.astype(wide) - _finite(base).astype(wide)).astype(jnp.float32)


def add_to_base(base: jax.Array, difference: jax.Array) -> jax.Array:
    """Returns `base + difference` in the dtype of `base`, and skips any sum that is not finite."""
    base, wide = _finite(base), jnp.promote_types(base.dtype, jnp.float32)
    moved = (base.astype(wide) + difference.astype(wide)).astype(base.dtype)
    return jnp.where(_is_finite(moved), moved, base)


def _is_finite(x: jax.Array) -> jax.Array:
    """Mosaic GPU has no `isfinite`."""
    return jnp.abs(x) <= jnp.finfo(x.dtype).max
