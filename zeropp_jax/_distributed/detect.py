"""Finds out from environment variables which launcher started this process, and as what rank."""

import os
import re
from collections.abc import Callable
from typing import Any

from zeropp_jax._distributed.env import DEFAULT_PORT, HEARTBEAT, listed_gpus

# Arguments for `jax.distributed.initialize`.
Settings = dict[str, Any]
# As in `cpu=4,gres/gpu:a100=2`. Slurm's versions differ in the separators.
_GPUS_IN_TRES = re.compile(r"gres[/:]gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)")


def detect() -> Settings | None:
    """Returns arguments for `jax.distributed.initialize`, or `None` for a process that is alone.

    If launchers are nested, as torchrun is inside Slurm, the innermost one counts.
    """
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size, read = number("WORLD_SIZE"), _ranks
    elif scheduled := _scheduled():
        size, read = scheduled
    elif method := _tpu_method():
        return {"cluster_detection_method": method}
    elif number("WORLD_SIZE", 1) > 1:  # Half a launch is an error, not a reason to train alone.
        size, read = number("WORLD_SIZE"), _ranks
    elif address := env.get("JAX_COORDINATOR_ADDRESS"):
        return {"coordinator_address": address}
    else:
        return None
    return None if size == 1 else {"num_processes": size} | _master() | read()


def number(variable: str, default: int | None = None) -> int:
    """Reads a whole number from an environment variable. Without a default it must be set."""
    text = os.environ.get(variable)
    if text is None and default is not None:
        return default
    if text is None or not text.strip().isdecimal():
        raise ValueError(
            f"The environment variable {variable} is {'not set' if text is None else repr(text)}, "
            "but joining the job needs a whole number there: correct it in the launcher."
        )
    return int(text)


def _scheduled() -> tuple[int, Callable[[], Settings]] | None:
    """Returns how many processes MPI or Slurm started, and the function that reads its settings."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        return number("OMPI_COMM_WORLD_SIZE"), _open_mpi
    if "PMI_SIZE" in env and env["PMI_SIZE"] != env.get("SLURM_STEP_NUM_TASKS"):
        return number("PMI_SIZE"), _hydra
    if "SLURM_STEP_NUM_TASKS" in env:  # A batch script outside `srun` has no step.
        return number("SLURM_STEP_NUM_TASKS"), _slurm
    return None


def _ranks() -> Settings:
    """Reads `RANK` and its kin, as `zeropp launch`, Azure ML, torchrun and wrappers set them."""
    env, size = os.environ, number("WORLD_SIZE")
    settings: Settings = {"process_id": number("RANK")} if "RANK" in env else {}
    if HEARTBEAT in env:
        settings["heartbeat_timeout_seconds"] = number(HEARTBEAT)
    if number("LOCAL_WORLD_SIZE", 0) == 1 or size == number("AZUREML_NODE_COUNT", 0):
        return settings
    if (scheduled := _scheduled()) and scheduled[0] == size:  # It knows who shares this host.
        return scheduled[1]() | settings
    return settings | (_gpus("LOCAL_RANK") if "LOCAL_RANK" in env else {})


def _open_mpi() -> Settings:
    # Open MPI 5 lacks the variable that JAX reads the address from.
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in os.environ else "mpi4py"
    has_host = number("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == 1
    gpus = _gpus(None if has_host else "OMPI_COMM_WORLD_LOCAL_RANK")
    return {"cluster_detection_method": method, "process_id": number("OMPI_COMM_WORLD_RANK")} | gpus


def _hydra() -> Settings:
    """Reads the variables of the `mpiexec` of MPICH and Intel MPI."""
    gpus = _gpus("MPI_LOCALRANKID" if number("MPI_LOCALNRANKS", 1) > 1 else None)
    return {"cluster_detection_method": "mpi4py", "process_id": number("PMI_RANK")} | gpus


def _slurm() -> Settings:
    has_host = number("SLURM_STEP_NUM_TASKS") == number("SLURM_STEP_NUM_NODES")
    gpus = _gpus(None) if has_host else _gpus_of_task()
    return {"cluster_detection_method": "slurm", "process_id": number("SLURM_PROCID")} | gpus


def _gpus_of_task() -> Settings:
    """Chooses the GPUs of a Slurm task that shares its host with others.

    Slurm shows a task only the GPUs that were requested for it, unless binding is off.
    """
    env = os.environ
    binding = f"{env.get('SLURM_GPU_BIND', '')},{env.get('SLURM_TRES_BIND', '')}"
    asked = (
        re.search(r"(\d+)$", env.get("SLURM_GPUS_PER_TASK", ""))
        or _GPUS_IN_TRES.search(env.get("SLURM_TRES_PER_TASK", ""))
        or re.search(r"per_task:(\d+)", binding)
    )
    if not asked:
        return _gpus("SLURM_LOCALID")
    is_shared = "CUDA_VISIBLE_DEVICES" in env or "none" in binding
    return _gpus("SLURM_LOCALID" if is_shared else None, int(asked[1]))


def _tpu_method() -> str | None:
    """Returns JAX's detection method on Cloud TPU, or `None` elsewhere and for a lone host."""
    env = os.environ
    if "TPU_ML_PLATFORM" not in env:  # Importing JAX sets this on a host that has TPUs.
        return None
    hosts = env.get("TPU_PROCESS_ADDRESSES", env.get("TPU_WORKER_HOSTNAMES", ""))
    if "," in hosts or "TPU_PROCESS_ADDRESSES_PATH" in env:
        return "gketpu"
    if hosts:
        return "gketpu" if number("MEGASCALE_NUM_SLICES", 1) > 1 else None
    return None if "TPU_SKIP_MDS_QUERY" in env else "gcetpu"


def _master() -> Settings:
    """Reads the coordinator's address from `MASTER_ADDR` and `MASTER_PORT`."""
    if not (host := os.environ.get("MASTER_ADDR", "").strip("[]")):
        return {}
    # torchrun keeps MASTER_PORT for a server of its own.
    offset = 1 if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0
    port = number("MASTER_PORT", DEFAULT_PORT) + offset
    return {"coordinator_address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}


def _gpus(local_rank: str | None, count: int = 1) -> Settings:
    """Chooses this process's GPUs.

    Args:
      local_rank: The variable that numbers the processes which share this host's visible GPUs, or
        `None` if this process takes all that it sees.
      count: The GPUs of each such process.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return {}
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = None if text is None else len(listed_gpus(text))
    if local_rank is None or (visible is not None and visible <= count):
        # Left to itself, JAX would take one GPU even for a process that has the whole host.
        return {"local_device_ids": []}
    own = range(number(local_rank) * count, (number(local_rank) + 1) * count)
    if visible is not None and own.stop > visible:
        raise ValueError(
            f"{local_rank}={number(local_rank)} means GPU {own[-1]} of this host, but the process "
            f"sees {visible} (CUDA_VISIBLE_DEVICES={text}): start one process for each host or for "
            "each GPU, or choose with JAX_LOCAL_DEVICE_IDS."
        )
    return {"local_device_ids": list(own)}
