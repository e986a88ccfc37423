"""Reads Flax's boxes around arrays: NNX's Variables and Linen's partitioning metadata.

Flax is never imported here. A program that has not imported it has none of its objects.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def nnx() -> Any:
    """Returns the module `flax.nnx` if the program has imported it, and else `None`."""
    return sys.modules.get("flax.nnx")


def is_variable(x: Any, *kinds: str) -> bool:
    """Returns whether `x` is an NNX Variable, and if kinds are named, of one of them."""
    return bool(nnx()) and isinstance(x, tuple(getattr(nnx(), k) for k in kinds or ["Variable"]))


def is_box(x: Any) -> bool:
    """Returns whether `x` is an NNX Variable, or an array in Linen's metadata."""
    meta = sys.modules.get("flax.core.meta")
    return is_variable(x) or (meta is not None and isinstance(x, meta.AxisMetadata))


def annotation(box: Any) -> PartitionSpec | None:
    """Returns the mesh axes that a box's metadata names, if it names any."""
    linen = sys.modules.get("flax.linen")
    if is_variable(box):
        if not box.get_metadata().get("out_sharding"):
            return None
        return jax.tree.leaves(nnx().get_partition_spec(box))[0]
    if linen and isinstance(box, linen.LogicallyPartitioned):
        return linen.logical_to_mesh_axes(box.names, box.rules)
    return box.get_partition_spec() if hasattr(box, "get_partition_spec") else None


def without_eager_sharding(f: Callable[[], Any]) -> Any:
    """Calls `f` with NNX's eager sharding off.

    With it on, a new annotated Variable is replicated along each axis that it does not name.
    """
    if not nnx():
        return f()
    usual = nnx().using_eager_sharding()
    with nnx().use_eager_sharding(False):
        return set_eager_sharding(f(), usual)


def set_eager_sharding(tree: Any, eager: bool | None = None) -> Any:
    """Turns eager sharding off for annotated Variables, and sets it to any `eager` for the others.

    `nnx.Optimizer` copies their metadata to its state, and an eager annotation would unshard that.
    """

    def convert(x: Any) -> Any:
        wanted = None if not is_variable(x) else eager if annotation(x) is None else False
        if wanted is None or x.eager_sharding == wanted:
            return x
        return x.from_metadata(x.get_raw_value(), x.get_metadata() | {"eager_sharding": wanted})

    return jax.tree.map(convert, tree, is_leaf=is_variable)


def is_filter(selector: Any) -> bool:
    """Returns whether `selector` is an NNX filter, and not a mask or a function that makes one.

    A function is a filter if it needs two arguments, a path and a value.
    """
    if isinstance(selector, list | tuple):
        return bool(selector) and all(map(is_filter, selector))
    if selector is ... or isinstance(selector, str | type):
        return True
    if not (callable(selector) and jax.tree_util.all_leaves([selector])):
        return False
    required = (x for x in inspect.signature(selector).parameters.values() if x.default is x.empty)
    return sum(x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in required) == 2


def filter_mask(selector: Any, tree: Any) -> Any:
    """Turns an NNX filter into a mask, with a boolean for each Variable of `tree`."""
    predicate = nnx().filterlib.to_predicate(selector)

    def selected(path: jax.tree_util.KeyPath, x: Any) -> bool:
        keys = (next(getattr(k, n) for n in ("key", "idx", "name") if hasattr(k, n)) for k in path)
        return bool(predicate(tuple(keys), x))

    return jax.tree.map_with_path(selected, tree, is_leaf=is_variable)
