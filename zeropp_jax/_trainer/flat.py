"""Carries any arguments through `jit`: NNX objects with their ties, and static leaves."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from zeropp_jax._pytree.nnx_graph import Graph, Merge
from zeropp_jax._pytree.tree import PyTree, is_array, is_equinox


@dataclasses.dataclass(frozen=True)
class Structure:
    """All of a tree but its traced leaves. It is hashable, and so can choose a compiled program."""

    treedef: Any
    static: tuple[Any, ...]  # For each leaf: itself, or `None` if it is traced.
    merge: Merge

    def build(self, arrays: Iterable[Any]) -> PyTree:
        remaining = iter(arrays)
        leaves = (next(remaining) if x is None else x for x in self.static)
        return self.merge(self.treedef.unflatten(leaves))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A tree as a list of arrays, which a jitted function can take or return."""

    arrays: list[Any]
    structure: Structure = dataclasses.field(metadata={"static": True})

    def build(self) -> PyTree:
        return self.structure.build(self.arrays)


def flatten(tree: PyTree, graph: Graph | None = None) -> Flat:
    """Flattens a tree. Python numbers are traced as by `jit`, except for booleans and in Equinox.

    Args:
      graph: `Graph(tree)`, if that has been made already.
    """
    graph = graph or Graph(tree)
    leaves, treedef = jax.tree.flatten(graph.pure)
    traced = list(map(is_array, leaves))
    if not all(traced):
        traced = [
            is_array(x) or (type(x) in (int, float, complex) and not is_equinox(outer))
            for outer in jax.tree.leaves(graph.pure, is_leaf=is_equinox)
            for x in jax.tree.leaves(outer)
        ]
    static = tuple(None if is_traced else x for x, is_traced in zip(leaves, traced, strict=True))
    arrays = [x for x, is_traced in zip(leaves, traced, strict=True) if is_traced]
    return Flat(arrays, Structure(treedef, static, graph.merge))


def changes_of(objects: Graph) -> dict[Any, Any]:
    """Returns the NNX Variables that a function has set, in a form that it can return.

    Their paths are keys, so that `jit` does not trace the numbers in them.
    """
    return {(i, path): x for i, (path, _, x) in enumerate(objects.changes())}


def apply_changes(objects: Graph, changes: dict[Any, Any]) -> None:
    objects.update({path: x for (_, path), x in changes.items()})


def key_of(*trees: Flat) -> tuple[Any, ...]:
    """Returns what differs between two calls if they need different programs."""
    key = tuple(
        (x.structure, *((a.shape, a.dtype) if is_array(a) else type(a) for a in x.arrays))
        for x in trees
    )
    try:
        hash(key)
    except TypeError as error:
        raise ValueError(
            f"An argument has a leaf that is neither an array nor hashable ({error}): convert it "
            "to an array, or bind it to the function with functools.partial."
        ) from None
    return key
