"""From a file or a dictionary to nested dictionaries of a harmless size."""

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from zeropp_jax._text import read_text

Source = str | os.PathLike[str] | Mapping[str, Any]

_WHAT = "the DeepSpeed config"
_MOST_BYTES, _MOST_LEVELS = 10**6, 32
_MOST_SCANNED = 10**8  # Hjson may go back over a line at each of its punctuation marks.
_TOO_DEEP = f"is nested too deep, by more than {_MOST_LEVELS} levels: is it the right file?"
# A string or a comment, to pass over; or a value without quotes, and the rest of its line.
_UNQUOTED = re.compile(
    r"""
    "(?:[^"\\\n]|\\.)*+"? | (?:\#|//).* | /\*(?s:.*?)(?:\*/|\Z)
    | [:,[]\s*+ (?!(?:true|false|null|-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][+-]?\d++)?)[\s,}\]\#/])
      (?P<word>[^\s"'{}[\],:\#/]++) (?!\s*+:) (?P<rest>.*)
    """,
    re.VERBOSE,
)


class _Repeated(tuple[()]):
    """In place of the value of a key that one object has more than once."""


def read(source: Source) -> tuple[str, Mapping[str, Any]]:
    """What errors call the config, and its content."""
    if isinstance(source, Mapping):
        name, content = _WHAT, source
    elif isinstance(source, str | os.PathLike):
        name = f"{_WHAT} {os.fspath(source)}"
        content = _parse(read_text(Path(source), _WHAT, _MOST_BYTES), name)
    else:
        raise ValueError(
            f"path_or_dict={reprlib.repr(source)} is not valid: use a file's path or a dictionary."
        )
    _check_tree(content, name)
    return name, content


def _parse(text: str, name: str) -> Mapping[str, Any]:
    text = re.sub(r"\r\n?", "\n", text)
    lines = (x for x in text.split("\n") if not x.lstrip().startswith(("#", "//")))
    if sum(len(x) * sum(map(x.count, ",]}#/'")) for x in lines) > _MOST_SCANNED:
        raise ValueError(f"{name} has a line that is too long to parse: break it up.")
    try:
        # Hjson looks for the line before a ''' string, and so needs one.
        content = hjson.loads(f"\n{text}", object_pairs_hook=_object)
    except hjson.HjsonDecodeError as error:
        _check_unquoted(error.doc[: error.pos], name)
        if not error.doc[error.pos :].strip():
            raise ValueError(f"{name} ends too early: it is truncated, or lacks a }}.") from None
        last = "\n" not in error.doc[error.pos :].strip()
        raise ValueError(
            f"{name} is not valid JSON or Hjson{', or is truncated' * last}: see line "
            f"{error.lineno - 1}, column {error.colno}. {error.msg.partition(' %')[0]}"
        ) from None
    except IndexError:
        raise ValueError(f"{name} ends in a comment or a string: it is truncated.") from None
    except RecursionError:
        raise ValueError(f"{name} {_TOO_DEEP}") from None
    except (OverflowError, ValueError):
        raise ValueError(f"{name} has a number that is too large to read.") from None
    if not (isinstance(content, dict) and content):
        raise ValueError(f'{name} is empty, or is not an object such as {{"train_batch_size": 8}}.')
    return content


def _check_unquoted(text: str, name: str) -> None:
    """Hjson takes a word such as `True` for text, to the end of its line, brackets and all."""
    for found in _UNQUOTED.finditer(text):
        if found["word"] and re.search(r"[]}]", found["rest"]):
            line = text.count("\n", 0, found.start("word"))
            raise ValueError(
                f"{name} has {found['word']:.40} in line {line}, which is no JSON value: use true, "
                "false, null, a number such as 0.001, or text in quotes."
            ) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object does not know its own path yet, so its duplicates are only marked."""
    made: dict[str, Any] = {}
    for key, value in pairs:
        made[key] = _Repeated() if key in made else value
    return made


def _check_tree(content: Mapping[str, Any], name: str) -> None:
    level: list[tuple[str, Any]] = [("", content)]
    for _ in range(_MOST_LEVELS):
        below = {}  # By identity, since a caller's dictionary may hold itself.
        for path, x in level:
            if isinstance(x, _Repeated):
                raise ValueError(f"{name} has the duplicate key {path[:-1]}: keep one.")
            for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
                if isinstance(value, Mapping | list | tuple):
                    below[id(value)] = f"{path}{key!s:.100}.", value
        level = list(below.values())
    if level:
        raise ValueError(f"{name} {_TOO_DEEP}")
