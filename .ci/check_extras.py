"""Installs each extra by itself, and starts what it is for."""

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


def check(extra: str, folder: Path, uv: Path) -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)

    venv.create(folder)
    python = folder / "bin/python"
    install = uv, "--quiet", "pip", "install", "--python", python
    if extra in ACCELERATORS:
        run(*install, "--dry-run", f".[{extra},examples]")
    else:
        run(*install, f".[{extra}]")
        run(python, "-E", *PROGRAMS[extra])
        if "example" in extra:
            run(python, "-E", "-c", "import flax.linen, flax.nnx")


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    with tempfile.TemporaryDirectory() as scratch:
        tools = Path(scratch, "tools")  # With pip, these installs would take minutes.
        venv.create(tools, with_pip=True)
        subprocess.run([tools / "bin/python", "-m", "pip", "--quiet", "install", "uv"], check=True)
        for extra in project["optional-dependencies"]:
            if extra not in ELSEWHERE:
                print(f"zeropp-jax[{extra}]", flush=True)
                check(extra, Path(scratch, extra), tools / "bin/uv")
