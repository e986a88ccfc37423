"""Decides which equations make or keep per-device terms, and where those have to be summed."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin, follow_batch, join, scanned
from zeropp_jax._interpreter.partial_sums.shard_maps import Unsummed, find_sums
from zeropp_jax._jaxpr import primitives
from zeropp_jax._jaxpr.higher_order import Form, HigherOrder, higher_order, solve_of
from zeropp_jax._jaxpr.interpret import annotate
from zeropp_jax._jaxpr.parallel_dims import OperandDims
from zeropp_jax._jaxpr.primitives import Tag, has_dtype, has_tag, rules_of, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo

# An array with more than this part of a weight's elements is worth sending with care.
_LARGE = 1 / 16


class Value(NamedTuple):
    """What is known of an array.

    Attributes:
      batch: Its batch dimension, or else its origin.
      is_partial: Whether it is held as terms.
      is_scattered: Whether it may have zeros that fill no whole row or column, as a mask does.
    """

    batch: AbstractArray = Origin.CONSTANT
    is_partial: bool = False
    is_scattered: bool = False

    @classmethod
    def unknown(cls, shape: Sequence[int], batch: AbstractArray = Origin.CONSTANT) -> Self:
        """Describes a whole array that may hold anything."""
        return cls(batch, False, sum(n > 1 for d, n in enumerate(shape) if d != batch) > 1)

    @classmethod
    def cotangent(cls, shape: Sequence[int], batch: AbstractArray, *, is_partial: bool) -> Self:
        return cls(Origin.DATA, True) if is_partial else cls.unknown(shape, batch)


class Whole:
    """Sum any terms among the operands, and leave the equation to XLA."""


class PerDevice(NamedTuple):
    """Compute each device's term of the results.

    Attributes:
      dims: The dimension that is summed over, in each operand that has it.
      terms: The operands that are taken as terms. Any others are summed first.
    """

    dims: OperandDims
    terms: frozenset[int]


class Enter(NamedTuple):
    """Build control flow again, so that terms can pass. `partial` says which results are terms."""

    nested: HigherOrder
    bodies: Sequence[Sequence["Action"]]
    partial: Sequence[bool]


Action = Whole | PerDevice | Enter | Unsummed
Values = Sequence[Value]


class Analysis(NamedTuple):
    """The decisions on a jaxpr.

    Attributes:
      actions: One for each equation.
      outputs: What is known of each output.
      sums_early: Whether a large array's terms are summed on the way, since a use is not linear.
    """

    actions: Sequence[Action]
    outputs: Values
    sums_early: bool


def analyze(
    mesh_info: MeshInfo, jaxpr: core.Jaxpr, inputs: Values, sizes: Collection[int]
) -> Analysis:
    """Analyses a jaxpr. `inputs` leaves out its constants, and `sizes` are those of its weights."""
    consts = [Value.unknown(shape_of(x)) for x in jaxpr.invars[: len(jaxpr.invars) - len(inputs)]]
    scope = _Scope(mesh_info, sizes)
    actions, outputs = scope.walk(jaxpr, [*consts, *inputs])
    if not any(is_large(size, sizes) for size in scope.summed):
        return Analysis(actions, outputs, sums_early=False)
    # To keep its terms for other uses as well would send that array twice.
    actions, outputs = _Scope(mesh_info, sizes, sums_large=True).walk(jaxpr, [*consts, *inputs])
    return Analysis(actions, outputs, sums_early=True)


def is_large(size: int, sizes: Collection[int]) -> bool:
    """Says whether an array counts beside weights of these sizes."""
    return size > _LARGE * max(sizes, default=0)


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Analyses one jaxpr.

    Attributes:
      mesh_info: The devices.
      sizes: Those of the weights.
      sums_large: Whether a large array's terms are summed at its first use, even a linear one.
      summed: Collects the sizes of the arrays whose terms are summed.
    """

    mesh_info: MeshInfo
    sizes: Collection[int]
    sums_large: bool = False
    summed: list[int] = dataclasses.field(default_factory=list)

    def walk(self, jaxpr: Any, inputs: Values) -> tuple[Sequence[Action], Values]:
        return annotate(jaxpr, inputs, self._decide, Value())

    def _decide(self, eqn: core.JaxprEqn, operands: Values) -> tuple[Action, Values]:
        nested = higher_order(eqn)
        if nested and (not nested.is_opaque or nested.form is Form.CUSTOM_DERIVATIVE):
            return self._enter(nested, operands)
        if solver := solve_of(eqn):
            return self._enter(solver[0], [operands[i] for i in solver[1]])
        action = self._sum_over_rows(eqn, operands) or self._linear(eqn, operands)
        pairs = enumerate(zip(operands, eqn.invars, strict=True))
        kept = action.terms if action else ()
        self.summed.extend(size_of(var) for i, (x, var) in pairs if x.is_partial and i not in kept)
        unsummed = find_sums(self.mesh_info, eqn) if eqn.primitive.name == "shard_map" else None
        batches = follow_batch(self.mesh_info, eqn, [x.batch for x in operands])

        def result(i: int) -> Value:
            x = Value.unknown(shape_of(eqn.outvars[i]), batches[i])
            if action or (unsummed and i in unsummed.partial):
                x = Value(Origin.DATA, is_partial=True, is_scattered=True)
            return x._replace(is_scattered=x.is_scattered and _may_scatter(eqn, operands))

        return action or unsummed or Whole(), list(map(result, range(len(eqn.outvars))))

    def _sum_over_rows(self, eqn: core.JaxprEqn, operands: Values) -> PerDevice | None:
        """Splits a sum along the batch. If the batch has been lost, any divisible sum will do."""

        def length(dims: OperandDims) -> int:
            return next(shape_of(eqn.invars[i])[d] for i, d in enumerate(dims) if d is not None)

        options = [x for x in primitives.summed_dims(eqn) if length(x) % self.mesh_info.size == 0]
        if rows := {i: x.batch for i, x in enumerate(operands) if isinstance(x.batch, int)}:
            options = [dims for dims in options if all(dims[i] == d for i, d in rows.items())]
        elif not has_tag(eqn, Tag.PRODUCT) or any(
            x.is_partial or x.batch is Origin.CONSTANT for x in operands
        ):
            return None
        if not (options and _can_hold_terms(eqn.outvars[0])):
            return None
        dims = max(options, key=length)
        linear = range(len(operands))[rules_of(eqn).linear]
        return PerDevice(dims, frozenset(i for i in linear if dims[i] is None))

    def _linear(self, eqn: core.JaxprEqn, operands: Values) -> PerDevice | None:
        """Applies an equation to each term, if it is linear in them and makes no activation."""
        partial = {i for i, x in enumerate(operands) if x.is_partial}
        if not partial or any(isinstance(x.batch, int) for x in operands):
            return None
        largest = max(partial, key=lambda i: size_of(eqn.invars[i]))
        linear = set(range(len(operands))[rules_of(eqn).linear])
        if has_tag(eqn, Tag.BILINEAR) or eqn.primitive.name == "conv_general_dilated":
            linear = {largest}
        before, size = size_of(eqn.invars[largest]), size_of(eqn.outvars[0]) if eqn.outvars else 0
        if not (partial & linear and _adds_up(eqn)) or (
            self.sums_large and is_large(before, self.sizes)
        ):
            return None
        grows = size > before and size not in self.sizes
        if grows and has_tag(eqn, Tag.REPEAT | Tag.ELEMENTWISE | Tag.PRODUCT):
            return None
        return PerDevice((None,) * len(operands), frozenset(linear))

    def _enter(self, nested: HigherOrder, operands: Values) -> tuple[Action, Values]:
        _, consts, carry, stacks = nested.split(operands)
        layers = [x._replace(batch=scanned(x.batch)) for x in stacks]
        while True:  # A total starts as zeros, and becomes terms in the body.
            sums_large = self.sums_large and not nested.is_loop
            inner = dataclasses.replace(self, sums_large=sums_large, summed=[])
            walks = [inner.walk(body, [*consts, *carry, *layers]) for body in nested.bodies]
            outputs = list(map(_join, zip(*(results for _, results in walks), strict=True)))
            joined = list(map(_join, zip(carry, outputs, strict=False)))
            if joined == carry:
                break
            carry = joined
        self.summed.extend(inner.summed)
        results = list(carry)
        for x in outputs[len(carry) :]:
            if nested.form is Form.SCAN and isinstance(x.batch, int):
                x = x._replace(batch=x.batch + 1)
            results.append(x)
        if not (inner.summed or any(x.is_partial for x in (*operands, *results))):
            return Whole(), results
        return Enter(nested, [x for x, _ in walks], [x.is_partial for x in results]), results


