"""Installs each extra by itself, as users do, and starts what it is for."""

import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = {
    "checkpoint": ["-c", "import zeropp_jax, orbax.checkpoint"],
    "safetensors": ["-c", "import zeropp_jax, safetensors.numpy"],
    "examples": ["examples/train_gpt.py", "--help"],
    "gpt2-example": ["examples/finetune_gpt2.py", "--help"],
    "llama-example": ["examples/finetune_llama.py", "--help"],
    "resnet-example": ["examples/train_resnet.py", "--help"],
    "benchmarks": ["benchmarks/network.py", "--help"],
}
# They are gigabytes, and need a device. So they are only resolved, beside Flax.
ACCELERATORS = "cuda", "cuda12"
# The suite itself runs on the first two. CI's package index has no `libtpu`.
ELSEWHERE = "dev", "cuda-compiler", "tpu"


def check(extra: str, folder: Path) -> None:
    def python(*args: str | Path) -> None:
        command = [folder / "bin/python", "-E", *args]
        subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)

    venv.create(folder, with_pip=True)
    install = "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"
    if extra in ACCELERATORS:
        python(*install, "uv")  # Even for a dry run, pip may download each wheel.
        python("-m", "uv", "--quiet", "pip", "install", "--dry-run", f".[{extra},examples]")
    else:
        python(*install, f".[{extra}]")
        python(*PROGRAMS[extra])
        if "example" in extra:
            python("-c", "import flax.linen, flax.nnx")


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for extra in project["optional-dependencies"]:
        if extra not in ELSEWHERE:
            print(f"zeropp-jax[{extra}]", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                check(extra, Path(scratch))
