"""What `initialize` makes of each launcher's variables. JAX's own function is recorded, not run."""

import importlib.util
import json
import os
import socket

import jax
import numpy as np
import pytest

import zeropp_jax as zpp
from commands import free_port
from zeropp_jax import initialize  # Now, while JAX's own function is still there to inspect.

pytestmark = pytest.mark.quick

RANKS = "MASTER_ADDR=head MASTER_PORT=7 WORLD_SIZE=4 RANK=3"
SLURM = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES="
MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"
EIGHT = "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7"
TPU = "TPU_ML_PLATFORM=JAX"
FOURTH = dict(num_processes=4, process_id=3)
EXPLICIT = FOURTH | dict(coordinator_address="head:7", cluster_detection_method="deactivate")
BY_SLURM = FOURTH | dict(cluster_detection_method="slurm")
ALL, SECOND = dict(local_device_ids=[]), dict(local_device_ids=[1])


@pytest.fixture
def joined(monkeypatch):
    def join(variables, **overrides):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(word.split("=", 1) for word in variables.split()))
            patch.setattr(jax.distributed, "initialize", lambda **settings: calls.append(settings))
            initialize(**overrides)
        return calls

    return join


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK=3",
        "MASTER_ADDR=head",
        "RANK=0 WORLD_SIZE=1 MASTER_ADDR=head",
        f"RANK=0 WORLD_SIZE=1 {SLURM}2",
        "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0",
        "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1",
        "OMPI_COMM_WORLD_SIZE=1",
        "KUBERNETES_SERVICE_HOST=x",
        "TPU_WORKER_HOSTNAMES=a,b",
        f"{TPU} TPU_WORKER_HOSTNAMES=localhost",
        f"{TPU} TPU_SKIP_MDS_QUERY=1",
    ],
)
def test_a_process_that_is_alone_opens_no_socket(joined, monkeypatch, variables):
    monkeypatch.setattr(socket, "socket", None)
    assert joined(variables) == joined(variables, initialization_timeout=5, process_id=None) == []


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        (RANKS, EXPLICIT),
        (f"{RANKS} {SLURM}2 {MPI}", EXPLICIT | SECOND),
        (f"{RANKS} {SLURM}2 LOCAL_WORLD_SIZE=1", EXPLICIT),
        (f"{RANKS} {SLURM}2 SLURM_STEP_NUM_TASKS=2 LOCAL_RANK=1", EXPLICIT | SECOND),
        (f"{RANKS} {SLURM}4 LOCAL_RANK=0 {EIGHT}", EXPLICIT | ALL),
        (f"{RANKS} {SLURM}2 {EIGHT}", EXPLICIT | SECOND),
        (f"RANK=3 WORLD_SIZE=4 {SLURM}2", BY_SLURM | SECOND),
        (f"{SLURM}2 SLURM_GPUS_PER_TASK=1 {EIGHT}", BY_SLURM | SECOND),
        (f"{SLURM}2 SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", BY_SLURM | SECOND),
        (f"{SLURM}2 SLURM_GPUS_PER_TASK=a100:2 {EIGHT}", BY_SLURM | {"local_device_ids": [2, 3]}),
        *(
            (f"{SLURM}2 {asked} CUDA_VISIBLE_DEVICES=2,3", BY_SLURM | ALL)
            for asked in (
                "SLURM_TRES_PER_TASK=gres/gpu:2",
                "SLURM_TRES_PER_TASK=cpu=8,gres/gpu=2",
                "SLURM_TRES_PER_TASK=gres:gpu:a100:2,cpu:8",
                "SLURM_GPU_BIND=verbose,per_task:2",
            )
        ),
        (f"{SLURM}2 SLURM_TRES_PER_TASK=cpu=8 {EIGHT}", BY_SLURM | SECOND),
        (f"{RANKS} LOCAL_RANK=1", EXPLICIT | SECOND),
        (f"{RANKS} LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=5", EXPLICIT | ALL),
        (f"{RANKS} LOCAL_RANK=1 JAX_LOCAL_DEVICE_IDS=2,3", EXPLICIT),
        (f"{RANKS} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", EXPLICIT),
        (f"{RANKS} LOCAL_RANK=0 AZUREML_NODE_COUNT=4", EXPLICIT),
        (
            f"{RANKS} TORCHELASTIC_USE_AGENT_STORE=True",
            EXPLICIT | {"coordinator_address": "head:8"},
        ),
        (f"{RANKS} MASTER_ADDR=fd00::1", EXPLICIT | {"coordinator_address": "[fd00::1]:7"}),
        (
            f"{RANKS} MASTER_ADDR=127.0.0.1",
            EXPLICIT
            | dict.fromkeys(["coordinator_address", "coordinator_bind_address"], "127.0.0.1:7"),
        ),
        (f"{SLURM}4", BY_SLURM | ALL),
        (f"{SLURM}2 CUDA_VISIBLE_DEVICES=0,1", BY_SLURM | SECOND),
        (f"{SLURM}2 SLURM_GPUS_PER_TASK=4", BY_SLURM | ALL),
        (f"{SLURM}4 MASTER_ADDR=head MASTER_PORT=7 WORLD_SIZE=32", EXPLICIT | ALL),
        (f"{MPI} OMPI_MCA_orte_hnp_uri=x", FOURTH | SECOND | {"cluster_detection_method": "ompi"}),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1 MASTER_ADDR=head MASTER_PORT=7", EXPLICIT | ALL),
        ("PMI_SIZE=4 PMI_RANK=3 MASTER_ADDR=head MASTER_PORT=7", EXPLICIT | ALL),
        (f"{SLURM}4 PMI_SIZE=4 PMI_RANK=3", BY_SLURM | ALL),
        (TPU, {"cluster_detection_method": "gcetpu"}),
        (f"{TPU} TPU_WORKER_HOSTNAMES=a,b", {"cluster_detection_method": "gketpu"}),
        (
            f"{TPU} TPU_WORKER_HOSTNAMES=a MEGASCALE_NUM_SLICES=2",
            {"cluster_detection_method": "gketpu"},
        ),
    ],
)
def test_launchers(joined, variables, want):
    assert joined(variables) == [want]


