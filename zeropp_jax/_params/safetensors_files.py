"""Reads tensors, or slices of them, from a set of safetensors files."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


class Tensors:
    """The tensors in a safetensors file, in the files that an index names, or in a folder.

    Attributes:
      path: The file or folder that the user named.
      shapes: Each tensor's shape, by name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in _files(self.path):
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    if self._files.setdefault(name, file) != file:
                        raise ValueError(
                            f"Both {self._files[name]} and {file} have the tensor {name}: pass "
                            "one file, or the index of those that belong together."
                        )
                    self.shapes[name] = tuple(tensors.get_slice(name).get_shape())

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Reads a tensor, or a slice of it. The file is unmapped afterwards, to free its pages."""
        with _opened(self._files[name]) as tensors:
            try:
                if not index or 0 in self.shapes[name]:
                    return tensors.get_tensor(name)[index or ...]
                return tensors.get_slice(name)[index]
            except (AttributeError, TypeError):
                raise ValueError(
                    f"The tensor {name} is {tensors.get_slice(name).get_dtype()}, which "
                    "safetensors cannot read into NumPy: use weights of 16 bits or more."
                ) from None


def _files(path: Path) -> list[Path]:
    """Returns the safetensors files that a file, an index or a folder stands for."""
    if not path.exists():
        raise ValueError(f"path={str(path)!r} does not exist: pass a local file or folder.")
    if path.is_dir():
        found = _listed(path, ".safetensors.index.json") or _listed(path, ".safetensors")
        if not found:
            raise ValueError(f"{path} has no .safetensors file: download or export one.")
        return [file for entry in found for file in _files(entry)]
    if path.suffix.lower() != ".json":
        return [path]
    try:
        names = dict.fromkeys(json.loads(path.read_bytes())["weight_map"].values())
        files = [path.parent / name for name in names]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a safetensors index, with file names in its weight_map: {error!r}"
        ) from None
    for file in files:
        if not file.is_file():
            raise ValueError(f"{path} names {file}, which is missing: download it too.")
    return files


def _listed(folder: Path, suffix: str) -> list[Path]:
    """Lists files by suffix, but no hidden ones: macOS puts one beside each that it copies."""
    return sorted(x for x in folder.iterdir() if x.name.endswith(suffix) and x.name[0] != ".")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            'load_safetensors needs the safetensors package: pip install "zeropp-jax[safetensors]".'
        ) from None
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        with file.open("rb") as start:
            pointer = start.read(23) == b"version https://git-lfs"
        cause = "it is a Git LFS pointer, so run git lfs pull" if pointer else error
        raise ValueError(f"{file} is not a whole safetensors file: {cause}") from None
