"""Real jobs of two JAX processes, against one process with the same mesh."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import worker
import zeropp_jax as zpp
from commands import environment, free_port, on_loopback, started, wait_for, zeropp
from helpers import mesh_of


def launch(folder, options, task):
    return zeropp(folder, "launch", *options, worker.__file__, task, prefix=on_loopback())


def results(folder, done):
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"result{rank}.json").read_text()) for rank in (0, 1)]


def assert_losses(got, want, tolerance=1e-6):
    assert list(map(int, got)) == list(want)
    np.testing.assert_allclose(list(got.values()), list(want.values()), rtol=tolerance)


@pytest.fixture(scope="module")
def unbroken():
    return worker.train(zpp.Zero.plus_plus(mesh_of("2x4")))


@pytest.mark.slow
def test_two_processes_keep_the_same_weight_copy(tmp_path):
    first, second = results(tmp_path, launch(tmp_path, ["--simulate", "2x4"], "differences"))
    assert first == second
    losses, _ = worker.differences(zpp.Zero.plus_plus(mesh_of("2x4")))
    assert first[0] == pytest.approx(losses, rel=1e-6)


def test_two_hosts_give_the_losses_of_one_process(tmp_path, cluster, unbroken):
    if on_loopback():
        pytest.skip("the host name is not on loopback, and sshd's processes would use it")
    done = launch(tmp_path, [*cluster, "--master_port", free_port()], "compare")
    keys = jax.random.key_data(jax.random.split(jax.random.key(3), 8)).tolist()
    exact = worker.train(zpp.Zero(mesh_of("1x1")))
    assert exact != pytest.approx(unbroken, rel=1e-5)  # So the tolerance below tells them apart.
    for result in results(tmp_path, done):
        assert_losses(result["ZeRO++"], unbroken)
        assert_losses(result["ZeRO-3"], exact)
        assert result["nodes"] == [[0] * 4, [1] * 4]
        assert (result["shard"], result["params"], result["global batch"]) == (8, True, True)
        assert result["keys"] == keys
        assert result["pretrained"] == sum(range(4 * 8))
        assert result["odd rows"] == list(range(6))
        assert "6 rows, which this process's 4 devices" in result["odd rows in one node"]
        assert "pass what has none beside the batch" in result["no rows"]
        assert "in 1 of its leaves, such as b" in result["other params"]
        assert "different models" in result["other keys"]
        assert "different models" in result["other seeds"]
        assert result["other examples"] is None
        assert result["traced"] == [192, 192, 8, 8]
        assert re.search("do not share .*disk.: process 1 cannot see", result["other folders"])
        assert "process 1 named another folder" in result["other buckets"]
        assert "no folder that process 1 can write to" in result["no folder"]
    assert [*(tmp_path / "disk0").iterdir(), *(tmp_path / "disk1").iterdir()] == []


@pytest.mark.slow
def test_two_processes_evaluate_save_and_export_together(tmp_path):
    w = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    found = results(tmp_path, launch(tmp_path, ["--simulate", "2x4"], "ways out"))
    for rank, result in enumerate(found):
        assert result["sums"] == [w[:rows].sum(1).tolist() for rows in (8, 8, 5, 1)]
        assert result["position"] == 10 + rank
        assert "cannot be inverted for w" in result["failures"][0]
        assert "Cannot write /dev/null/model" in result["failures"][1]
        assert result["files"] == ["base0.safetensors"]
    np.testing.assert_array_equal(load_file(tmp_path / "exported/base0.safetensors")["w"], w.T)
    trainer = zpp.Zero(mesh_of()).trainer(worker.loss_fn, optax.sgd(0.1))
    with pytest.raises(ValueError, match="for each of 2 processes, and this job has 1"):
        trainer.restore(tmp_path / "positions", {"w": w}, data=worker.Counter(0))


@pytest.mark.slow
def test_an_exception_ends_the_peer_that_waits_in_a_collective(tmp_path):
    words = ["launch", "--simulate", "2x1", worker.__file__, "fail"]
    with started(tmp_path, *words, prefix=on_loopback()) as launcher:
        wait_for((tmp_path / "failing").exists, seconds=100)
        stderr = launcher.communicate(timeout=30)[1]
    assert launcher.returncode == 1
    assert stderr.endswith("node1 failed first: exit status 1 (RuntimeError: out of data)\n")


@pytest.mark.slow
def test_a_killed_worker_is_named_and_not_the_peer_that_it_takes_along(tmp_path):
    done = launch(tmp_path, ["--simulate", "2x1"], "vanish")
    assert done.returncode == 137
    assert done.stderr.endswith("node1 failed first: exit status 137 (killed by SIGKILL)\n")


@pytest.mark.slow
def test_an_exception_ends_the_job_where_no_launcher_sees_both_ranks(tmp_path):
    """Rank 0 runs under `--no_ssh`. Rank 1, which raises, runs as under any other launcher."""
    port = str(free_port())
    options = ["--no_ssh", "--num_nodes", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    words = ["launch", *options, "--node_rank", 0, "--timeout", 6, worker.__file__, "fail"]
    ranks = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", RANK="1")
    with started(tmp_path, *words, prefix=on_loopback()) as launcher:
        command = [*on_loopback(), sys.executable, worker.__file__, "fail"]
        env = environment(tmp_path, ZEROPP_HEARTBEAT_SECONDS="6", **ranks)
        bare = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, timeout=100)
        assert (bare.returncode, b"RuntimeError: out of data" in bare.stderr) == (1, True)
        assert "node0 failed first" in launcher.communicate(timeout=25)[1]
        assert launcher.returncode != 0


@pytest.mark.slow
def test_a_job_that_is_killed_while_saving_resumes_anywhere(tmp_path, unbroken):
    folder, copy = tmp_path / "checkpoints", tmp_path / "copy"
    done = launch(tmp_path, ["--simulate", "2x4"], "die")
    assert done.returncode == 137, done.stderr
    assert done.stderr.endswith("node0 failed first: exit status 137 (killed by SIGKILL)\n")
    assert sorted(os.listdir(folder)) == ["2", "4.orbax-checkpoint-tmp"]
    assert {path.name for path in folder.glob("2/params/ocdbt.*")} == {
        "ocdbt.process_0",
        "ocdbt.process_1",
    }
    shutil.copytree(folder, copy)

    for losses in results(tmp_path, launch(tmp_path, ["--simulate", "2x4"], "resume")):
        assert_losses(losses, {step: unbroken[step] for step in range(3, 7)})
    assert sorted(os.listdir(folder)) == ["2", "4"]

    # Plain Orbax and Optax, on one device.
    params = worker.init(jax.random.key(1))
    with ocp.StandardCheckpointer() as reader:
        opt_state = reader.restore(copy / "2/opt_state", worker.OPTIMIZER.init(params))
        params = reader.restore(copy / "2/params", params)
    plain = {}
    for step in range(3, 7):
        loss, grads = jax.jit(jax.value_and_grad(worker.loss_fn))(params, worker.batch(step))
        updates, opt_state = jax.jit(worker.OPTIMIZER.update)(grads, opt_state, params)
        params, plain[step] = optax.apply_updates(params, updates), float(loss)
    assert_losses(plain, {step: unbroken[step] for step in plain}, 2e-3)  # It does not quantize.

    for mesh, stage in [("3x2", 3), ("2x4", 1), ("1x1", 3)]:
        own = shutil.copytree(copy, tmp_path / mesh)
        assert_losses(worker.train(zpp.Zero(mesh_of(mesh), stage=stage), own), plain, 1e-5)


@pytest.mark.slow
def test_a_job_that_loses_a_worker_in_a_step_and_in_a_save_finishes(tmp_path, cluster, unbroken):
    if on_loopback():
        pytest.skip("the host name is not on loopback, and sshd's processes would use it")
    options = [*cluster, "--master_port", free_port(), "--max_restarts", 2]
    done = launch(tmp_path, options, "unlucky")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("beta failed first: exit status 137") == 2
    attempts, steps, losses = np.loadtxt(tmp_path / "losses1").T
    assert attempts.tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 2]
    assert steps.tolist() == [1, 2, 3, 3, 4, 3, 4, 5, 6]
    np.testing.assert_allclose(losses, [unbroken[step] for step in steps], rtol=1e-6)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "4", "6"]


def test_a_shared_folder_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert zpp.shared_folder(Path("a/b")) == str(tmp_path / "a/b")
    assert os.listdir("a/b") == []
    assert zpp.shared_folder("gs://bucket/run") == "gs://bucket/run"
    Path("file").touch()
    for path, message in [
        ("file", "no folder that process 0 can write"),
        ("", "names no folder"),
        (None, "path=None is not valid"),
    ]:
        with pytest.raises(ValueError, match=message):
            zpp.shared_folder(path)
