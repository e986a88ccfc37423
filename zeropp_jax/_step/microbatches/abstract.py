"""The abstract values of the micro-batch analysis, and the actions that it decides on.

A value has up to two versions. The *local* one is what the loss computes from one micro-batch, as
if that were the whole batch. The *whole* one is the micro-batch's part in the whole batch's value.
For `x.mean()` over `k` micro-batches, the whole version is the local one divided by `k`.
"""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jax.extend import core

from zeropp_jax._step.microbatches.matching import BoundJaxpr


class Kind(enum.IntEnum):
    """How a value relates to the whole batch's. If two meet in a loop, the later kind wins."""

    SHARED = enum.auto()  # It has no rows: a weight, a constant, or a count over all micro-batches.
    MIXED = enum.auto()  # No rows, and no sum of them, as a contrastive loss. It is averaged.
    SUM = enum.auto()  # One term of a sum over rows.
    BATCHED = enum.auto()  # The micro-batch's rows of it.
    MIXED_BATCHED = enum.auto()  # Rows that depend on each other, so that their sum is MIXED.
    UNKNOWN = enum.auto()


class Taint(enum.Flag):
    """What has gone into a value. A result inherits the taints of its operands."""

    NONE = 0
    WEIGHTS = enum.auto()
    ARGUMENTS = enum.auto()  # Anything that may differ from step to step.
    BATCH = enum.auto()
    VARYING = enum.auto()  # Something that differs in each micro-batch: state, or a folded key.
    COUNT = enum.auto()  # A total over all micro-batches.
    LOCAL_INDEX = enum.auto()  # Indices of rows within the micro-batch, or random numbers.
    REARRANGED = enum.auto()  # Rows that were joined, padded or sorted, and may be split again.
    PARTIAL = enum.auto()  # Some of the rows only. That ends if they are joined again.
    UNSUPPORTED = enum.auto()  # Rows that are not the whole batch's.
    # These end where the value next meets the batch's rows.
    AVERAGE = enum.auto()  # A MIXED term.
    SELECTED = enum.auto()  # Particular rows.
    POSITIONS = enum.auto()  # An `arange` that has no counterpart in the whole batch.
    # This ends with the whole version.
    PER_CHANNEL = enum.auto()  # Several totals, as in BatchNorm.


REFUSED = Taint.PARTIAL | Taint.UNSUPPORTED


class Use(enum.Enum):
    """Which version of an operand goes into the whole version of a result."""

    LOCAL = enum.auto()
    WHOLE = enum.auto()
    TERM = enum.auto()  # The whole one, divided among the micro-batches.
    MEAN = enum.auto()  # The local one, divided likewise.


@dataclasses.dataclass(frozen=True)
class AbstractValue:
    """What is known of a value without computing it.

    Attributes:
      kind: How it relates to the whole batch's.
      taints: What has gone into it.
      ratio: Its whole version divided by its local one, if that is known while tracing.
      is_zero: Whether both are zero, so that any ratio fits.
      cause: The equation that made it UNKNOWN, PARTIAL or UNSUPPORTED, for the error message.
      whole: For a constant that differs in the whole batch, its value there.
    """

    kind: Kind = Kind.SHARED
    taints: Taint = Taint.NONE
    ratio: float | None = 1
    is_zero: bool = False
    cause: core.JaxprEqn | None = dataclasses.field(default=None, compare=False)
    whole: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_batched(self) -> bool:
        return self.kind in (Kind.BATCHED, Kind.MIXED_BATCHED)

    def tainted(self, taints: Taint) -> Self:
        return dataclasses.replace(self, taints=self.taints | taints)

    def with_ratio(self, ratio: float | None) -> Self:
        return dataclasses.replace(self, ratio=ratio)

    def use_as(self, kind: Kind) -> Use:
        """Chooses the version of this value that goes into a result of the given kind."""
        if kind is Kind.SUM and self.kind is Kind.SHARED:
            return Use.TERM
        if kind is Kind.SUM:
            return Use.MEAN if self.kind in (Kind.MIXED, Kind.MIXED_BATCHED) else Use.WHOLE
        return Use.WHOLE if {kind, self.kind} <= {Kind.SHARED, Kind.BATCHED} else Use.LOCAL

    def used(self, use: Use, count: int) -> Self:
        """Describes the version that `use` chooses, in one of `count` micro-batches."""
        ratio = self.ratio if use in (Use.WHOLE, Use.TERM) else 1
        if ratio is not None and use in (Use.TERM, Use.MEAN):
            ratio /= count
        used = self.with_ratio(1 if self.is_zero else ratio)
        return used.tainted(Taint.AVERAGE) if use is Use.MEAN else used


class Action(NamedTuple):
    """How to evaluate an equation, so that each result gets the versions that it needs.

    Attributes:
      operands: What is known of its operands.
      results: What is known of its results.
      uses: If the equation runs again for its whole version, on which versions of the operands.
      is_merged: Whether that second run takes the place of the local version too.
      scales: For some results, what the whole version is then multiplied by.
      totals: For some results, the reduction over all micro-batches that gives the whole version.
      keys: The operands that are PRNG keys, into which the micro-batch's index is folded.
      guarded: An operand that is zero in an empty micro-batch, where the result is not finite.
      bodies: Its jaxprs, analysed.
      is_entered: Whether those are rewritten too. If not, the equation is bound as it is.
    """

    operands: Sequence[AbstractValue]
    results: Sequence[AbstractValue]
    uses: Sequence[Use] = ()
    is_merged: bool = False
    scales: Mapping[int, float] = {}
    totals: Mapping[int, str] = {}
    keys: Sequence[int] = ()
    guarded: int | None = None
    bodies: Sequence["Body"] = ()
    is_entered: bool = False

    @property
    def changes_local(self) -> bool:
        """Whether even the local results differ from what the equation itself would compute."""
        own = self.is_merged or bool(self.keys) or self.guarded is not None
        return own or any(x.changes_local for body in self.bodies for x in body.actions)


class Body(NamedTuple):
    """An analysed jaxpr: what is known of its inputs and outputs, and each equation's action."""

    bound: BoundJaxpr
    inputs: Sequence[AbstractValue]
    actions: Sequence[Action]
    outputs: Sequence[AbstractValue]


def taints_of(values: Iterable[AbstractValue]) -> Taint:
    return functools.reduce(operator.or_, (x.taints for x in values), Taint.NONE)


def cause_of(values: Iterable[AbstractValue]) -> core.JaxprEqn | None:
    """Picks the equation to blame in an error message. One that is refused outright comes first."""
    causes = sorted((x for x in values if x.cause), key=lambda x: not x.taints & REFUSED)
    return causes[0].cause if causes else None


def common_ratio(values: Iterable[AbstractValue]) -> float | None:
    """Returns the ratio that all nonzero values share, which is also that of their sum."""
    first, *others = [x.ratio for x in values if not x.is_zero] or [1]
    if first is None or not all(x is not None and math.isclose(x, first) for x in others):
        return None
    return first


def join(values: Sequence[AbstractValue], count: int) -> AbstractValue:
    """Describes a value that may be any of these: a loop's carry, or the result of a `cond`."""
    kind = max(x.kind for x in values)
    used = [x.used(x.use_as(kind), count) for x in values]
    is_zero = all(x.is_zero for x in values)
    return AbstractValue(kind, taints_of(used), common_ratio(used), is_zero, cause_of(values))
