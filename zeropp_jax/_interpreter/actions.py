"""The decisions that analysis hands to execution, one for each equation."""

import dataclasses
from collections.abc import Mapping

from zeropp_jax._interpreter.operation import Step
from zeropp_jax._jaxpr.parallel_dims import OperandDims


@dataclasses.dataclass(frozen=True)
class Bind:
    """Leave the operation to XLA, and with it the gradients of any weights among its operands.

    Attributes:
      gather: Whether those are gathered first, or computed from their masters and stay sharded.
    """

    gather: bool = True


@dataclasses.dataclass(frozen=True)
class Defer:
    """The results are still weights: apply each one's steps after the fetch."""

    steps: list[list[Step]]


@dataclasses.dataclass(frozen=True)
class Pick:
    """Take layers from a stack along `dim`, before any of it travels."""

    dim: int


@dataclasses.dataclass(frozen=True)
class Island:
    """Run the operation on each device's part of these dimensions, with fetched weights."""

    operand_dims: OperandDims
    result_dim: int


@dataclasses.dataclass(frozen=True)
class OwnIsland:
    """Fetch the weights inside the user's own `shard_map`, which is an island already."""


@dataclasses.dataclass(frozen=True)
class Enter:
    """Interpret the bodies of a `jit`, `remat`, `scan`, `cond` or `while`.

    Attributes:
      bodies: For each of them, the action for each equation.
      gathered: The operands that cannot enter as weights.
      passed: The results that are a weight among the operands, and which one.
      unfetched: The operands of a scan whose weights its body never gathers.
    """

    bodies: tuple[tuple["Action", ...], ...]
    gathered: frozenset[int] = frozenset()
    passed: Mapping[int, int] = dataclasses.field(default_factory=dict)
    unfetched: frozenset[int] = frozenset()


Action = Bind | Defer | Pick | Island | OwnIsland | Enter
