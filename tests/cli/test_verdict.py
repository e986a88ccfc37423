"""What `zeropp check` makes of findings that only a faulty cluster gives."""

from pathlib import Path

import pytest

from zeropp_jax._cli.checks import software, verdict
from zeropp_jax._cli.remote.job import Abort

pytestmark = pytest.mark.quick

SOUND = dict(
    stage="exit",
    versions={"jax": "0.11.2"},
    devices={"NVIDIA L4": 8},
    unused_gpus=0,
    kernels=dict(fault=None),
    training=[dict(plan="ZeRO++", error=0.1, limit=0.25)],
)


def hosts(**second):
    return [SOUND | dict(name="a"), SOUND | dict(name="b") | second]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (dict(versions={"jax": "0.12.0"}), "differ in jax: 0.11.2 on a; 0.12.0 on b"),
        (dict(versions={"jax": "0.11.2", "flax": "1"}), "differ in flax: none on a; 1 on b"),
        (dict(devices={"NVIDIA L4": 7}), "8 x NVIDIA L4 on a; 7 x NVIDIA L4 on b"),
        (dict(unused_gpus=8), "JAX does not use the GPUs of b. Install zeropp-jax[cuda]"),
        (dict(training=[dict(plan="ZeRO++", error=0.3, limit=0.25)]), "On b, training with ZeRO++"),
        (dict(training=[dict(plan="ZeRO-3", error=float("nan"), limit=1)]), "with ZeRO-3 does not"),
    ],
)
def test_each_fault_is_one_problem(found, message):
    assert not list(verdict.problems(hosts()))
    (problem,) = verdict.problems(hosts(**found))
    assert message in problem


def test_a_hang_names_the_host_that_is_furthest_behind():
    text = verdict.interruption(hosts(stage="training"), Abort(1, "no news", TimeoutError()))
    assert text.startswith("The stage 'training' hangs on b: no news.")
    assert "overlap=False" in text


@pytest.mark.parametrize("name", ["zeropp_jax/_zero.py", "pallas_kernels/__init__.py"])
def test_hosts_whose_source_differs_have_different_versions(monkeypatch, name):
    before, read = software.versions()["zeropp-jax"], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda x: read(x) + b"#" if x.match(name) else read(x))
    assert software.versions()["zeropp-jax"] != before
