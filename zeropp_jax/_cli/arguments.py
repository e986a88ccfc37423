"""The argument parser, and the types of options that several commands share."""

import argparse
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

_NUMBER = r"((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*"
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_BYTES = r"([kKmMgGtT]?)(i?)"
_MOST = 10**18


class Parser(argparse.ArgumentParser):
    """Takes `--a_b` as `--a-b` too, takes no abbreviations, and reports an error in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        dashed = [name.replace("_", "-") for name in names if name.startswith("--") and "_" in name]
        return super().add_argument(*names, *dashed, **options)

    def add_seconds(self, name: str, default: int, meaning: str, least: int = 1) -> None:
        """Adds an option that takes a duration."""
        parse, text = whole_number(least), f"{meaning} (default: {default})"
        self.add_argument(name, type=parse, default=default, metavar="SECONDS", help=text)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """Returns an `argparse` type for the integers from `least` to `most`."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return parse


port = whole_number(1, 2**16 - 1)


def limit(text: str) -> int | None:
    """Parses a number of hosts or slots. As in DeepSpeed, -1 stands for all."""
    return None if text == "-1" else whole_number(1)(text)


def rest(words: list[str], what: str) -> list[str]:
    """Returns the words after the options, without a leading `--`. `what` names them in errors."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words or not words[0]:
        raise ValueError(f"there is no {what} to run: name one after the options")
    return words


def count(text: str, least: int = 1) -> int:
    """Parses a count of parameters, in which `70B` is 70 billion."""
    if match := re.fullmatch(rf"{_NUMBER}([kmbgt]?)", text.strip(), re.IGNORECASE):
        value = Decimal(match[1]) * 1000 ** _PREFIXES[match[2].lower().replace("b", "g")]
        if least <= value <= _MOST and value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 70B, 1.5B, 124M or 7e9")


def size(text: str) -> int:
    """Parses a size into bytes. A bare number is refused, since it probably means gigabytes."""
    match = re.fullmatch(rf"{_NUMBER}{_BYTES}(B|(?<=[kKmMgGtTi])|(?<=[kmgti])b)", text.strip())
    if match and 1 <= (value := _scaled(match)) <= _MOST:
        return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 16GiB")


def rate(text: str) -> float:
    """Parses a bandwidth into bytes a second. `Gb` and `Gbit` are bits, and `GB` is bytes."""
    match = re.fullmatch(rf"{_NUMBER}{_BYTES}((?i:bits?)|b|B)(?:/s|ps)?", text.strip())
    if match and 0 < (value := _scaled(match)) <= _MOST:
        return float(value if match[4] == "B" else value / 8)
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100Gbit or 12.5GB/s")


def _scaled(match: re.Match[str]) -> Decimal:
    return Decimal(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES[match[2].lower()]
