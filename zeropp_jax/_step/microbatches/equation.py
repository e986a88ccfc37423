"""An equation of a micro-batch's trace, paired with the same one in the whole batch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of, size_of
from zeropp_jax._step.microbatches.abstract import AbstractValue, Taint, taints_of
from zeropp_jax._step.microbatches.split import BatchSplit


class MatchedEqn(NamedTuple):
    """An equation, and all that a rule needs to know about its context.

    Attributes:
      eqn: The equation in the micro-batch's trace.
      whole: The one in the whole batch's, if any matches.
      operands: What is known of its operands.
      split: How the batch is split.
      in_row_loop: Whether it is inside a scan over the rows, whose iterations each see a few.
    """

    eqn: core.JaxprEqn
    whole: core.JaxprEqn | None
    operands: Sequence[AbstractValue]
    split: BatchSplit
    in_row_loop: bool

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def taints(self) -> Taint:
        return taints_of(self.operands)

    @property
    def has_effects(self) -> bool:
        """Whether running it twice would show. A collective's effect only names its axes."""
        return any(type(x).__name__ != "NamedAxisEffect" for x in self.eqn.effects)

    def has_tag(self, tags: Tag) -> bool:
        return has_tag(self.eqn, tags)

    def operand_batch_dims(self) -> list[list[int]]:
        """Lists, for each operand, the dimensions that are longer in the whole batch."""
        return list(map(_longer_dims, self.eqn.invars, (self.whole or self.eqn).invars))

    def result_batch_dims(self) -> list[list[int]]:
        """Lists, for each result, the dimensions that are longer in the whole batch."""
        return list(map(_longer_dims, self.eqn.outvars, (self.whole or self.eqn).outvars))


def _longer_dims(ours: Any, theirs: Any) -> list[int]:
    if len(shape_of(ours)) != len(shape_of(theirs)):
        return [0] if size_of(ours) != size_of(theirs) else []
    sizes = enumerate(zip(shape_of(ours), shape_of(theirs), strict=True))
    return [dim for dim, (a, b) in sizes if a != b]
