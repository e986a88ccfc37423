"""Runs each operation on the back end that the caller names, or on the platform's best one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from pallas_kernels import _lowering
from pallas_kernels._cards import unsupported
from pallas_kernels._compat import HAS_MOSAIC_GPU
from pallas_kernels._composed import XLA, Composed
from pallas_kernels._format import Implementation
from pallas_kernels._interface import Backend

Operation = TypeVar("Operation", bound=Callable[..., Any])
# A back end, and an identity on its operands that raises if they are compiled for the wrong device.
Loaded = tuple[Backend, Callable[[Any], Any] | None]


def _load_mosaic_gpu() -> Loaded:
    if not HAS_MOSAIC_GPU:
        _lowering.refuse("mosaic_gpu", str(unsupported(None)))
    from pallas_kernels._mosaic_gpu import kernels, threads

    return kernels, None if threads.is_interpreted() else _lowering.needs_gpu


def _load_mosaic_tpu() -> Loaded:
    from pallas_kernels import _mosaic_tpu

    return Composed(_mosaic_tpu), None if _mosaic_tpu.is_interpreted() else _lowering.needs_tpu


# Pallas is slow to import, so each back end is loaded when it is first used.
_BACKENDS: dict[Implementation, Callable[[], Loaded]] = {
    "mosaic_gpu": _load_mosaic_gpu,
    "xla": lambda: (XLA, None),
    "mosaic_tpu": _load_mosaic_tpu,
}


def check_implementation(implementation: object) -> None:
    """Raises a `ValueError` unless this is the name of a back end, or `None`."""
    if implementation not in (None, *_BACKENDS):
        raise ValueError(
            f"implementation={implementation!r} is not available: use "
            f"{', '.join(map(repr, _BACKENDS))}, or None to choose by platform."
        )


def dispatched(operation: Callable[[Backend], Operation]) -> Operation:
    """Returns an operation of `Backend`, jitted, which runs where its `encoding` says."""

    def run(*operands: Any, **options: Any) -> Any:
        def on_gpu(*operands: Any) -> Any:
            return operation(_load_mosaic_gpu()[0])(*operands, **options)

        name, first = options["encoding"].implementation, jax.tree.leaves(operands)[0]
        check_implementation(name)
        backend, guard = _BACKENDS[name if name and first.size else "xla"]()
        chosen = functools.partial(operation(backend), **options)
        if name is None and first.size and HAS_MOSAIC_GPU and _may_be_on_gpu(first):
            return _lowering.kernel_or_xla(on_gpu, chosen, *operands)
        return chosen(*(guard(operands) if guard else operands))

    return cast(Operation, jax.jit(run, static_argnames=("rows", "encoding", "bits", "dtype")))


def _may_be_on_gpu(x: jax.Array) -> bool:
    """Returns false if a mesh names another platform. Without one, tracing knows no device."""
    device = (
        jax.sharding.get_abstract_mesh().abstract_device
        or jax.typeof(x).sharding.mesh.abstract_device
    )
    return device is None or device.platform == "gpu"
