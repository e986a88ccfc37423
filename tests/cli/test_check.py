"""`zeropp check`, as a user runs it: on simulated nodes, over SSH and in network namespaces."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from commands import free_port, on_loopback, refusal, started, zeropp
from lib import namespaces
from pallas_kernels._compat import HAS_MOSAIC_GPU

INTERPRETED_CARD = """
import sys
words = sys.orig_argv
if "zeropp_jax._cli.checks" in words and "zeropp_jax._cli.agent.supervisor" not in words:
    from jax.experimental.pallas import mosaic_gpu
    from pallas_kernels import _cards, _internal
    import broken
    _cards.unsupported = _internal.unsupported = lambda device: None
    mosaic_gpu.set_gpu_interpret_mode()
    broken.{}().start()
"""


def on_each_host(folder, code):
    """The variables with which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return dict(PYTHONPATH=f"{folder}:{Path(__file__).parents[1] / 'support'}")


@pytest.mark.slow
def test_simulated_nodes(tmp_path):
    done = zeropp(
        tmp_path, "check", "--simulate=2x2", "--params=7B", "--json", prefix=on_loopback()
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["ok"], found["nodes"], found["devices_per_node"]) == (True, 2, 2)
    assert [host["devices"] for host in found["hosts"]] == [{"cpu": 2}] * 2
    exact, quantized = found["hosts"][1]["training"]
    assert exact["losses"] == pytest.approx(exact["one_device_losses"], rel=1e-5)
    assert exact["error"] < 1e-4 < quantized["error"]
    # Two gathers and a reduce-scatter in bfloat16, of which half comes from the other node.
    plain, *others = found["recipes"]
    assert plain["cross_node_bytes"] == pytest.approx(3 * 2 * 7e9 / 2, rel=0.01)
    assert others[-1]["cross_node_bytes"] < plain["cross_node_bytes"] / 4
    for recipe in found["recipes"]:
        sent = recipe["link_seconds"] * found["cross_node_bytes_per_second"]
        assert sent == pytest.approx(recipe["cross_node_bytes"])


@pytest.mark.slow
def test_one_machine_needs_no_options(tmp_path):
    done = zeropp(tmp_path, "check", "--params", "1B")
    assert done.returncode == 0, done.stderr
    assert re.search(r"cross-node, into one node +no such link", done.stdout)
    assert done.stdout.endswith("Verdict: every check passed.\n")


@pytest.mark.slow
def test_hosts_that_differ(tmp_path, cluster):
    other_optax = """
import os, sys
if os.environ.get("RANK") == "1":
    sys.path.insert(0, "other")
"""
    (info := tmp_path / "other/optax-9.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: optax\nVersion: 9.0\n")
    if on_loopback():
        pytest.skip("the host name is not on loopback, and the SSH server's cannot be changed")
    options = [*cluster, "--num_gpus=1", f"--master_port={free_port()}"]
    done = zeropp(tmp_path, "check", *options, **on_each_host(tmp_path, other_optax))
    assert done.returncode == 1, done.stderr
    assert re.search(
        r"FAILED.\n- The hosts differ in optax: \S+ on alpha; 9.0 on beta", done.stdout
    )
    assert done.stdout.count("\n- ") == 1


@pytest.mark.slow
@pytest.mark.skipif(not HAS_MOSAIC_GPU, reason="the kernels need JAX 0.11")
@pytest.mark.parametrize(
    ("damage", "message"),
    [("transform", "differ from XLA's for quantize"), ("build", "cannot be built")],
)
def test_a_broken_kernel(tmp_path, damage, message):
    """Pallas's interpreter stands for the card."""
    variables = on_each_host(tmp_path, INTERPRETED_CARD.format(damage))
    done = zeropp(tmp_path, "check", "--time_limit=300", **variables)
    assert done.returncode == 1, done.stderr
    assert re.search(f'FAILED.\n- On localhost, .*{message}.*implementation="xla"', done.stdout)


@contextlib.contextmanager
def on_two_hosts(folder, network, *options):
    """A `zeropp check` in each namespace. It yields the first."""
    job = ["--no_ssh", "--num_nodes=2", f"--master_addr={network.addresses[0]}", "--json"]
    (other := folder / "other").mkdir()
    with (
        started(folder, "check", *job, *options, "--node_rank=0", prefix=network.on(0)) as first,
        started(other, "check", *job, *options, "--node_rank=1", prefix=network.on(1)),
    ):
        yield first


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces_work")
@pytest.mark.parametrize(("megabits", "devices"), [(200, 1), (50, 2)])
def test_the_rate_of_a_limited_link(tmp_path, megabits, devices):
    (tmp_path / "devices").write_text(f"JAX_NUM_CPU_DEVICES={devices}\n")
    with namespaces.Network(2) as network:
        network.limit(megabits)
        with on_two_hosts(tmp_path, network, "--env_file", tmp_path / "devices") as check:
            errors = check.communicate(timeout=300)[1]
    assert check.returncode == 0, errors
    found = json.loads((tmp_path / "out").read_text())
    assert (len(found["hosts"]), found["devices_per_node"]) == (2, devices)
    assert found["cross_node_bytes_per_second"] == pytest.approx(megabits * 1e6 / 8, rel=0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces_work")
def test_a_link_that_hangs(tmp_path):
    with namespaces.Network(2) as network:
        network.limit(10)  # So that the stage outlasts the unplugging.
        with on_two_hosts(tmp_path, network, "--time_limit=25", "--timeout=200") as check:
            assert any("cross-node link" in line for line in check.stderr)
            network.unplug(1)
            check.communicate(timeout=100)
    assert check.returncode == 1
    (problem,) = json.loads((tmp_path / "out").read_text())["problems"]
    assert re.match("The stage 'cross-node link' hangs on node0: .* NCCL_SOCKET_IFNAME", problem)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--params", "many"], "--params"),
        (["--time_limit", "0"], "--time_limit"),
        (["--hostfile", "missing"], "missing"),
        (["--simulate", "2x2", "--num_nodes", "2"], "drop --num_nodes"),
    ],
)
def test_bad_options(capfd, options, message):
    assert message in refusal(capfd, "check", *options)
