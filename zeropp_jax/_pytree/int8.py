"""The pytree node that holds a frozen weight as int8 codes and their scales."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_BLOCK = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Weight:
    """A frozen weight in int8, as `Zero.quantize_frozen` makes it. It depends on no mesh.

    Attributes:
      codes: int8, in the leaf's shape.
      scales: float32, in that shape but for one dimension, which is cut into equal blocks.
      dtype: The dtype of the original leaf.
    """

    codes: jax.Array
    scales: jax.Array
    dtype: Any = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """Multiplies the codes by their scales. The result has `dtype`, by default the leaf's."""
        shape, blocks = self.codes.shape, self.scales.shape
        dim = next((d for d in range(len(shape)) if shape[d] != blocks[d]), len(shape) - 1)
        codes = lax.reshape(self.codes, _in_blocks(shape, dim, blocks[dim]))
        values = codes.astype(jnp.float32) * jnp.expand_dims(self.scales, dim + 1)
        return values.astype(dtype or self.dtype).reshape(shape)

    @classmethod
    def _of(cls, x: jax.Array) -> Self:
        """Quantizes in blocks of about 128, along the last dimension unless that is short."""
        long = x.shape[-1] >= _BLOCK // 2
        dim = x.ndim - 1 if long else max(range(x.ndim), key=lambda d: (x.shape[d], d))
        count = next(
            n for n in range(max(x.shape[dim] // _BLOCK, 1), 0, -1) if x.shape[dim] % n == 0
        )
        blocks = x.astype(jnp.float32).reshape(_in_blocks(x.shape, dim, count))
        scales = jnp.max(jnp.abs(blocks), dim + 1) / 127
        # A maximum over devices may drop a NaN.
        scales = jnp.where(jnp.isfinite(blocks).all(dim + 1), scales, jnp.nan)
        codes = jnp.round(blocks / jnp.expand_dims(jnp.where(scales > 0, scales, 1), dim + 1))
        return cls(codes.astype(jnp.int8).reshape(x.shape), scales, x.dtype)


def is_int8(x: Any) -> bool:
    return isinstance(x, Int8Weight)


def _in_blocks(shape: tuple[int, ...], dim: int, count: int) -> tuple[int, ...]:
    return (*shape[:dim], count, shape[dim] // count, *shape[dim + 1 :])
