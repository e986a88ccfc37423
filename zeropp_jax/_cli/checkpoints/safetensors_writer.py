"""Writes safetensors a tensor at a time. The format's own library needs all of them at once."""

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


def write(file: BinaryIO, tensors: Tensors, values: Iterator[np.ndarray]) -> None:
    """Writes a whole safetensors file.

    Args:
      file: Where to write.
      tensors: The shape and the dtype to write for each name, in the file's order.
      values: The arrays in that order. Each is taken only when it is needed, and cast to its dtype.
    """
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
        value = next(values)
        if value.shape != tuple(shape):
            raise ValueError(f"{name} has the shape {value.shape}, but its metadata says {shape}")
        value = value.reshape(-1)
        for start in range(0, value.size, _CHUNK):
            file.write(value[start : start + _CHUNK].astype(dtype).tobytes())
        del value  # So that only one large tensor is in memory while the next is read.
