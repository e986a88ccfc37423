"""Rules that say along which dimensions a primitive can be computed in independent parts.

A dimension of a result is *parallel* if splitting the operands, applying the primitive to each
part and concatenating gives the same result. Islands are split along such dimensions, the batch is
followed through them, and one layer is sliced from an expression of stacked weights along them. A
wrong rule gives wrong gradients, so `tests/jaxpr/test_parallel_dims.py` checks every one.

`primitives.py` assigns these rules to primitives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

Params = dict[str, Any]
Shape = tuple[int, ...]
# The dimension along which each operand is split, or `None` if every part needs all of it.
OperandDims = tuple[int | None, ...]
# By dimension of the result. A rule may leave out trailing operands that are not split.
ParallelDims = dict[int, OperandDims]
# Takes the primitive's parameters, the operands' shapes and the first result's shape.
DimsRule = Callable[[Params, Sequence[Shape], Shape], ParallelDims]
# Takes the parameters, a dimension of the result and a part's size. Returns those that change.
ResizeRule = Callable[[Params, int, int], Params]
# Takes the parameters and the operands' shapes. Lists the splits whose results add up to the whole.
SumRule = Callable[[Params, Sequence[Shape]], list[OperandDims]]


def elementwise(_: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    return {
        dim: tuple(dim if shape and shape[dim] == size else None for shape in shapes)
        for dim, size in enumerate(result)
    }


def all_but(param: str) -> DimsRule:
    """Makes the rule for a primitive that works along the dimensions in `param`, and keeps them."""
    return lambda params, shapes, result: {
        dim: dims
        for dim, dims in elementwise(params, shapes, result).items()
        if dim not in _dims(params[param])
    }


def removing(param: str) -> DimsRule:
    """Makes the rule for a primitive that removes the dimensions in `param`."""
    return lambda params, shapes, _: dict(
        enumerate((dim,) for dim in range(len(shapes[0])) if dim not in _dims(params[param]))
    )


def pad(params: Params, *_: Any) -> ParallelDims:
    return {dim: (dim,) for dim, widths in enumerate(params["padding_config"]) if not any(widths)}


def unsliced(_: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    return {dim: (dim,) for dim, size in enumerate(result) if shapes[0][dim] == size}


def broadcast(params: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    mapped = enumerate(params["broadcast_dimensions"])
    sources = {out: dim for dim, out in mapped if shapes[0][dim] == result[out]}
    return {out: (sources.get(out),) for out in range(len(result))}


def tile(params: Params, shapes: Sequence[Shape], _: Shape) -> ParallelDims:
    return {
        dim: (dim if times == 1 else None,)
        for dim, times in enumerate(params["reps"])
        if times == 1 or shapes[0][dim] == 1
    }


def stack(params: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    others = (out for out in range(len(result)) if out != params["axis"])
    return {out: (dim,) * len(shapes) for dim, out in enumerate(others)}


def transpose(params: Params, *_: Any) -> ParallelDims:
    return {out: (dim,) for out, dim in enumerate(params["permutation"])}


def reshape(params: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    """Pairs the dimensions that have the same size and the same number of elements before them."""
    if params["dimensions"] is not None or 0 in result:
        return {}
    before = shapes[0]
    starts = {(math.prod(before[:dim]), size): dim for dim, size in enumerate(before)}
    found = {out: starts.pop((math.prod(result[:out]), n), None) for out, n in enumerate(result)}
    return {out: (dim,) for out, dim in found.items() if dim is not None or result[out] == 1}


def dot(params: Params, shapes: Sequence[Shape], _: Shape) -> ParallelDims:
    summed, shared = params["dimension_numbers"]
    left, right = (
        [dim for dim in range(len(shapes[i])) if dim not in (*summed[i], *shared[i])]
        for i in (0, 1)
    )
    free = [*((dim, None) for dim in left), *((None, dim) for dim in right)]
    return dict(enumerate([*zip(*shared, strict=True), *free]))


def ragged_dot(params: Params, shapes: Sequence[Shape], _: Shape) -> ParallelDims:
    """Splits the rows. Each part needs its own group sizes too, which an island computes."""
    numbers = params["ragged_dot_dimension_numbers"]
    (summed, _), (shared, _) = numbers.dot_dimension_numbers
    rows = tuple(numbers.lhs_ragged_dimensions) == (0,) and tuple(summed) == (1,)
    plain = len(shapes[0]) == 2 and not shared and params["group_offset"] is None
    return {0: (0,)} if rows and plain else {}


def convolution(params: Params, *_: Any) -> ParallelDims:
    numbers = params["dimension_numbers"]
    return {numbers.out_spec[0]: (numbers.lhs_spec[0],)} if params["batch_group_count"] == 1 else {}


def triangular_solve(params: Params, _: Any, result: Shape) -> ParallelDims:
    """Splits a batch of systems, or the right-hand sides."""
    free = len(result) - (1 if params["left_side"] else 2)
    return {dim: (dim, dim) for dim in range(len(result) - 2)} | {free: (None, free)}


def gather(params: Params, shapes: Sequence[Shape], result: Shape) -> ParallelDims:
    """Splits the indices, or a dimension of the operand that every slice takes whole."""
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


def summed_axes(params: Params, _: Any) -> list[OperandDims]:
    return [(dim,) for dim in params["axes"]]


def contracted(params: Params, _: Any) -> list[OperandDims]:
    return list(zip(*params["dimension_numbers"][0], strict=True))


def input_features(params: Params, _: Any) -> list[OperandDims]:
    """In the convolution that gives a kernel's gradient, these are the rows."""
    numbers = params["dimension_numbers"]
    return [(numbers.lhs_spec[1], numbers.rhs_spec[1])] * (params["feature_group_count"] == 1)


def scattered_updates(params: Params, shapes: Sequence[Shape]) -> list[OperandDims]:
    """Splits the indices and the updates. The array that they are added to becomes terms."""
    numbers = params["dimension_numbers"]
    indexed = (dim for dim in range(len(shapes[2])) if dim not in numbers.update_window_dims)
    paired = numbers.scatter_indices_batching_dims
    return [(None, own, dim) for own, dim in enumerate(indexed) if own not in paired]


def resize(param: str) -> ResizeRule:
    """Makes the rule for a primitive that has its result's shape in `param`."""
    return lambda params, dim, size: _with_entries(params, dim, **{param: size})


def resize_tile(params: Params, dim: int, size: int) -> Params:
    return _with_entries(params, dim, reps=size) if params["reps"][dim] > 1 else {}


def resize_slice(params: Params, dim: int, size: int) -> Params:
    return _with_entries(params, dim, start_indices=0, limit_indices=size, strides=1)


def resize_gather(params: Params, dim: int, size: int) -> Params:
    windows = _window_dims(params)
    return _with_entries(params, windows[dim], slice_sizes=size) if dim in windows else {}


def _with_entries(params: Params, dim: int, **entries: int) -> Params:
    """Replaces the entry at `dim` in some parameters. One that is `None` stays so."""
    olds = {name: params[name] for name in entries if params[name] is not None}
    return {name: (*old[:dim], entries[name], *old[dim + 1 :]) for name, old in olds.items()}


def _dims(value: int | Sequence[int]) -> Sequence[int]:
    return value if isinstance(value, Sequence) else [value]


def _window_dims(params: Params) -> dict[int, int]:
    """Maps each dimension of a gather's result that the slices fill to the operand's dimension."""
    numbers = params["dimension_numbers"]
    removed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    remaining = [dim for dim in range(len(params["slice_sizes"])) if dim not in removed]
    return dict(zip(numbers.offset_dims, remaining, strict=True))
