"""Loads pretrained weights into shards, one leaf at a time."""

import dataclasses
import difflib
import fnmatch
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax import _checks
from zeropp_jax._params.safetensors_files import Tensors
from zeropp_jax._params.shard import check_same, put
from zeropp_jax._plan import Plan
from zeropp_jax._pytree import flax_boxes
from zeropp_jax._pytree.int8 import Int8Weight
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import Entry, PyTree, entries, is_key, split_arrays

Read = tuple[str, Callable[[np.ndarray], np.ndarray] | None]  # A tensor, and what to do to it.


def load(
    plan: Plan,
    path: str | os.PathLike[str],
    like: PyTree,
    source: Callable[[str], Any] | None,
    ignore: Sequence[str],
) -> PyTree:
    """Implements `Zero.load_safetensors`, which documents the arguments."""
    if isinstance(ignore, str):
        raise _checks.invalid("ignore", ignore, f"a list of patterns, such as [{ignore!r}]")
    if source is not None and not callable(source):
        raise ValueError("source is not a function of a leaf's path: for a dict, pass its .get.")
    tensors, graph = Tensors(path), Graph(like)
    pure = flax_boxes.set_eager_sharding(graph.pure)
    plan.accept(pure, new=True)
    leaves = entries(pure)
    answers = [source(x.path) for x in leaves] if source else _default_sources(leaves, tensors)
    _check(tensors, leaves, answers, ignore)
    unloaded = [x[:2] for x, answer in zip(leaves, answers, strict=True) if answer is None]
    check_same(plan.mesh_info, unloaded)

    def loaded(leaf: Entry, answer: Any) -> jax.Array:
        if answer is None:
            return put(plan, leaf.path, leaf.array)
        sharding = plan.mesh_info.sharding(plan.layout(leaf.path, leaf.array).spec)
        made, dtype = _load(tensors, _as_stored(leaf), answer, sharding), leaf.array.dtype
        return jax.random.wrap_key_data(made, dtype=dtype) if is_key(leaf.array) else made

    return graph.merge(split_arrays(pure)[1](map(loaded, leaves, answers)))


@dataclasses.dataclass(frozen=True)
class _Dequantize:
    """Converts an int8 weight's codes, for a leaf that is a plain array."""

    tensors: Tensors
    scales: str

    def __call__(self, codes: Any) -> np.ndarray:
        scales: Any = self.tensors.read(self.scales)
        return np.asarray(Int8Weight(codes, scales, np.float32).dequantize())


def _default_sources(leaves: list[Entry], tensors: Tensors) -> list[Any]:
    """Finds each leaf's tensor by the name that `zeropp export` gives, or its path with dots."""
    names = {name: name for name in tensors.shapes}
    if not any(_find(leaf.path, names) for leaf in leaves):
        # An NNX model's state may have been saved as several trees, and those lead the names.
        shorter = {name.partition("/")[2]: name for name in names}
        names = shorter if len(shorter) == len(names) else names

    def source(leaf: Entry) -> Any:
        name = _find(leaf.path, names)
        if name is None:
            is_seed = is_key(leaf.array) or flax_boxes.is_variable(leaf.box, "RngState")
            return None if is_seed else leaf.path
        scales = f"{name.removesuffix('codes')}scales"
        is_int8 = name.endswith("/codes") and scales in tensors.shapes
        if is_int8 and not leaf.path.endswith("codes") and leaf.array.dtype != np.int8:
            return name, _Dequantize(tensors, scales)
        return name

    return [source(leaf) for leaf in leaves]


def _find(path: str, names: dict[str, str]) -> str | None:
    """Looks a path up. An export also names the key inside a Flax box, and int8 codes."""
    stem = path.removesuffix("/scales")
    boxed = f"{stem}/value{path[len(stem) :]}"
    tried = path, path.replace("/", "."), f"{path}/value", boxed, f"{path}/codes", f"{boxed}/codes"
    return next((names[name] for name in tried if name in names), None)


def _as_stored(leaf: Entry) -> Entry:
    """Gives a leaf the type that it has in a file, which holds PRNG keys as their data."""
    if not is_key(leaf.array):
        return leaf
    keys = jax.ShapeDtypeStruct(leaf.array.shape, leaf.array.dtype)
    return leaf._replace(array=jax.eval_shape(jax.random.key_data, keys))


