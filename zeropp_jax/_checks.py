"""Checks users' arguments, so that all functions accept the same values and refuse them alike.

Each check returns the value as a plain Python one. NumPy's scalars count as Python's.
"""

import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np


def invalid(name: str, value: Any, remedy: str) -> ValueError:
    return ValueError(f"{name}={value!r} is not valid: use {remedy}.")


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def flag(name: str, value: Any, remedy: str = "True or False") -> bool:
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, value, remedy)
    return bool(value)


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value, "None, True or False")


def integer(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    if not (is_integer(value) and low <= value <= high):
        bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        raise invalid(name, value, f"a whole number {bounds}")
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and low <= float(value) <= high
    ):
        raise invalid(name, value, f"a number from {low:g} to {high:g}")
    return float(value)


def optional_float_dtype(name: str, value: Any) -> jnp.dtype | None:
    try:
        if value is None or jnp.dtype(value) in (jnp.float32, jnp.bfloat16, jnp.float16):
            return None if value is None else jnp.dtype(value)
    except TypeError:
        pass
    raise invalid(name, value, "None, float32, bfloat16 or float16")
