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
from zeropp_jax._sharding.mesh_info import MeshInfo, only

T = TypeVar("T")


def is_explicit(mesh_info: MeshInfo) -> bool:
    return bool(mesh_info.mesh.explicit_axes)


def automatic(mesh_info: MeshInfo, auto: bool = True) -> contextlib.AbstractContextManager[Any]:
    """A context in which all axes are Auto, or else as the user made them."""
    if not is_explicit(mesh_info):
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(
        (mesh_info.auto_mesh if auto else mesh_info.mesh).abstract_mesh
    )


def untyped(mesh_info: MeshInfo, x: Any) -> Any:
    """`x` for use under `automatic`."""
    if not (isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    with automatic(mesh_info):
        return jax.sharding.reshard(x, NamedSharding(mesh_info.auto_mesh, jax.P()))


def typed(mesh_info: MeshInfo, x: Any, spec: PartitionSpec) -> Any:
    """`x` for the user, split by `spec` along the Explicit axes."""
    if not is_explicit(mesh_info):
        return x
    with automatic(mesh_info, False):
        return jax.sharding.reshard(x, mesh_info.sharding(only(spec, mesh_info.mesh.explicit_axes)))


def typed_as(mesh_info: MeshInfo, x: Any, aval: Any) -> Any:
    """`x` with the type that an operation was traced with."""
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding == aval.sharding:
        return x
    if aval.sharding.mesh.are_all_axes_auto or (
        aval.sharding.mesh.empty and jax.sharding.get_abstract_mesh().are_all_axes_auto
    ):
        return untyped(mesh_info, x)
    return typed(mesh_info, x, aval.sharding.spec)


def constrained(mesh_info: MeshInfo, x: Any, spec: PartitionSpec) -> jax.Array:
    """One of the user's arrays, split by `spec` along all axes."""
    with automatic(mesh_info):
        x = mesh_info.constrain(untyped(mesh_info, x), spec)
    return typed(mesh_info, x, spec)


def run_automatically(
    mesh_info: MeshInfo,
    f: Callable[..., PyTree],
    specs: Callable[[PyTree], Sequence[PartitionSpec]],
    *args: Any,
    auto: bool = True,
) -> PyTree:
    """`f(*args)`, left to XLA's partitioner. `specs` says how to split each array of the result."""
    with automatic(mesh_info, auto):
        args = jax.tree.map(functools.partial(untyped, mesh_info), args) if auto else args
        out = checkify.run(lambda: f(*args))
    arrays, rebuild = split_arrays(out)
    return rebuild(
        constrained(mesh_info, x, spec) for x, spec in zip(arrays, specs(out), strict=True)
    )


def run_compiled(
    mesh_info: MeshInfo,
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
        arrays, rebuild = split_arrays(
            run_automatically(mesh_info, f, lambda _: flat, *args, auto=auto)
        )
        return rebuild(to_host(x) if host else x for x, host in zip(arrays, hosted, strict=True))

    shardings = (mesh_info.sharding(x, on_host=host) for x, host in zip(flat, hosted, strict=True))
    return jax.jit(run, out_shardings=jax.tree.unflatten(structure, shardings))(*args)


def trace_auto_then_explicit(mesh_info: MeshInfo, trace: Callable[[bool], T]) -> tuple[bool, T]:
    """Traces the user's code with Auto axes, or else with their own: `auto` and `trace(auto)`.

    Single-device code seldom passes the type checks of Explicit axes, and code that names those
    axes passes no others. Both mean the same where both pass.
    """
    try:
        return True, trace(True)
    except Exception as error:
        if not is_explicit(mesh_info):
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