def _join(options: Values) -> Value:
    batch = join([x.batch for x in options])
    is_partial = any(x.is_partial for x in options) and not isinstance(batch, int)
    return Value(batch, is_partial, any(x.is_scattered for x in options))


def _can_hold_terms(var: Any) -> bool:
    """Says whether its dtype is wide enough that rounding or wrapping each term changes little."""
    if has_dtype(var, jnp.integer):
        return jax.dtypes.itemsize_bits(var.aval.dtype) >= 32
    return has_dtype(var, jnp.inexact) and jax.dtypes.itemsize_bits(var.aval.dtype) >= 16


def _adds_up(eqn: Any) -> bool:
    """Rules out what the table calls linear, but rounds to integers or fills in a constant."""
    if eqn.primitive.name == "optimization_barrier" or not all(map(_can_hold_terms, eqn.outvars)):
        return False
    if any(has_dtype(x, jnp.integer) for x in eqn.outvars):
        is_exact = has_tag(eqn, Tag.ADDITION | Tag.BILINEAR | Tag.SUM | Tag.LOCAL | Tag.SLICE)
        stays = is_exact or eqn.primitive.name == "reshape"
        return stays and all(x.aval.dtype == eqn.outvars[0].aval.dtype for x in eqn.invars)
    return not abs(eqn.params.get("fill_value") or 0) > 0


def _may_scatter(eqn: core.JaxprEqn, operands: Values) -> bool:
    """Says whether a result may have zeros that fill no whole row or column."""
    if has_tag(eqn, Tag.PRODUCT):
        return False
    if has_tag(eqn, Tag.SCATTER):
        numbers = eqn.params["dimension_numbers"]
        indexed = len(numbers.scatter_dims_to_operand_dims) + len(numbers.operand_batching_dims)
        return (
            indexed > 1
            or operands[0].is_scattered
            or (operands[2].is_partial and operands[2].is_scattered)
        )
    if eqn.primitive.name == "dynamic_update_slice":
        whole, part = map(shape_of, eqn.invars[:2])
        if sum(m > n for m, n in zip(whole, part, strict=True)) > 1:
            return True
    linear = rules_of(eqn).linear
    if eqn.primitive.name in ("mul", "select_n"):
        linear = slice(None)
    return not operands[linear] or any(x.is_scattered for x in operands[linear])