def _reads(path: str, answer: Any) -> list[Read]:
    """Checks what `source` returned for a leaf, and lists the tensor to read for each layer."""

    def read(x: Any) -> Read:
        match x:
            case str():
                return x, None
            case (str(name), convert) if convert is None or callable(convert):
                return name, convert
        raise ValueError(
            f"source returned {answer!r} for {path}: return a tensor's name, a pair of a name and "
            "a function, a list of those, or None."
        )

    return list(map(read, answer if isinstance(answer, list) else [answer]))


def _check(tensors: Tensors, leaves: list[Entry], answers: list[Any], ignore: Any) -> None:
    """Raises, before any tensor is read, for all that the files' headers show to be wrong."""
    faults, unused = [], dict.fromkeys(tensors.shapes)
    for leaf, answer in zip(leaves, answers, strict=True):
        if answer is None:
            if isinstance(leaf.array, jax.ShapeDtypeStruct):
                faults.append(
                    f"{leaf.path} has no source, and is abstract: make `like` with Zero.init"
                )
            continue
        reads, shape = _reads(leaf.path, answer), _as_stored(leaf).array.shape
        if isinstance(answer, list):
            if shape[:1] != (len(reads),):
                faults.append(
                    f"{leaf.path} has the shape {shape}, but its source lists {len(reads)} layers"
                )
            shape = shape[1:]
        for name, convert in reads:
            unused.pop(name, None)
            if isinstance(convert, _Dequantize):
                unused.pop(convert.scales, None)
            if name not in tensors.shapes:
                near = difflib.get_close_matches(name, tensors.shapes, 1) if len(faults) < 5 else []
                hint = "".join(f" (the nearest is {x})" for x in near)
                faults.append(f"{leaf.path} needs the tensor {name}, which is missing{hint}")
            elif convert is None and tensors.shapes[name] != shape:
                faults.append(_mismatch(leaf.path, shape, name, tensors.shapes[name]))
    if not faults:
        faults = [
            f"no leaf takes the tensor {name}: load it, or list it in ignore="
            for name in unused
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore)
        ]
    if len(faults) > 5:
        faults[5:] = [f"and {len(faults) - 5} more"]
    if faults:
        raise ValueError("\n  ".join([f"{tensors.path} does not fit the model:", *faults]))


def _mismatch(path: str, wanted: tuple[int, ...], name: str, found: tuple[int, ...]) -> str:
    hint = f": use the source ({name!r}, np.transpose)" if found[::-1] == wanted else ""
    return f"{path} needs the shape {wanted}, but {name} gives {found}{hint}"


def _load(tensors: Tensors, leaf: Entry, answer: Any, sharding: NamedSharding) -> jax.Array:
    """Loads one leaf. A process reads only its own shards, unless a tensor has to be converted."""
    shape, dtype = leaf.array.shape, jax.dtypes.canonicalize_dtype(leaf.array.dtype)
    held = sharding.addressable_devices_indices_map(shape).values()
    indices = {str(index): index or () for index in held}
    parts = {key: np.empty(sharding.shard_shape(shape), dtype) for key in indices}
    stacked = isinstance(answer, list)
    within = slice(1 if stacked else 0, None)  # The dimensions that one tensor fills.
    for layer, (name, convert) in enumerate(_reads(leaf.path, answer)):
        whole = None if convert is None else np.asarray(convert(tensors.read(name)))
        if whole is not None and whole.shape != shape[within]:
            raise ValueError(
                _mismatch(leaf.path, shape[within], f"{name}, converted,", whole.shape)
            )
        for key, index in indices.items():
            layers = range(shape[0])[index[0]] if stacked else range(1)
            if layer in layers:
                part = tensors.read(name, index[within]) if whole is None else whole[index[within]]
                parts[key][layers.index(layer) if stacked else ...] = _cast(part, dtype, name)
    return jax.make_array_from_callback(shape, sharding, lambda index: parts[str(index)], dtype)


def _cast(values: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """Casts a tensor to its leaf's dtype. Raises if that does more than round floating point."""
    if values.dtype == dtype:
        return values
    floats = [jnp.issubdtype(kind, jnp.floating) for kind in (values.dtype, dtype)]
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    intact = np.isfinite(cast) == np.isfinite(values) if all(floats) else cast == values
    if floats[0] != floats[1] or not np.all(intact):
        raise ValueError(
            f"The tensor {name} is {values.dtype}, and its leaf's {dtype} cannot hold it: change "
            "the leaf's dtype, or convert the tensor in source=."
        )
    return cast
