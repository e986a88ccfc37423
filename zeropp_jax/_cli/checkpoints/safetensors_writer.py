"""Writes the safetensors format as a stream. The format's own library needs all tensors at once."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

_CODES = {"float32": "F32", "bfloat16": "BF16", "bool": "BOOL"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
_CHUNK = 2**22

Tensors = Mapping[str, tuple[tuple[int, ...], np.dtype]]


def aligned(tensors: Tensors) -> Tensors:
    """The widest types first, so that each tensor starts at a multiple of its element's size."""
    return dict(sorted(tensors.items(), key=lambda tensor: -tensor[1][1].itemsize))


def write(file: BinaryIO, tensors: Tensors, values: Iterator[np.ndarray]) -> None:
    """Writes tensors with these names, shapes and dtypes, and casts each of `values` to its own."""
    header: dict[str, Any] = {"__metadata__": {"format": "flax"}}
    end = 0
    for name, (shape, dtype) in tensors.items():
        if dtype.name not in _CODES or name in header:
            raise ValueError(f"safetensors cannot hold the {dtype.name} array {name}")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name, (shape, dtype) in tensors.items():
        _write_values(file, name, next(values), shape, dtype)


def _write_values(
    file: BinaryIO, name: str, value: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> None:
    if value.shape != tuple(shape):
        raise ValueError(f"{name} has the shape {value.shape}, but its metadata says {shape}")
    flat = value.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        file.write(flat[start : start + _CHUNK].astype(dtype).tobytes())
