"""Numbers with units, as options."""

import argparse
import re
from decimal import Decimal

_NUMBER = r"((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*"
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_BYTES = r"([kKmMgGtT]?)(i?)"
_MOST = 10**18


def count(text: str, least: int = 1) -> int:
    """`70B` is 70 billion."""
    if match := re.fullmatch(rf"{_NUMBER}([kmbgt]?)", text.strip(), re.IGNORECASE):
        value = _number(match[1]) * 1000 ** _PREFIXES[match[2].lower().replace("b", "g")]
        if least <= value <= _MOST and value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 70B, 1.5B, 124M or 7e9")


def size(text: str) -> int:
    """In bytes. A bare number is refused, since it is more likely to mean gigabytes."""
    match = re.fullmatch(rf"{_NUMBER}{_BYTES}(B|(?<=[kKmMgGtTi])|(?<=[kmgti])b)", text.strip())
    if match and 1 <= (value := _scaled(match)) <= _MOST:
        return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 16GiB")


def rate(text: str) -> float:
    """In bytes a second. `Gb` and `Gbit` are bits, and `GB` is bytes."""
    match = re.fullmatch(rf"{_NUMBER}{_BYTES}((?i:bits?)|b|B)(?:/s|ps)?", text.strip())
    if match and 0 < (value := _scaled(match)) <= _MOST:
        return float(value if match[4] == "B" else value / 8)
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100Gbit or 12.5GB/s")


def _number(text: str) -> Decimal:
    return Decimal(text.replace("_", ""))


def _scaled(match: re.Match[str]) -> Decimal:
    return _number(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES[match[2].lower()]
