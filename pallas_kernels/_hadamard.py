"""The Hadamard transform, which spreads an outlier over its neighbours before they are rounded."""

import jax
import jax.numpy as jnp
import numpy as np

POINTS = 32
# Bit i flips element i first. Else a group's mean would gather in one coefficient, a new outlier.
# They are a bent function of four bits, twice: no coefficient of a constant group stands out.
_SIGNS = 0x7888_7888 ^ 0xAAAA_0000


def _matrix() -> np.ndarray:
    index = np.arange(POINTS)
    flips = np.bitwise_count(index[:, None] & index) + (_SIGNS >> index)[:, None]
    return np.where(flips & 1, -1, 1).astype(np.float32)


def transform(x: jax.Array) -> jax.Array:
    """Mixes each group of `POINTS` consecutive elements, in float32. No magnitude grows."""
    return _times(x, _matrix() / POINTS)


def inverse(x: jax.Array) -> jax.Array:
    """Undoes `transform`."""
    return _times(x, _matrix().T)


def _times(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Multiplies each group by `matrix`, which is exact in 16 bits: `x` needs no wider copy."""
    groups, matrix = x.reshape(-1, POINTS), matrix.astype(x.dtype)
    mixed = jnp.matmul(groups, matrix, precision="highest", preferred_element_type=jnp.float32)
    return mixed.reshape(x.shape)
