"""Reads users' text files however they were saved."""

import codecs
import contextlib
from pathlib import Path


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {what} {path}: {error.strerror}") from None
    if most_bytes is not None and len(data) > most_bytes:
        raise ValueError(
            f"{what} {path} is too large, above {most_bytes / 1e6:g} MB: is it the right file?"
        )
    return decode(data, f"{what} {path}")


def decode(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark, which is what Windows PowerShell's `>` writes."""
    utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := data.decode("utf-16" if utf16 else "utf-8-sig")):
            return text
    raise ValueError(f"{name} is not UTF-8 text: convert it, say with iconv")
