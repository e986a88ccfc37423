"""Helpers for pytrees that mix arrays with other leaves, and tests of what an array holds."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from zeropp_jax._pytree.flax_boxes import is_box, is_variable
from zeropp_jax._pytree.int8 import is_int8

PyTree = Any
T = TypeVar("T")


class Entry(NamedTuple):
    """One array of a tree, with its path and the Flax box that holds it.

    Attributes:
      path: The keys that lead to the array, joined by slashes. The key inside a Flax box is left
        out, as is that of an int8 weight's codes, so a rule's pattern matches with or without them.
      array: The array.
      box: The NNX Variable or Linen metadata around the array, if there is one.
      is_scale: Whether the array is the scales of an int8 weight.
    """

    path: str
    array: Any
    box: Any = None
    is_scale: bool = False


def is_array(leaf: Any) -> bool:
    """Returns whether a leaf is a JAX or NumPy array, or a `ShapeDtypeStruct`."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_key(x: Any) -> bool:
    """Returns whether an array, or an abstract one, holds typed PRNG keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def may_be_raw_keys(x: Any) -> bool:
    """Returns whether `x` has the type of one raw key of the configured PRNG, or of a stack."""
    # It needs a new function each time: JAX's cache of traces ignores which PRNG is configured.
    key = lambda: jax.random.PRNGKey(0)  # noqa: E731
    return x.dtype == jnp.uint32 and x.shape[-1:] == jax.eval_shape(key).shape


def is_typed_or_raw_key(x: Any) -> bool:
    """Returns whether `x` holds typed PRNG keys, or looks like a single raw key."""
    return is_key(x) or (x.ndim == 1 and may_be_raw_keys(x))


def batch_dim_of(x: Any, batch_dim: int, *, keys: bool = False) -> int | None:
    """Returns the dimension along which `x` would be split as part of a batch, if it has one.

    Args:
      x: An array, or an abstract one. A scalar has no batch dimension.
      batch_dim: The plan's. An array with too few dimensions uses its last.
      keys: Whether PRNG keys count as data. By default they have no batch dimension.
    """
    if x.ndim == 0 or (not keys and is_typed_or_raw_key(x)):
        return None
    return min(batch_dim, x.ndim - 1)


def row_counts(batch: PyTree, batch_dim: int) -> list[int]:
    """Lists the numbers of rows of a batch's arrays, from the largest array down."""
    dims = ((x, batch_dim_of(x, batch_dim)) for _, x in named_arrays(batch))
    sizes = [(x.size, x.shape[dim]) for x, dim in dims if dim is not None]
    return [rows for _, rows in sorted(sizes, reverse=True)]


def is_inexact(x: Any) -> bool:
    """Returns whether an array or a Python number is floating-point or complex."""
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def is_on_host(x: Any) -> bool:
    """Returns whether a leaf is an array in pinned host memory."""
    return is_array(x) and jax.typeof(x).memory_space == jax.memory.Space.Host


def to_host(x: jax.Array) -> jax.Array:
    """Moves an array to pinned host memory, unless it is there already."""
    return x if is_on_host(x) else jax.device_put(x, jax.memory.Space.Host)


def is_offloaded(x: Any) -> bool:
    """Returns whether `offload=True` moves this state to the host. Scalars and keys stay."""
    return x.ndim > 0 and x.size > 0 and not is_key(x)


def is_equinox(x: Any) -> bool:
    """Returns whether `x` is an Equinox module or state, without importing Equinox."""
    eqx = sys.modules.get("equinox")
    return eqx is not None and isinstance(x, eqx.Module | eqx.nn.State)


def with_arrays(tree: PyTree, kinds: Any = float) -> PyTree:
    """Turns Python numbers of these kinds into arrays, as `jit` does, but not inside Equinox."""
    if not any(isinstance(x, kinds) for x in jax.tree.leaves(tree, is_leaf=is_equinox)):
        return tree
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=is_equinox
    )


def without(tree: PyTree, hidden: Callable[[Any], bool]) -> PyTree:
    """Replaces each subtree for which `hidden` is true by `None`."""
    return jax.tree.map(lambda x: None if hidden(x) else x, tree, is_leaf=hidden)


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Joins the keys of a path by slashes."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaf_types(tree: PyTree) -> list[Any]:
    """Lists the leaves of `tree`, with a text such as `float32[3]` in place of each array."""
    return [f"{x.dtype}{list(x.shape)}" if is_array(x) else x for x in jax.tree.leaves(tree)]


def named_arrays(tree: PyTree) -> list[tuple[str, Any]]:
    """Lists the arrays of `tree` with their paths, in the order of `split_arrays`."""
    return [(entry.path, entry.array) for entry in entries(tree)]


def entries(tree: PyTree) -> list[Entry]:
    """Lists an `Entry` for each array of `tree`, in the order of `split_arrays`."""

    def visit(tree: PyTree, start: tuple[Any, ...], box: Any) -> Iterator[Entry]:
        whole = lambda x: x is not box and (is_box(x) or is_int8(x))  # noqa: E731
        for keys, x in jax.tree.leaves_with_path(tree, is_leaf=whole):
            path = (*start, *(keys if box is None else keys[1:]))
            name = path_name(path)
            if isinstance(x, jax.Ref) or (is_variable(x) and x.hijax):
                raise ValueError(
                    f"{name} is a mutable reference, which cannot be sharded here: use "
                    "an array, or an NNX Variable with ref=False and hijax=False."
                )
            if is_box(x):
                yield from visit(x, path, x)
            elif is_int8(x):
                yield Entry(name, x.codes, box)
                yield Entry(f"{name}/scales".removeprefix("/"), x.scales, box, is_scale=True)
            else:
                yield Entry(name, x, box)

    return [entry for entry in visit(tree, (), None) if is_array(entry.array)]


def split_arrays(tree: PyTree) -> tuple[list[Any], Callable[[Iterable[Any]], PyTree]]:
    """Flattens a tree to its arrays, leaving its other leaves with the structure.

    Returns:
      The arrays, and a function that builds the same tree around other arrays. That function takes
      only as many as it needs, and holds no reference to the original ones.
    """
    leaves, structure = jax.tree.flatten(tree)
    others = [None if is_array(leaf) else leaf for leaf in leaves]  # `None` is never a leaf.

    def rebuild(arrays: Iterable[Any]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(structure, [next(remaining) if x is None else x for x in others])

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def map_arrays(f: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Replaces each array of `tree` by `f(path, array)`, and keeps its other leaves."""
    return split_arrays(tree)[1](f(path, x) for path, x in named_arrays(tree))


def trace_with_aux(f: Callable[..., tuple[Any, Any]], trace: Callable[..., T]) -> tuple[T, Any]:
    """Traces a function that also returns a Python object, which a trace could not pass on.

    Args:
      f: Returns `(outputs, aux)`. `aux` outlives the trace, so it should hold no tracers.
      trace: Is given `f` without `aux`, and traces that, as `lambda g: jax.eval_shape(g, x)` does.

    Returns:
      What `trace` returns, and the `aux` of the last call that it made.
    """
    found = []

    def without_aux(*args: Any) -> Any:
        outputs, aux = f(*args)
        found.append(aux)
        return outputs

    return trace(without_aux), found[-1]
