"""Finds equations that depend on where a row is in the batch, as `x[:n]` does.

A micro-batch has some rows of each device, so such an equation would meet other rows than it does
in the whole batch.
"""

import math
from typing import Any

from zeropp_jax._jaxpr.primitives import Tag, shape_of
from zeropp_jax._step.microbatches.abstract import Kind, Taint
from zeropp_jax._step.microbatches.equation import MatchedEqn


def runs_along_rows(at: MatchedEqn) -> bool:
    """Says whether it is a cumulative operation or a sort along the batch dimension."""
    if not (at.has_tag(Tag.CUMULATIVE) or at.name == "sort"):
        return False
    return at.eqn.params.get("axis", at.eqn.params.get("dimension")) in at.result_batch_dims()[0]


def order_taints(at: MatchedEqn, taints: Taint) -> Taint:
    """Updates the taints of a batched result by what the equation does to the order of rows."""
    if at.whole is None or not at.operands:
        return taints | Taint.LOCAL_INDEX
    name, dims = at.name, at.operand_batch_dims()[0]
    if runs_along_rows(at) or name in ("call_hi_primitive", "top_k"):  # As `nonzero` is.
        return taints | Taint.LOCAL_INDEX | Taint.REARRANGED
    if name == "concatenate" and at.eqn.params["dimension"] in at.result_batch_dims()[0]:
        return taints & ~Taint.PARTIAL | Taint.REARRANGED
    if name == "pad" and any(any(at.eqn.params["padding_config"][dim]) for dim in dims):
        return taints | Taint.REARRANGED
    if at.has_tag(Tag.SLICE) and at.operands[0].kind is Kind.SHARED and not dims:
        return taints | Taint.UNSUPPORTED  # Each micro-batch would take the same entries.
    if name == "gather" or at.has_tag(Tag.SCATTER):
        return taints | Taint.UNSUPPORTED if _takes_rows_by_data(at, dims) else taints
    if at.operands[0].kind is not Kind.BATCHED or Taint.REARRANGED in taints or len(dims) != 1:
        return taints
    if (at.has_tag(Tag.SLICE) or name == "dynamic_update_slice") and not at.in_row_loop:
        return taints | Taint.PARTIAL if _drops_rows(at, *dims) else taints
    return taints | Taint.UNSUPPORTED if name == "reshape" and _regroups(at) else taints


def _takes_rows_by_data(at: MatchedEqn, batch_dims: list[int]) -> bool:
    """Says whether its indices count the whole batch's rows, since the loss has not made them."""
    numbers = at.eqn.params["dimension_numbers"]
    dims = numbers.start_index_map if at.name == "gather" else numbers.scatter_dims_to_operand_dims
    is_local = at.in_row_loop or Taint.LOCAL_INDEX in at.operands[1].taints
    return not (is_local or set(dims).isdisjoint(batch_dims))


def _drops_rows(at: MatchedEqn, dim: int) -> bool:
    """Says whether a slice takes other rows in micro-batches than in the whole batch.

    Equal chunks of flattened tokens keep their meaning, and so does every n-th row.
    """
    assert at.whole is not None
    windows = (
        x.invars[1] if at.name == "dynamic_update_slice" else x.outvars[0]
        for x in (at.eqn, at.whole)
    )
    length, (ours, theirs) = shape_of(at.eqn.invars[0])[dim], (shape_of(x)[dim] for x in windows)
    if (ours, theirs) == (length, shape_of(at.whole.invars[0])[dim]):
        return False
    if theirs != ours * at.split.count:
        return True
    stride = (at.eqn.params.get("strides") or {dim: 1})[dim]
    by_stride = stride * ours == length and at.split.per_device % stride == 0
    return length == at.split.microbatch_size and not by_stride


def _regroups(at: MatchedEqn) -> bool:
    """Says whether a reshape makes or flattens groups of rows that micro-batches would divide."""
    assert at.whole is not None
    ours, theirs = ([shape_of(x.invars[0]), shape_of(x.outvars[0])] for x in (at.eqn, at.whole))
    dims = at.operand_batch_dims()[0], at.result_batch_dims()[0]
    if len(dims[1]) != 1 or list(map(len, ours)) != list(map(len, theirs)):
        return False
    sides = [(shape, dim) for shape, (dim,) in zip(theirs, dims, strict=True)]
    return any(_divides_groups(at, *a, *b) for a, b in (sides, sides[::-1]))


def _divides_groups(at: MatchedEqn, flat: Any, flat_dim: int, grouped: Any, dim: int) -> bool:
    """Checks one direction, given two of the whole batch's shapes and their batch dimensions."""
    starts = [math.prod(grouped[:d]) for d in range(len(grouped) + 1)]
    first, last = math.prod(flat[:flat_dim]), math.prod(flat[: flat_dim + 1])
    is_grouping = flat[flat_dim] == at.split.batch_size and {first, last} <= set(starts)
    if not is_grouping or last < starts[dim + 1]:
        return False
    return starts[dim] != first or at.split.per_device % (last // starts[dim + 1]) != 0
