"""Runs all that needs one GPU, and writes one results file. It installs and downloads nothing.

With no GPU it rehearses the same stages at a small size on the CPU, where times mean nothing. The
kernels then run in Pallas's interpreter and in the tests' PTX emulator.
"""

import argparse
import dataclasses
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
RECIPES = "default", "int4-differences"  # Between them, they use every kernel.
STAGE_SECONDS = 400
# Relative, of a loss. One value that rounds the other way changes later steps as a new seed would.
TOLERANCE = 0.03
_DESCRIBE = (
    "import jax; x = jax.devices()[0]; print(x.platform, f'{x.device_kind}, JAX {jax.__version__}')"
)


@dataclasses.dataclass(frozen=True)
class Result:
    title: str
    passed: bool
    text: str

    def __str__(self) -> str:
        return f"## {self.title}: {'passed' if self.passed else 'FAILED'}\n\n{self.text.strip()}\n"


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs Python in a process that imports this checkout and takes GPU memory on demand."""
    folders = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    variables = os.environ | {"PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, *arguments]
    try:
        return subprocess.run(
            command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=STAGE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"No end after {STAGE_SECONDS} s.")


def stage(title: str, command: str) -> Result:
    """Runs a Python command line, and returns its output as a result."""
    start, done = time.monotonic(), python(*shlex.split(command))
    errors = f"\n```\n{done.stderr[-4000:]}\n```" if done.returncode else ""
    heading = f"`python {command}`, {time.monotonic() - start:.0f} s"
    return Result(title, done.returncode == 0, f"{heading}\n\n{done.stdout}{errors}")


def example(recipe: str, has_gpu: bool) -> Result:
    """Trains with the default back end, which must be the kernels, and again with XLA."""
    title = f"The example, with the {recipe} recipe"
    size = "--steps 200" if has_gpu else "--steps 4 --width 64 --layers 1 --batch-size 8"
    command = f"examples/train_gpt.py --force-codecs --recipe {recipe} {size} --sample 1"
    backends = {"mosaic_gpu": command, "xla": f"{command} --implementation xla"}
    if not has_gpu:
        backends["mosaic_gpu"] += " --implementation mosaic_gpu"
        backends = {
            name: f"tests/support/emulated.py {x} --local-size 2" for name, x in backends.items()
        }

    def train(backend: str) -> tuple[subprocess.CompletedProcess[str], np.ndarray | None]:
        with tempfile.NamedTemporaryFile() as file:
            done = python(*backends[backend].split(), "--loss-file", file.name)
            return done, None if done.returncode else np.loadtxt(file.name)[:, 1]

    with ThreadPoolExecutor() as pool:
        (first, got), (second, want) = pool.map(train, backends)
    if got is None or want is None:
        return Result(
            title, False, f"```\n{(first if got is None else second).stderr[-4000:]}\n```"
        )
    used = "mosaic_gpu" in first.stdout and "mosaic_gpu: inactive" not in first.stdout
    gap = float(np.abs(got / want - 1).max())
    lines = [f"`python {backends['mosaic_gpu']}`\n", "| Step | Mosaic GPU | XLA |", "|---|---|---|"]
    for i in np.unique(np.linspace(0, len(got) - 1, 5, dtype=int)):
        lines.append(f"| {i + 1} | {got[i]:.4f} | {want[i]:.4f} |")
    lines.append(f"\nThe losses differ by at most {gap:.2%} at any step.")
    lines += re.findall(r"^Codec calls: .*", first.stdout, re.M)  # The emulator's count.
    if not used:
        lines.append("The kernels were not used.")
    return Result(title, used and gap < TOLERANCE and got[-1] < got[0], "\n".join(lines))


def results(has_gpu: bool) -> Iterator[Result]:
    interpret = "" if has_gpu else " --interpret"
    with ThreadPoolExecutor(None if has_gpu else 1) as pool:  # These are not timed.
        started = [
            pool.submit(stage, "Kernels against NumPy", f"tests/support/on_gpu.py{interpret}")
        ]
        started += [pool.submit(example, recipe, has_gpu) for recipe in RECIPES]
        yield from (future.result() for future in started)
    yield stage("Kernel rates", f"benchmarks/kernels.py{interpret}")
    large, small = "--width 2048 --layers 8 --context 1024", "--width 64 --layers 1 --context 16"
    model = large if has_gpu else small
    yield stage("Step time", f"benchmarks/overhead.py --force-codecs {model} --rows 8 --repeats 20")
    yield stage("Offload", f"benchmarks/offload.py --run {model}")
    yield stage("zeropp check", "-m zeropp_jax check" + ("" if has_gpu else " --simulate 2x2"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-check.md", help="default: %(default)s")
    output, start = parser.parse_args().output, time.monotonic()
    found = python("-c", _DESCRIBE)
    if found.returncode:
        sys.exit(f"{found.stderr}\nJAX does not start under {sys.executable}. Set PYTHON.")
    platform, _, device = found.stdout.strip().partition(" ")
    has_gpu, failed = platform == "gpu", []
    with output.open("w", encoding="utf-8") as file:

        def record(text: object) -> None:
            for stream in file, sys.stdout:
                print(text, file=stream, flush=True)

        record(f"# {'GPU check' if has_gpu else 'A rehearsal: JAX finds no GPU'}\n\n{device}\n")
        for result in results(has_gpu):
            record(result)
            if not result.passed:
                failed.append(result.title)
        verdict = f"Failed: {'; '.join(failed)}." if failed else "Every stage passed."
        record(f"## Verdict\n\n{verdict} That took {time.monotonic() - start:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
