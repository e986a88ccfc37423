"""Writes a model's folder after the pattern of another: its weights' files, an index, the rest."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zeropp_jax._safetensors import writer
from zeropp_jax._safetensors.reader import INDEX, SUFFIX, Tensors

# The old weights in other forms, which a reader might take in place of the new ones.
_OLD_FILES = re.compile(
    r"(consolidated|(diffusion_pytorch_|flax_|pytorch_|rust_|tf_)?model)\b.*"
    r"\.(bin|ckpt|h5|msgpack|npz|ot|pt|pth|safetensors)(\.index\.json)?"
    r"|.*\.(gguf|onnx|onnx_data|tflite|safetensors\.index\.json)"
)
_OLD_FOLDERS = re.compile(r"coreml|onnx|openvino|original|checkpoint-\d+")


@dataclasses.dataclass(frozen=True)
class Files:
    """Where each tensor goes.

    Attributes:
      tensors: For each file's name, the names of its tensors, in their order.
      index: The name of the index, if there is to be one.
    """

    tensors: dict[str, list[str]]
    index: str | None


def files_like(base: Tensors, max_bytes: int) -> Files:
    """Takes the files of `base`, unless one is too large. A tensor is never cut."""
    parts: dict[tuple[Path, int], list[str]] = {}
    number = size = 0
    for name, x in base.stored.items():
        if (x.file, number) in parts and size + x.nbytes > max_bytes:
            number += 1
        size = x.nbytes + (size if (x.file, number) in parts else 0)
        parts.setdefault((x.file, number), []).append(name)
    names = [file.name for file, _ in parts]
    index = base.index.name if base.index else None
    if len(set(names)) < len(names):
        largest = max(base.stored.values(), key=lambda x: x.nbytes).file.name
        stem = re.sub(r"-\d+-of-\d+$", "", largest.removesuffix(SUFFIX))
        names = [f"{stem}-{i + 1:05}-of-{len(names):05}{SUFFIX}" for i in range(len(names))]
        index = index or f"{stem}{INDEX}"
    return Files(dict(zip(names, parts.values(), strict=True)), index)


class NewFolder:
    """A folder that is written under a hidden name, and gets its own only when it is whole."""

    def __init__(self, path: str | os.PathLike[str], base: Tensors, files: Files) -> None:
        self._path = Path(path).expanduser().resolve()
        self._base, self._files = base, files
        self._file_of = {name: file for file, names in files.tensors.items() for name in names}
        self._partial = self._path.with_name(f".{self._path.name}.{os.urandom(4).hex()}.partial")

    def start(self) -> None:
        """Writes all but the tensors. It also removes what a killed attempt has left."""
        check_new(self._path)
        others = list(_other_files(self._base, self._base.path)) if self._base.path.is_dir() else []
        for left in self._path.parent.glob(f".{glob.escape(self._path.name)}.{'?' * 8}.partial"):
            shutil.rmtree(left, ignore_errors=True)
        self._partial.mkdir(parents=True)
        for file in others:
            copy = self._partial / file.relative_to(self._base.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        stored = self._base.stored
        for name, tensors in self._files.tensors.items():
            types = {x: (stored[x].shape, self._base.dtype(x)) for x in tensors}
            metadata = self._base.metadata[stored[tensors[0]].file]
            (self._partial / name).write_bytes(writer.header(types, metadata))
        if self._files.index:
            total = {"total_size": sum(x.nbytes for x in stored.values())}
            text = json.dumps({"metadata": total, "weight_map": self._file_of}, indent=2)
            (self._partial / self._files.index).write_text(text, "utf-8")

    def add(self, name: str, value: np.ndarray) -> None:
        """Writes a tensor. They must come in the order of `Files`."""
        with (self._partial / self._file_of[name]).open("r+b") as file:
            file.seek(0, os.SEEK_END)
            writer.append(file, value, value.dtype)

    def finish(self) -> None:
        for path in filter(Path.is_file, self._partial.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        self._partial.rename(self._path)  # This replaces an empty folder, and no other.

    def discard(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)


def check_new(path: Path) -> None:
    """Raises unless a finished folder could be moved to `path`."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} exists, and is not an empty folder: choose another name.")
    if path.is_mount() or path == Path.cwd():
        raise ValueError(f"{path} cannot be replaced by a new folder: name one inside it.")


def _other_files(base: Tensors, folder: Path) -> Iterator[Path]:
    """Yields what is not hidden and has no old values of the weights, such as the tokenizer."""
    is_top = folder == base.path
    entries = [x for x in sorted(folder.iterdir()) if not x.name.startswith(".")]
    old = [x for x in entries if x.name.endswith(SUFFIX) and _has_tensors_of(base, x)]
    if old and not is_top:  # It is another save of this model.
        return
    for x in entries:
        if not x.is_dir():
            if x not in old and not (is_top and _OLD_FILES.fullmatch(x.name)):
                yield x
        elif not (_OLD_FOLDERS.fullmatch(x.name) or folder.resolve().is_relative_to(x.resolve())):
            yield from _other_files(base, x)


def _has_tensors_of(base: Tensors, file: Path) -> bool:
    with contextlib.suppress(ValueError):
        return not base.stored.keys().isdisjoint(Tensors(file).stored)
    return False
