"""Puts parameters, optimizer state and batches on the mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from zeropp_jax import _transfer
from zeropp_jax._mesh import Grid
from zeropp_jax._plan import Plan
from zeropp_jax._tree import PyTree, named_arrays, split_arrays


def create(
    plan: Plan,
    f: Callable[..., PyTree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    check: Callable[[PyTree], None] = lambda _: None,
) -> PyTree:
    """Calls `f` in one compiled program, where each device makes only its shards of the result."""
    arrays, rebuild = split_arrays((args, kwargs))

    def sharded(arrays: list[Any]) -> PyTree:
        args, kwargs = rebuild(arrays)
        return f(*args, **kwargs)

    shapes = jax.eval_shape(sharded, arrays)
    check(shapes)
    shardings = jax.tree.unflatten(jax.tree.structure(shapes), plan._shardings(shapes))
    return jax.jit(sharded, out_shardings=shardings)(arrays)


def init(
    plan: Plan, f: Callable[..., PyTree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> PyTree:
    grid = plan._grid
    params = create(plan, f, args, kwargs, check=plan._check_rules)
    if not _transfer.can_compare(grid):
        return params
    # Other arguments may differ, since an example batch often lends only its shape. Seeds that are
    # not keys show in the leaves that several devices hold.
    keys = [(path, x) for path, x in named_arrays((args, kwargs)) if _transfer.is_seed(grid, x)]
    copied = [(path, x) for path, x in named_arrays(params) if _transfer.has_copies(x)]
    if _transfer.differing(grid, keys + copied):
        raise ValueError(
            "The processes made parts of different models in init: give all of them the same PRNG "
            "keys and seeds, and the same data if the parameters depend on it."
        )
    return params


def shard_params(plan: Plan, params: PyTree) -> PyTree:
    plan._check_rules(params)
    grid = plan._grid
    if not _transfer.can_compare(grid):
        return map_placed(plan, jax.device_put, params)
    own = [(path, x) for path, x in named_arrays(params) if _transfer.is_own(grid, x)]
    if paths := _transfer.differing(grid, own):
        raise ValueError(
            f"params differs between the processes in {len(paths)} of its leaves, such as "
            f"{paths[0] or 'its only one'}: give all of them the same values."
        )

    def place(x: Any, sharding: Any) -> jax.Array:
        return (_transfer.from_whole if _transfer.is_own(grid, x) else jax.device_put)(x, sharding)

    return map_placed(plan, place, params)


def map_placed(plan: Plan, f: Callable[[Any, Any], Any], tree: PyTree) -> PyTree:
    """Applies `f(array, its sharding)` to each array of a tree."""
    arrays, rebuild = split_arrays(tree)
    return rebuild(map(f, arrays, plan._shardings(tree)))


def constrain(plan: Plan, tree: PyTree) -> PyTree:
    return map_placed(plan, lax.with_sharding_constraint, tree)


def shard_batch(grid: Grid, batch: PyTree) -> PyTree:
    def shard(path: str, x: Any) -> jax.Array:
        if isinstance(x, jax.core.Tracer):
            raise ValueError("shard_batch got a traced batch: call it outside jit, on real arrays.")
        sharding = grid.sharding(grid.rows(0 if x.ndim else None))
        own = _transfer.is_own(grid, x)
        if x.ndim and not (isinstance(x, jax.Array) and x.sharding == sharding):
            check_rows(path, len(x), len(grid.mesh.local_devices) if own else grid.size)
        return (_transfer.from_rows if own else jax.device_put)(x, sharding)

    return split_arrays(batch)[1](shard(path, x) for path, x in named_arrays(batch))


def check_rows(path: str, rows: int, devices: int) -> None:
    if rows == 0 or rows % devices:
        below = rows - rows % devices
        sizes = f"{below} or {below + devices}" if below else f"{devices}"
        name = f"batch leaf {path}" if path else "batch"
        raise ValueError(
            f"{name} has {rows} rows, which {devices} devices cannot share equally: use a "
            f"multiple of {devices}, such as {sizes}, or pad and mask it."
        )
