"""The table of what this package knows about each primitive that has no jaxpr of its own.

To support a primitive, give it an entry in `_TABLE`. One without an entry still runs, but a weight
that it uses falls back to XLA's partitioner. `higher_order.py` describes `scan`, `cond` and the
other primitives that have jaxprs.

The keys are names, since `jax.extend` does not export every primitive.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._jaxpr import parallel_dims as dims


class Tag(enum.Flag):
    """A property of a primitive that some analysis asks about."""

    NONE = 0
    ELEMENTWISE = enum.auto()
    IDENTITY = enum.auto()  # Each result equals the operand at its position.
    PLACEMENT = enum.auto()  # An identity that says where its result should be.
    ELIDED = enum.auto()  # JAX may leave it out of a trace in which it would change nothing.
    MOVE = enum.auto()  # Copies elements of its linear operands, and computes nothing.
    LOCAL = enum.auto()  # A move after which each element of a sharded array is on the same device.
    REPEAT = enum.auto()  # A move that repeats its operand.
    SLICE = enum.auto()  # A move that takes a window of its operand, and keeps the rank.
    INDEX = enum.auto()  # A move that removes dimensions, by taking single entries along them.
    SCATTER = enum.auto()
    CUMULATIVE = enum.auto()
    REDUCTION = enum.auto()
    EXTREME = enum.auto()  # A reduction that picks one of the elements.
    SUM = enum.auto()  # Adds up elements along a dimension.
    ADDITION = enum.auto()
    COMPARISON = enum.auto()  # Of order, not of equality.
    PRODUCT = enum.auto()  # A matrix product or a convolution.
    BILINEAR = enum.auto()  # Linear in either operand while the other is fixed.
    NONNEGATIVE = enum.auto()  # Linear in each operand, with no negative coefficient of its own.
    RANDOM = enum.auto()  # Draws random numbers from the key that is its first operand.


class Rules(NamedTuple):
    """All that is known about a primitive. Each default is safe for any primitive.

    Attributes:
      tags: Its properties.
      parallel: Gives its parallel dimensions. With this rule, the primitive can be an island, and
        can be applied to a weight after the all-gather. Its backward pass must then be linear in
        the cotangent, since each device has only a part of that.
      linear: The operands in which it is jointly linear.
      resize: Adapts its parameters to a part of the result, if they contain the result's shape.
      indices: The operands that index the first one.
      pole: The operand at whose zero it, or its derivative, is not finite.
      summed: Gives the dimensions that it sums over, along which a sum can be left as terms.
    """

    tags: Tag = Tag.NONE
    parallel: dims.DimsRule | None = None
    linear: slice = slice(0)
    resize: dims.ResizeRule = lambda *_: {}
    indices: slice = slice(0)
    pole: int | None = None
    summed: dims.SumRule = lambda *_: []


def _elementwise(tags: Tag = Tag.NONE, **fields: Any) -> Rules:
    return Rules(Tag.ELEMENTWISE | tags, dims.elementwise, **fields)


_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)
_TABLE = {
    """
    abs acos acosh and asin asinh atan atan2 atanh cbrt ceil clamp conj cos cosh eq erf erf_inv erfc
    exp exp2 expm1 floor integer_pow is_finite lgamma log1p logistic max min ne not or
    reduce_precision rem round shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    square tan tanh xor
    """: _elementwise(),
    "add add_any sub": _elementwise(Tag.ADDITION, linear=_ALL),
    "convert_element_type": _elementwise(Tag.ELIDED, linear=_ALL),
    "copy name": _elementwise(Tag.IDENTITY | Tag.ELIDED, linear=_ALL),
    "device_put reshard sharding_constraint": _elementwise(
        Tag.IDENTITY | Tag.ELIDED | Tag.PLACEMENT, linear=_ALL
    ),
    "div": _elementwise(linear=_FIRST, pole=1),
    "ge gt le lt": _elementwise(Tag.COMPARISON),
    "log pow rsqrt sqrt": _elementwise(pole=0),
    "mul": _elementwise(Tag.BILINEAR | Tag.NONNEGATIVE),
    "neg real": _elementwise(linear=_ALL),
    "select_n": _elementwise(Tag.NONNEGATIVE, linear=_REST),
    "stop_gradient": _elementwise(Tag.MOVE, linear=_ALL),
    # Reductions and scans along a dimension.
    "argmax argmin reduce_prod": Rules(Tag.REDUCTION, dims.removing("axes")),
    "reduce_and reduce_max reduce_min reduce_or": Rules(
        Tag.REDUCTION | Tag.EXTREME, dims.removing("axes")
    ),
    "reduce_sum": Rules(
        Tag.REDUCTION | Tag.SUM | Tag.NONNEGATIVE,
        dims.removing("axes"),
        _ALL,
        summed=dims.summed_axes,
    ),
    "cumlogsumexp cummax cummin cumprod": Rules(Tag.CUMULATIVE, dims.all_but("axis")),
    "cumsum": Rules(Tag.CUMULATIVE | Tag.NONNEGATIVE, dims.all_but("axis"), _ALL),
    # Products.
    "conv_general_dilated": Rules(Tag.PRODUCT, dims.convolution, summed=dims.input_features),
    "dot_general": Rules(
        Tag.PRODUCT | Tag.SUM | Tag.BILINEAR | Tag.NONNEGATIVE, dims.dot, summed=dims.contracted
    ),
    "ragged_dot_general": Rules(Tag.PRODUCT, dims.ragged_dot),
    "triangular_solve": Rules(parallel=dims.triangular_solve, linear=slice(1, 2)),
    # Shapes and indexing.
    "broadcast_in_dim": Rules(
        Tag.MOVE | Tag.REPEAT | Tag.LOCAL | Tag.ELIDED, dims.broadcast, _ALL, dims.resize("shape")
    ),
    "concatenate": Rules(Tag.MOVE, dims.all_but("dimension"), _ALL),
    "dynamic_slice": Rules(
        Tag.MOVE | Tag.SLICE, dims.unsliced, _FIRST, dims.resize("slice_sizes"), _REST
    ),
    "gather": Rules(Tag.MOVE | Tag.INDEX, dims.gather, _FIRST, dims.resize_gather, _REST),
    "pad": Rules(Tag.NONNEGATIVE, dims.pad, _ALL),
    "reshape": Rules(Tag.MOVE | Tag.ELIDED, dims.reshape, _ALL, dims.resize("new_sizes")),
    "rev": Rules(Tag.MOVE, dims.all_but("dimensions"), _ALL),
    "slice": Rules(Tag.MOVE | Tag.SLICE, dims.unsliced, _ALL, dims.resize_slice),
    "split": Rules(Tag.MOVE | Tag.SLICE, dims.all_but("axis"), _ALL),
    "squeeze": Rules(
        Tag.MOVE | Tag.INDEX | Tag.LOCAL | Tag.ELIDED, dims.removing("dimensions"), _ALL
    ),
    "stack": Rules(Tag.MOVE, dims.stack, _ALL),
    "tile": Rules(Tag.MOVE | Tag.REPEAT, dims.tile, _ALL, dims.resize_tile),
    "transpose": Rules(Tag.MOVE | Tag.LOCAL, dims.transpose, _ALL),
    "unstack": Rules(Tag.MOVE | Tag.INDEX, dims.removing("axis"), _ALL),
    # A weight that enters one of these falls back. Micro-batches need to know them all the same.
    "dynamic_update_slice": Rules(linear=slice(2), indices=slice(2, None)),
    "fft imag optimization_barrier psum psum_invariant pvary": Rules(linear=_ALL),
    "random_bits random_gamma": Rules(Tag.RANDOM),
    "scatter scatter-sub": Rules(Tag.SCATTER, linear=slice(0, 3, 2), indices=slice(1, 2)),
    "scatter-add": Rules(
        Tag.SCATTER | Tag.SUM,
        linear=slice(0, 3, 2),
        indices=slice(1, 2),
        summed=dims.scattered_updates,
    ),
    "scatter-max scatter-min scatter-mul": Rules(Tag.SCATTER, indices=slice(1, 2)),
}
RULES = {name: entry for names, entry in _TABLE.items() for name in names.split()}


def rules_of(eqn: Any) -> Rules:
    """Returns the table's entry for an equation, or for anything else that has a `primitive`."""
    return RULES.get(eqn.primitive.name, Rules())


