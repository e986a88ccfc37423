"""Reads tensors, or slices of them, from a set of safetensors files."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zeropp_jax._safetensors.dtypes import DTYPES

SUFFIX, INDEX = ".safetensors", ".safetensors.index.json"


class Stored(NamedTuple):
    """Where a tensor lies, its shape, and the format's name for its dtype."""

    file: Path
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    code: str


class Tensors:
    """The tensors in a safetensors file, in the files that an index names, or in a folder.

    Each header is read once. The format's library checks it, but does not read the tensors: it has
    no 8-bit floats for NumPy, and frees a file's pages only when it drops the header too.

    Attributes:
      path: The file or folder that the user named.
      index: The index, if there is one.
      stored: Each tensor, by name, in the order in which they lie.
      metadata: Each file's own text fields.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.stored: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str] | None] = {}
        found = _entries(self.path)
        self.index = found[0] if len(found) == 1 and _is_index(found[0]) else None
        for file in dict.fromkeys(file for entry in found for file in _files(entry)):
            start, header = _header(file)
            self.metadata[file] = header.pop("__metadata__", None)
            for name, x in sorted(header.items(), key=lambda x: x[1]["data_offsets"]):
                if name in self.stored:
                    raise ValueError(
                        f"Both {self.stored[name].file} and {file} have the tensor {name}: pass "
                        "one file, or the index of those that belong together."
                    )
                (first, end), shape = x["data_offsets"], tuple(x["shape"])
                self.stored[name] = Stored(file, start + first, end - first, shape, x["dtype"])

    def dtype(self, name: str) -> np.dtype:
        if (code := self.stored[name].code) not in DTYPES:
            raise ValueError(f"The tensor {name} is {code}: use weights of 8 bits or more.")
        return DTYPES[code]

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Reads a tensor, or a slice of it. The file is unmapped afterwards, to free its pages."""
        x, dtype = self.stored[name], self.dtype(name)
        if not math.prod(x.shape):
            return np.empty(x.shape, dtype)[index]
        return np.array(np.memmap(x.file, dtype, "r", x.offset, x.shape)[index or ...])


def _entries(path: Path) -> list[Path]:
    """Returns a folder's indices or else its safetensors files, or the file that was named."""
    if not path.exists():
        raise ValueError(f"path={str(path)!r} does not exist: pass a local file or folder.")
    found = _listed(path, INDEX) or _listed(path, SUFFIX) if path.is_dir() else [path]
    if not found:
        raise ValueError(f"{path} has no .safetensors file: download or export one.")
    return found


def _is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _files(path: Path) -> list[Path]:
    """Returns the safetensors files that a file or an index stands for."""
    if not _is_index(path):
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


def _header(file: Path) -> tuple[int, dict[str, Any]]:
    """Checks a file. Returns the place at which its tensors start, and their description."""
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            'Reading safetensors needs that package: pip install "zeropp-jax[safetensors]".'
        ) from None
    try:
        with safetensors.safe_open(file, "numpy"), file.open("rb") as start:
            size = int.from_bytes(start.read(8), "little")
            return 8 + size, json.loads(start.read(size))
    except safetensors.SafetensorError as error:
        with file.open("rb") as start:
            pointer = start.read(23) == b"version https://git-lfs"
        cause = "it is a Git LFS pointer, so run git lfs pull" if pointer else error
        raise ValueError(f"{file} is not a whole safetensors file: {cause}") from None
