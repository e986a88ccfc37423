"""Finds the uses of a weight that leave zeros in its gradient which fill no whole row or column.

Quantization must not leak noise into such zeros, and the flags for rows and columns miss them. A
*cut* is a dimension along which a mask, a slice or a look-up may leave out entries.
"""

from collections.abc import Sequence

from jax.extend import core

from zeropp_jax._interpreter.abstract import AbstractValue, AbstractWeight, weights_in
from zeropp_jax._interpreter.usage import is_scattered
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of


def with_cuts(eqn: core.JaxprEqn, operands: Sequence[AbstractValue]) -> list[AbstractValue]:
    """Returns the operands, with the equation's cuts noted on each weight."""
    cut = {i: x.with_cuts(_cut_dims(eqn, i)) for i, x in weights_in(operands).items()}
    return [cut.get(i, x) for i, x in enumerate(operands)]


def used_elementwise(eqn: core.JaxprEqn, operands: Sequence[AbstractValue]) -> set[int]:
    """Finds the leaves for which the batch may decide, element by element, what gets a gradient."""
    weights = weights_in(operands).items()
    return {s.leaf for i, x in weights if not _uses_whole_rows(eqn, i, x) for s in x.sources}


def _uses_whole_rows(eqn: core.JaxprEqn, operand: int, weight: AbstractWeight) -> bool:
    """Says whether it is a matrix product, or takes whole rows of the leaf, as a look-up does."""
    name = eqn.primitive.name
    if name == "dot_general":
        shape, shared = shape_of(eqn.invars[operand]), eqn.params["dimension_numbers"][1][operand]
        reshaped = weight.moved_by is not None and weight.moved_by.primitive.name == "reshape"
        if shared and reshaped:  # One expert's rows may be no rows of the leaf.
            return all(x.dims[d] for x in weight.views for d, n in enumerate(shape) if n > 1)
        return len(_paired(eqn, operand)) < len(shape)
    if name == "gather":
        dims = _cut_dims(eqn, operand)
        return len(dims) < 2 and all(view.dims[dim] for view in weight.views for dim in dims)
    is_table = all(view.cuts and not is_scattered(view.cuts) for view in weight.views)
    return has_tag(eqn, Tag.PRODUCT) or is_table


def _cut_dims(eqn: core.JaxprEqn, operand: int) -> list[int]:
    """Lists the dimensions of an operand along which the equation may leave out entries."""
    name, params = eqn.primitive.name, eqn.params
    own, dims = shape_of(eqn.invars[operand]), []
    if name in ("mul", "select_n"):
        mask = shape_of(eqn.invars[1 - operand if name == "mul" else 0])
        dims = [dim for dim, size in enumerate(mask) if size > 1]
    elif name == "dot_general":
        dims = _paired(eqn, operand)
    elif (has_tag(eqn, Tag.SLICE) or name == "gather") and operand == 0:
        part = params.get("slice_sizes") or shape_of(eqn.outvars[0])
        dims = [dim for dim, size in enumerate(own) if part[dim] < size]
    elif name == "pad":
        dims = [dim for dim, config in enumerate(params["padding_config"]) if min(config) < 0]
    return [dim for dim in dims if own and own[dim] > 1]


def _paired(eqn: core.JaxprEqn, operand: int) -> list[int]:
    """Lists the dimensions of a product's operand that the other operand has too."""
    contracted, shared = eqn.params["dimension_numbers"]
    return [*contracted[operand], *shared[operand]]
