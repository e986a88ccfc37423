"""Meshes with Explicit axes, where an array's sharding is part of its type.

This package works on the same devices with Auto axes. Arrays change types at its borders, which
moves no data.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zeropp_jax._jaxpr import checkify
from zeropp_jax._pytree.tree import PyTree, split_arrays, to_host
from zeropp_jax._sharding.mesh_info import Grid, only

T = TypeVar("T")


def is_explicit(grid: Grid) -> bool:
    return bool(grid.mesh.explicit_axes)


def automatic(grid: Grid, auto: bool = True) -> contextlib.AbstractContextManager[Any]:
    """A context in which all axes are Auto, or else as the user made them."""
    if not is_explicit(grid):
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh((grid.auto_mesh if auto else grid.mesh).abstract_mesh)


def untyped(grid: Grid, x: Any) -> Any:
    """`x` for use under `automatic`."""
    if not (isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    with automatic(grid):
        return jax.sharding.reshard(x, NamedSharding(grid.auto_mesh, jax.P()))


def typed(grid: Grid, x: Any, spec: PartitionSpec) -> Any:
    """`x` for the user, split by `spec` along the Explicit axes."""
    if not is_explicit(grid):
        return x
    with automatic(grid, False):
        return jax.sharding.reshard(x, grid.sharding(only(spec, grid.mesh.explicit_axes)))


def typed_as(grid: Grid, x: Any, aval: Any) -> Any:
    """`x` with the type that an operation was traced with."""
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding == aval.sharding:
        return x
    if aval.sharding.mesh.are_all_axes_auto or (
        aval.sharding.mesh.empty and jax.sharding.get_abstract_mesh().are_all_axes_auto
    ):
        return untyped(grid, x)
    return typed(grid, x, aval.sharding.spec)


def constrained(grid: Grid, x: Any, spec: PartitionSpec) -> jax.Array:
    """One of the user's arrays, split by `spec` along all axes."""
    with automatic(grid):
        x = grid.pin(untyped(grid, x), spec)
    return typed(grid, x, spec)


def run_automatically(
    grid: Grid,
    f: Callable[..., PyTree],
    specs: Callable[[PyTree], Sequence[PartitionSpec]],
    *args: Any,
    auto: bool = True,
) -> PyTree:
    """`f(*args)`, left to XLA's partitioner. `specs` says how to split each array of the result."""
    with automatic(grid, auto):
        args = jax.tree.map(functools.partial(untyped, grid), args) if auto else args
        out = checkify.run(lambda: f(*args))
    arrays, rebuild = split_arrays(out)
    return rebuild(constrained(grid, x, spec) for x, spec in zip(arrays, specs(out), strict=True))


def run_compiled(
    grid: Grid,
    f: Callable[..., PyTree],
    specs: PyTree,
    *args: Any,
    auto: bool = True,
    on_host: Sequence[bool] = (),
) -> PyTree:
    """As `run_automatically`, in one compiled program, with `specs` in the result's structure.

    `on_host` says which of the first arrays go to pinned host memory.
    """
    flat, structure = jax.tree.flatten(specs)
    hosted = [*on_host, *[False] * (len(flat) - len(on_host))]

    def run(*args: Any) -> PyTree:
        arrays, rebuild = split_arrays(run_automatically(grid, f, lambda _: flat, *args, auto=auto))
        return rebuild(to_host(x) if host else x for x, host in zip(arrays, hosted, strict=True))

    shardings = (grid.sharding(x, on_host=host) for x, host in zip(flat, hosted, strict=True))
    return jax.jit(run, out_shardings=jax.tree.unflatten(structure, shardings))(*args)


def either_way(grid: Grid, trace: Callable[[bool], T]) -> tuple[bool, T]:
    """Traces the user's code with Auto axes, or else with their own: `auto` and `trace(auto)`.

    Single-device code seldom passes the type checks of Explicit axes, and code that names those
    axes passes no others. Both mean the same where both pass.
    """
    try:
        return True, trace(True)
    except Exception as error:
        if not is_explicit(grid):
            raise
        first = error
    try:
        return False, trace(False)
    except Exception as error:
        # The error to show is the one that is not just about the kind of axes.
        shown = error if "Auto" in str(first) else first
    shown.add_note(
        "The mesh has Explicit axes. An array that the function closes over keeps its type there, "
        "so pass sharded arrays as arguments."
    )
    raise shown
