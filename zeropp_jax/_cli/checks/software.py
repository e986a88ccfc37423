"""What is installed on this host. None of it needs a working JAX."""

import importlib.metadata
import platform
import re
import shutil
import subprocess
import zlib
from pathlib import Path

_PACKAGES = re.compile(r"jax|jaxlib|jax-cuda\d+-\w+|libtpu|nvidia-nccl-\w+|optax|flax")


def versions() -> dict[str, str]:
    """Hosts that differ in one of these may compile different programs, and then hang."""
    named = ((str(x.name).replace("_", "-"), x) for x in importlib.metadata.distributions())
    # Of two copies, the first on the path is imported.
    found = {name: x.version for name, x in reversed(list(named)) if _PACKAGES.fullmatch(name)}
    python = ".".join(platform.python_version_tuple()[:2])
    return {"python": python, "zeropp-jax": _checksum()} | dict(sorted(found.items()))


def drivers() -> list[str]:
    """The NVIDIA driver's version, once for each GPU that it has."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    return re.findall(r"^\d[\d.]+$", listing, re.M)


def _checksum() -> str:
    """Of the source, since two commits have the same version number."""
    root = Path(__file__).parents[2]
    files = sorted([*root.glob("zeropp_jax/**/*.py"), *root.glob("pallas_kernels/**/*.py")])
    return f"source {zlib.crc32(b''.join(x.read_bytes() for x in files)):08x}"
