"""Carries any arguments through `jit`: NNX objects with their ties, and static leaves."""

import dataclasses
from collections.abc import Callable, Iterable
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


def flatten(tree: PyTree) -> Flat:
    """Flattens a tree. Every leaf that is no array is static."""
    return _flattened(Graph(tree), is_array)


def flatten_arguments(graph: Graph) -> Flat:
    """Flattens arguments. Python's numbers are traced, but for booleans and in Equinox."""
    traced = (
        is_array(x) or (type(x) in (int, float, complex) and not is_equinox(outer))
        for outer in jax.tree.leaves(graph.pure, is_leaf=is_equinox)
        for x in jax.tree.leaves(outer)
    )
    return _flattened(graph, lambda _: next(traced))


def _flattened(graph: Graph, is_traced: Callable[[Any], bool]) -> Flat:
    leaves, treedef = jax.tree.flatten(graph.pure)
    static = tuple(None if is_traced(x) else x for x in leaves)
    arrays = [x for x, kept in zip(leaves, static, strict=True) if kept is None]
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
