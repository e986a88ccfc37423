"""The decisions that analysis hands to execution, one for each equation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zeropp_jax._interpreter.batch_dims import AbstractArray
from zeropp_jax._interpreter.operation import DeferredOp
from zeropp_jax._jaxpr.higher_order import HigherOrder
from zeropp_jax._jaxpr.parallel_dims import OperandDims


class Bind(NamedTuple):
    """Leave the equation to XLA, and with it the gradients of any weights among its operands.

    Attributes:
      gather: Whether those weights are all-gathered first. If not, XLA reads their masters.
    """

    gather: bool = True


class Defer(NamedTuple):
    """Compute nothing yet. Each result is a weight, whose `ops` run after its all-gather."""

    ops: list[list[DeferredOp]]


class SliceLayer(NamedTuple):
    """Take layers from the shards of a stacked weight, so that only those are communicated.

    Attributes:
      dim: The dimension that numbers the layers.
      indices: Each result's layer, or `None` if an operand says which.
    """

    dim: int
    indices: Sequence[int | None]


class Island(NamedTuple):
    """Run it in a `shard_map` over these dimensions, which all-gathers its weights."""

    operand_dims: OperandDims
    result_dim: int


class UserIsland:
    """All-gather the weights inside the user's own `shard_map`, which serves as the island."""


class Global(NamedTuple):
    """Run it on whole weights and the global batch, and keep each device's partial gradient.

    Attributes:
      operands: The batch dimension or the origin of each.
      results: The same for each result's cotangent.
      derived: The results that are weights again.
      sizes: Those of the weights among the operands.
      is_reverse_only: Whether it needs no forward derivative, or has none anyway.
      is_linear: Whether its backward pass is certain to be linear.
    """

    operands: Sequence[AbstractArray]
    results: Sequence[AbstractArray]
    derived: Sequence[int]
    sizes: frozenset[int] = frozenset()
    is_reverse_only: bool = True
    is_linear: bool = True


class Enter(NamedTuple):
    """Build a `jit`, `remat`, `scan`, `cond` or `while` again, and interpret its jaxprs.

    Attributes:
      nested: The jaxprs, and how the operands map to them.
      bodies: The actions for each body.
      passed: Maps each result that is an unchanged weight to the operand that it equals.
      test: The actions for a `while`'s test.
      gathered: The operands that cannot enter as weights, and are all-gathered whole beforehand.
      unfetched: The operands whose weights no body all-gathers, so that none need be prefetched.
      derived_operands: Those of `gathered` that go in as derived weights.
      derived_results: The results that come out as such.
    """

    nested: HigherOrder
    bodies: Sequence[Sequence["Action"]]
    passed: Mapping[int, int] = {}
    test: Sequence["Action"] = ()
    gathered: Sequence[int] = ()
    unfetched: Sequence[int] = ()
    derived_operands: Sequence[int] = ()
    derived_results: Sequence[int] = ()


Action = Bind | Defer | SliceLayer | Island | UserIsland | Global | Enter
