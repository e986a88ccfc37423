"""Updates optimizer state that lives in pinned host memory, one chunk at a time on the device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._errors import announce
from zeropp_jax._jaxpr.inline import flatten
from zeropp_jax._optim.chunked_update import ChunkedUpdate, FusedGroup
from zeropp_jax._plan import Plan
from zeropp_jax._pytree import tree

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
# In elements of one device's shard.
_SMALLEST_CHUNKED = 2**10
_CHUNK_SIZES = 2**14, 2**23
_CHUNKS = 256  # Of the whole state, as far as those sizes allow.


def offloaded_update(
    plan: Plan, update: Callable[..., Any], /, updates: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Runs an Optax `update` on state in host memory, and leaves the new state there.

    It warns of state that a device has to hold whole all the same, or raises if the plan is strict.
    """
    arrays, rebuild = tree.split_arrays((updates, state, params, extra))
    avals = [jax.typeof(x).update(memory_space=_DEVICE) for x in arrays]

    def flat(*arrays: Any) -> tuple[list[Any], Any]:
        *args, extra = rebuild(arrays)
        updates, new = update(*args, **extra)
        outputs = {(p, x.shape, x.dtype): i for i, (p, x) in enumerate(tree.named_arrays(new))}
        results, rebuild_results = tree.split_arrays((new, updates))
        return results, (rebuild_results, outputs)

    (jaxpr, consts), (rebuild_out, outputs) = tree.trace_with_aux(flat, lambda f: flatten(f, avals))
    leaves = enumerate(tree.named_arrays(state), len(tree.named_arrays(updates)))
    paths = {i: path for i, (path, x) in leaves if tree.is_offloaded(x)}
    layouts = {i: plan.layout(path, arrays[i]) for i, path in paths.items()}
    sizes = {i: math.prod(x.shard_shape) for i, x in layouts.items()}
    limit = min(max(sum(sizes.values()) // _CHUNKS, _CHUNK_SIZES[0]), _CHUNK_SIZES[1])

    # A leaf is updated in place, so its new value must have its path and its type.
    found = {i: outputs.get((path, arrays[i].shape, arrays[i].dtype)) for i, path in paths.items()}
    in_place = {
        i: to for i, to in found.items() if to is not None and sizes[i] >= _SMALLEST_CHUNKED
    }
    chunked = ChunkedUpdate(jaxpr, consts, in_place)

    reason = "the optimizer does not work on that state element by element"
    _announce(plan, [paths[i] for i in chunked.whole if sizes[i] > limit], reason)
    reason = "that state is not in host memory, where tx.init and a restore to zero.abstract put it"
    if plan.mesh_info.mesh.explicit_axes and plan.mesh_info.mesh.auto_axes:
        reason += " (on a mesh of both Explicit and Auto axes, jit needs out_shardings for that)"
    on_device = [i for i in sizes if sizes[i] > limit and not tree.is_on_host(arrays[i])]
    _announce(plan, [paths[i] for i in on_device], reason)

    def run_group(group: FusedGroup, positions: list[int], operands: list[Any]) -> Any:
        # Each loop has two iterations or more, or XLA would fetch for all groups at once.
        run = functools.partial(_run_in_chunks, group, min(limit, sizes[positions[0]] // 2))
        spec, held = layouts[positions[0]].spec, [tree.to_host(arrays[i]) for i in positions]
        specs = [spec if jnp.ndim(x) else jax.P() for x in operands]
        return plan.mesh_info.per_device(run, (spec, specs), spec)(held, operands)

    def store(path: str, x: jax.Array) -> jax.Array:
        if not tree.is_offloaded(x) or tree.is_on_host(x):
            return x
        return tree.to_host(plan.mesh_info.constrain(x, plan.layout(path, x).spec))

    fetch = lambda x: jax.device_put(x, _DEVICE) if tree.is_on_host(x) else x  # noqa: E731
    state, updates = rebuild_out(chunked.run(arrays, fetch, run_group))
    return updates, tree.map_arrays(store, state)


def _announce(plan: Plan, paths: Sequence[str], reason: str) -> None:
    if paths:
        announce(
            f"With offload=True, a device has to hold all of its shard of {', '.join(paths[:4])}"
            f"{' and more' if len(paths) > 4 else ''} during the update, since {reason}. That is "
            "exact, but saves less memory.",
            strict=plan.strict,
        )


def _run_in_chunks(group: FusedGroup, limit: int, state: list[Any], operands: list[Any]) -> Any:
    """Runs a group on one device's shards, and fetches at most `limit` elements of each at a time.

    Returns:
      The group's new state, in host memory, and its other results, on the device.
    """
    shape = state[0].shape

    # A result overwrites an operand, as a rule the gradient, and so takes no memory of its own.
    buffers, aliases = list(operands), []
    for result in group.results:
        wanted = shape, result.aval.dtype  # type: ignore[attr-defined]
        fits = (i for i, x in enumerate(buffers) if (x.shape, x.dtype) == wanted)
        aliases.append(next((i for i in fits if i not in aliases), len(buffers)))
        if aliases[-1] == len(buffers):
            buffers.append(jnp.zeros(*wanted))

    # A chunk is contiguous: some entries of one dimension, with all of those after it.
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= limit)
    outer, inner = shape[:dim], shape[dim + 1 :]

    def iteration(first: int, count: int, rows: int, index: jax.Array, carry: Any) -> Any:
        *indices, at = jnp.unravel_index(index, (*outer, count))
        start = [*indices, first + at * rows, *[jnp.zeros_like(at)] * len(inner)]
        size = *[1] * dim, rows, *inner

        def take(x: Any) -> Any:
            return lax.dynamic_slice(x, start, size, allow_negative_indices=False) if x.ndim else x

        def put(x: Any, chunk: Any) -> Any:
            return lax.dynamic_update_slice(x, chunk, start, allow_negative_indices=False)

        written = dict(zip(aliases, carry[1], strict=True))
        current = [written.get(i, x) for i, x in enumerate(operands)]
        old, others = jax.tree.map(take, (carry[0], current))
        new, results = group(jax.device_put(old, _DEVICE), others)
        return jax.tree.map(put, carry, (jax.device_put(new, _HOST), results))

    def loop(first: int, count: int, rows: int, carry: Any) -> Any:
        body = functools.partial(iteration, first, count, rows)
        return lax.fori_loop(0, math.prod(outer) * count, body, carry)

    rows = limit // math.prod(inner)
    count, left = divmod(shape[dim], rows)
    carry = loop(0, count, rows, (state, [buffers[i] for i in aliases]))
    return loop(count * rows, 1, left, carry) if left else carry
