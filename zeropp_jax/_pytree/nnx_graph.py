"""NNX objects as plain state, and what a function changes in them.

A module is a pytree too, but as one it would lose its mutations, and tied Variables would part.
"""

from collections.abc import Callable
from typing import Any

import jax

from zeropp_jax._pytree.flax_boxes import is_variable, nnx
from zeropp_jax._pytree.tree import PyTree, path_name

Path = tuple[Any, ...]


def is_node(x: Any) -> bool:
    return bool(nnx()) and isinstance(x, nnx().Pytree)


def is_nnx(x: Any) -> bool:
    return is_node(x) or is_variable(x)


class Graph:
    """The NNX objects in a tree, and the Variables outside them, such as an `nnx.State`'s.

    It is false if there are neither.

    Attributes:
      pure: The tree, with an `nnx.State` in place of each object.
    """

    def __init__(self, tree: PyTree) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(tree, is_leaf=is_node)
        self._nodes = {i: x for i, x in enumerate(leaves) if is_node(x)}
        self.pure, self._loose = tree, _loose_variables(tree)
        self._variables = dict(self._loose)
        if self._nodes:
            self._definition, self._state = nnx().split(self._nodes, graph=True)
            self.pure = self._replaced(leaves, lambda i: self._state.get(i, nnx().State({})))
            self._variables |= _flat(self._state)
        self._leaves = {path: jax.tree.leaves(x) for path, x in self._variables.items()}

    def __bool__(self) -> bool:
        return bool(self._nodes or self._loose)

    def merge(self, pure: PyTree) -> PyTree:
        """The tree with new objects, made from something like `pure`."""
        if not self._nodes:
            return pure
        leaves = self._structure.flatten_up_to(pure)
        state = nnx().State({i: leaves[i] for i in self._nodes if leaves[i]})
        return self._replaced(leaves, nnx().merge(self._definition, state, copy=True).__getitem__)

    def changes(self) -> list[tuple[Path, list[Any], Any]]:
        """Each Variable that has been set or added since: its path, its old arrays, and itself."""
        if not self._nodes:
            return self._changed(self._loose)
        definition, state = nnx().split(self._nodes, graph=True)
        changes = self._changed(_flat(state))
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

    def arrays(self) -> list[Any]:
        """Those that the objects hold."""
        return [x for leaves in self._leaves.values() for x in leaves]

    def variable(self, path: Path) -> Any:
        """The Variable at a path, if there was one."""
        return self._variables.get(path)

    def update(self, changes: dict[Path, Any]) -> None:
        """Makes in these objects the changes that were made in their copies."""
        for path, x in changes.items():
            if is_variable(old := self.variable(path)):
                old.set_raw_value(x.get_raw_value())  # Unlike `nnx.update`, it leaks no tracer.
        if inside := {path: x for path, x in changes.items() if path not in self._loose}:
            nnx().update(self._nodes, nnx().from_flat_state(inside))

    def _replaced(self, leaves: list[Any], node: Callable[[int], Any]) -> PyTree:
        replaced = (node(i) if i in self._nodes else x for i, x in enumerate(leaves))
        return jax.tree.unflatten(self._structure, replaced)


def mark_traced_arrays(tree: PyTree) -> None:
    """NNX takes an array attribute for data, but a traced one for a static value."""
    for root in filter(is_node, jax.tree.leaves(tree, is_leaf=is_node)):
        for node in [x for _, x in nnx().iter_graph(root, graph=True) if is_node(x)]:
            for name, value in list(vars(node).items()):
                if isinstance(value, jax.core.Tracer):
                    setattr(node, name, nnx().data(value))


def name_of(path: Path) -> str:
    """A Variable's path within its object."""
    return "/".join(map(str, path[1:]))


def on_state(f: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`f(tree)`, for an `f` that keeps a pytree's structure. NNX objects come back as new ones."""
    graph = Graph(tree)
    return graph.merge(f(graph.pure))


def _loose_variables(tree: PyTree) -> dict[Path, Any]:
    """Their paths start with a string, and those inside objects with a number."""
    found = jax.tree.leaves_with_path(tree, is_leaf=is_nnx)
    return {(path_name(keys[:1]), path_name(keys[1:])): x for keys, x in found if is_variable(x)}


def _flat(state: Any) -> dict[Path, Any]:
    return dict(nnx().to_flat_state(state))
