"""The types of a config's values."""

import contextlib
import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Key:
    """What one key of a config accepts.

    Attributes:
      wanted: The valid values, in words for an error message.
      parse: Converts a value, or returns `None` if it is not valid.
      default: The value if the key is absent.
      optional: Whether `"auto"` means the default, unless the caller fills it in.
      lacking: The name of the feature that the key controls, if that is not supported here.
      differs: What is done instead, if the key changes only memory or speed, and is not followed.
      asks: Tells whether a parsed value turns either on.
    """

    wanted: str
    parse: Callable[[Any], Any]
    default: Any = None
    optional: bool = False
    lacking: str | None = None
    differs: str | None = None
    asks: Callable[[Any], Any] = bool


def harmless(key: Key) -> Key:
    """Marks a key that has no effect here, so that `"auto"` needs no value."""
    return dataclasses.replace(key, optional=True)


def refused(key: Key, lacking: str, asks: Callable[[Any], Any] = bool) -> Key:
    """Marks a key that is an error if its value turns on the unsupported feature `lacking`."""
    return dataclasses.replace(key, optional=True, lacking=lacking, asks=asks)


def not_followed(key: Key, differs: str, asks: Callable[[Any], Any] = bool) -> Key:
    """Marks a key that changes only memory or speed. If it is on, a warning says what `differs`."""
    return dataclasses.replace(key, optional=True, differs=differs, asks=asks)


def flag(default: bool | None = False, *, optional: bool = False) -> Key:
    return Key("true or false", _flag, default, optional)


def number(default: float | None = None, low: float = 0, high: float = math.inf) -> Key:
    def parse(x: Any) -> float | None:
        return float(x) if _is_number(x) and low <= x <= high else None

    return Key(f"a number {_between(low, high)}", parse, default)


def whole(default: int | None = None, low: int = 0, high: int = 2**31 - 1) -> Key:
    def parse(x: Any) -> int | None:
        return int(x) if _is_number(x) and low <= x <= high and x == int(x) else None

    return Key(f"a whole number {_between(low, high)}", parse, default)


def size(default: int | None = None) -> Key:
    """Describes a number of elements. Trainers compute these, and leave fractions in them."""
    return Key("a size, such as 5e8", _size, default, optional=True)


def choice(meanings: Mapping[str, Any], default: Any = None) -> Key:
    """Describes a string, in any case, that stands for one of `meanings`."""

    def parse(x: Any) -> Any:
        return meanings.get(x.lower()) if isinstance(x, str) else None

    return Key(f"one of {', '.join(meanings)}", parse, default)


def one_of(names: str, default: str | None = None) -> Key:
    return choice({name: name for name in names.split()}, default)


def _flag(x: Any) -> bool | None:
    x = _unquoted(x)
    return bool(x) if (isinstance(x, bool | np.bool_) or _is_number(x)) and x in (0, 1) else None


def _size(x: Any) -> int | None:
    x = _unquoted(x)
    return int(x) if _is_number(x) and x >= 0 else None


def _unquoted(x: Any) -> Any:
    """Reads `"true"` and `"5e8"` as DeepSpeed's parser does."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(x.lower()) if isinstance(x, str) else x
    return x


def _betas(x: Any) -> tuple[float, ...] | None:
    pair = isinstance(x, list | tuple) and len(x) == 2
    return tuple(map(float, x)) if pair and all(_is_number(b) and 0 <= b < 1 for b in x) else None


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and abs(x) < 1e38  # type: ignore


def _between(low: float, high: float) -> str:
    return f"of {low:g} or more" if high == math.inf else f"from {low:.10g} to {high:.10g}"


BETAS = Key("two numbers from 0 to below 1, such as [0.9, 0.999]", _betas, (0.9, 0.999))
TEXT = Key("a string", lambda x: x if isinstance(x, str) else None)
OBJECT = Key("an object", lambda x: x if isinstance(x, Mapping) else None)
ANYTHING = Key("any value", lambda x: x, optional=True)
DTYPE = choice(
    dict.fromkeys(["fp32", "float32", "float"], jnp.float32)
    | dict.fromkeys(["fp16", "float16", "half"], jnp.float16)
    | dict.fromkeys(["bf16", "bfloat16", "bfp16"], jnp.bfloat16)
)
