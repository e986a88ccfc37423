"""Implements `Zero.audit`: compiles a function, and lists what its collectives send."""

import collections
import dataclasses
import functools
import os
import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from zeropp_jax._comm.traffic import HEALING, PLANNED
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import split_arrays
from zeropp_jax._report.hlo_text import Instruction, Module
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._tables import as_bytes, as_table

_PACKAGE = Path(__file__).parents[1]
_OWN = _PACKAGE, _PACKAGE.with_name("pallas_kernels")
_LIBRARIES = (*_OWN, Path(sysconfig.get_path("stdlib")), Path(jax.__file__).parents[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective of a compiled program.

    Attributes:
      kind: XLA's name for it, such as `"all-gather"`.
      planned: Whether it is one of the plan's hops.
      source: The line of the user's code that it came from, as `file:line`, or `""` if XLA has
        kept none.
      operation: The hop's name, or the JAX operation that XLA made it for.
      dtype: XLA's name for what it carries, such as `"bf16"`.
      elements: In one device's result.
      times: How often a step runs it.
      conditional: Whether that may vary: it is in a branch, or in a loop of unknown length.
      cross_node_bytes: What it brings into one node from the others in a step.
      in_node_bytes: What that node's devices, together, receive from each other in a step.
    """

    kind: str
    planned: bool
    source: str
    operation: str
    dtype: str
    elements: int
    times: int
    conditional: bool
    cross_node_bytes: int
    in_node_bytes: int


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `Zero.audit` returns. It prints as a table, with a row for each line and operation.

    Attributes:
      collectives: The unplanned ones first, each kind by falling cross-node bytes.
    """

    collectives: tuple[Collective, ...]

    @property
    def cross_node_bytes(self) -> int:
        """What enters one node from the others in a step."""
        return sum(x.cross_node_bytes for x in self.collectives)

    @property
    def unplanned_bytes(self) -> int:
        """The part of that which the plan's own hops do not send."""
        return sum(x.cross_node_bytes for x in self.collectives if not x.planned)

    @property
    def in_node_bytes(self) -> int:
        """What the devices of one node, together, receive from each other in a step."""
        return sum(x.in_node_bytes for x in self.collectives)

    def __str__(self) -> str:
        alike = collections.defaultdict(list)
        for x in self.collectives:
            alike[x.planned, x.kind, x.operation, x.source].append(x)
        rows = [("", "collective", "times", "cross-node", "in-node", "operation", "source")]
        for group in sorted(map(_merged, alike.values()), key=_rank):
            times = f"{group.times}{'?' if group.conditional else ''}"
            sizes = as_bytes(group.cross_node_bytes), as_bytes(group.in_node_bytes)
            source = group.source.removeprefix(os.getcwd() + os.sep) or "-"
            label = "planned" if group.planned else "unplanned"
            rows.append((label, group.kind, times, *sizes, group.operation or "-", source))
        title = (
            f"{as_bytes(self.cross_node_bytes)} enter a node in a step, "
            f"{as_bytes(self.unplanned_bytes)} of them unplanned"
        )
        return f"{title}\n\n{as_table(rows)}" if self.collectives else "No collectives"

    __repr__ = __str__


def audit(
    mesh_info: MeshInfo, options: dict[str, Any], f: Callable[..., Any], args: Any, kwargs: Any
) -> Audit:
    """Does the work of `Zero.audit`. `options` are XLA's, for a function that is not jitted yet."""
    if not callable(f):
        raise ValueError(
            f"f is a {type(f).__name__}: pass the step's function, and then its arguments."
        )
    compiled = _compile(options, f, args, kwargs)
    module = Module(compiled.as_text() or "")
    nodes = _nodes_of_partitions(mesh_info, compiled, module.devices)
    received = functools.cache(lambda x: _received(x, nodes))

    found = module.collectives(
        lambda x: received(x)[1].max(), lambda x: x.opcode == "while" and HEALING in x.scope
    )
    busiest = np.argmax(sum(received(x)[1] * times for x, times, _ in found))

    def describe(x: Instruction, times: int, certain: bool) -> Collective:
        in_node, cross_node = (times * received(x)[:, busiest]).round().astype(int).tolist()
        hop = next((name for name in re.split(r"[/()]", x.scope) if name in PLANNED), None)
        return Collective(
            kind=x.kind or "",
            planned=hop is not None,
            source=_source(module, x),
            operation=hop or _operation(x.scope),
            dtype=", ".join(dict.fromkeys(dtype for dtype, _, _ in x.results())),
            elements=sum(size for _, size, _ in x.results()),
            times=times,
            conditional=not certain,
            cross_node_bytes=cross_node,
            in_node_bytes=in_node,
        )

    return Audit(tuple(sorted((describe(*x) for x in found), key=_rank)))


def _compile(options: dict[str, Any], f: Any, args: Any, kwargs: Any) -> Any:
    """Compiles `f` as its own `jit` would, or else as a step that may change its NNX arguments."""
    if isinstance(f, jax.stages.Compiled):
        return f
    if hasattr(f, "lower"):
        compiled = f.lower(*args, **kwargs).compile()
        return getattr(compiled, "compiled", compiled)  # NNX and Equinox wrap it.
    graph = Graph((args, kwargs))
    arrays, rebuild = split_arrays(graph.pure)

    def step(arrays: list[Any]) -> list[Any]:
        args, kwargs = graph.merge(rebuild(arrays))
        copies = Graph((args, kwargs))
        return split_arrays((f(*args, **kwargs), [x for *_, x in copies.changes()]))[0]

    return jax.jit(step, compiler_options=options).lower(arrays).compile()


def _nodes_of_partitions(mesh_info: MeshInfo, compiled: Any, count: int) -> np.ndarray:
    """Returns the number of the node that each of a program's partitions runs in."""
    mesh, axes = mesh_info.mesh, mesh_info.inter_node_axes
    indices = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    numbers = functools.reduce(
        lambda n, x: n * mesh.shape[x] + indices[x], axes, np.zeros(mesh.axis_sizes, int)
    )
    node_of = dict(zip(mesh.devices.flat, numbers.flat, strict=True))
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    used = next((x.mesh for x in shardings if isinstance(x, NamedSharding)), mesh)
    devices = list(used.devices.flat if isinstance(used, jax.sharding.Mesh) else mesh.devices.flat)
    if count > 1 and (len(devices) != count or not node_of.keys() >= set(devices)):
        raise ValueError(
            "The function runs on devices that are not in this plan's mesh, so their nodes are not "
            "known: audit it with the plan that shards its arguments."
        )
    return np.array([node_of.get(x, 0) for x in devices[:count]])


def _received(x: Instruction, nodes: np.ndarray) -> np.ndarray:
    """Returns the bytes that each node's devices receive: from each other, and from other nodes.

    An all-to-all and a permute go straight from device to device. All others run as rings that
    enter each node once, as NCCL's do.
    """
    size, total = sum(size for *_, size in x.results()), np.zeros((2, nodes.max() + 1))
    for group in x.groups(len(nodes)):
        if x.kind == "collective-permute":
            source, target = group
            total[int(nodes[source] != nodes[target]), nodes[target]] += size * (source != target)
            continue
        count, own = len(group), np.bincount(nodes[group], minlength=total.shape[1])
        if x.opcode.startswith(("all-to-all", "ragged")):
            total += size / count * own * np.array([own - 1, count - own])
            continue
        passes = {"all-reduce": 2, "reduce-scatter": count}.get(x.kind or "", 1)
        entering = (own > 0) & (own < count)
        total += passes * size * (count - 1) / count * np.array([own - entering, entering])
    return total


def _source(module: Module, x: Instruction) -> str:
    """Finds the innermost call outside all libraries, or failing that outside this package."""
    frames = list(module.frames(x))
    for folders in _LIBRARIES, _OWN:
        for frame in frames:
            if not any(map(Path(frame.file).is_relative_to, folders)):
                return f"{frame.file}:{frame.line}"
    return ""


def _operation(scope: str) -> str:
    return scope.rpartition("/")[2] + (", backward" if "transpose(" in scope else "")


def _merged(group: Sequence[Collective]) -> Collective:
    names = "times", "cross_node_bytes", "in_node_bytes"
    sums: dict[str, Any] = {name: sum(getattr(x, name) for x in group) for name in names}
    return dataclasses.replace(group[0], conditional=any(x.conditional for x in group), **sums)


def _rank(x: Collective) -> tuple[bool, int, int]:
    return x.planned, -x.cross_node_bytes, -x.in_node_bytes
