"""Which leaves are trained, and what the others are."""

import enum
import textwrap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.nnx_graph import Graph, is_node
from zeropp_jax._pytree.tree import Entry, PyTree, entries, is_array

_STATE = "BatchStat", "Cache", "Intermediate", "RngState"


class Role(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()  # Cast and quantized as if it were trained.
    FROZEN_RAW = enum.auto()  # Frozen, and sent as it is: integers and int8 weights.
    BUFFER = enum.auto()  # The same, but a step may change it: NNX's other large Variables.
    STATE = enum.auto()  # What an NNX module counts or averages. It is no weight at all.


CAST = Role.TRAINED, Role.FROZEN  # These take the compute dtype and the codecs.


class NamedLeaf(NamedTuple):
    path: str
    array: Any
    role: Role


def roles(params: PyTree, pure: PyTree, trainable: Any, min_size: int = 0) -> list[Role]:
    """The role of each array in `pure`, which is `params` with states for its NNX objects.

    Args:
      params: The user's tree.
      pure: The same as a plain pytree.
      trainable: An Optax-style mask, an NNX filter, or `None` for all parameters.
      min_size: The size from which an NNX Variable that is no parameter counts as a buffer.
    """
    usual = jax.tree.map(
        lambda x, state: (
            flax_boxes.filter_mask(flax_boxes.nnx().Param, state) if is_node(x) else True
        ),
        params,
        pure,
        is_leaf=is_node,
    )
    by_default = _flags(usual, pure)
    selected = by_default if trainable is None else _flags(_mask(trainable, pure), pure)

    def role(entry: Entry, by_default: bool, selected: bool) -> Role:
        x, box = entry.array, entry.box
        if flax_boxes.is_variable(box, *_STATE):
            return Role.STATE
        is_parameter = (
            flax_boxes.is_variable(box, "Param") if flax_boxes.is_variable(box) else by_default
        )
        if not (selected or is_parameter):
            return Role.BUFFER if x.size >= min_size else Role.STATE
        if entry.is_scale or not jnp.issubdtype(x.dtype, jnp.inexact):
            return Role.FROZEN_RAW
        return Role.TRAINED if selected else Role.FROZEN

    found = list(map(role, entries(pure), by_default, selected))
    if trainable is not None and trainable is not False and Role.TRAINED not in found:
        raise ValueError(
            "trainable selects no floating-point parameter: correct it, or pass trainable=False to "
            "freeze all. A function must return a mask for the whole tree, as for optax.masked."
        )
    return found


def _mask(trainable: Any, pure: PyTree) -> PyTree:
    if flax_boxes.is_filter(trainable):
        if not any(flax_boxes.is_variable(entry.box) for entry in entries(pure)):
            raise ValueError(
                f"trainable={trainable!r} is an NNX filter, but the tree has no NNX Variables: use "
                "a mask of True and False, or give nnx.Optimizer the filter as wrt=."
            )
        return flax_boxes.filter_mask(trainable, pure)
    if callable(trainable) and all(map(callable, jax.tree.leaves(trainable))):  # As in Optax.
        return trainable(pure)
    return Graph(trainable).pure


def _flags(mask: PyTree, tree: PyTree) -> list[bool]:
    """For each array of `tree`, what a mask with its structure, or a prefix of it, says."""
    structure: Any
    flags, structure = jax.tree.flatten(mask)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            "trainable does not have the structure of the parameters, or of a prefix of them: "
            f"make it with jax.tree.map. {textwrap.shorten(str(error), 300)}"
        ) from None
    for flag in flags:
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"trainable has the leaf {flag!r}: use only True and False.")
    return [
        bool(flag)
        for flag, part in zip(flags, parts, strict=True)
        for leaf in jax.tree.leaves(part)
        if is_array(leaf)
    ]
