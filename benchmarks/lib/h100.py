"""H100s to compile for, on a machine that has none. It needs the `cuda-compiler` extra."""

import importlib.util
import os
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

# The SXM card's specifications, as XLA's GpuTargetConfigProto.
_CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"

  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98

  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536

  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def missing() -> str | None:
    """Returns why this installation cannot compile Mosaic kernels for an H100, if it cannot."""
    if jax.__version_info__ < (0, 11):
        return f"compiling Mosaic kernels needs JAX 0.11 or later, not {jax.__version__}"
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        return "compiling for GPUs needs the cuda-compiler extra"
    return None


def compile_only() -> None:
    """Runs JAX on the CPU, with the CUDA plugin as a compiler. Call it before JAX is first used."""
    # The plugin does not register unless it finds CUDA's libraries, which compiling does not need.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")


def devices(nodes: int, local_size: int, capability: tuple[int, int] = (9, 0)) -> list[Any]:
    """Returns GPUs to compile for. Use those of another compute capability under `targeting`."""
    major, minor = capability
    card = _CARD.replace("major: 9 feature", f"major: {major} minor: {minor} feature")
    if capability != (9, 0):
        card = card.replace("H100 80GB HBM3", f"sm_{major}{minor}")
    if major < 9:
        card = card.replace("feature_extension: ACCELERATED_FEATURES", "")
    topology = f"{nodes}x1x{local_size}"
    return topologies.get_topology_desc(
        platform="cuda", topology=topology, target_config=card
    ).devices


def targeting(capability: tuple[int, int]) -> AbstractContextManager[object]:
    """Makes Mosaic compile for this compute capability. Without a card it assumes an H100."""
    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=capability)


class Pinned(jax.NamedSharding):
    """A sharding in pinned host memory. Cards that are only compiled for drop a `memory_kind`."""

    @property
    def memory_kind(self) -> str:
        return "pinned_host"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pinned) and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self.mesh, self.spec, "pinned_host"))
