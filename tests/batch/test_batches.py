"""`shard_batch`: any number of rows, and processes whose batches differ."""

import concurrent.futures
import json
import re
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import feeder
import zeropp_jax as zpp
from commands import environment, free_port, on_loopback, started, zeropp
from helpers import mesh_of
from zeropp_jax._batch import peers
from zeropp_jax._batch.comparison import Batch, Comparison
from zeropp_jax._batch.shard import _described
from zeropp_jax._sharding import multihost

ZERO = zpp.Zero(mesh_of("2x4"))


def launch(folder, *args, mesh="2x2"):
    words = ["launch", "--simulate", mesh, feeder.__file__, *args]
    return zeropp(folder, *words, prefix=on_loopback())


def assert_right_losses(output, steps):
    want = []
    for step in range(1, steps + 1):
        x = np.concatenate([feeder.batch(step, rank)["x"] for rank in (0, 1)])
        want.append(np.sum(np.tanh(np.tanh(x @ feeder.WEIGHTS) @ feeder.WEIGHTS) ** 2) / step)
    losses = re.findall(r"loss (\S+)", output)
    np.testing.assert_allclose(list(map(float, losses[:steps])), want, rtol=1e-5)


def first_process(done):
    return "\n".join(line for line in done.stdout.splitlines() if line.startswith("[node0]"))


@pytest.mark.parametrize(("rows", "each"), [(1, 1), (13, 13), (16, 2)])
def test_rows_that_the_devices_cannot_share_are_copied(rows, each):
    x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    sharded = ZERO.shard_batch({"x": x})["x"]
    np.testing.assert_array_equal(sharded, x)
    assert [shard.data.shape for shard in sharded.addressable_shards] == [(each, 3)] * 8


def test_an_empty_or_traced_batch_is_refused():
    with pytest.raises(ValueError, match="batch leaf x has no rows"):
        ZERO.shard_batch({"x": np.ones((0, 3))})
    with pytest.raises(ValueError, match="call it outside jit"):
        jax.jit(ZERO.shard_batch)(np.ones(8))


def test_a_scalar_that_differs_at_the_last_step_ends_the_job_before_it_saves(tmp_path):
    done = launch(tmp_path, "scalar")
    assert (done.returncode, (tmp_path / "saved").exists()) == (1, False)
    assert_right_losses(first_process(done), feeder.STEPS - 1)
    last = done.stderr.splitlines()[-1]
    assert "count is float32(6.0) in process 0 and float32(7.0) in process 1" in last


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "mesh", "message"),
    [
        (
            ["length"],
            "3x1",
            r"call 6 .* x is float32\[2, 3, 16\] in process 0 and .*4, 16. in process 2",
        ),
        (["length", "thread"], "2x2", r"a thread's call 6 .* in process 0 and .* in process 1"),
        (
            ["early end", "thread"],
            "2x2",
            "Process 1 has ended after 5 batches, but process 0 has had 6",
        ),
        (
            ["shared rows"],
            "2x2",
            "Processes 0 and 1 hold the same part .* different rows in call 1",
        ),
    ],
)
def test_other_differences_end_the_job(tmp_path, args, mesh, message):
    done = launch(tmp_path, *args, mesh=mesh)
    assert (done.returncode != 0, (tmp_path / "saved").exists()) == (True, False)
    assert re.search(message, done.stderr), done.stderr


@pytest.mark.slow
def test_a_batch_that_is_prefetched_and_never_used_is_no_fault(tmp_path):
    done = launch(tmp_path, "prefetched", "thread")
    assert (done.returncode, "zeropp_jax:" in done.stderr) == (0, False), done.stderr
    assert_right_losses(first_process(done), feeder.STEPS)


@pytest.mark.slow
def test_a_process_that_stalls_is_named_and_left_running(tmp_path):
    words = ["launch", "--simulate", "2x1", feeder.__file__, "stall"]
    with started(tmp_path, *words, prefix=on_loopback()) as launcher:
        line = next(line for line in launcher.stderr if "zeropp" in line)
        assert "[node0] zeropp_jax: Process 1 has stalled after 5 batches" in line
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(30) == 130


@pytest.mark.slow
def test_a_second_run_with_the_compilation_cache(tmp_path):
    """Without a launcher, and with the cache switched on after `initialize`."""

    def run(rank, port):
        ranks = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=rank)
        env = environment(tmp_path, JAX_NUM_CPU_DEVICES="2", **ranks)
        command = [*on_loopback(), sys.executable, feeder.__file__, "cached"]
        options = dict(env=env, cwd=tmp_path, timeout=100, text=True)
        return subprocess.check_output(command, **options)

    for _ in range(2):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for output in pool.map(run, "01", [free_port()] * 2):
                assert_right_losses(output, feeder.STEPS)
    assert list(tmp_path.glob("cache/*")) == []


