"""What the interpreter knows about each primitive. One that is not named here falls back."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

# These only say where an array should be.
PLACEMENTS = frozenset({"device_put", "reshard", "sharding_constraint"})
IDENTITIES = PLACEMENTS | {"copy", "name"}
ELEMENTWISE = IDENTITIES | frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp conj
    convert_element_type cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow real reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt square stop_gradient sub tan tanh xor
    """.split()
)
REDUCTIONS = frozenset(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split()
)
CUMULATIVE = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
REPEATS = frozenset({"broadcast_in_dim", "tile"})
PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "ragged_dot_general"})
CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# These keep each element on its device, so XLA can apply them to masters without moving any.
IN_PLACE = ELEMENTWISE | REDUCTIONS | {"broadcast_in_dim", "squeeze", "transpose"}
_DEFERRABLE = (IN_PLACE | CUMULATIVE | REPEATS | PRODUCTS) | frozenset(
    "concatenate dynamic_slice gather pad reshape rev slice split stack unstack".split()
)


def is_deferrable(eqn: core.JaxprEqn) -> bool:
    """Whether each device can apply an operation to fetched weights, again at each use.

    Its gradient must be linear in its result's, since each device has only a part of that. A
    `custom_vjp` need not be.
    """
    name = eqn.primitive.name
    return name in _DEFERRABLE and (name != "device_put" or len(eqn.outvars) == 1)


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def size_of(var: Any) -> int:
    return math.prod(shape_of(var))


def bytes_of(var: Any) -> int:
    return size_of(var) * var.aval.dtype.itemsize


def placement_spec(eqn: core.JaxprEqn) -> Any:
    """The `PartitionSpec` that one of the `PLACEMENTS` asks for, if it names one."""
    params = eqn.params
    target = params.get("sharding") or params.get("dst_sharding") or params["devices"][0]
    return getattr(target, "spec", None)


def indexed_dim(eqn: core.JaxprEqn) -> int | None:
    """The dimension from which an operation takes single entries, as `w[i]` does, if it is one."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("slice", "dynamic_slice", "split", "unstack"):
        return None
    before = shape_of(eqn.invars[0])
    if len(before) < 2:
        return None
    if name in ("split", "unstack"):
        return params["axis"] if all(size == 1 for size in params.get("sizes", ())) else None
    after = shape_of(eqn.outvars[0])
    changed = [dim for dim in range(len(before)) if before[dim] != after[dim]]
    return changed[0] if len(changed) == 1 and after[changed[0]] == 1 else None


def static_indices(eqn: core.JaxprEqn, dim: int) -> Sequence[int | None]:
    """For each result of such an operation, the entry that it is, or `None` if that is computed."""
    if eqn.primitive.multiple_results:
        return range(len(eqn.outvars))
    return [eqn.params["start_indices"][dim] if eqn.primitive.name == "slice" else None]
