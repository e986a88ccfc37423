"""An equation of a micro-batch's program, beside the whole batch's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._jaxpr.primitives import shape_of, size_of
from zeropp_jax._step.microbatches.facts import Fact
from zeropp_jax._step.microbatches.split import Split


@dataclasses.dataclass(frozen=True)
class Site:
    """An equation in its context.

    Attributes:
      eqn: The micro-batch's.
      whole: The whole batch's, if one matches.
      facts: What is known of its operands.
      split: How the batch is split.
      in_row_loop: Whether a scan over the rows encloses it, whose turns each see a few of them.
    """

    eqn: core.JaxprEqn
    whole: core.JaxprEqn | None
    facts: Sequence[Fact]
    split: Split
    in_row_loop: bool

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def grown_operands(self) -> list[list[int]]:
        theirs = self.whole.invars if self.whole else self.eqn.invars
        return list(map(grown_dims, self.eqn.invars, theirs))

    def grown_results(self) -> list[list[int]]:
        theirs = self.whole.outvars if self.whole else self.eqn.outvars
        return list(map(grown_dims, self.eqn.outvars, theirs))


def grown_dims(ours: Any, theirs: Any) -> list[int]:
    """The dimensions of a variable that are longer in the whole batch."""
    if len(shape_of(ours)) != len(shape_of(theirs)):
        return [0] if size_of(ours) != size_of(theirs) else []
    sizes = enumerate(zip(shape_of(ours), shape_of(theirs), strict=True))
    return [dim for dim, (a, b) in sizes if a != b]


def has_effects(eqn: core.JaxprEqn) -> bool:
    """Whether running it twice would show. A collective's effect only names its axes."""
    return any(type(x).__name__ != "NamedAxisEffect" for x in eqn.effects)


def is_inexact(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)
