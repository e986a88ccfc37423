"""Makes parameters and optimizer state in shards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from zeropp_jax import _flax, _transfer
from zeropp_jax._explicit import automatic, either_way, run_automatically, untyped
from zeropp_jax._graph import Graph
from zeropp_jax._plan import Plan
from zeropp_jax._tree import PyTree, entries, named_arrays, split_arrays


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
