"""Tells a checkpoint's model from its optimizer state, by keys and shapes: Orbax keeps no types."""

import functools
import importlib
import math
import re
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from zeropp_jax._cli.checkpoints.orbax_reader import Stored

_WEIGHTS = "params", "model", "weights", "variables"
# Below these, a layer may have any name.
_COLLECTIONS = "params", "batch_stats"
_STATE = re.compile(r"(opt|optim|optimizer|inner|inner_opt|tx)_states?|optimizer")
_PERHAPS_STATE = "opt", "optim", "tx"
_OTHER_WEIGHTS = re.compile(r"param|weight|model|frozen|(^|_)(ema|avg|best|target|teacher)($|_)")


class Unclear(Exception):
    """Raised, with the reason, when the model cannot be told from the rest."""


class Node:
    """A subtree of a checkpoint, or one array."""

    def __init__(self, path: str, arrays: Sequence[Stored]) -> None:
        self.path, self.name, self.arrays = path, path.rpartition("/")[2], arrays

    def inside(self, x: Stored) -> str:
        """Returns an array's path within this tree, without the `value` key of a Flax variable."""
        return f"/{x.path.removeprefix(self.path).strip('/')}".removesuffix("/value").strip("/")

    @functools.cached_property
    def children(self) -> list["Node"]:
        groups: dict[str, list[Stored]] = {}
        for x in filter(self.inside, self.arrays):
            groups.setdefault(self.inside(x).partition("/")[0], []).append(x)
        return [Node(f"{self.path}/{key}".lstrip("/"), xs) for key, xs in groups.items()]

    @property
    def is_small(self) -> bool:
        return all(map(_is_small, self.arrays))

    def states(self, in_collection: bool = False) -> Iterator[tuple["Node", bool]]:
        """Yields the subtrees that look like optimizer state, and whether each surely is."""
        keys = {child.name for child in self.children}
        are_masters = self.name == "masters" and keys and keys <= {"bfloat16", "float16"}
        if are_masters or _STATE.fullmatch(self.name):
            yield self, True
            return
        in_collection = in_collection or self.name in _COLLECTIONS
        if not in_collection and _are_state_fields(keys, self.name):
            yield self, any(not x.children and _is_counter(x.arrays[0]) for x in self.children)
        elif not in_collection and self.name in _PERHAPS_STATE:
            yield self, False
        for child in self.children:
            yield from child.states(in_collection)

    def follows(self, weights: "Node", arrays: Sequence[Stored]) -> bool:
        """Returns whether each of `arrays` matches a weight, in shape and the end of its path."""
        shapes = {weights.inside(x): x.shape for x in weights.arrays}
        return all(any(shapes.get(end) == x.shape for end in _ends(self.inside(x))) for x in arrays)


def model_trees(arrays: Sequence[Stored]) -> list[str]:
    """Returns the paths of the weights and of the model's state. "" is the whole checkpoint."""
    root = Node("", arrays)
    names = {x.name for x in root.children}
    has_items = len({x.item for x in arrays}) > 1 and not names.isdisjoint(_WEIGHTS)
    return [node.path for node in _model(root, has_items)]


def _model(node: Node, has_more: bool = False) -> list[Node]:
    """Returns the subtrees of `node` that make up the model, with the weights first.

    That is all of `node` if it holds no optimizer state, unless `has_more` says that it holds
    something else beside the model.
    """
    states = list(node.states())
    if any(state is node for state, _ in states):
        raise Unclear(f"{node.path or 'all of it'} looks like optimizer state")
    if not (states or has_more):
        _check_whole(node)
        return [node]
    candidates = [x for x in node.children if not _is_optimizer(x, None)]
    weights = _weights([x for x in candidates if not x.is_small] or candidates)
    found = _model(weights)
    trained = {end for state, _ in states for x in state.arrays for end in _ends(state.inside(x))}
    for other in candidates:
        if other is weights or _is_optimizer(other, found[0]):
            continue
        if any(other.states()):
            raise Unclear(f"{other.path} seems to hold both weights and optimizer state")
        floats = (x for x in other.arrays if jnp.issubdtype(x.dtype, jnp.floating))
        if other.name in _COLLECTIONS or any(node.inside(x) in trained for x in floats):
            is_model = True
        elif other.is_small or _is_copy(other, found[0]):
            is_model = False
        else:  # What lies outside a whole training state belongs to the run, unless it says so.
            is_named = "stat" in other.name or _OTHER_WEIGHTS.search(other.name)
            is_model = found[0] is weights or bool(is_named)
        if is_model:
            found.append(other)
    return found


