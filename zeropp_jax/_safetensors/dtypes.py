"""The format's names for dtypes, and casts that lose nothing but precision."""

from typing import Any

import jax.numpy as jnp
import numpy as np

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPES = {code: jnp.dtype(name) for code, name in _NAMES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def cast_intact(values: np.ndarray, dtype: Any) -> np.ndarray | None:
    """Casts `values`, or returns `None` if that does more than round floating point."""
    if values.dtype == dtype:
        return values
    floats = [jnp.issubdtype(kind, jnp.floating) for kind in (values.dtype, dtype)]
    if floats[0] != floats[1]:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        intact = np.isfinite(cast) == np.isfinite(values) if all(floats) else cast == values
    return cast if np.all(intact) else None
