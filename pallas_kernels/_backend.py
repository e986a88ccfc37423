"""Chooses the back end that runs an operation."""

import functools
from types import ModuleType
from typing import Any, get_args

import jax

from pallas_kernels import _composed, _lowering, _xla
from pallas_kernels._cards import Implementation, unsupported
from pallas_kernels._compat import HAS_MOSAIC_GPU


def check_implementation(implementation: object) -> None:
    """Raises a `ValueError` unless this is the name of a back end, or `None`."""
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation={implementation!r} is not available: use 'mosaic_gpu', 'xla', "
            "'mosaic_tpu', or None to choose by platform."
        )


@functools.partial(
    jax.jit, static_argnames=("operation", "implementation", "rows", "encoding", "bits", "dtype")
)
def run(operation: str, implementation: str | None, *operands: Any, **options: Any) -> Any:
    """Runs the function of `_composed` that is named `operation`, or the GPU's kernel for it."""

    def composed(kernels: ModuleType, *operands: Any) -> Any:
        return getattr(_composed, operation)(kernels, *operands, **options)

    def on_gpu(*operands: Any) -> Any:
        from pallas_kernels._mosaic_gpu import kernels  # Slow to import.

        return getattr(kernels, operation)(*operands, **options)

    check_implementation(implementation)
    on_xla, first = functools.partial(composed, _xla), jax.tree.leaves(operands)[0]
    if implementation == "xla" or first.size == 0:
        return on_xla(*operands)
    if implementation == "mosaic_tpu":
        from pallas_kernels import _mosaic_tpu  # Slow to import.

        if not _mosaic_tpu.is_interpreted():
            operands = _lowering.needs_tpu(operands)
        return composed(_mosaic_tpu, *operands)
    if implementation == "mosaic_gpu":
        if not HAS_MOSAIC_GPU:
            _lowering.refuse(implementation, str(unsupported(None)))
        from pallas_kernels._mosaic_gpu import threads  # Slow to import.

        return on_gpu(*(operands if threads.is_interpreted() else _lowering.needs_gpu(operands)))
    if HAS_MOSAIC_GPU and _may_be_on_gpu(first):
        return _lowering.kernel_or_xla(on_gpu, on_xla, *operands)
    return on_xla(*operands)


def _may_be_on_gpu(x: jax.Array) -> bool:
    """Without a mesh, nothing is known while tracing."""
    device = (
        jax.sharding.get_abstract_mesh().abstract_device
        or jax.typeof(x).sharding.mesh.abstract_device
    )
    return device is None or device.platform == "gpu"
