"""Tells the user when a step sends or holds much more than the plan promises."""

import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path

from zeropp_jax._plan import Plan


class FallbackWarning(UserWarning):
    """A result is exact, but costs more than the plan promises.

    A large parameter meets an operation that is left to XLA, and so is not compressed, or offloaded
    state is on a device as a whole.
    """


class FallbackError(ValueError):
    """What `FallbackWarning` becomes under `strict=True`."""


def announce_uses(plan: Plan, uses: Iterable[str], uneven_rows: int | None) -> None:
    new = [line for line in dict.fromkeys(uses) if plan.strict or line not in plan._warned]
    if not new:
        return
    plan._warned.update(new)
    remedy = "Use them in a matmul, an embedding look-up, a convolution or elementwise arithmetic"
    if uneven_rows:
        remedy = (
            f"The batch has {uneven_rows} rows, which {plan._grid.size} devices cannot share "
            "equally. Pad and mask it"
        )
    announce(
        plan,
        "These uses of parameters fall back to XLA's partitioner, which is exact but sends their "
        "gradients uncompressed:\n  " + "\n  ".join(new) + f"\n{remedy} instead",
    )


def announce(plan: Plan, message: str) -> None:
    """`message` ends in a remedy, without a full stop."""
    if plan.strict:
        raise FallbackError(f"{message}, or accept the traffic with strict=False.")
    warn(f"{message}. Zero.report lists every leaf.", FallbackWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first caller outside this package."""
    ours = (Path(x.filename).is_relative_to(Path(__file__).parent) for x in inspect.stack(0))
    level = next((level for level, own in enumerate(ours, 1) if not own), 1)
    warnings.warn(message, category, stacklevel=level)
