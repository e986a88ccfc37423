"""Compares the kernels with XLA on one device, and times both."""

import time
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels._internal import PEERS, BuildError, mismatches, trials, unsupported

_WIDTH = 512  # Of a shard.
_CPU_ELEMENTS = 2**20
_MOST_ELEMENTS = 2**28
_BYTES_AN_ELEMENT = 64  # Room for XLA's temporaries.
_SECONDS = 0.05


def check(device: Any) -> dict[str, Any]:
    """Tests the Pallas kernels on `device`.

    Returns:
      The `implementation` that a job gets here, the `reason` if the device has no kernels, their
      `fault` if they are broken, and each operation's `bytes_per_second`.
    """
    reason, fault = unsupported(device), None
    if not reason:
        try:
            if wrong := mismatches(device):
                fault = f"the kernels' results differ from XLA's for {', '.join(wrong)}"
        except BuildError as error:
            fault = f"the kernels cannot be built ({error})"
    has_kernels = not (reason or fault)
    return dict(
        implementation="mosaic_gpu" if has_kernels else "xla",
        reason=reason,
        fault=fault,
        bytes_per_second=_rates(device, has_kernels),
    )


def _rates(device: Any, has_kernels: bool) -> dict[str, dict[str, float]]:
    """Returns each operation's bytes a second, by back end."""
    room = (device.memory_stats() or {}).get("bytes_limit", 0)
    elements = min(_MOST_ELEMENTS, room // _BYTES_AN_ELEMENT) or _CPU_ELEMENTS
    row = PEERS * _WIDTH
    rates = {}
    with jax.default_device(device):
        x = jax.random.normal(jax.random.key(0), (elements // row * row,))
        for trial in trials(elements // row, _WIDTH):
            operands = jax.jit(trial.prepare)(x)
            own = {"mosaic_gpu": trial.on_kernel} if has_kernels else {}
            rates[trial.name] = {
                name: trial.moved_bytes(*operands) / _seconds(jax.jit(f), operands)
                for name, f in (own | {"xla": trial.on_xla}).items()
            }
    return rates


def _seconds(f: Callable[..., Any], operands: tuple[Any, ...]) -> float:
    """Times one call among many that are queued, so that the device never waits for the host."""
    jax.block_until_ready(f(*operands))
    start, calls = time.perf_counter(), 0
    while time.perf_counter() < start + _SECONDS:
        for _ in range(calls + 1):
            result = f(*operands)
        jax.block_until_ready(result)
        calls += calls + 1
    return (time.perf_counter() - start) / calls
