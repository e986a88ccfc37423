"""All that differs between the supported versions of JAX."""

from typing import Any

import jax

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11)
# Whether the CPU back end decodes a whole stack inside the sum of its terms, without storing it.
FUSES_DECODED_STACK = jax.__version_info__ >= (0, 11)


def reference_type(*, write: bool) -> Any:
    """Declares a reference for inline Mosaic GPU code. From JAX 0.12, inputs are read-only."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.RefType(write=write) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
