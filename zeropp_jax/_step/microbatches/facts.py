"""What is known of a micro-batch's value, and what is to be done with an equation.

A value has up to two versions. The *local* one is what the loss computes from one micro-batch, as
if that were all. The *whole* one is the micro-batch's part in the whole batch's value.
"""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

from zeropp_jax._step.microbatches.matching import Scope


class Kind(enum.IntEnum):
    """What a value is to the whole batch's. Of two that meet in a loop, the later one holds."""

    SHARED = enum.auto()  # It has no rows: a weight, a constant, or a count over all micro-batches.
    MIXED = enum.auto()  # No rows, and no sum of them, as a contrastive loss. It is averaged.
    SUM = enum.auto()  # One term of a sum over rows.
    ROWS = enum.auto()  # Some of its rows.
    MIXED_ROWS = enum.auto()  # Rows that depend on each other, so that their sum is MIXED.
    UNKNOWN = enum.auto()


class Trait(enum.Flag):
    """What has gone into a value."""

    NONE = 0
    WEIGHTS = enum.auto()
    ARGUMENTS = enum.auto()  # Anything that may differ from step to step.
    BATCH = enum.auto()
    OWN = enum.auto()  # Something that differs in each micro-batch: state, or a folded key.
    COUNT = enum.auto()  # A total over all micro-batches.
    NUMBERED = enum.auto()  # The micro-batch's own numbers for its rows, or random ones.
    REARRANGED = enum.auto()  # Rows that were joined, padded or sorted, and may be cut apart again.
    CUT = enum.auto()  # Some of the rows only. That ends if they are joined again.
    UNREADABLE = enum.auto()  # Rows that are not the whole batch's.
    # These end where the value next meets the batch's rows.
    AVERAGE = enum.auto()  # A MIXED term.
    PICK = enum.auto()  # Particular rows.
    POSITIONS = enum.auto()  # An `arange` that has no counterpart in the whole batch.
    # This ends with the whole version.
    PER_CHANNEL = enum.auto()  # Several totals, as in BatchNorm.


REFUSED = Trait.CUT | Trait.UNREADABLE


class Use(enum.Enum):
    """Which version of an operand goes into the whole version of a result."""

    LOCAL = enum.auto()
    WHOLE = enum.auto()
    TERM = enum.auto()  # The whole one, divided among the micro-batches.
    MEAN = enum.auto()  # The local one, likewise.


@dataclasses.dataclass(frozen=True)
class Fact:
    """All that is known of a value.

    Attributes:
      kind: What it is to the whole batch's.
      traits: What has gone into it.
      ratio: Its whole version over its local one, if that is known while tracing.
      is_zero: Whether both are zero, so that any ratio fits.
      cause: The equation that made it UNKNOWN, CUT or UNREADABLE.
      whole: For a constant that differs in the whole batch, its value there.
    """

    kind: Kind = Kind.SHARED
    traits: Trait = Trait.NONE
    ratio: float | None = 1
    is_zero: bool = False
    cause: core.JaxprEqn | None = dataclasses.field(default=None, compare=False)
    whole: Any = dataclasses.field(default=None, compare=False)

    @property
    def has_rows(self) -> bool:
        return self.kind in (Kind.ROWS, Kind.MIXED_ROWS)

    def use_as(self, kind: Kind) -> Use:
        """How it goes into a value of this kind."""
        if kind is Kind.SUM and self.kind is Kind.SHARED:
            return Use.TERM
        if kind is Kind.SUM:
            return Use.MEAN if self.kind in (Kind.MIXED, Kind.MIXED_ROWS) else Use.WHOLE
        return Use.WHOLE if {kind, self.kind} <= {Kind.SHARED, Kind.ROWS} else Use.LOCAL

    def used(self, use: Use, count: int) -> "Fact":
        """With the ratio that it has in this use, by one of `count` micro-batches."""
        ratio = self.ratio if use in (Use.WHOLE, Use.TERM) else 1
        if ratio is not None and use in (Use.TERM, Use.MEAN):
            ratio /= count
        traits = self.traits | (Trait.AVERAGE if use is Use.MEAN else Trait.NONE)
        return dataclasses.replace(self, ratio=1 if self.is_zero else ratio, traits=traits)


@dataclasses.dataclass(frozen=True)
class Step:
    """What to do with an equation.

    Attributes:
      operands: What is known of those.
      results: The same.
      uses: If the equation runs again for its whole version, on which versions of the operands.
      is_merged: Whether that takes the place of the local version too.
      scales: For some results, what the whole version is then multiplied by.
      totals: For some results, the reduction over all micro-batches that gives the whole version.
      keys: The operands that are to be folded with the micro-batch's number.
      guarded: An operand that is zero in an empty micro-batch, where the result is not finite.
      bodies: Its own programs, which are rewritten too if `is_entered`.
    """

    operands: Sequence[Fact]
    results: Sequence[Fact]
    uses: Sequence[Use] = ()
    is_merged: bool = False
    scales: Mapping[int, float] = dataclasses.field(default_factory=dict)
    totals: Mapping[int, str] = dataclasses.field(default_factory=dict)
    keys: Sequence[int] = ()
    guarded: int | None = None
    bodies: Sequence["Body"] = ()
    is_entered: bool = False

    @property
    def changes_local(self) -> bool:
        own = self.is_merged or bool(self.keys) or self.guarded is not None
        return own or any(body.changes_local for body in self.bodies)


@dataclasses.dataclass(frozen=True)
class Body:
    """A program, with a step for each equation."""

    scope: Scope
    inputs: Sequence[Fact]
    steps: Sequence[Step]
    outputs: Sequence[Fact]

    @functools.cached_property
    def changes_local(self) -> bool:
        return any(step.changes_local for step in self.steps)


def traits_of(facts: Iterable[Fact]) -> Trait:
    return functools.reduce(operator.or_, (x.traits for x in facts), Trait.NONE)


def cause_of(facts: Iterable[Fact]) -> core.JaxprEqn | None:
    causes = sorted((x for x in facts if x.cause), key=lambda x: not x.traits & REFUSED)
    return causes[0].cause if causes else None


def common_ratio(facts: Iterable[Fact]) -> float | None:
    """The ratio of their sum."""
    first, *others = [x.ratio for x in facts if not x.is_zero] or [1]
    if first is None or not all(x is not None and math.isclose(x, first) for x in others):
        return None
    return first


def either(facts: Sequence[Fact], count: int) -> Fact:
    """A value that may be any of these: a loop's carry, or a branch's result."""
    kind = max(x.kind for x in facts)
    used = [x.used(x.use_as(kind), count) for x in facts]
    is_zero = all(x.is_zero for x in facts)
    return Fact(kind, traits_of(used), common_ratio(used), is_zero, cause_of(facts))
