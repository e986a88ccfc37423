"""Optimizer state that lives in pinned host memory, and visits its device a piece at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._errors import announce
from zeropp_jax._optim.chunked_update import Stream, Sweep
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.tree import (
    PyTree,
    is_offloaded,
    is_on_host,
    named_arrays,
    split_arrays,
    to_host,
)
from zeropp_jax._sharding.layout import Layout

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
# In elements of one device's shard.
_SMALLEST_SWEPT = 2**10
_PIECE_SIZES = 2**14, 2**23
_PIECES = 256  # Of the whole state, as far as those sizes allow.
_MIXED = " (on a mesh of both Explicit and Auto axes, jit needs out_shardings to leave it there)"


def piece_size(elements: int) -> int:
    """The most that is fetched of one leaf at a time, if a device has so much state."""
    return min(max(elements // _PIECES, _PIECE_SIZES[0]), _PIECE_SIZES[1])


def offloaded_update(
    plan: Plan, f: Callable[..., tuple[PyTree, PyTree]], updates: PyTree, state: PyTree, rest: Any
) -> tuple[PyTree, PyTree]:
    """`f(updates, state, rest)`, which gives new updates and state. Both states are on the host."""
    arrays, rebuild = split_arrays((updates, state, rest))
    avals = [jax.typeof(x).update(memory_space=_DEVICE) for x in arrays]
    made: dict[str, Any] = {}

    def flat(*arrays: Any) -> list[Any]:
        updates, new = f(*rebuild(arrays))
        results, made["rebuild"] = split_arrays((new, updates))
        made["state"] = [(path, x.shape, x.dtype) for path, x in named_arrays(new)]
        return results

    first, leaves = len(split_arrays(updates)[0]), named_arrays(state)
    layouts = {i: plan.layout(*leaf) for i, leaf in enumerate(leaves, first)}
    sizes = {i: math.prod(x.shard_shape) for i, x in layouts.items() if is_offloaded(arrays[i])}
    limit = piece_size(sum(sizes.values()))

    def renews() -> dict[int, int]:
        """A leaf is replaced in place, so its new value must have its type."""
        places = {leaf: i for i, leaf in enumerate(made["state"])}
        found = ((i, places.get((p, x.shape, x.dtype))) for i, (p, x) in enumerate(leaves, first))
        return {i: to for i, to in found if to is not None and sizes.get(i, 0) >= _SMALLEST_SWEPT}

    stream = Stream(flat, avals, renews)
    _announce(
        plan,
        [leaves[i - first][0] for i in stream.whole if sizes[i] > limit],
        "the optimizer does not work on that state element by element",
    )
    _announce(
        plan,
        [leaves[i - first][0] for i in sizes if sizes[i] > limit and not is_on_host(arrays[i])],
        "that state is not in host memory, where tx.init and a restore to zero.abstract put it"
        + _MIXED * bool(plan.mesh_info.mesh.explicit_axes and plan.mesh_info.mesh.auto_axes),
    )

    def sweep(sweep: Sweep, positions: list[int], operands: list[Any]) -> Any:
        # Each is a loop of two turns or more, or XLA would fetch for all of them at once.
        most = min(limit, sizes[positions[0]] // 2)
        held = [to_host(arrays[i]) for i in positions]
        return _sweep(sweep, layouts[positions[0]], most, held, operands)

    fetch = lambda x: jax.device_put(x, _DEVICE) if is_on_host(x) else x  # noqa: E731
    state, updates = made["rebuild"](stream.run(arrays, fetch, sweep))
    return updates, _stored(plan, state)


def _stored(plan: Plan, state: PyTree) -> PyTree:
    """`state`, with the leaves that no sweep has written on the host too."""
    arrays, rebuild = split_arrays(state)
    return rebuild(
        to_host(plan.mesh_info.constrain(x, spec)) if is_offloaded(x) and not is_on_host(x) else x
        for x, spec in zip(arrays, plan.specs(state), strict=True)
    )


def _announce(plan: Plan, paths: Sequence[str], reason: str) -> None:
    if paths:
        announce(
            f"With offload=True, a device has to hold all of its shard of {', '.join(paths[:4])}"
            f"{' and more' if len(paths) > 4 else ''} during the update, since {reason}. That is "
            "exact, but saves less memory.",
            strict=plan.strict,
        )


def _sweep(
    sweep: Sweep, layout: Layout, limit: int, state: list[Any], operands: list[Any]
) -> tuple[list[Any], list[Any]]:
    specs = [layout.spec if jnp.ndim(x) else jax.P() for x in operands]
    run = functools.partial(_sweep_shard, sweep, limit)
    return layout.mesh_info.per_device(run, (layout.spec, specs), layout.spec)(state, operands)


def _sweep_shard(
    sweep: Sweep, limit: int, state: list[Any], operands: list[Any]
) -> tuple[list[Any], list[Any]]:
    def compute(state: list[Any], operands: list[Any]) -> Any:
        renewed, results = sweep(jax.device_put(state, _DEVICE), operands)
        return jax.device_put(renewed, _HOST), results

    shape = state[0].shape

    # A result overwrites an operand, as a rule the gradient, and so takes no memory of its own.
    arrays, homes = list(operands), []
    for result in sweep.results:
        wanted = shape, result.aval.dtype  # type: ignore[attr-defined]
        free = (i for i, x in enumerate(arrays) if (x.shape, x.dtype) == wanted and i not in homes)
        homes.append(next(free, len(arrays)))
        arrays += [jnp.zeros(*wanted)] * (homes[-1] == len(arrays))

    # A piece is contiguous: some entries of one dimension, with all of those after it.
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= limit)
    rows = limit // math.prod(shape[dim + 1 :])

    def turn(first: int, count: int, rows: int, index: jax.Array, carry: Any) -> Any:
        *outer, at = jnp.unravel_index(index, (*shape[:dim], count))
        start = [*outer, first + at * rows, *[jnp.zeros_like(at)] * len(shape[dim + 1 :])]
        size = *[1] * dim, rows, *shape[dim + 1 :]

        def take(x: Any) -> Any:
            return lax.dynamic_slice(x, start, size, allow_negative_indices=False) if x.ndim else x

        def put(x: Any, piece: Any) -> Any:
            return lax.dynamic_update_slice(x, piece, start, allow_negative_indices=False)

        current = (dict(enumerate(arrays)) | dict(zip(homes, carry[1], strict=True))).values()
        pieces = jax.tree.map(take, (carry[0], list(current)[: len(operands)]))
        return jax.tree.map(put, carry, compute(*pieces))

    carry, (count, left) = (state, [arrays[i] for i in homes]), divmod(shape[dim], rows)
    for run in [(0, count, rows), *[(count * rows, 1, left)] * (left > 0)]:
        turns = math.prod(shape[:dim]) * run[1]
        carry = lax.fori_loop(0, turns, functools.partial(turn, *run), carry)
    return carry
