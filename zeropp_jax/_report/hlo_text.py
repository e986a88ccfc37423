"""Reads the collectives, and where each comes from, in the text of a compiled program."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%?(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][a-z-]*)\((?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)


class Instruction(NamedTuple):
    """One line of a computation. `rest` has its operands and attributes."""

    name: str
    type: str
    opcode: str
    rest: str

    def attribute(self, pattern: str) -> str:
        """Returns the pattern's group in `rest`, or an empty string."""
        found = re.search(pattern, self.rest)
        return found[1] if found else ""

    @property
    def kind(self) -> str | None:
        """The collective that it runs or starts, if any."""
        kind = self.opcode.removesuffix("-start")
        return kind if kind in _KINDS else None

    @property
    def scope(self) -> str:
        """The JAX operation that it came from, after the names of all scopes round that."""
        return self.attribute(r'op_name="(.*?)"')

    def results(self) -> list[tuple[str, int, float]]:
        """Lists the dtype, the elements and the bytes of each array that a collective gives."""
        arrays = [
            (x[0], math.prod(_integers(x[2])), int(x[1] or 8)) for x in _ARRAY.findall(self.type)
        ]
        if self.opcode.endswith("-start") and self.kind != "all-reduce":  # Its operands come first.
            arrays = [x for x in arrays if x[:2] != ("u32", 1)] or arrays[:2]  # And counters last.
            arrays = arrays[len(arrays) // 2 :]
        return [(dtype, size, size * bits / 8) for dtype, size, bits in arrays]

    def groups(self, devices: int) -> list[list[int]]:
        """Lists the partitions in each of its groups, or the source and target of each transfer."""
        if listed := self.attribute(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}"):
            return [_integers(group) for group in listed.split("},")]
        if shape := self.attribute(r"replica_groups=\[(.*?)\]"):
            return _iota(self.attribute(r"\]<=(\S+)")).reshape(_integers(shape)).tolist()
        if mesh := self.attribute(r"replica_groups=mesh(\[.*?\})"):
            return _mesh_groups(mesh)
        return [list(range(devices))]


class Frame(NamedTuple):
    file: str
    line: int


class Module:
    """A compiled program.

    Attributes:
      devices: The number of its partitions.
    """

    def __init__(self, text: str) -> None:
        self.devices = int(next(iter(re.findall(r"num_partitions=(\d+)", text)), 1))
        self._computations: dict[str, dict[str, Instruction]] = {}
        self._tables: dict[str, dict[int, str]] = {}
        for block in re.split(r"\n\n+", text):
            head, *lines = block.strip("\n").split("\n")
            if start := re.match(r"(ENTRY )?%?(\S+) \(.*\{$", head):
                found = (Instruction(*x.groups()) for x in map(_INSTRUCTION.match, lines) if x)
                self._computations[start[2]] = {x.name: x for x in found}
                if start[1]:
                    self._entry = start[2]
            elif head.isalpha():
                self._tables[head] = {int(i): x for i, _, x in (y.partition(" ") for y in lines)}

    def collectives(
        self, weigh: Callable[[Instruction], float], skips: Callable[[Instruction], bool]
    ) -> list[tuple[Instruction, int, bool]]:
        """Lists each collective, how often a step runs it, and whether that number is certain.

        A loop of unknown length counts as one iteration, and a conditional as its heaviest branch.

        Args:
          weigh: Gives the cost of running a collective once.
          skips: Says whether to leave out an instruction and all that it calls.
        """

        def walk(name: str, times: int, certain: bool) -> Iterator[tuple[Instruction, int, bool]]:
            for x in self._computations[name].values():
                if x.opcode.endswith(("-done", "-update")) or skips(x):
                    continue
                if x.kind:
                    yield x, times, certain
                elif x.opcode == "conditional":
                    names = re.findall(r"(?:true|false)_computation=%?([\w.-]+)", x.rest)
                    names += re.findall(r"[\w.-]+", x.attribute(r"branch_computations=\{(.*?)\}"))
                    branches = [list(walk(branch, times, False)) for branch in names]
                    yield from max(
                        branches, key=lambda y: (sum(weigh(z) * n for z, n, _ in y), len(y))
                    )
                elif x.opcode == "while":
                    count = self._iterations(x, name)
                    for part in re.findall(r"(?:condition|body)=%?([\w.-]+)", x.rest):
                        yield from walk(
                            part,
                            times * (1 if count is None else count),
                            certain and count is not None,
                        )
                elif called := x.attribute(r"(?:calls|to_apply)=%?([\w.-]+)"):
                    yield from walk(called, times, certain)

        return list(walk(self._entry, 1, True))

    def frames(self, instruction: Instruction) -> Iterator[Frame]:
        """Yields the Python calls that made an instruction, the innermost first."""
        number = int(instruction.attribute(r"stack_frame_id=(\d+)") or 0)
        while number in self._tables.get("StackFrames", ()):
            location, parent = _integers(self._tables["StackFrames"][number])
            file, _, line, *_ = _integers(self._tables["FileLocations"][location])
            name = self._tables["FileNames"][file][1:-1].encode().decode("unicode_escape")
            yield Frame(name.encode("latin-1").decode(), line)  # XLA escapes each byte, as C does.
            number = parent - 1  # It is printed one too high.

    def _iterations(self, loop: Instruction, computation: str) -> int | None:
        """Reads a loop's length. If XLA has peeled an iteration, only its counter shows that."""
        if known := loop.attribute(r'known_trip_count":\{"n":"(\d+)'):
            return int(known)
        test = list(self._computations[loop.attribute(r"condition=%?([\w.-]+)")].values())
        for called in filter(None, [x.attribute(r"calls=%?([\w.-]+)") for x in test]):
            test += self._computations[called].values()
        limits = [_integers(x.rest)[0] for x in test if x.opcode == "constant"]
        start: Instruction | None = loop
        while start and start.opcode in ("while", "tuple", "copy"):
            start = self._computations[computation].get(start.attribute(r"^%?([\w.-]+)"))
        counts = '"tuple_index":"0"' in loop.rest and any("direction=LT" in x.rest for x in test)
        if not (counts and len(limits) == 1 and start and start.opcode == "constant"):
            return None
        return limits[0] - _integers(start.rest)[0]


def _integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _iota(text: str) -> np.ndarray:
    """Reads `[4,2]T(1,0)`: the numbers from 0 in that shape, transposed, as a flat array."""
    shape, _, order = map(_integers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def _mesh_groups(text: str) -> list[list[int]]:
    """Reads `['x'=2,'y'=4] {'x','y':(1)2}`, where `(k)n` is the n entries after a factor of k."""
    axes, _, rest = text.partition("]")
    order, _, grouped = rest.rpartition("{")
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    places = np.arange(math.prod(sizes.values()))
    ids = _iota(order) if "[" in order else np.array(_integers(order) or places)
    indices = dict(zip(sizes, np.unravel_index(places, list(sizes.values())), strict=True))
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", grouped):
        entries = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * entries)
        indices[name] = indices[name] - indices[name] // stride % entries * stride
    firsts: Sequence[int] = np.ravel_multi_index(
        list(indices.values()), list(sizes.values())
    ).tolist()
    return [ids[np.equal(firsts, first)].tolist() for first in sorted(set(firsts))]
