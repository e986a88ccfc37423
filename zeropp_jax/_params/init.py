"""Makes parameters and optimizer state in shards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from zeropp_jax._plan import Plan
from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.nnx_graph import Graph, mark_traced_arrays, name_of
from zeropp_jax._pytree.tree import (
    PyTree,
    entries,
    is_offloaded,
    is_on_host,
    named_arrays,
    split_arrays,
    with_arrays,
)
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.explicit_axes import (
    automatic,
    run_compiled,
    trace_auto_then_explicit,
    untyped,
)


def create(
    plan: Plan,
    f: Callable[..., PyTree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    parameters: bool = False,
    offload: bool = False,
) -> PyTree:
    """Calls `f` in one compiled program, where each device makes only its shards of the result."""
    mesh_info, given = plan.mesh_info, Graph((args, kwargs))
    arrays, rebuild = split_arrays(given.pure)
    traced: dict[str, Any] = {}

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PyTree:
        out = f(*args, **kwargs)
        mark_traced_arrays((out, args, kwargs))
        traced["graph"] = Graph(out)
        return with_arrays(traced["graph"].pure, int | float | complex)

    def pure(arrays: list[Any]) -> list[list[Any]]:
        """The arrays of the result, and then of each Variable that `f` sets in its arguments."""
        arguments = given.merge(rebuild(arrays))
        copies, run = Graph(arguments), functools.partial(call, *arguments)
        out = flax_boxes.without_eager_sharding(run) if parameters else run()
        changes = {path: x for path, _, x in copies.changes()}
        parts = [split_arrays(x) for x in (out, *changes.values())]
        traced.update(paths=list(changes), rebuilds=[rebuild for _, rebuild in parts])
        traced["on_host"] = list(map(is_on_host, parts[0][0]))  # `eval_shape` may forget that.
        return [arrays for arrays, _ in parts]

    def find_shapes(auto: bool) -> list[list[Any]]:
        def run(arrays: list[Any]) -> Any:
            with automatic(mesh_info, auto):
                return pure([untyped(mesh_info, x) for x in arrays] if auto else arrays)

        shapes = jax.eval_shape(run, arrays)
        if (
            parameters
            and auto
            and mesh_info.user_axes
            and not _annotated(traced["rebuilds"][0](shapes[0]))
        ):
            shapes[0] = _as_compiled(lambda arrays: run(arrays)[0], arrays, shapes[0])
        return shapes

    auto, (shapes, *changed) = trace_auto_then_explicit(mesh_info, find_shapes)
    if parameters:
        plan.accept(traced["rebuilds"][0](shapes), new=True)
    specs = [plan.specs(traced["rebuilds"][0](shapes))] + [
        [plan.layout(name_of(path), x).spec for x in leaves]
        for path, leaves in zip(traced["paths"], changed, strict=True)
    ]
    on_host = list(map(is_offloaded, shapes)) if offload else traced["on_host"]
    made = run_compiled(mesh_info, pure, specs, arrays, auto=auto, on_host=on_host)
    out, *state = (rebuild(x) for rebuild, x in zip(traced["rebuilds"], made, strict=True))
    given.update(dict(zip(traced["paths"], state, strict=True)))
    return traced["graph"].merge(out)


def _annotated(tree: PyTree) -> bool:
    """Whether metadata says how each matrix is split."""
    return all(flax_boxes.annotation(x.box) is not None for x in entries(tree) if x.array.ndim > 1)


def _as_compiled(f: Callable[..., Any], arrays: list[Any], shapes: list[Any]) -> list[Any]:
    """`shapes`, split as the constraints in `f` split them. Only the compiler shows that."""
    known = [jax.typeof(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
    shardings = jax.jit(f).lower(known).compile().output_shardings
    return [
        x.update(sharding=to) if isinstance(to, NamedSharding) else x
        for x, to in zip(shapes, shardings, strict=True)
    ]


def init(
    plan: Plan, f: Callable[..., PyTree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> PyTree:
    mesh_info = plan.mesh_info
    params = create(plan, f, args, kwargs, parameters=True)
    if not multihost.can_compare(mesh_info):
        return params
    # Other arguments may differ, since an example batch often lends only its shape. Seeds that are
    # not keys show in the leaves that several devices hold.
    keys = [
        (path, x) for path, x in named_arrays((args, kwargs)) if multihost.is_seed(mesh_info, x)
    ]
    copied = [(path, x) for path, x in named_arrays(Graph(params).pure) if multihost.has_copies(x)]
    if multihost.differing(mesh_info, keys + copied):
        raise ValueError(
            "The processes made parts of different models in init: give all of them the same PRNG "
            "keys and seeds, and the same data if the parameters depend on it."
        )
    return params
