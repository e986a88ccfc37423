"""The network benchmark at a tiny size: the kernel's own counters against the report."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from commands import environment
from lib import namespaces

SCRIPT = Path(__file__).parents[2] / "benchmarks/network.py"


def run(folder, *args, **variables):
    command = [sys.executable, SCRIPT, *args]
    env = environment(folder, **variables)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces_work")
def test_bytes_on_the_wire(tmp_path):
    model = ["--width", "256", "--layers", "2", "--local-size", "1", "--nodes", "2", "--steps", "1"]
    plans = "ZeRO-3", "ZeRO++", "int2 differences", "g2w1"
    done = run(tmp_path, *model, "--rates", "200", "--plans", *plans)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) \| ([\d.]+) \|", done.stdout, re.M)
    wire = {plan: float(counted) for plan, counted, _ in rows}
    assert wire == pytest.approx({plan: float(predicted) for plan, _, predicted in rows}, rel=0.1)
    assert wire["ZeRO-3"] >= 3.6 * wire["ZeRO++"]
    assert wire["ZeRO-3"] >= 6.2 * wire["int2 differences"]
    assert wire["ZeRO-3"] >= 12 * wire["g2w1"]


def test_it_says_what_it_needs(tmp_path):
    if "install" in (namespaces.missing() or ""):
        pytest.skip(namespaces.missing())
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    done = run(tmp_path, PATH=f"{tmp_path}:{environment(tmp_path)['PATH']}")
    assert done.returncode == 2
    assert re.search("need CAP_SYS_ADMIN .* as root .*Operation not permitted", done.stderr)
