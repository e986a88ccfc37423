"""Reads the `trainable=` argument, and gives each array of the parameters its role."""

import enum
import textwrap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax import _checks
from zeropp_jax._pytree.flax_boxes import filter_mask, is_filter, is_variable, nnx
from zeropp_jax._pytree.nnx_graph import Graph, is_node
from zeropp_jax._pytree.tree import Entry, PyTree, entries, is_array, with_arrays

_STATE = "BatchStat", "Cache", "Intermediate", "RngState"


class Role(enum.Enum):
    """What a step does with one array of the parameters."""

    TRAINED = enum.auto()
    FROZEN = enum.auto()  # Has no gradient, but is cast and quantized as if it were trained.
    FROZEN_RAW = enum.auto()  # Frozen, and all-gathered as it is: integers and int8 weights.
    BUFFER = enum.auto()  # The same, but a step may change it: NNX's other large Variables.
    STATE = enum.auto()  # An NNX module's counters and statistics, which are not weights.


CAST = Role.TRAINED, Role.FROZEN  # These take the compute dtype and the codecs.


class NamedLeaf(NamedTuple):
    """One array of the parameters, with its path and its role."""

    path: str
    array: Any
    role: Role


def classify(params: PyTree, pure: PyTree, trainable: Any, min_size: int = 0) -> list[NamedLeaf]:
    """Finds the role of each array of the parameters.

    Args:
      params: The user's tree.
      pure: The same tree with a state in place of each NNX object. The result has its order.
      trainable: An Optax-style mask, an NNX filter, or `None` for all parameters.
      min_size: The size from which an NNX Variable that is no parameter counts as a buffer.
    """

    def default_mask(x: Any, state: Any) -> Any:
        return filter_mask(nnx().Param, state) if is_node(x) else True

    by_default = _flags(jax.tree.map(default_mask, params, pure, is_leaf=is_node), pure)
    selected = by_default if trainable is None else _flags(_mask(trainable, pure), pure)

    def role(entry: Entry, by_default: bool, selected: bool) -> Role:
        x, box = entry.array, entry.box
        if is_variable(box, *_STATE):
            return Role.STATE
        is_parameter = is_variable(box, "Param") if is_variable(box) else by_default
        if not (selected or is_parameter):
            return Role.BUFFER if x.size >= min_size else Role.STATE
        if entry.is_scale or not jnp.issubdtype(x.dtype, jnp.inexact):
            return Role.FROZEN_RAW
        return Role.TRAINED if selected else Role.FROZEN

    leaves = entries(pure)
    roles = list(map(role, leaves, by_default, selected))
    if Role.TRAINED not in roles and not any(trainable is x for x in (None, False, np.False_)):
        raise ValueError(
            "trainable selects no floating-point parameter: correct it, or pass trainable=False to "
            "freeze all. A function must return a mask for the whole tree, as for optax.masked."
        )
    return [NamedLeaf(x.path, x.array, role) for x, role in zip(leaves, roles, strict=True)]


def is_overwritten(path: str) -> bool:
    """Says whether a leaf's gradient is its next value, as for the scales of Flax's fp8 layers."""
    return "_overwrite_with_gradient" in path.split("/")


def only_trained(tree: PyTree, trainable: Any) -> PyTree:
    """Replaces each leaf that is not trained by `None`, which Optax passes over."""
    if tree is None:
        return None
    tree = with_arrays(tree)
    trained = (x.role is Role.TRAINED for x in classify(tree, tree, trainable))
    return jax.tree.map(lambda x: x if is_array(x) and next(trained) else None, tree)


def _mask(trainable: Any, pure: PyTree) -> PyTree:
    """Turns any form of `trainable` into a tree of booleans."""
    if is_filter(trainable):
        if not any(is_variable(entry.box) for entry in entries(pure)):
            raise ValueError(
                f"trainable={trainable!r} is an NNX filter, but the tree has no NNX Variables: use "
                "a mask of True and False, or give nnx.Optimizer the filter as wrt=."
            )
        return filter_mask(trainable, pure)
    if callable(trainable) and all(map(callable, jax.tree.leaves(trainable))):  # As in Optax.
        return trainable(pure)
    return Graph(trainable).pure


def _flags(mask: PyTree, tree: PyTree) -> list[bool]:
    """Returns the flag of each array of `tree`, from a mask that is a prefix of that tree."""
    structure: Any
    flags, structure = jax.tree.flatten(mask)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            "trainable does not have the structure of the parameters, or of a prefix of them: "
            f"make it with jax.tree.map. {textwrap.shorten(str(error), 300)}"
        ) from None
    flags = [_checks.flag("trainable", x, "True or False for each leaf") for x in flags]
    pairs = zip(flags, parts, strict=True)
    return [flag for flag, part in pairs for leaf in jax.tree.leaves(part) if is_array(leaf)]
