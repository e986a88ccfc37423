"""Keeps Linen's mutable collections, such as `batch_stats`, apart from what is trained."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from zeropp_jax import _checks
from zeropp_jax._pytree.trainable import is_overwritten
from zeropp_jax._pytree.tree import PyTree, named_arrays, path_name, split_arrays

Collections = dict[str, PyTree]
_USUAL = "batch_stats", "cache"


@dataclasses.dataclass(frozen=True)
class Mutable:
    """Which of a tree's top keys are mutable collections. `None` stands for the usual ones."""

    names: tuple[str, ...] | None

    @classmethod
    def of(cls, names: str | Sequence[str] | None) -> "Mutable":
        listed = [names] if isinstance(names, str) else names
        if listed is None:
            return cls(None)
        if not (isinstance(listed, list | tuple) and all(isinstance(x, str) for x in listed)):
            raise _checks.invalid("mutable", names, "a collection's name, or a list of them")
        return cls(tuple(listed))

    def split(self, params: PyTree) -> tuple[PyTree, Collections]:
        """Returns the parameters without their mutable collections, and those."""
        keys = list(params) if isinstance(params, Mapping) else []
        if missing := [x for x in self.names or () if x not in keys]:
            raise ValueError(
                f"mutable names {missing[0]!r}, which is no key of the parameters: pass all of "
                "Linen's variables, as model.init returns them."
            )
        names = self.names if self.names is not None else _USUAL if "params" in keys else ()
        if not (found := {x: params[x] for x in keys if x in names}):
            return params, {}
        return type(params)({x: params[x] for x in keys if x not in found}), found


def check_clear(weights: PyTree) -> None:
    """Raises if there may be a collection that Linen would not train, but any other tree would."""
    if isinstance(weights, Mapping) and isinstance(weights.get("params"), Mapping):
        others = [x for x in weights if x != "params" and not is_overwritten(str(x))]
        if unclear := [x for x in others if isinstance(weights[x], Mapping)]:
            raise ValueError(
                f"The parameters have {unclear[0]!r} beside 'params', like a Linen collection. If "
                "it is state or constant, list it and any others in mutable=. To train it, pass "
                "trainable=True."
            )


def join(weights: PyTree, collections: Collections) -> PyTree:
    """Undoes `Mutable.split`."""
    return type(weights)({**weights, **collections}) if collections else weights


def changed(weights: PyTree, collections: Collections, aux: PyTree) -> Collections:
    """Takes each collection's new values from the loss's auxiliary output, if they are in it."""
    if isinstance(weights, Mapping) and "params" in weights:
        for name in set(weights) - {"params"}:
            if any(path.split("/")[-1] == name for path, _ in _alike(weights[name], aux)):
                raise ValueError(
                    f"The loss returns new values of {name}, which would be lost while the "
                    f"optimizer trains the old ones: pass mutable={[*collections, name]}."
                )

    def new(name: str, old: PyTree) -> PyTree:
        found = _alike(old, aux)
        found = [x for x in found if x[0].split("/")[-1] == name] or found
        is_named = any(name in path.split("/") for path, _ in named_arrays(aux))
        if len(found) > 1 or (is_named and not found):
            raise ValueError(
                f"The loss does not return one new {name} with the leaves and shapes of the old: "
                "return what model.apply gives for mutable=, once, in aux."
            )
        if not found:
            return old
        arrays, rebuild = split_arrays(old)
        pairs = zip(split_arrays(found[0][1])[0], arrays, strict=True)
        return rebuild(x.astype(like.dtype) for x, like in pairs)

    return {name: new(name, old) for name, old in collections.items()}


def _alike(collection: PyTree, aux: PyTree) -> list[tuple[str, PyTree]]:
    """Lists the subtrees of `aux` that have a collection's paths and shapes, with their paths."""

    def outline(tree: PyTree) -> list[Any]:
        return [(path, x.shape) for path, x in named_arrays(tree)]

    wanted = outline(collection)
    is_alike = lambda x: isinstance(x, Mapping) and outline(x) == wanted  # noqa: E731
    found = jax.tree.leaves_with_path(aux, is_leaf=is_alike) if wanted else []
    return [(path_name(path), x) for path, x in found if is_alike(x)]
