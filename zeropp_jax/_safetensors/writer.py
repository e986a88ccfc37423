"""Writes safetensors a tensor at a time. The format's own library needs all of them at once."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from zeropp_jax._safetensors.dtypes import CODES

_CHUNK = 2**22

Types = Mapping[str, tuple[tuple[int, ...], np.dtype]]  # A shape and a dtype for each name.


def write(file: BinaryIO, tensors: Types, values: Iterator[np.ndarray]) -> None:
    """Writes a whole safetensors file.

    Args:
      file: Where to write.
      tensors: What to write, in the file's order.
      values: The arrays in that order. Each is taken only when it is needed, and cast to its dtype.
    """
    file.write(header(tensors, {"format": "flax"}))
    for name, (shape, dtype) in tensors.items():
        value = next(values)
        if value.shape != tuple(shape):
            raise ValueError(f"{name} has the shape {value.shape}, but its metadata says {shape}")
        append(file, value, dtype)
        del value  # So that only one large tensor is in memory while the next is read.


def header(tensors: Types, metadata: Mapping[str, str] | None) -> bytes:
    """Returns the start of a file in which these tensors follow, in this order."""
    entries: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name, (shape, dtype) in tensors.items():
        if dtype not in CODES or name == "__metadata__":
            raise ValueError(f"safetensors cannot hold the {dtype.name} array {name}")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def append(file: BinaryIO, value: np.ndarray, dtype: np.dtype) -> None:
    """Writes the next tensor's bytes."""
    value = value.reshape(-1)
    for start in range(0, value.size, _CHUNK):
        file.write(value[start : start + _CHUNK].astype(dtype).tobytes())
