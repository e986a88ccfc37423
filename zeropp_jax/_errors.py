"""Tells the user when a step sends or holds much more than the plan promises."""

import inspect
import warnings
from pathlib import Path


class FallbackWarning(UserWarning):
    """A result is exact, but costs more than the plan promises.

    A large parameter meets an operation that is left to XLA, and so is not compressed, or offloaded
    state is on a device as a whole.
    """


class FallbackError(ValueError):
    """What `FallbackWarning` becomes under `strict=True`."""


def announce(message: str, *, strict: bool) -> None:
    """`message` ends in a remedy, without a full stop."""
    if strict:
        raise FallbackError(f"{message}, or accept the traffic with strict=False.")
    warn(f"{message}. Zero.report lists every leaf.", FallbackWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first caller outside this package."""
    ours = (Path(x.filename).is_relative_to(Path(__file__).parent) for x in inspect.stack(0))
    level = next((level for level, own in enumerate(ours, 1) if not own), 1)
    warnings.warn(message, category, stacklevel=level)
