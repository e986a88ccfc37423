"""Installs the package as users do, with no extras, and runs the README's snippet elsewhere."""

import os
import re
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def check(folder: Path) -> None:
    def python(*args: str | Path, **variables: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [folder / "venv/bin/python", *args]
        subprocess.run(command, check=True, cwd=folder, env=inherited | variables)

    def pip(*args: str | Path) -> None:
        python("-m", "pip", "--quiet", "--disable-pip-version-check", *args)

    venv.create(folder / "venv", with_pip=True)
    snippet = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    pip("wheel", "--no-deps", ROOT)
    for source in (*folder.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        pip("install", source)
        for devices in ("1", "8"):
            print(f"From {source}, on {devices} CPU devices:", flush=True)
            python("-c", snippet, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=devices)
        (folder / "snippet.py").write_text(snippet, "utf-8")
        python(folder / "venv/bin/zeropp", "launch", "snippet.py", JAX_PLATFORMS="cpu")
        pip("uninstall", "--yes", "zeropp-jax")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
