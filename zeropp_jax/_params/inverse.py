"""Puts leaves back into the tensor that they were made from, without an inverse from the user.

A function that only rearranges shows where it takes each element from when it is applied to the
elements' numbers. Nothing proves that it only rearranges, so the result is checked both ways: the
function must give the old leaf from the old tensor, and the new leaf from the new one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zeropp_jax._params.sources import Part, Source
from zeropp_jax._safetensors.dtypes import cast_intact
from zeropp_jax._safetensors.reader import Tensors

Taken = tuple[Source, Part, np.ndarray]  # A part of a leaf, with its present values.


def rebuilt(tensors: Tensors, name: str, taken: Sequence[Taken]) -> np.ndarray:
    """Returns the tensor `name` with the values of the parts that were made from it.

    An element keeps its old bits if no part takes it, or if its leaf has not changed. A tensor thus
    loses nothing by having been loaded in a narrower dtype.
    """
    old = tensors.read(name)
    new = old.copy()
    checks = [_write(tensors, name, old, new, *x) for x in taken]
    if wrong := [x[0].leaf.path for x, holds in zip(taken, checks, strict=True) if not holds()]:
        paths = list(dict.fromkeys(source.leaf.path for source, *_ in taken))
        raise ValueError(
            f"source cannot be inverted for {wrong[0]}: no value of {name} gives "
            f"{' and '.join(paths)} as {'they are' if paths[1:] else 'it is'} now. If an element "
            "was loaded into several places, keep only one of them."
        )
    return new


def _write(
    tensors: Tensors,
    name: str,
    old: np.ndarray,
    new: np.ndarray,
    source: Source,
    part: Part,
    values: np.ndarray,
) -> Callable[[], bool]:
    """Writes one part's changed elements into `new`.

    Returns:
      A function that says whether loading `new` gives that part, once all others are written too.
    """
    others = {x: tensors.read(x) for x in part.names if x != name}

    def load(tensor: np.ndarray) -> np.ndarray:  # The user's function may write to its argument.
        inputs = (others.get(x, tensor) for x in part.names)
        return source.converted(part, map(np.copy, inputs) if part.convert else inputs)

    loaded = load(old)
    places, own = _places(tensors, name, source, part, old, loaded)
    with np.errstate(over="ignore"):
        changed = ~_same(loaded.astype(values.dtype), values)
    if own is not None and (changed & _is_padding(tensors, source, part)).any():
        raise ValueError(
            f"{source.leaf.path} has changed where source pads {name}, which has no room for that: "
            "set the padding back, or save it into a base of the new shape."
        )
    changed &= True if own is None else own
    if (stored := cast_intact(values[changed], old.dtype)) is None:
        raise ValueError(
            f"The tensor {name} is {old.dtype}, which cannot hold the {values.dtype} values of "
            f"{source.leaf.path}: use a base with a wider dtype."
        )
    new.reshape(-1)[changed.reshape(-1) if places is None else places[changed]] = stored
    loaded = loaded.copy()
    loaded[changed] = stored
    where = ... if own is None else own
    return lambda: bool(_same(load(new), loaded)[where].all())


def _places(
    tensors: Tensors, name: str, source: Source, part: Part, old: np.ndarray, loaded: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Finds where a part's elements come from, and raises unless they are just moved from there.

    Returns:
      Each one's flat place in the tensor, or `None` if that is its own place. Then which of them
      come from this tensor, or `None` if all do.
    """
    if part.convert is None:
        return None, None
    refusal = ValueError(
        f"source cannot be inverted for {source.leaf.path}: its function does more than rearrange "
        f"{name}. Load the tensor as it is and compute in the model, or save a tree from which "
        "that computation has been taken out again."
    )
    count = np.arange(1, old.size + 1, dtype=np.min_scalar_type(old.size)).reshape(old.shape)
    numbers = np.zeros(source.part_shape, count.dtype)
    # A byte at a time, which survives any cast to 16 bits. Zero stands for no element.
    for shift in range(0, old.size.bit_length(), 8):
        try:
            found = _applied(tensors, source, part, {name: (count >> shift).astype(np.uint8)})
        except Exception as error:
            raise refusal from error
        numbers |= found.astype(count.dtype) << shift
    own = None if numbers.all() else numbers > 0
    if numbers.max(initial=0) > old.size:
        raise refusal
    where, places = ... if own is None else own, numbers - (numbers > 0)
    if not _same(old.reshape(-1)[places[where]].astype(loaded.dtype), loaded[where]).all():
        raise refusal
    if own is not None:
        padding = _is_padding(tensors, source, part)
        if loaded[padding].astype(bool).any() or own[padding].any():
            raise refusal
    if not numbers.any() and old.size and numbers.size:
        raise refusal
    return places, own


def _is_padding(tensors: Tensors, source: Source, part: Part) -> np.ndarray:
    """Returns which elements of a part come from none of its tensors."""
    ones = {x: np.ones(tensors.stored[x].shape, np.uint8) for x in part.names}
    return _applied(tensors, source, part, ones) == 0


def _applied(tensors: Tensors, source: Source, part: Part, given: dict[str, Any]) -> np.ndarray:
    """Applies a part's function to bytes, with zeros for each tensor that is not given."""
    zeros = lambda x: np.zeros(tensors.stored[x].shape, np.uint8)  # noqa: E731
    with np.errstate(all="ignore"):
        made = source.converted(part, (given[x] if x in given else zeros(x) for x in part.names))
        return made.astype(np.uint8, copy=False)


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compares the bits of each element, so that a NaN equals itself."""
    bits = f"u{a.dtype.itemsize}" if a.dtype.itemsize <= 8 else a.dtype
    return np.asarray(a.view(bits) == b.view(bits))
