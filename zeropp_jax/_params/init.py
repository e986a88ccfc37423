"""Runs an initializer so that each device makes only its own shards of the result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import annotation, without_eager_sharding
from zeropp_jax._pytree.nnx_graph import Graph, mark_traced_arrays, name_of
from zeropp_jax._pytree.tree import (
    PyTree,
    entries,
    is_offloaded,
    is_on_host,
    named_arrays,
    split_arrays,
    trace_with_aux,
    with_arrays,
)
from zeropp_jax._sharding import explicit_axes, multihost


def init(plan: Plan, f: Callable[..., PyTree], args: tuple[Any, ...], kwargs: Any) -> PyTree:
    """Makes sharded parameters, and checks that all processes have made parts of the same ones."""
    mesh_info, params = plan.mesh_info, create(plan, f, args, kwargs, parameters=True)
    if not multihost.can_compare(mesh_info):
        return params
    # Other arguments may differ, since an example batch often lends only its shape. Seeds that are
    # not keys show in the leaves that several devices hold.
    keys = [(p, x) for p, x in named_arrays((args, kwargs)) if multihost.is_seed(mesh_info, x)]
    copied = [(p, x) for p, x in named_arrays(Graph(params).pure) if multihost.has_copies(x)]
    if multihost.differing(mesh_info, keys + copied):
        raise ValueError(
            "The processes made parts of different models in init: give all of them the same PRNG "
            "keys and seeds, and the same data if the parameters depend on it."
        )
    return params


def create(
    plan: Plan,
    f: Callable[..., PyTree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    parameters: bool = False,
    offload: bool = False,
) -> PyTree:
    """Runs `f(*args, **kwargs)` in one compiled program, with its result sharded as masters are.

    What `f` changes in NNX arguments, such as the count of an `nnx.Rngs`, is kept.

    Args:
      parameters: Whether the result is a model's parameters. The plan then checks its rules against
        them, and learns how they are split along the user's own axes.
      offload: Whether the result is optimizer state that belongs in host memory.
    """
    mesh_info, given = plan.mesh_info, Graph((args, kwargs))
    inputs, rebuild_inputs = split_arrays(given.pure)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[PyTree, Callable[..., Any]]:
        out = f(*args, **kwargs)
        mark_traced_arrays((out, args, kwargs))
        graph = Graph(out)
        return with_arrays(graph.pure, int | float | complex), graph.merge

    def flat(inputs: list[Any]) -> tuple[list[Any], Any]:
        """Returns the arrays of the result, and then of each Variable that `f` has set."""
        arguments = given.merge(rebuild_inputs(inputs))
        copies, run = Graph(arguments), functools.partial(call, *arguments)
        out, merge = without_eager_sharding(run) if parameters else run()
        is_hosted = is_offloaded if offload else is_on_host  # `eval_shape` may forget the latter.
        on_host = {i for i, x in enumerate(split_arrays(out)[0]) if is_hosted(x)}
        arrays, rebuild = split_arrays((out, [(path, x) for path, _, x in copies.changes()]))
        return arrays, (rebuild, merge, on_host)

    def find_shapes(auto: bool) -> tuple[Any, set[int]]:
        def run(inputs: list[Any]) -> Any:
            with explicit_axes.automatic(mesh_info, auto):
                return flat([explicit_axes.untyped(mesh_info, x) if auto else x for x in inputs])

        shapes, (rebuild, _, on_host) = trace_with_aux(run, lambda g: jax.eval_shape(g, inputs))
        if parameters and auto and mesh_info.user_axes and not _is_annotated(rebuild(shapes)[0]):
            shapes = _with_compiled_shardings(lambda x: run(x)[0], inputs, shapes)
        return rebuild(shapes), on_host

    auto, ((out, changes), on_host) = explicit_axes.trace_auto_then_explicit(mesh_info, find_shapes)
    if parameters:
        plan.accept(out, new=True)
    specs = plan.specs(out)
    specs += [plan.layout(name_of(p), x).spec for p, new in changes for x in split_arrays(new)[0]]
    compiled = functools.partial(explicit_axes.run_compiled, auto=auto, on_host=on_host)
    made, (rebuild, merge, _) = trace_with_aux(
        flat, lambda g: compiled(mesh_info, g, specs, inputs)
    )
    out, changes = rebuild(made)
    given.update(dict(changes))
    return merge(out)


def _is_annotated(tree: PyTree) -> bool:
    """Returns whether Flax metadata says how each matrix is split."""
    return all(annotation(x.box) is not None for x in entries(tree) if x.array.ndim > 1)


def _with_compiled_shardings(f: Any, inputs: list[Any], shapes: list[Any]) -> list[Any]:
    """Adds the shardings that constraints in `f` give its results. Only compiling shows those."""
    known = [jax.typeof(x) if isinstance(x, jax.core.Tracer) else x for x in inputs]
    shardings = jax.jit(f).lower(known).compile().output_shardings
    return [
        x.update(sharding=to) if isinstance(to, NamedSharding) else x
        for x, to in zip(shapes, shardings, strict=True)
    ]
