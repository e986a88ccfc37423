"""The difference from a base to a target, element by element, as every back end takes it."""

import jax
import jax.numpy as jnp


def _finite(base: jax.Array) -> jax.Array:
    """A non-finite element starts again from zero, instead of staying for good."""
    return jnp.where(_is_finite(base), base, 0)


def subtract_base(target: jax.Array, base: jax.Array) -> jax.Array:
    wide = jnp.promote_types(base.dtype, jnp.float32)
    return (target.astype(wide) - _finite(base).astype(wide)).astype(jnp.float32)


def add_to_base(base: jax.Array, difference: jax.Array) -> jax.Array:
    """An element whose sum is not finite stays as it was."""
    base, wide = _finite(base), jnp.promote_types(base.dtype, jnp.float32)
    moved = (base.astype(wide) + difference.astype(wide)).astype(base.dtype)
    return jnp.where(_is_finite(moved), moved, base)


def _is_finite(x: jax.Array) -> jax.Array:
    """Mosaic GPU has no `isfinite`."""
    return jnp.abs(x) <= jnp.finfo(x.dtype).max


subtract, add = subtract_base, add_to_base
