"""`make gpu-check` with no GPU: every stage at a small size, and the example in the emulator."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from commands import environment, on_loopback

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.usefixtures("h100s")
def test_the_rehearsal_trains_the_example_through_the_compiled_kernels(tmp_path):
    script, output = ROOT / "benchmarks/gpu_check.py", tmp_path / "results.md"
    command = [*on_loopback(), sys.executable, script, "--output", output]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = output.read_text()
    assert results.startswith("# A rehearsal")
    assert re.findall(r"^## .*: (\w+)$", results, re.M) == ["passed"] * 7
    calls = [set(ast.literal_eval(x)) for x in re.findall(r"Codec calls: (\{.*\})", results)]
    assert set.union(*calls) == {  # A call that avoids the kernels would be counted as "xla".
        "quantize",
        "requantize_sum",
        "dequantize_sum",
        "quantize_difference",
        "add_difference",
    }
