"""Along which dimensions an operation can be done in independent parts.

Results depend on this being exact. It serves three ends: splitting an island over the batch,
following the batch through a program, and taking one layer from an expression of stacks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from zeropp_jax._jaxpr.primitives import CUMULATIVE, ELEMENTWISE, REDUCTIONS, shape_of

Shape = tuple[int, ...]
OperandDims = tuple[int | None, ...]
Lanes = dict[int, OperandDims]
_Rule = Callable[[dict[str, Any], Sequence[Shape], Shape], Lanes]


def parallel_dims(eqn: core.JaxprEqn) -> Lanes:
    """For each such dimension of the results, the one of each operand that is split with it.

    `None` stands for an operand that every part needs whole.
    """
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or (eqn.primitive.name == "device_put" and len(eqn.outvars) > 1):
        return {}
    shapes = [shape_of(var) for var in eqn.invars]
    lanes = rule(eqn.params, shapes, shape_of(eqn.outvars[0]))
    return {out: (*dims, *[None] * (len(shapes) - len(dims))) for out, dims in lanes.items()}


def resized(name: str, params: dict[str, Any], dim: int, size: int) -> dict[str, Any]:
    """An operation's parameters for a part that has `size` entries along `dim` of the result."""

    def changed(key: str, value: int, at: int = dim) -> dict[str, Any]:
        return {key: params[key] and (*params[key][:at], value, *params[key][at + 1 :])}

    if key := {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(name):
        return params | changed(key, size)
    if name == "dynamic_slice":
        return params | changed("slice_sizes", size)
    if name == "tile" and params["reps"][dim] > 1:
        return params | changed("reps", size)
    if name == "slice":
        return (
            params
            | changed("start_indices", 0)
            | changed("limit_indices", size)
            | changed("strides", 1)
        )
    if name == "gather":
        windows = _window_dims(params)
        return params | (changed("slice_sizes", size, windows[dim]) if dim in windows else {})
    return params


def _elementwise(_: Any, shapes: Sequence[Shape], result: Shape) -> Lanes:
    return {
        dim: tuple(dim if shape and shape[dim] == size else None for shape in shapes)
        for dim, size in enumerate(result)
    }


def _all_but(touched: Callable[[dict[str, Any]], Sequence[int]]) -> _Rule:
    """For an operation that works along some dimensions and keeps them."""
    return lambda params, shapes, result: {
        dim: dims
        for dim, dims in _elementwise(params, shapes, result).items()
        if dim not in touched(params)
    }


def _removing(gone: Callable[[dict[str, Any]], Sequence[int]]) -> _Rule:
    return lambda params, shapes, _: dict(
        enumerate((dim,) for dim in range(len(shapes[0])) if dim not in gone(params))
    )


def _slice(_: Any, shapes: Sequence[Shape], result: Shape) -> Lanes:
    return {dim: (dim,) for dim, size in enumerate(result) if shapes[0][dim] == size}


def _broadcast(params: dict[str, Any], shapes: Sequence[Shape], result: Shape) -> Lanes:
    kept = {out: dim for dim, out in enumerate(params["broadcast_dimensions"])}
    return {
        out: (kept[out] if out in kept and shapes[0][kept[out]] == size else None,)
        for out, size in enumerate(result)
    }


def _tile(params: dict[str, Any], shapes: Sequence[Shape], _: Shape) -> Lanes:
    return {
        dim: (dim if times == 1 else None,)
        for dim, times in enumerate(params["reps"])
        if times == 1 or shapes[0][dim] == 1
    }


def _stack(params: dict[str, Any], shapes: Sequence[Shape], _: Shape) -> Lanes:
    return {dim + (dim >= params["axis"]): (dim,) * len(shapes) for dim in range(len(shapes[0]))}


def _reshape(params: dict[str, Any], shapes: Sequence[Shape], result: Shape) -> Lanes:
    if params["dimensions"] is not None or 0 in result:
        return {}
    before = shapes[0]
    starts = {(math.prod(before[:dim]), size): dim for dim, size in enumerate(before)}
    found = {out: starts.pop((math.prod(result[:out]), n), None) for out, n in enumerate(result)}
    return {out: (dim,) for out, dim in found.items() if dim is not None or result[out] == 1}


def _dot(params: dict[str, Any], shapes: Sequence[Shape], _: Shape) -> Lanes:
    contracted, shared = params["dimension_numbers"]
    left, right = (
        [dim for dim in range(len(shapes[i])) if dim not in (*contracted[i], *shared[i])]
        for i in (0, 1)
    )
    free = [*((dim, None) for dim in left), *((None, dim) for dim in right)]
    return dict(enumerate([*zip(*shared, strict=True), *free]))


def _ragged_dot(params: dict[str, Any], shapes: Sequence[Shape], _: Shape) -> Lanes:
    """Its rows are independent once each part has its own group sizes, which an island makes."""
    numbers = params["ragged_dot_dimension_numbers"]
    (contracted, _), (shared, _) = numbers.dot_dimension_numbers
    rows = tuple(numbers.lhs_ragged_dimensions) == (0,) and tuple(contracted) == (1,)
    plain = len(shapes[0]) == 2 and not shared and params["group_offset"] is None
    return {0: (0,)} if rows and plain else {}


def _convolution(params: dict[str, Any], *_: Any) -> Lanes:
    numbers = params["dimension_numbers"]
    return {numbers.out_spec[0]: (numbers.lhs_spec[0],)} if params["batch_group_count"] == 1 else {}


def _window_dims(params: dict[str, Any]) -> dict[int, int]:
    """For each dimension of a gather's result that a slice fills, the operand's."""
    numbers = params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(len(params["slice_sizes"])) if dim not in gone]
    return dict(zip(numbers.offset_dims, kept, strict=True))


def _gather(params: dict[str, Any], shapes: Sequence[Shape], result: Shape) -> Lanes:
    numbers, windows = params["dimension_numbers"], _window_dims(params)
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    indexed = (out for out in range(len(result)) if out not in windows)
    return {out: (paired.get(dim), dim) for dim, out in enumerate(indexed)} | {
        out: (dim,)
        for out, dim in windows.items()
        if result[out] == shapes[0][dim] and dim not in numbers.start_index_map
    }


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _removing(lambda params: params["axes"])),
    **dict.fromkeys(CUMULATIVE | {"split"}, _all_but(lambda params: [params["axis"]])),
    "broadcast_in_dim": _broadcast,
    "concatenate": _all_but(lambda params: [params["dimension"]]),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _slice,
    "gather": _gather,
    "pad": _all_but(lambda params: [d for d, x in enumerate(params["padding_config"]) if any(x)]),
    "ragged_dot_general": _ragged_dot,
    "reshape": _reshape,
    "rev": _all_but(lambda params: params["dimensions"]),
    "slice": _slice,
    "squeeze": _removing(lambda params: params["dimensions"]),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda params, *_: {out: (d,) for out, d in enumerate(params["permutation"])},
    "unstack": _removing(lambda params: [params["axis"]]),
}
