"""Pytrees that mix arrays with other leaves."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax._pytree.flax_boxes import is_box, is_variable
from zeropp_jax._pytree.int8 import is_int8

PyTree = Any


class Entry(NamedTuple):
    """An array in a tree.

    Attributes:
      path: Its keys. The key inside a Flax box is left out, as is that of an int8 weight's codes.
      array: The array.
      box: The Flax box round it, if there is one.
      is_scale: Whether it is the scales of an int8 weight.
    """

    path: str
    array: Any
    box: Any = None
    is_scale: bool = False


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_key(x: Any) -> bool:
    """Whether an array, or its type, holds typed PRNG keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def is_on_host(x: Any) -> bool:
    """Whether an array is in pinned host memory."""
    return is_array(x) and jax.typeof(x).memory_space == jax.memory.Space.Host


def to_host(x: jax.Array) -> jax.Array:
    return x if is_on_host(x) else jax.device_put(x, jax.memory.Space.Host)


def is_equinox(x: Any) -> bool:
    eqx = sys.modules.get("equinox")
    return eqx is not None and isinstance(x, eqx.Module | eqx.nn.State)


def with_arrays(tree: PyTree, kinds: Any = float) -> PyTree:
    """`tree`, with Python numbers as arrays, as under `jit`, except in Equinox's objects."""
    if not any(isinstance(x, kinds) for x in jax.tree.leaves(tree, is_leaf=is_equinox)):
        return tree
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=is_equinox
    )


def without(tree: PyTree, hidden: Callable[[Any], bool]) -> PyTree:
    """`tree`, with `None` in place of each part that is `hidden`."""
    return jax.tree.map(lambda x: None if hidden(x) else x, tree, is_leaf=hidden)


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaf_types(tree: PyTree) -> list[Any]:
    """The leaves of `tree`, with a text such as `float32[3]` for each array."""
    return [f"{x.dtype}{list(x.shape)}" if is_array(x) else x for x in jax.tree.leaves(tree)]


def named_arrays(tree: PyTree) -> list[tuple[str, Any]]:
    """The array leaves of `tree`, in order, with their paths."""
    return [(entry.path, entry.array) for entry in entries(tree)]


def entries(tree: PyTree) -> list[Entry]:
    def visit(tree: PyTree, start: tuple[Any, ...], box: Any) -> Iterator[Entry]:
        whole = lambda x: x is not box and (is_box(x) or is_int8(x))  # noqa: E731
        for keys, x in jax.tree.leaves_with_path(tree, is_leaf=whole):
            path = (*start, *keys[box is not None :])
            if isinstance(x, jax.Ref) or (is_variable(x) and x.hijax):
                raise ValueError(
                    f"{path_name(path)} is a mutable reference, which cannot be sharded here: use "
                    "an array, or an NNX Variable with ref=False and hijax=False."
                )
            if is_box(x):
                yield from visit(x, path, x)
            elif is_int8(x):
                name = path_name(path)
                yield Entry(name, x.codes, box)
                yield Entry(f"{name}/scales".removeprefix("/"), x.scales, box, is_scale=True)
            else:
                yield Entry(path_name(path), x, box)

    return [entry for entry in visit(tree, (), None) if is_array(entry.array)]


def split_arrays(tree: PyTree) -> tuple[list[Any], Callable[[Iterable[Any]], PyTree]]:
    """The array leaves of `tree`, and a function that builds it again round other arrays."""
    leaves, structure = jax.tree.flatten(tree)
    count = len(leaves)
    others = {i: leaf for i, leaf in enumerate(leaves) if not is_array(leaf)}

    def rebuild(arrays: Iterable[Any]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            structure, (others[i] if i in others else next(remaining) for i in range(count))
        )

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def batch_dim_of(x: Any, batch_dim: int) -> int | None:
    """Where an argument has its rows if it is part of a batch, as a scalar or a key cannot be."""
    raw_key = x.shape == (2,) and x.dtype == jnp.uint32
    if x.ndim == 0 or raw_key or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return None
    return min(batch_dim, x.ndim - 1)


def is_offloaded(x: Any) -> bool:
    """Counts, scales and PRNG keys stay on the device."""
    return x.ndim > 0 and x.size > 0 and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