def _weights(candidates: list[Node]) -> Node:
    """Returns the tree that holds the weights: by its name, or as the only one that can."""
    for name in _WEIGHTS:
        if named := [x for x in candidates if x.name == name]:
            return named[0]
    holders = [x for x in candidates if any(child.name in _WEIGHTS for child in x.children)]
    plain = [x for x in candidates if not any(x.states())]
    for found in (holders, plain, candidates):
        if len(found) == 1:
            return found[0]
    raise Unclear("it has optimizer state, and no one tree named params beside it")


def _check_whole(node: Node) -> None:
    """Raises if there may be the state of a hand-written optimizer."""
    for weights in (x for x in node.children if x.children):
        for other in (x for x in node.children if x is not weights and not x.is_small):
            if weights.name in _WEIGHTS or (
                weights.name == "0" and len(other.arrays) > len(weights.arrays) > 1
            ):
                _is_copy(other, weights)


def _is_copy(node: Node, weights: Node) -> bool:
    """Returns whether `node` is named and shaped like another copy of the weights, such as an EMA.

    It raises if only the shapes match, since that may be optimizer state.
    """
    if not node.follows(weights, [x for x in node.arrays if not _is_small(x)]):
        return False
    if not _OTHER_WEIGHTS.search(node.name):
        raise Unclear(f"{node.path} is shaped like {weights.path}, and may be optimizer state")
    return True


def _is_optimizer(node: Node, weights: Node | None) -> bool:
    """Returns whether `node` has only optimizer state, scalars and arrays like `weights`."""
    states = list(node.states())
    known = {x for state, is_sure in states if is_sure for x in state.arrays}
    rest = [x for x in node.arrays if x not in known and not _is_small(x)]
    if not states or any(child.name in _WEIGHTS for child in node.children if not known or rest):
        return False
    return not rest or (weights is not None and node.follows(weights, rest))


def _are_state_fields(keys: set[str], name: str) -> bool:
    """Returns whether `keys` are the fields of a known optimizer state.

    Up to two may be missing, since Orbax does not store a field that holds no array.
    """
    if keys in ({"count"}, {"step"}, {"key"}):  # A schedule in a chain, or a layer's own.
        return name.isdecimal() and keys != {"key"}
    fewest = 2 if "hyperparams" in keys else 3
    return bool(keys) and any(
        keys == fields or (keys < fields and len(keys) >= max(fewest, len(fields) - 2))
        for fields in _state_fields()
    )


@functools.cache
def _state_fields() -> list[set[str]]:
    """Returns the fields of each named tuple in which Optax or this package keeps state."""
    for module in ("optax", "zeropp_jax._optim.sharded", "zeropp_jax._optim.loss_scale"):
        importlib.import_module(module)
    return [
        set(getattr(kind, "_fields", ()))
        for kind in tuple.__subclasses__()
        if kind.__module__.startswith(("optax.", "zeropp_jax."))
        and kind.__name__.endswith(("State", "ApplyEvery"))
    ]


def _ends(path: str) -> list[str]:
    """Returns every suffix of a path, the empty one included."""
    keys = path.split("/")
    return ["/".join(keys[start:]) for start in range(len(keys) + 1)]


def _is_counter(x: Stored) -> bool:
    return not x.shape and jnp.issubdtype(x.dtype, jnp.integer)


def _is_small(x: Stored) -> bool:
    """Returns whether an array is a scalar or a PRNG key."""
    return not x.shape or (x.dtype == "uint32" and math.prod(x.shape) <= 4)
