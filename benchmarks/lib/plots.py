"""What the benchmarks' plots have in common."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any


def plot_file(text: str) -> Path:
    """Checks the `--plot` argument, so that a mistake shows before the measurement."""
    path = Path(text)
    if not (path.parent.is_dir() and path.suffix in (".svg", ".png")):
        raise argparse.ArgumentTypeError(
            f"{path} is not an .svg or .png file in a folder that exists"
        )
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError('it needs matplotlib: pip install ".[benchmarks]"')
    return path


def save(figure: Any, path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
