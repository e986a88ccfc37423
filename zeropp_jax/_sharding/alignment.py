"""Pads what a collective sends to the 16 bytes that NCCL copies at a time."""

from collections.abc import Callable

import jax

from pallas_kernels._internal import ALIGNMENT, pad_to


def send_aligned(
    collective: Callable[[jax.Array], jax.Array], wire: jax.Array, parts: int = 1
) -> jax.Array:
    """Runs `collective(wire)`, so that each of the `parts` of `wire` is a multiple of 16 bytes.

    Quantized rows have such a size already. Others are padded on their last axis if they need it,
    and the padding is cut from the result.
    """
    if wire.size * wire.dtype.itemsize // parts % ALIGNMENT == 0:
        return collective(wire)
    length, unit = wire.shape[-1], ALIGNMENT // wire.dtype.itemsize
    return collective(pad_to(wire, length + -length % unit))[..., :length]