def difference(first, second):
    """The message for two processes' batches. Each is described as in a job."""
    comparison = Comparison([0, 5])
    described = (_described(ZERO._plan.mesh_info, x, 0) for x in (first, second))
    one, two = (Batch.next((0, 5), *x)._replace(number=1) for x in described)
    return comparison.add(5, two, 0) or comparison.add(0, one, 0)


@pytest.mark.parametrize(
    ("first", "second", "want"),
    [
        ({"n": 3}, {"n": 4}, "n is 3 in process 0 and 4 in process 5"),
        ([0.5], [np.float32(0.5)], "0 is 0.5 in process 0 and float32(0.5) in process 5"),
        (np.ones(8, int), np.ones(8), "the batch is int32[8] in process 0 and float32[8] in"),
        ({}, {"mask": np.ones(8, bool)}, "mask is missing in process 0 and bool[8] in process 5"),
        (jax.random.key(1), jax.random.key(2), "([0 1]) in process 0 and key<fry>([0 2]) in"),
        ({"n": np.nan, "file": "a"}, {"n": np.nan, "file": "b"}, None),
        (np.float64(0.1), np.float32(0.1), None),
    ],
)
def test_what_must_agree(monkeypatch, first, second, want):
    monkeypatch.setattr(multihost, "is_own", lambda *_: True)
    message = difference(first, second)
    assert want in message if want else message is None


def call(number, value, thread="loader", rank=0, alone=True):
    return Batch(thread, rank, number, alone, json.dumps({"n": str(value)}), None)


def fed(first, second, now=0):
    comparison = Comparison([0, 1])
    for process, calls in enumerate([first, second]):
        assert [comparison.add(process, x, now) for x in calls] == [None] * len(calls)
    return comparison


@pytest.mark.quick
def test_threads_may_interleave_differently():
    training, evaluation = [call(1, 1), call(2, 2)], [call(1, 7, "main"), call(1, 8, rank=1)]
    assert fed(training + evaluation, evaluation + training).overdue(1000) is None


@pytest.mark.quick
def test_workers_may_take_different_batches_but_not_have_different_ones():
    def worked(*values):
        return [call(1 + i // 2, x, rank=i % 2, alone=False) for i, x in enumerate(values)]

    assert fed(worked(1, 2, 3, 4), worked(2, 1, 5, 3, 4)).overdue(1000) is None
    comparison = fed(worked(1, 2, 3, 4), worked(2, 1, 3, 5))
    assert comparison.overdue(1) is None
    assert "n is 4 in process 0 and 5 in process 1" in comparison.overdue(1000)
    last_differs = fed(worked(1, 2, 1, 1), worked(2, 1, 1, 3))
    assert "n is 1 in process 0 and 3 in process 1" in last_differs.overdue(1000)
    comparison = fed(worked(1, 1), worked(1, 2))
    for process in (0, 1):
        comparison.end(process)
    assert "n is 1 in process 0 and 2 in process 1" in comparison.overdue(1)


@pytest.mark.quick
def test_each_thread_counts_its_own_calls():
    Batch.next((0, 1), {}, None)
    with concurrent.futures.ThreadPoolExecutor(1, "test of calls") as pool:
        calls = list(pool.map(lambda x: Batch.next(x, {}, None), [(0, 1), (0, 2), (0, 1)]))
    assert [x[1:4] for x in calls] == [(0, 1, True), (0, 1, True), (0, 2, True)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("joined", "is_one_host", "want"),
    [
        ({"coordinator_address": "[::1]:7", "process_id": 0}, False, ["::1"]),
        ({}, True, ["127.0.0.1"]),
        ({}, False, ["own"]),
        ({"coordinator_address": "head:7", "process_id": 0}, False, ["head", "own"]),
        ({"coordinator_address": "head:7", "process_id": 2}, False, ["own"]),
    ],
)
def test_where_the_first_process_is_sought(monkeypatch, joined, is_one_host, want):
    monkeypatch.setattr(peers.initialize, "joined", joined)
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")  # As on Debian.
    assert peers._own_names(is_one_host) == want


@pytest.mark.quick
def test_only_the_latest_batches_are_kept():
    comparison = Comparison(range(64))
    for number in range(3000):
        comparison.add(1, call(number, number), 0)
    assert len(comparison._histories[1].latest) == 1024
    assert "2999 in process 1" in comparison.add(0, call(2999, 0), 0)
