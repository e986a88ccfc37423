"""Finds the uses of a weight whose gradients have zeros that fill no row and no column."""

from jax.extend import core

from zeropp_jax._interpreter.abstract import AbstractWeight, Fact
from zeropp_jax._interpreter.usage import is_scattered
from zeropp_jax._jaxpr.primitives import PRODUCTS, shape_of


def cut(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact]:
    """The operands, with a note on each weight of where the equation may leave out entries."""
    return [
        x.cut(_cut_dims(eqn, i)) if isinstance(x, AbstractWeight) else x
        for i, x in enumerate(facts)
    ]


def elementwise(eqn: core.JaxprEqn, facts: list[Fact]) -> set[int]:
    """The leaves whose elements an island can reach one by one, as those of a masked bias."""
    weights = ((i, x) for i, x in enumerate(facts) if isinstance(x, AbstractWeight))
    return {s.leaf for i, x in weights if not _reaches_rows(eqn, i, x) for s in x.sources}


def _reaches_rows(eqn: core.JaxprEqn, operand: int, weight: AbstractWeight) -> bool:
    """Whether it is a matrix product, or takes rows of the leaf's own, as those of positions."""
    name = eqn.primitive.name
    if name == "dot_general":
        shape, shared = shape_of(eqn.invars[operand]), eqn.params["dimension_numbers"][1][operand]
        reshaped = weight.moved_by is not None and weight.moved_by.primitive.name == "reshape"
        if shared and reshaped:  # One expert's rows may be no rows of the leaf.
            return all(x.axes[d] for x in weight.parts for d, n in enumerate(shape) if n > 1)
        return len(_paired(eqn, operand)) < len(shape)
    if name == "gather":
        dims = _cut_dims(eqn, operand)
        return len(dims) < 2 and all(part.axes[dim] for part in weight.parts for dim in dims)
    is_table = all(part.cuts and not is_scattered(part.cuts) for part in weight.parts)
    return name in PRODUCTS or is_table


def _cut_dims(eqn: core.JaxprEqn, operand: int) -> list[int]:
    name, params = eqn.primitive.name, eqn.params
    shapes = [shape_of(var) for var in eqn.invars]
    own, dims = shapes[operand], []
    if name in ("mul", "select_n"):
        mask = shapes[1 - operand if name == "mul" else 0]
        dims = [dim for dim, size in enumerate(mask) if size > 1]
    elif name == "dot_general":
        dims = _paired(eqn, operand)
    elif name in ("dynamic_slice", "gather", "slice", "split") and operand == 0:
        part = params.get("slice_sizes") or shape_of(eqn.outvars[0])
        dims = [dim for dim, size in enumerate(own) if part[dim] < size]
    elif name == "pad":
        dims = [dim for dim, config in enumerate(params["padding_config"]) if min(config) < 0]
    return [dim for dim in dims if own and own[dim] > 1]


def _paired(eqn: core.JaxprEqn, operand: int) -> list[int]:
    """The dimensions of a product's operand that the other one has too."""
    contracted, shared = eqn.params["dimension_numbers"]
    return [*contracted[operand], *shared[operand]]
