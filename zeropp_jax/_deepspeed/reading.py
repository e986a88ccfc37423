"""Reads a config file into nested dictionaries. Like DeepSpeed, it takes JSON or Hjson."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import hjson

from zeropp_jax import _checks

Source = str | os.PathLike[str] | Mapping[str, Any]

_WHAT = "the DeepSpeed config"
# Real configs have a few kB. Hjson's time can grow with the square of a line's length.
_MOST_BYTES = 10**5
# As `json.dump` writes Accelerate's setting. Hjson would take it for the start of a text.
_INFINITE_PRINTS = re.compile(r'("steps_per_print"\s*:\s*)Infinity\b')
_UNQUOTED = "A value without quotes, such as True for true, takes the rest of its line as text."


class _DuplicateKeyError(Exception):
    """An object has a key twice. Hjson alone would keep the last value without a word."""


def read(source: Source) -> tuple[str, Mapping[str, Any]]:
    """Returns the name that errors give a config, and its content."""
    if isinstance(source, Mapping):
        return _WHAT, source
    if not isinstance(source, str | os.PathLike):
        raise _checks.invalid("path_or_dict", source, "a file's path or a dictionary")
    name = f"{_WHAT} {os.fspath(source)}"
    try:
        with open(source, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{name} is too large, above 100 kB: is it the right file?")
    try:
        # Hjson looks for the line before a ''' string, and so needs one.
        text = "\n" + data.decode(json.detect_encoding(data))
        text = _INFINITE_PRINTS.sub(r"\1null", text)
        content = _as_dicts(hjson.loads(text, object_pairs_hook=tuple))
    except (ValueError, IndexError, OverflowError, RecursionError, _DuplicateKeyError) as error:
        raise ValueError(f"{name} {_explain(error)}") from None
    if not (isinstance(content, dict) and content):
        raise ValueError(f'{name} is empty, or is not an object such as {{"train_batch_size": 8}}.')
    return name, content


def _as_dicts(parsed: Any, prefix: str = "") -> Any:
    """Turns each object, given as a tuple of its pairs, into a dictionary."""
    if not isinstance(parsed, tuple):
        return [_as_dicts(x, prefix) for x in parsed] if isinstance(parsed, list) else parsed
    made: dict[str, Any] = {}
    for key, pairs in parsed:
        value = _as_dicts(pairs, f"{prefix}{key}.")
        if key in made:
            values = reprlib.repr([made[key], value])
            raise _DuplicateKeyError(f"{prefix}{key}, with the values {values}")
        made[key] = value
    return made


def _explain(error: Exception) -> str:
    """Says what is wrong with a file. For some faults Hjson raises only Python's own errors."""
    match error:
        case hjson.HjsonDecodeError() if not error.doc[error.pos :].strip():
            return f"ends too early: it is truncated, or lacks a }}. {_UNQUOTED}"
        case hjson.HjsonDecodeError():
            return (
                f"is not valid JSON or Hjson, or is truncated: see line {error.lineno - 1}, column "
                f"{error.colno}. {error.msg.partition(' %')[0]}. {_UNQUOTED}"
            )
        case _DuplicateKeyError():
            return f"has the duplicate key {error}: keep one."
        case UnicodeError():
            return f"is not UTF-8 text ({error}): convert it."
        case IndexError():
            return "ends in a comment or a string: it is truncated."
        case RecursionError():
            return "is nested too deep: is it the right file?"
    return "has a number that is too large to read."
