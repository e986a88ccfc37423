"""Text for a language model to train on."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def read_text(path: Path | None) -> str:
    """Returns a file's text, or else the language reference that Python's `help()` shows."""
    if path is None:
        # Topics quote each other. Without the repeats, held-out text really is unseen.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}): convert it, say with iconv."
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{path} has NUL bytes, so it is not UTF-8 text: convert it, say with iconv."
        )
    return re.sub(r"\r\n?", "\n", text)


def split(ids: Iterable[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits a text's tokens into the first 95% to train on, and the rest to validate on."""
    tokens = np.fromiter(ids, np.int32)
    held_out = len(tokens) // 20
    if held_out < length:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but holding out 5% of it needs {20 * length}: "
            "use a longer text or a shorter --context."
        )
    return tokens[:-held_out], tokens[-held_out:]


def batches(
    tokens: np.ndarray, rows: int, length: int, seed: int | np.random.Generator
) -> Iterator[np.ndarray]:
    """Yields batches of windows at random offsets. A generator's state is the position in them."""
    rng = np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length)
    while True:
        yield windows[rng.integers(len(windows), size=rows)]
