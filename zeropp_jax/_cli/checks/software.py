"""Finds what is installed on this host, without needing a working JAX."""

import importlib.metadata
import platform
import re
import zlib
from pathlib import Path

_PACKAGES = re.compile(r"jax|jaxlib|jax-cuda\d+-\w+|libtpu|nvidia-nccl-\w+|optax|flax")


def versions() -> dict[str, str]:
    """Returns the versions that all hosts must share, or they may compile different programs."""
    named = ((str(x.name).replace("_", "-"), x) for x in importlib.metadata.distributions())
    # Of two copies, the first on the path is imported.
    found = {name: x.version for name, x in reversed(list(named)) if _PACKAGES.fullmatch(name)}
    python = ".".join(platform.python_version_tuple()[:2])
    return {"python": python, "zeropp-jax": _checksum()} | dict(sorted(found.items()))


def _checksum() -> str:
    """Returns a checksum of this package's source, since many commits share a version number."""
    root = Path(__file__).parents[3]
    files = sorted([*root.glob("zeropp_jax/**/*.py"), *root.glob("pallas_kernels/**/*.py")])
    return f"source {zlib.crc32(b''.join(x.read_bytes() for x in files)):08x}"