def has_tag(eqn: Any, tags: Tag) -> bool:
    """Says whether an equation's primitive has at least one of `tags`."""
    return bool(rules_of(eqn).tags & tags)


def is_splittable(eqn: core.JaxprEqn) -> bool:
    """Says whether a rule gives its parallel dimensions. None covers a `device_put` of many."""
    is_many = has_tag(eqn, Tag.PLACEMENT) and len(eqn.outvars) > 1
    return rules_of(eqn).parallel is not None and not is_many


def parallel_dims(eqn: core.JaxprEqn) -> dims.ParallelDims:
    """Finds the dimensions along which an equation can be computed in independent parts.

    Returns:
      For each such dimension of the results, the dimension of each operand that is split with it,
      or `None` for an operand that every part needs whole.
    """
    rule, shapes = rules_of(eqn).parallel, list(map(shape_of, eqn.invars))
    if rule is None or not is_splittable(eqn):
        return {}
    found = rule(eqn.params, shapes, shape_of(eqn.outvars[0]))
    return {out: (*split, *[None] * (len(shapes) - len(split))) for out, split in found.items()}


def summed_dims(eqn: core.JaxprEqn) -> list[dims.OperandDims]:
    """Lists the ways to split the operands so that the parts' results add up to the whole."""
    return rules_of(eqn).summed(eqn.params, list(map(shape_of, eqn.invars)))


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def size_of(var: Any) -> int:
    return math.prod(shape_of(var))


def bytes_of(var: Any) -> int:
    return size_of(var) * var.aval.dtype.itemsize


def has_dtype(var: Any, kind: Any) -> bool:
    """Says whether a variable's dtype is of a kind, such as `jnp.inexact`."""
    return jnp.issubdtype(var.aval.dtype, kind)


def placement_spec(eqn: core.JaxprEqn) -> Any:
    """Returns the `PartitionSpec` that a placement asks for, or `None` if it names none."""
    params = eqn.params
    target = params.get("sharding") or params.get("dst_sharding") or params["devices"][0]
    return getattr(target, "spec", None)


def indexed_entries(eqn: core.JaxprEqn) -> tuple[int, Sequence[int | None]] | None:
    """Recognizes an equation that takes single entries along one dimension, as `w[i]` does.

    Returns:
      The dimension, and the index that each result has along it, which is `None` if it is computed
      at run time. `None` for any other equation.
    """
    name, params = eqn.primitive.name, eqn.params
    if not (has_tag(eqn, Tag.SLICE) or name == "unstack") or len(shape_of(eqn.invars[0])) < 2:
        return None
    if eqn.primitive.multiple_results:
        is_single = all(size == 1 for size in params.get("sizes", ()))
        return (params["axis"], range(len(eqn.outvars))) if is_single else None
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    changed = [dim for dim in range(len(before)) if before[dim] != after[dim]]
    if len(changed) != 1 or after[changed[0]] != 1:
        return None
    return changed[0], [params["start_indices"][changed[0]] if name == "slice" else None]
