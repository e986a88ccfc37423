"""Reads, from environment variables alone, which launcher started this process and as what."""

import os
from typing import Any

from zeropp_jax import _contract

# Arguments for `jax.distributed.initialize`.
Settings = dict[str, Any]


def detect() -> Settings | None:
    """The innermost launcher's settings, or `None` for a process that is alone."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size, read = number("WORLD_SIZE"), _ranks
    elif "OMPI_COMM_WORLD_SIZE" in env:
        size, read = number("OMPI_COMM_WORLD_SIZE"), _open_mpi
    elif "PMI_SIZE" in env and env["PMI_SIZE"] != env.get("SLURM_STEP_NUM_TASKS"):
        size, read = number("PMI_SIZE"), _hydra
    elif "SLURM_STEP_NUM_TASKS" in env:  # A batch script outside `srun` has no step.
        size, read = number("SLURM_STEP_NUM_TASKS"), _slurm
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
    text = os.environ.get(variable)
    if text is None and default is not None:
        return default
    if text is None or not text.strip().isdecimal():
        raise ValueError(
            f"The environment variable {variable} is {'not set' if text is None else repr(text)}, "
            "but joining the job needs a whole number there: correct it in the launcher."
        )
    return int(text)


def _ranks() -> Settings:
    """`zeropp launch`, Azure ML and torchrun."""
    env = os.environ
    settings: Settings = {"process_id": number("RANK")} if "RANK" in env else {}
    if _contract.HEARTBEAT in env:
        settings["heartbeat_timeout_seconds"] = number(_contract.HEARTBEAT)
    has_host = number("LOCAL_WORLD_SIZE", 0) == 1
    has_host = has_host or number("WORLD_SIZE") == number("AZUREML_NODE_COUNT", 0)
    return settings | ({} if has_host or "LOCAL_RANK" not in env else _gpus("LOCAL_RANK"))


def _open_mpi() -> Settings:
    # Open MPI 5 lacks the variable that JAX reads the address from.
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in os.environ else "mpi4py"
    has_host = number("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == 1
    gpus = _gpus(None if has_host else "OMPI_COMM_WORLD_LOCAL_RANK")
    return {"cluster_detection_method": method, "process_id": number("OMPI_COMM_WORLD_RANK")} | gpus


def _hydra() -> Settings:
    """The `mpiexec` of MPICH and Intel MPI."""
    gpus = _gpus("MPI_LOCALRANKID" if number("MPI_LOCALNRANKS", 1) > 1 else None)
    return {"cluster_detection_method": "mpi4py", "process_id": number("PMI_RANK")} | gpus


def _slurm() -> Settings:
    has_host = number("SLURM_STEP_NUM_TASKS") == number("SLURM_STEP_NUM_NODES")
    gpus = _gpus(None if has_host or "SLURM_GPUS_PER_TASK" in os.environ else "SLURM_LOCALID")
    return {"cluster_detection_method": "slurm", "process_id": number("SLURM_PROCID")} | gpus


def _tpu_method() -> str | None:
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
    if not (host := os.environ.get("MASTER_ADDR", "").strip("[]")):
        return {}
    # torchrun keeps MASTER_PORT for a server of its own.
    taken = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    port = number("MASTER_PORT", _contract.DEFAULT_PORT) + taken
    return {"coordinator_address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}


def _gpus(local_rank: str | None) -> Settings:
    """The GPU that a variable numbers, for a process that shares them. Else all that it sees."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return {}
    sees_one = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
    # Left to itself, JAX would take one GPU even for a process that has the whole host.
    return {"local_device_ids": [] if local_rank is None or sees_one else [number(local_rank)]}
