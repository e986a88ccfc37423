"""Supports meshes with Explicit axes, on which an array's sharding is part of its type.

This package does its own work on the same devices with Auto axes. Arrays change types where they
enter and leave it, which moves no data. On a mesh without Explicit axes, that is a no-op.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from zeropp_jax._jaxpr import checkify
from zeropp_jax._jaxpr.interpret import bind
from zeropp_jax._pytree.tree import PyTree, split_arrays, to_host
from zeropp_jax._sharding.mesh_info import MeshInfo, only

T = TypeVar("T")
SpecsOf = Callable[[PyTree], Sequence[PartitionSpec]]


def is_explicit(mesh_info: MeshInfo) -> bool:
    """Returns whether any axis of the mesh is Explicit."""
    return bool(mesh_info.mesh.explicit_axes)


def automatic(mesh_info: MeshInfo, auto: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which all axes are Auto, or without `auto` as the user made them."""
    if not is_explicit(mesh_info):
        return contextlib.nullcontext()
    mesh = mesh_info.auto_mesh if auto else mesh_info.user_mesh
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def untyped(mesh_info: MeshInfo, x: Any) -> Any:
    """Removes the Explicit axes from an array's type, so that it can be used under `automatic`."""
    if not (isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    with automatic(mesh_info):
        return jax.sharding.reshard(x, NamedSharding(mesh_info.auto_mesh, jax.P()))


def typed(mesh_info: MeshInfo, x: Any, spec: PartitionSpec) -> Any:
    """Gives an array the type that the user expects: split by `spec` along the Explicit axes."""
    if not is_explicit(mesh_info):
        return x
    spec = only(mesh_info.own_names(spec), mesh_info.mesh.explicit_axes)
    with automatic(mesh_info, False):
        return jax.sharding.reshard(x, mesh_info.sharding(spec))


def typed_as(mesh_info: MeshInfo, x: Any, aval: Any) -> Any:
    """Gives an operand the sharding in `aval`, the type that its operation was traced with."""
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding == aval.sharding:
        return x
    mesh = jax.sharding.get_abstract_mesh() if aval.sharding.mesh.empty else aval.sharding.mesh
    if mesh.are_all_axes_auto:
        return untyped(mesh_info, x)
    return typed(mesh_info, x, aval.sharding.spec)


def bind_typed(mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation to other operands, on the axes and in the types of its trace."""
    if eqn.primitive.name.startswith("custom_"):  # A custom rule expects JAX arrays.
        operands = [x if isinstance(x, jax.Array | jax.Ref) else jnp.array(x) for x in operands]
    with eqn.ctx.manager:
        return bind(eqn, typed_operands(mesh_info, eqn, operands))


def typed_operands(
    mesh_info: MeshInfo, eqn: core.JaxprEqn, operands: Sequence[Any]
) -> Sequence[Any]:
    if not is_explicit(mesh_info):
        return operands
    return [typed_as(mesh_info, x, var.aval) for x, var in zip(operands, eqn.invars, strict=True)]


def constrained(mesh_info: MeshInfo, x: Any, spec: PartitionSpec) -> jax.Array:
    """Splits one of the user's arrays by `spec`, along Auto and Explicit axes alike."""
    with automatic(mesh_info):
        x = mesh_info.constrain(untyped(mesh_info, x), spec)
    return typed(mesh_info, x, spec)


def run_automatically(
    mesh_info: MeshInfo, f: Callable[..., PyTree], specs: SpecsOf, *args: Any, auto: bool = True
) -> PyTree:
    """Runs `f(*args)` on Auto axes, and leaves it to XLA's partitioner.

    Args:
      specs: Is given the result, and says how to split each of its arrays.
      auto: If false, `f` sees the axes as the user made them.
    """
    with automatic(mesh_info, auto):
        args = jax.tree.map(functools.partial(untyped, mesh_info), args) if auto else args
        out = checkify.run(lambda: f(*args))
    arrays, rebuild = split_arrays(out)
    return rebuild(map(functools.partial(constrained, mesh_info), arrays, specs(out)))


def run_compiled(
    mesh_info: MeshInfo,
    f: Callable[..., PyTree],
    specs: PyTree,
    *args: Any,
    auto: bool = True,
    on_host: Collection[int] = (),
) -> PyTree:
    """Compiles and runs `f(*args)`, so that no device ever holds more of the result than its part.

    Args:
      specs: How to split the result, in its structure.
      auto: If false, `f` sees the axes as the user made them.
      on_host: The positions of the result's arrays that go to pinned host memory.
    """
    flat, structure = jax.tree.flatten(specs)

    def run(*args: Any) -> PyTree:
        out = run_automatically(mesh_info, f, lambda _: flat, *args, auto=auto)
        arrays, rebuild = split_arrays(out)
        return rebuild(to_host(x) if i in on_host else x for i, x in enumerate(arrays))

    shardings = (mesh_info.sharding(x, on_host=i in on_host) for i, x in enumerate(flat))
    return jax.jit(run, out_shardings=jax.tree.unflatten(structure, shardings))(*args)


def trace_auto_then_explicit(mesh_info: MeshInfo, trace: Callable[[bool], T]) -> tuple[bool, T]:
    """Traces the user's code with Auto axes, and if that fails, with the axes as they made them.

    Single-device code seldom passes the type checks of Explicit axes, and code that names those
    axes passes no others. Both mean the same where both pass. If both fail, both errors are
    shown: that of single-device code is raised, with the other as its cause.

    Returns:
      `auto`, and what `trace(auto)` returned.
    """
    try:
        return True, trace(True)
    except Exception as error:
        if not is_explicit(mesh_info):
            raise
        with_auto = error
    try:
        return False, trace(False)
    except Exception as with_explicit:
        with_auto.add_note(
            "The mesh has Explicit axes. This error is from tracing with Auto axes, and the one "
            "above from tracing with those. An array that the function closes over keeps its type, "
            "so pass sharded arrays as arguments."
        )
        raise with_auto from with_explicit
