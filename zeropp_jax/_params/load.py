"""Loads pretrained weights into shards, one leaf at a time."""

import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._params import sources
from zeropp_jax._params.shard import check_same, put
from zeropp_jax._params.sources import Source, SourceFn
from zeropp_jax._plan import Plan
from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import Entry, PyTree, entries, is_key, split_arrays
from zeropp_jax._safetensors.dtypes import cast_intact
from zeropp_jax._safetensors.reader import Tensors


def load(
    plan: Plan,
    path: str | os.PathLike[str],
    like: PyTree,
    source: SourceFn | None,
    ignore: Sequence[str],
) -> PyTree:
    """Implements `Zero.load_safetensors`, which documents the arguments."""
    sources.check_arguments(source, ignore)
    tensors, graph = Tensors(path), Graph(like)
    pure = flax_boxes.set_eager_sharding(graph.pure)
    plan.accept(pure, new=True)
    leaves = entries(pure)
    found = list(map(sources.finder(source, leaves, tensors), leaves))
    kept = [leaf for leaf, x in zip(leaves, found, strict=True) if x is None]
    _check(tensors, list(filter(None, found)), kept, ignore)
    check_same(plan.mesh_info, [x[:2] for x in kept])

    def loaded(leaf: Entry, source: Source | None) -> jax.Array:
        if source is None:
            return put(plan, leaf.path, leaf.array)
        sharding = plan.mesh_info.sharding(plan.layout(leaf.path, leaf.array).spec)
        made, dtype = _load(tensors, source, sharding), leaf.array.dtype
        return jax.random.wrap_key_data(made, dtype=dtype) if is_key(leaf.array) else made

    return graph.merge(split_arrays(pure)[1](map(loaded, leaves, found)))


def _check(tensors: Tensors, found: list[Source], kept: list[Entry], ignore: Sequence[str]) -> None:
    """Raises, before any tensor is read, for all that the files' headers show to be wrong."""
    faults = [
        f"{x.path} has no source, and is abstract: make `like` with Zero.init"
        for x in kept
        if isinstance(x.array, jax.ShapeDtypeStruct)
    ]
    sources.refuse(faults + sources.faults_of(found, tensors), tensors)
    used = {name for x in found for part in x.parts for name in part.names}
    unused = (x for x in tensors.stored if not (x in used or sources.is_ignored(x, ignore)))
    faults = [f"no leaf takes the tensor {x}: load it, or list it in ignore=" for x in unused]
    sources.refuse(faults, tensors)


def _load(tensors: Tensors, source: Source, sharding: NamedSharding) -> jax.Array:
    """Loads one leaf. A process reads only its own shards, unless a tensor has to be converted."""
    shape, depth = source.leaf.array.shape, len(source.stack)
    dtype = jax.dtypes.canonicalize_dtype(source.leaf.array.dtype)
    held = sharding.addressable_devices_indices_map(shape).values()
    indices = {str(index): index or () for index in held}
    shards = {key: np.empty(sharding.shard_shape(shape), dtype) for key in indices}
    for part in source.parts:
        whole = None
        for key, index in indices.items():
            layers = [range(size)[x] for size, x in zip(source.stack, index, strict=False)]
            if not all(map(range.__contains__, layers, part.at)):
                continue
            if part.convert and whole is None:
                whole = source.converted(part, map(tensors.read, part.names))
            within = index[depth:]
            values = tensors.read(part.names[0], within) if whole is None else whole[within]
            if (cast := cast_intact(values, dtype)) is None:
                raise ValueError(
                    f"The tensor {part.names[0]} is {values.dtype}, and its leaf's {dtype} cannot "
                    "hold it: change the leaf's dtype, or convert the tensor in source=."
                )
            shards[key][tuple(map(range.index, layers, part.at))] = cast
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)], dtype)
