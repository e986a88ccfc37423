"""Decides whether a device gets the Mosaic GPU kernels, and tests them on it first."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from pallas_kernels import _self_test
from pallas_kernels._compat import HAS_MOSAIC_GPU
from pallas_kernels._format import Implementation

LEAST_CAPABILITY = 8, 0  # Ampere.


def default_implementation(device: Any) -> Implementation:
    """Returns the back end that `implementation=None` stands for on `device`.

    The first call for a kind of GPU builds the kernels, and compares them with XLA on it. If they
    cannot be built, it warns and gives `"xla"`.

    Raises:
      RuntimeError: If a kernel's results differ from XLA's.
    """
    return "xla" if obstacle(device) else "mosaic_gpu"


def obstacle(device: Any) -> str | None:
    """Returns why the GPU kernels cannot run on a device, or `None` once they pass their test."""
    if reason := unsupported(device):
        return reason
    if not isinstance(device, jax.Device):  # A description, with nothing to run on.
        return None
    # Any card of a kind stands for all, and this process can run only on its own.
    own = device.client.process_index()
    alike = [x for x in device.client.devices() if x.device_kind == device.device_kind]
    return _first_use(min(alike, key=lambda x: x.process_index != own))


def unsupported(device: Any) -> str | None:
    """Returns why the GPU kernels are not meant for a device or this JAX, or `None`."""
    if not HAS_MOSAIC_GPU:
        return f"it needs JAX 0.11 or later, and this is {jax.__version__}"
    text = getattr(device, "compute_capability", "")  # An AMD card has a name here, as in gfx942.
    major, _, minor = text.partition(".")
    if major.isdecimal() and (int(major), int(minor or 0)) >= LEAST_CAPABILITY:
        return None
    found = f"{device.device_kind!r} ({text})" if text else repr(device.device_kind)
    return f"it needs an NVIDIA GPU of compute capability 8.0 or more, and this is {found}"


@functools.cache
def _first_use(device: Any) -> str | None:
    """Tests the kernels on a device. Returns why they cannot be built, and raises if wrong."""
    try:
        # The caller may be tracing, under a mesh or in 64-bit mode. A new thread is not.
        with ThreadPoolExecutor(1) as thread:
            wrong = thread.submit(_self_test.mismatches, device).result()
    except _self_test.BuildError as error:
        reason = (
            f"it cannot be built for {device.device_kind!r} with JAX {jax.__version__} ({error})"
        )
        warnings.warn(
            f"The codecs run on XLA, which is slower, and not on 'mosaic_gpu': {reason}. Use a "
            'JAX that this release supports, or accept that with implementation="xla".',
            RuntimeWarning,
            stacklevel=1,
        )
        return reason
    if wrong:
        raise RuntimeError(
            f"On {device.device_kind!r} with JAX {jax.__version__}, the Mosaic GPU kernels give "
            f"other results than XLA for {' and '.join(wrong)}, so they are not safe to train "
            'with. Pass implementation="xla", and please report this with the output of '
            "`zeropp check`."
        )
    return None
