"""Puts parameters, optimizer state and batches on the mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zeropp_jax import _flax, _transfer
from zeropp_jax._explicit import automatic, constrained, either_way, untyped
from zeropp_jax._graph import Graph, on_state
from zeropp_jax._grid import Grid
from zeropp_jax._plan import Plan
from zeropp_jax._tree import PyTree, entries, named_arrays, split_arrays


def run_automatically(
    grid: Grid,
    f: Callable[..., PyTree],
    specs: Callable[[PyTree], Sequence[PartitionSpec]],
    *args: Any,
    auto: bool = True,
) -> PyTree:
    """`f(*args)`, left to XLA's partitioner. `specs` says how to split each array of the result."""
    with automatic(grid, auto):
        out = f(*jax.tree.map(functools.partial(untyped, grid), args) if auto else args)
    arrays, rebuild = split_arrays(out)
    return rebuild(constrained(grid, x, spec) for x, spec in zip(arrays, specs(out), strict=True))


def create(
    plan: Plan,
    f: Callable[..., PyTree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    parameters: bool = False,
) -> PyTree:
    """Calls `f` in one compiled program, where each device makes only its shards of the result."""
    grid, given = plan._grid, Graph((args, kwargs))
    arrays, rebuild = split_arrays(given.pure)
    traced: dict[str, Any] = {}

    def pure(arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        args, kwargs = given.merge(rebuild(arrays))
        copies = Graph((args, kwargs))  # `f` may draw from an `nnx.Rngs`.

        def call() -> PyTree:
            traced["graph"] = Graph(f(*args, **kwargs))
            return traced["graph"].pure

        out = _flax.without_eager_sharding(call) if parameters else call()
        results, traced["rebuild"] = split_arrays(out)
        changes = {path: x for path, _, x in copies.changes()}
        state, traced["changes"] = split_arrays(changes)
        return results, state

    def shapes_if(auto: bool) -> tuple[bool, list[Any], list[Any]]:
        def run(arrays: list[Any]) -> Any:
            with automatic(grid, auto):
                return pure([untyped(grid, x) for x in arrays] if auto else arrays)

        shapes, state = jax.eval_shape(run, arrays)
        if parameters and auto and grid.others and not _annotated(traced["rebuild"](shapes)):
            shapes = _as_compiled(run, arrays, shapes)
        return auto, shapes, state

    auto, shapes, state = either_way(grid, shapes_if)
    if parameters:
        plan._accept(traced["rebuild"](shapes))
    specs = plan._specs(traced["rebuild"](shapes)), [jax.P()] * len(state)
    run = functools.partial(
        run_automatically, grid, pure, lambda _: jax.tree.leaves(specs), auto=auto
    )
    results, state = jax.jit(run, out_shardings=jax.tree.map(grid.sharding, specs))(arrays)
    given.update(traced["changes"](state))
    return traced["graph"].merge(traced["rebuild"](results))


def _annotated(tree: PyTree) -> bool:
    return any(x.box is not None and _flax.annotation(x.box) is not None for x in entries(tree))


def _as_compiled(f: Callable[..., Any], arrays: list[Any], shapes: list[Any]) -> list[Any]:
    """`shapes`, split as the constraints in `f` split them. Only the compiler shows that."""
    known = [jax.typeof(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
    shardings, _ = jax.jit(f).lower(known).compile().output_shardings
    return [
        x.update(sharding=to) if isinstance(to, NamedSharding) else x
        for x, to in zip(shapes, shardings, strict=True)
    ]


def init(
    plan: Plan, f: Callable[..., PyTree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> PyTree:
    grid = plan._grid
    params = create(plan, f, args, kwargs, parameters=True)
    if not _transfer.can_compare(grid):
        return params
    # Other arguments may differ, since an example batch often lends only its shape. Seeds that are
    # not keys show in the leaves that several devices hold.
    keys = [(path, x) for path, x in named_arrays((args, kwargs)) if _transfer.is_seed(grid, x)]
    copied = [(path, x) for path, x in named_arrays(Graph(params).pure) if _transfer.has_copies(x)]
    if _transfer.differing(grid, keys + copied):
        raise ValueError(
            "The processes made parts of different models in init: give all of them the same PRNG "
            "keys and seeds, and the same data if the parameters depend on it."
        )
    return params


def shard_params(plan: Plan, params: PyTree) -> PyTree:
    def sharded(pure: PyTree) -> PyTree:
        plan._accept(pure)
        check_same(plan._grid, named_arrays(pure))
        return map_placed(plan, functools.partial(put, plan._grid), _flax.settled(pure))

    return on_state(sharded, params)


def check_same(grid: Grid, leaves: Sequence[tuple[str, Any]]) -> None:
    """Raises unless the leaves that each process has all of are the same in all."""
    if not _transfer.can_compare(grid):
        return
    if paths := _transfer.differing(grid, [(p, x) for p, x in leaves if _transfer.is_own(grid, x)]):
        raise ValueError(
            f"params differs between the processes in {len(paths)} of its leaves, such as "
            f"{paths[0] or 'its only one'}: give all of them the same values."
        )


def put(grid: Grid, x: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(x, jax.core.Tracer):
        return constrained(grid, x, sharding.spec)
    own = _transfer.is_own(grid, x) and _transfer.can_compare(grid)
    return (_transfer.from_whole if own else jax.device_put)(x, sharding)


def abstract(plan: Plan, tree: PyTree) -> PyTree:
    def described(pure: PyTree) -> PyTree:
        plan._splits.note(pure)
        describe = lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to)  # noqa: E731
        return map_placed(plan, describe, _flax.settled(pure))

    return on_state(described, tree)


def map_placed(plan: Plan, f: Callable[[Any, Any], Any], tree: PyTree) -> PyTree:
    """Applies `f(array, its sharding)` to each array of a tree."""
    arrays, rebuild = split_arrays(tree)
    return rebuild(map(f, arrays, map(plan._grid.sharding, plan._specs(tree))))


def shard_batch(grid: Grid, batch: PyTree, batch_dim: int) -> PyTree:
    found: dict[int, str] = {}

    def shard(path: str, x: Any) -> jax.Array:
        if isinstance(x, jax.core.Tracer):
            raise ValueError("shard_batch got a traced batch: call it outside jit, on real arrays.")
        dim = min(batch_dim, x.ndim - 1) if x.ndim else None
        sharding, own = grid.sharding(grid.rows(dim)), _transfer.is_own(grid, x)
        if dim is not None and not (isinstance(x, jax.Array) and x.sharding == sharding):
            check_rows(path, x.shape[dim], _own_parts(grid) if own else grid.size)
            found[x.shape[dim]] = path
        if batch_dim and len(found) > 1:
            raise ValueError(
                f"With batch_dim={batch_dim}, the batch's leaves have different numbers of rows, "
                f"{ {path: rows for rows, path in found.items()} }: move each one's rows there."
            )
        return (_transfer.from_rows if own else jax.device_put)(x, sharding)

    return split_arrays(batch)[1](shard(path, x) for path, x in named_arrays(batch))


@functools.cache
def _own_parts(grid: Grid) -> int:
    """How many parts of a batch this process holds."""
    held = grid.sharding(grid.rows()).addressable_devices_indices_map((grid.size,))
    return len(set(map(str, held.values())))


def check_rows(path: str, rows: int, devices: int) -> None:
    if rows == 0 or rows % devices:
        below = rows - rows % devices
        sizes = f"{below} or {below + devices}" if below else f"{devices}"
        name = f"batch leaf {path}" if path else "batch"
        raise ValueError(
            f"{name} has {rows} rows, which {devices} devices cannot share equally: use a "
            f"multiple of {devices}, such as {sizes}, or pad and mask it."
        )
