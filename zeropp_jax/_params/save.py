"""Saves sharded weights in the form of the files that they were loaded from."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from zeropp_jax import _checks
from zeropp_jax._params import sources
from zeropp_jax._params.inverse import Taken, rebuilt
from zeropp_jax._params.shard import put
from zeropp_jax._params.sources import Part, Source, SourceFn
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.int8 import Int8Weight, is_int8
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import Entry, PyTree, entries, is_key, with_arrays
from zeropp_jax._safetensors.model_folder import NewFolder, files_like
from zeropp_jax._safetensors.reader import Tensors
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.explicit_axes import run_automatically
from zeropp_jax._sharding.mesh_info import MeshInfo

Use = tuple[Source, Part, Any]  # A part that is made from some tensor, and its whole leaf.


def save(
    plan: Plan,
    folder: str | os.PathLike[str],
    params: PyTree,
    base: str | os.PathLike[str],
    source: SourceFn | None,
    ignore: Sequence[str],
    max_file_bytes: int,
) -> None:
    """Implements `Zero.save_safetensors`, which documents the arguments."""
    sources.check_arguments(source, ignore)
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder) or not str(folder):
        raise _checks.invalid("folder", folder, "the path of a new, local folder")
    tensors, mesh_info = Tensors(base), plan.mesh_info
    files = files_like(tensors, _checks.integer("max_file_bytes", max_file_bytes, 1))
    uses, left_out = _uses(plan, with_arrays(Graph(params).pure), tensors, source, ignore)
    ties, new = _ties(tensors, uses, left_out), NewFolder(folder, tensors, files)
    on_first = functools.partial(_on_first_process, mesh_info, folder)

    def fetch(name: str) -> list[Taken]:
        return [(x, part, _fetch(mesh_info, leaf, part.at)) for x, part, leaf in uses.get(name, [])]

    def add(name: str, taken: dict[str, list[Taken]]) -> None:
        value, *others = (rebuilt(tensors, *x) for x in taken.items())
        if any(x.tobytes() != value.tobytes() for x in others):
            raise ValueError(
                f"No leaf takes {name}, and it was equal to {' and '.join(taken)}, which now "
                "differ: add a leaf with the values that it should have."
            )
        new.add(name, value)

    with contextlib.ExitStack() as unfinished:
        unfinished.callback(new.discard)
        on_first(new.start)
        for name in tensors.stored:
            on_first(add, name, {x: fetch(x) for x in ties.get(name, [name])})
        on_first(new.finish)
        unfinished.pop_all()


def _uses(
    plan: Plan, pure: PyTree, tensors: Tensors, source: SourceFn | None, ignore: Sequence[str]
) -> tuple[dict[str, list[Use]], set[str]]:
    """Lists the parts that are made from each tensor, and the tensors of the ignored leaves.

    It raises if any other leaf has no place in the file.
    """
    leaves = entries(pure)
    find = sources.finder(source, leaves, tensors)
    int8 = {id(x.codes): x for x in jax.tree.leaves(pure, is_leaf=is_int8) if is_int8(x)}
    found: list[tuple[Source, Any]] = []
    faults, dequantized, left_out = [], set(), set[str]()

    def is_float(name: str) -> bool:
        return name in tensors.stored and tensors.dtype(name) != np.int8

    def sharded(leaf: Entry) -> jax.Array:
        x, devices = leaf.array, set(plan.mesh_info.mesh.devices.flat)
        on_mesh = isinstance(x, jax.Array) and x.sharding.device_set == devices
        return x if on_mesh else put(plan, leaf.path, x)

    for leaf in leaves:
        if id(leaf.array) in dequantized:
            continue
        if sources.is_ignored(leaf.path, ignore):
            with contextlib.suppress(LookupError):  # The user's map need not know it.
                if x := find(leaf):
                    left_out.update(name for part in x.parts for name in part.names)
            continue
        if isinstance(leaf.array, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise ValueError(f"{leaf.path} has no values: save real arrays, outside jit.")
        if (x := find(leaf)) is None:
            if not sources.is_seed(leaf):
                faults.append(
                    f"{leaf.path} has no source, so it would be lost: merge it into a weight that "
                    "has one, or list it in ignore="
                )
        elif id(leaf.array) in int8 and any(is_float(part.names[0]) for part in x.parts):
            weight: Int8Weight = int8[id(leaf.array)]
            dequantized.add(id(weight.scales))
            found.append((x, weight))
        else:
            found.append((x, sharded(leaf)))
    sources.refuse(faults + sources.faults_of((x for x, _ in found), tensors), tensors)
    uses = collections.defaultdict(list)
    for x, leaf in found:
        for part in x.parts:
            for name in dict.fromkeys(part.names):
                uses[name].append((x, part, leaf))
    return uses, left_out


def _ties(tensors: Tensors, uses: Collection[str], left_out: set[str]) -> dict[str, list[str]]:
    """Finds each tensor that no leaf takes, and that is a second copy of some that leaves do take.

    That is how some files store a tied output layer. A reader would use its old values.
    """

    def fingerprint(name: str) -> tuple[Any, ...]:
        x = tensors.stored[name]
        return x.code, x.shape, tensors.read(name, (slice(1),)).tobytes()

    arrays = [name for name, x in tensors.stored.items() if x.shape and x.nbytes]
    unused = [name for name in arrays if name not in uses and name not in left_out]
    shapes = {tensors.stored[name].shape for name in unused}
    alike = collections.defaultdict(list)
    for name in arrays:
        if name in uses and tensors.stored[name].shape in shapes:
            alike[fingerprint(name)].append(name)
    ties = {}
    for name in unused:
        if candidates := alike.get(fingerprint(name)):
            own = tensors.read(name)
            if (own != own.flat[0]).any():  # Zeros and ones are equal by chance.
                ties[name] = [x for x in candidates if np.array_equal(own, tensors.read(x))]
    return {name: equal for name, equal in ties.items() if equal}


def _fetch(mesh_info: MeshInfo, leaf: Any, at: tuple[int, ...]) -> np.ndarray:
    """All-gathers one part of a leaf. All processes must call it."""
    return np.asarray(_gathered(mesh_info, leaf, at))


@functools.partial(jax.jit, static_argnums=0)
def _gathered(mesh_info: MeshInfo, leaf: Any, at: tuple[int, ...]) -> jax.Array:
    def part(leaf: Any, at: tuple[int, ...]) -> jax.Array:
        x = leaf.dequantize() if is_int8(leaf) else leaf
        return (jax.random.key_data(x) if is_key(x) else x)[at]

    return run_automatically(mesh_info, part, lambda _: [jax.P()], leaf, at)


def _on_first_process(mesh_info: MeshInfo, folder: Any, f: Callable[..., None], *args: Any) -> None:
    """Calls `f` in the one process that writes. If that fails, all raise, so that none waits."""
    is_first, failure = jax.process_index() == mesh_info.mesh.devices.flat[0].process_index, None
    try:
        if is_first:
            f(*args)
    except OSError as error:
        failure = ValueError(f"Cannot write {folder}: {error}")
    except Exception as error:
        failure = error  # type: ignore[assignment]
    told = multihost.from_each_process(mesh_info, failure and str(failure))
    if failure:
        raise failure
    if message := next(filter(None, told.values()), None):
        raise ValueError(message)
