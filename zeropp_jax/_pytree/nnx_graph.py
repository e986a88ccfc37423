"""Converts NNX objects to plain state and back, and finds what a function changes in them.

A module is a pytree too, but as one it would lose its mutations, and shared Variables would become
separate ones.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from zeropp_jax._pytree.flax_boxes import is_variable, nnx
from zeropp_jax._pytree.tree import PyTree, path_name

# Where a Variable is in a tree. It starts with a number inside an object, and else with a string.
Path = tuple[Any, ...]


def is_node(x: Any) -> bool:
    """Returns whether `x` is an NNX object that holds Variables, such as a module."""
    return bool(nnx()) and isinstance(x, nnx().Pytree)


def is_nnx(x: Any) -> bool:
    """Returns whether `x` is an NNX object or a Variable."""
    return is_node(x) or is_variable(x)


@dataclasses.dataclass(frozen=True)
class Merge:
    """Makes NNX objects from the states at some positions among a tree's leaves."""

    structure: Any = None
    positions: tuple[int, ...] = ()
    definition: Any = None

    def __call__(self, pure: PyTree) -> PyTree:
        if not self.positions:
            return pure
        leaves = self.structure.flatten_up_to(pure)
        state = nnx().State({i: leaves[i] for i in self.positions if leaves[i]})
        nodes = nnx().merge(self.definition, state, copy=True)
        return self.structure.unflatten(nodes.get(i, x) for i, x in enumerate(leaves))


class Graph:
    """The NNX objects in a tree, and the Variables outside them, such as those of an `nnx.State`.

    Attributes:
      pure: The tree, with an `nnx.State` in place of each object.
      merge: Turns a tree like `pure` into one with new objects. It is hashable, and holds
        none of the arrays.
      variables: Each Variable, by its path.
      is_empty: Whether the tree has neither objects nor Variables.
    """

    def __init__(self, tree: PyTree) -> None:
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_node)
        self._nodes = {i: x for i, x in enumerate(leaves) if is_node(x)}
        found = jax.tree.leaves_with_path(tree, is_leaf=is_nnx)
        self._loose = {(path_name(p[:1]), path_name(p[1:])): x for p, x in found if is_variable(x)}
        self.pure, self.variables = tree, dict[Path, Any](self._loose)
        self.is_empty = not (self._nodes or self._loose)
        self.merge = Merge()
        if self._nodes:
            self._definition, self._state = nnx().split(self._nodes, graph=True)
            states = {i: self._state.get(i, nnx().State({})) for i in self._nodes}
            self.pure = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | states).values())
            self.variables |= dict(nnx().to_flat_state(self._state))
            self.merge = Merge(structure, tuple(states), self._definition)
        self._leaves = {path: jax.tree.leaves(x) for path, x in self.variables.items()}

    def changes(self) -> list[tuple[Path, list[Any], Any]]:
        """Lists `(path, old leaves, Variable)` for each one that has been set or added since."""
        if not self._nodes:
            return self._changed(self._loose)
        definition, state = nnx().split(self._nodes, graph=True)
        changes = self._changed(dict(nnx().to_flat_state(state)))
        if definition != self._definition:
            replayed = nnx().merge(self._definition, self._state, copy=True)
            nnx().update(replayed, nnx().from_flat_state({path: x for path, _, x in changes}))
            if nnx().graphdef(replayed, graph=True) != definition:
                raise ValueError(
                    "The function changed an attribute of an NNX object that is not a Variable, as "
                    "model.train() or nnx.pop does, and that change would be lost. Make it outside "
                    "the function, or on a copy such as nnx.view(model, ...)."
                )
        return changes + self._changed(self._loose)

    def _changed(self, variables: dict[Path, Any]) -> list[tuple[Path, list[Any], Any]]:
        before = self._leaves
        return [
            (path, before.get(path, []), x)
            for path, x in variables.items()
            if path not in before or [*map(id, before[path])] != [*map(id, jax.tree.leaves(x))]
        ]

    def update(self, changes: dict[Path, Any]) -> None:
        """Makes in these objects the changes that a function has made in copies of them."""
        for path, x in changes.items():
            if path in self.variables and is_variable(old := self.variables[path]):
                old.set_raw_value(x.get_raw_value())  # Unlike `nnx.update`, it leaks no tracer.
        if inside := {path: x for path, x in changes.items() if path not in self._loose}:
            nnx().update(self._nodes, nnx().from_flat_state(inside))


def without_variables(pure: PyTree, dropped: Callable[[Any], bool]) -> PyTree:
    """Takes the Variables for which `dropped` is true out of each `nnx.State` in a tree."""
    is_state = lambda x: bool(nnx()) and isinstance(x, nnx().State)  # noqa: E731

    def kept(x: Any) -> Any:
        return nnx().filter_state(x, lambda _, leaf: not dropped(leaf)) if is_state(x) else x

    return jax.tree.map(kept, pure, is_leaf=is_state)


def mark_traced_arrays(tree: PyTree) -> None:
    """Marks each traced attribute of an NNX object as data, or NNX would take it to be static."""
    for root in filter(is_node, jax.tree.leaves(tree, is_leaf=is_node)):
        for node in [x for _, x in nnx().iter_graph(root, graph=True) if is_node(x)]:
            for name, value in list(vars(node).items()):
                if isinstance(value, jax.core.Tracer):
                    setattr(node, name, nnx().data(value))


def name_of(path: Path) -> str:
    """Returns a Variable's path within its own object, joined by slashes."""
    return "/".join(map(str, path[1:]))