def test_overrides_win(joined):
    assert joined(f"{RANKS} RANK=2", process_id=3, **SECOND) == [EXPLICIT | SECOND]
    assert joined("", coordinator_address="head:7", **FOURTH) == [EXPLICIT]
    assert joined("", cluster_detection_method="k8s") == [{"cluster_detection_method": "k8s"}]


def test_numpys_integers_reach_jax_as_pythons(joined):
    given = FOURTH | dict(initialization_timeout=5)
    as_numpy = {name: np.int64(x) for name, x in given.items()}
    (settings,) = joined(RANKS, **as_numpy, local_device_ids=np.arange(2))
    assert json.loads(json.dumps(settings)) == EXPLICIT | given | dict(local_device_ids=[0, 1])
    assert zpp.make_mesh(np.int32(4)) == zpp.make_mesh(4)


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        ("RANK=1 WORLD_SIZE=2", {}, "set MASTER_ADDR"),
        ("MASTER_ADDR=head WORLD_SIZE=2", {}, "set RANK"),
        ("WORLD_SIZE=2 NODE_RANK=1", {}, "set MASTER_ADDR"),
        ("JAX_COORDINATOR_ADDRESS=head:7", {}, "set WORLD_SIZE"),
        (f"{RANKS} RANK=one", {}, "RANK is 'one'"),
        (f"{RANKS} RANK=4", {}, "process_id=4 .* 4 processes"),
        (f"{RANKS} MASTER_PORT=70000", {}, "'head:70000' is not valid"),
        (f"{RANKS} LOCAL_RANK=3 CUDA_VISIBLE_DEVICES=0,1", {}, "means GPU 3 .* sees 2"),
        (MPI, {}, "set MASTER_ADDR .* or install mpi4py"),
        (RANKS, {"process_id": "3"}, "process_id='3' is not valid: use a whole number"),
        (RANKS, {"local_device_ids": [0.5]}, "local_device_ids=0.5 is not valid"),
        (RANKS, {"coordinator_address": 7}, "coordinator_address=7 is not valid"),
        ("", {"timeout": 3}, "timeout=3 is no argument"),
    ],
)
def test_bad_settings(joined, monkeypatch, variables, overrides, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match=message):
        joined(variables, **overrides)


def test_another_jobs_port_is_refused(joined):
    port = free_port()
    variables = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port} WORLD_SIZE=2 RANK=0"
    assert len(joined(variables)) == 1
    with (
        socket.create_server(("127.0.0.1", port), reuse_port=True),
        pytest.raises(ValueError, match=f"port {port} is in use"),
    ):
        joined(variables)


def test_a_launched_script_cannot_train_alone_or_on_fewer_gpus(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert zpp.make_mesh().size == 8  # Other launchers also start independent processes.
    monkeypatch.setenv("ZEROPP_SLOTS", ",".join(map(str, range(16))))
    with pytest.raises(ValueError, match=r"call zeropp_jax\.initialize"):
        zpp.make_mesh(devices=jax.devices())
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(ValueError, match="16 slots, but JAX finds 8"):
        zpp.make_mesh()
