"""Each benchmark starts by itself, from any folder, and shares code only through `lib`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMANDS = sorted(ROOT.glob("benchmarks/*.py"))


@pytest.mark.quick
def test_no_benchmark_imports_a_command():
    names = "|".join(command.stem for command in COMMANDS)
    for path in ROOT.glob("benchmarks/**/*.py"):
        assert not re.search(rf"^ *(from|import) ({names})\b", path.read_text("utf-8"), re.M), path


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda path: path.stem)
def test_help(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    text = subprocess.check_output([sys.executable, command, "--help"], cwd=tmp_path, text=True)
    assert text.startswith(f"usage: {command.name}")
