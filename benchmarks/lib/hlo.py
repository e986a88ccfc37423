"""Counts the traffic of a compiled program from its text. It shares no code with the package."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf"= (?P<type>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%?([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of a compiled program, and the bytes that it brings into a node."""

    kind: str
    name: str  # The JAX operation that it came from.
    times: int  # Per step.
    elements: int  # In its result.
    in_node: float  # Bytes that node 0's devices receive in a step, from each other.
    cross_node: float  # The same from other nodes.


class Module:
    """A compiled program whose devices are numbered node by node.

    All the traffic of a group that spans nodes counts as cross-node, which is the worst case. With
    `rings` it runs as in NCCL, where a ring enters each node once.

    Attributes:
      lines: The instructions of each computation, in the order in which they are scheduled.
      entry: The name of the outermost computation.
    """

    def __init__(self, compiled: jax.stages.Compiled, local_size: int, rings: bool = False) -> None:
        text = compiled.as_text() or ""
        self._devices = int(next(iter(re.findall(r"num_partitions=(\d+)", text)), 1))
        self._local_size, self._rings = local_size, rings
        bodies = re.findall(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
        self.lines = {name: body.splitlines() for _, name, body in bodies}
        self.entry = next(name for entry, name, _ in bodies if entry)

    def walk(self, line: str, times: int = 1) -> Iterator[tuple[str, int]]:
        """Yields an instruction and all that it calls, each with how often it runs."""
        yield line, times
        for name in called(line):
            for inner in self.lines[name]:
                yield from self.walk(inner, times * self.trip_count(line))

    def trip_count(self, line: str) -> int:
        """Returns how often an instruction runs the computations that it calls."""
        if " while(" not in line:
            return 1
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
            return int(known[1])
        # A scan from which XLA has peeled an iteration: its counter runs between two constants.
        condition = self.lines[re.findall(r"condition=%([\w.-]+)", line)[0]]
        test = "".join(inner for x in condition for inner, _ in self.walk(x))
        (stop,), start = re.findall(r" constant\((\d+)\)", test), line
        assert "direction=LT" in test, line
        assert '"tuple_index":"0"' in line, line
        while operand := re.search(r" (?:while|tuple|copy)\(%([\w.-]+)", start):
            lines = itertools.chain(*self.lines.values())
            start = next(x for x in lines if f"%{operand[1]} = " in x)
        return int(stop) - int(re.findall(r" constant\((\d+)\)", start)[0])

    def collectives(self, line: str) -> list[Collective]:
        """Returns the collectives that an instruction starts, itself or in what it calls."""
        return [
            _measure(match, inner, times, self._devices, self._local_size, self._rings)
            for inner, times in self.walk(line)
            if (match := _COLLECTIVE.search(inner))
        ]


def called(line: str) -> list[str]:
    """Returns the computations that an instruction calls, if no weight copy needs healing."""
    if re.search(r"-(done|update)\(| while\(.*copy_healing", line):
        return []
    branches = re.findall(r"branch_computations=\{(.*?)\}", line)
    return _CALLED.findall(line) + re.findall(r"[\w.-]+", " ".join(branches))


def arrays(text: str) -> list[tuple[float, list[int]]]:
    """Returns the element size and the shape of each array in an HLO type."""
    return [(int(bits or 8) / 8, _numbers(shape)) for bits, shape in _ARRAY.findall(text)]


def collectives(
    compiled: jax.stages.Compiled, local_size: int, rings: bool = False
) -> list[Collective]:
    """Returns the collectives of a program whose devices are numbered node by node."""
    module = Module(compiled, local_size, rings)
    return [found for line in module.lines[module.entry] for found in module.collectives(line)]


def bits_per_parameter(found: Sequence[Collective], parameters: int, nodes: int) -> float:
    """Returns the bits that enter a node in a step, per parameter that other nodes own."""
    return 8 * sum(c.cross_node for c in found) / (parameters * (nodes - 1) / nodes)


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that a device needs beside the program's arguments and results."""
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns all that a device holds for the program. A donated argument counts once."""
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def _measure(
    match: re.Match[str], line: str, times: int, devices: int, local_size: int, rings: bool
) -> Collective:
    kind = match["kind"]
    sizes = [(width, math.prod(shape)) for width, shape in arrays(match["type"])]
    if match["start"] and kind != "all-reduce":  # Its type lists the operands, then the results.
        sizes = sizes[1:2] if kind == "collective-permute" else sizes[len(sizes) // 2 :]
    size = times * sum(width * elements for width, elements in sizes)
    received = {False: 0.0, True: 0.0}  # By whether the senders span nodes.
    if kind == "collective-permute":
        for source, target in _literal_groups(line, "source_target_pairs"):
            if target < local_size and source != target:
                received[source >= local_size] += size
    else:
        for group in _groups(line, devices):
            n = len(group)
            share = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1}.get(kind, (n - 1) / n)
            own = sum(device < local_size for device in group)
            entering: float = 0 if own == n else own
            if rings and entering:
                entering = own * (n - own) / (n - 1) if kind == "all-to-all" else 1
            received[True] += entering * share * size
            received[False] += (own - entering) * share * size
    name = next(iter(re.findall(r'op_name="(.*?)"', line)), "")
    return Collective(kind, name, times, sum(n for _, n in sizes), received[False], received[True])


def _numbers(text: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text)]


def _literal_groups(line: str, key: str) -> list[list[int]]:
    groups = re.findall(rf"{key}=\{{(\{{.*?\}})\}}", line)[0]
    return [_numbers(group) for group in re.findall(r"\{(.*?)\}", groups)]


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return ids.transpose(_numbers(order)) if order else ids


def _along(ids: np.ndarray, sizes: dict[str, int], named: list[Any]) -> list[list[int]]:
    """Groups devices along some axes. `'x':(2)4` is the middle of x, seen as `(2, 4, rest)`."""
    spans = [(x, int(major or 1), int(major or 1) * int(n or sizes[x])) for x, major, n in named]
    factors = []
    for axis, size in sizes.items():
        ends = {1, size, *(end for name, *pair in spans if name == axis for end in pair)}
        factors += [(axis, *pair) for pair in itertools.pairwise(sorted(ends))]
    chosen = [
        i
        for name, start, stop in spans
        for i, (axis, low, high) in enumerate(factors)
        if axis == name and start <= low and high <= stop
    ]
    ids = ids.reshape([high // low for _, low, high in factors])
    group = math.prod(ids.shape[i] for i in chosen)
    return np.moveaxis(ids, chosen, range(-len(chosen), 0)).reshape(-1, group).tolist()


def _groups(line: str, devices: int) -> list[list[int]]:
    if "replica_groups={}" in line:
        return [list(range(devices))]
    if iota := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", line):
        return _iota(iota[2], iota[3]).reshape(_numbers(iota[1])).tolist()
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        ids = np.arange(devices)
        if order := re.search(r"device_ids=\(\[(.*?)\](?:T\((.*?)\))?", mesh[2]):
            ids = _iota(order[1], order[2])
        else:
            assert "device_ids" not in mesh[2], line
        return _along(ids, sizes, re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[3]))
    return _literal_groups(line, "replica_groups")
