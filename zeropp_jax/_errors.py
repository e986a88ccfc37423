"""Tells the user when a step sends or holds much more than the plan promises."""

import inspect
import warnings
from pathlib import Path


class FallbackWarning(UserWarning):
    """A result is exact, but costs more than the plan promises.

    Either a large parameter meets an operation that is left to XLA's partitioner, so that every
    device holds all of it, or a device has to hold its whole shard of some offloaded state.
    """


class FallbackError(ValueError):
    """Raised in place of `FallbackWarning` if the plan has `strict=True`."""


def announce(message: str, *, strict: bool) -> None:
    """Reports a fallback: as an error if the plan is strict, and else as a warning."""
    if strict:
        raise FallbackError(f"{message} To accept the cost, use strict=False.")
    warn(message, FallbackWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the first caller outside this package."""
    ours = (Path(x.filename).is_relative_to(Path(__file__).parent) for x in inspect.stack(0))
    level = next((level for level, own in enumerate(ours, 1) if not own), 1)
    warnings.warn(message, category, stacklevel=level)
