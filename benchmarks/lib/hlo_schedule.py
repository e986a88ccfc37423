"""Reads from a GPU program's schedule how much of its traffic runs beside the model's matmuls."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from lib import hlo

LINK = 100e9 / 8  # Bytes a second into one node.
MATMULS = 600e12  # Operations a second: about 60% of an H100's peak in bfloat16.

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_CODEC = re.compile(r'op_name="[^"]*(weights_|gradients_|quantize)')
_VIEWS = ("bitcast", "get-tuple-element", "tuple")


@dataclasses.dataclass(frozen=True)
class Transfer:
    """A collective, and whether one of the model's matmuls runs between its start and its end."""

    collective: hlo.Collective
    hidden: bool


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    type: str
    opcode: str
    operands: list[str]
    line: str

    @property
    def bytes(self) -> float:
        return sum(width * math.prod(shape) for width, shape in hlo.arrays(self.type))


class Schedule:
    """The order in which a device issues a compiled program's instructions."""

    def __init__(self, compiled: jax.stages.Compiled, local_size: int) -> None:
        self._module = hlo.Module(compiled, local_size, rings=True)
        self._bodies = {name: list(map(_parse, x)) for name, x in self._module.lines.items()}
        self._types = {x.name: x.type for body in self._bodies.values() for x in body}

    def transfers(self) -> list[Transfer]:
        """Lists every collective. A synchronous one never counts as hidden."""
        return [
            Transfer(_repeated(collective, times), hidden)
            for name, times in self._sequences(self._module.entry, 1)
            for collective, hidden in self._transfers(self._bodies[name])
        ]

    def hidden_share(self, link: str) -> float:
        """Returns the overlapped share of the bytes on "cross_node" or "in_node", or NaN."""
        sizes = [(getattr(x.collective, link), x.hidden) for x in self.transfers()]
        return sum(n for n, hidden in sizes if hidden) / (sum(n for n, _ in sizes) or math.nan)

    def exposed_seconds(self) -> float:
        """Models how long a device waits for other nodes, from matmuls and that link alone.

        The link carries one collective at a time, in the order in which they start. A loop has
        traffic of its own, so it hides none that started before it.
        """
        sequences = self._sequences(self._module.entry, 1)
        return sum(times * self._waiting(self._bodies[name]) for name, times in sequences)

    def gathered_bytes(self) -> float:
        """Returns the peak bytes of in-node all-gathers, and of what is made of those alone.

        A value that a loop carries counts for all of each iteration.
        """
        sequences = self._sequences(self._module.entry, 1)
        return max(self._peak(self._bodies[name]) for name, _ in sequences)

    def _sequences(self, name: str, times: int) -> Iterator[tuple[str, int]]:
        """Yields the computations that have a schedule of their own, and how often each runs."""
        yield name, times
        for x in filter(_is_control, self._bodies[name]):
            for inner in hlo.called(x.line):
                yield from self._sequences(inner, times * self._module.trip_count(x.line))

    def _started(self, x: _Instruction) -> list[hlo.Collective]:
        return [] if _is_control(x) else self._module.collectives(x.line)

    def _transfers(self, body: list[_Instruction]) -> Iterator[tuple[hlo.Collective, bool]]:
        ends = {x.operands[0]: i for i, x in enumerate(body) if x.opcode.endswith("-done")}
        for i, x in enumerate(body):
            for collective in self._started(x):
                between = body[i + 1 : ends[x.name]] if _is_asynchronous(x) else []
                yield collective, any(map(self._operations, between))

    def _waiting(self, body: list[_Instruction]) -> float:
        now = free = waited = 0.0
        arrivals = {}
        for x in body:
            now += 0 if _is_control(x) else self._operations(x) / MATMULS
            if size := sum(collective.cross_node for collective in self._started(x)):
                arrivals[x.name] = free = max(now, free) + size / LINK
            if not _is_asynchronous(x):
                awaited = x.operands[0] if x.opcode.endswith("-done") else x.name
                wait = max(0, arrivals.get(awaited, 0) - now)
                now, waited = now + wait, waited + wait
        return waited

    def _operations(self, x: _Instruction) -> float:
        """Counts the floating-point operations of the model's matmuls in an instruction."""
        total = 0
        for line, times in self._module.walk(x.line):
            if summed := re.search(r'lhs_contracting_dim\w+"?[=:][{[](.*?)[]}]', line):
                dot = _parse(line)
                if not _CODEC.search(line):
                    (_, out), (_, left) = (
                        hlo.arrays(text)[0] for text in (dot.type, self._types[dot.operands[0]])
                    )
                    terms = math.prod(left[int(dim)] for dim in re.findall(r"\d+", summed[1]))
                    total += times * 2 * terms * math.prod(out)
        return total

    def _peak(self, body: list[_Instruction]) -> float:
        buffers = self._gathered(body, carried=set())
        carried = {i for i, name in enumerate(body[-1].operands) if name in buffers}
        buffers = self._gathered(body, carried if body[-1].opcode == "tuple" else set())
        made = {x.name: (i, x) for i, x in enumerate(body)}
        last = {b: i for i, x in enumerate(body) for n in x.operands for b in buffers.get(n, ())}
        alive = [0.0] * len(body)
        for name, end in last.items():
            start, x = made[name]
            if x.opcode == "get-tuple-element":
                start = 0
            elif x.opcode.endswith("-done"):
                start = made[x.operands[0]][0]
            for i in range(start, end + 1):
                alive[i] += x.bytes
        return max(alive)

    def _gathered(self, body: list[_Instruction], carried: set[int]) -> dict[str, set[str]]:
        """Maps each value that is all-gathered weights to the results that it occupies."""
        by_name, buffers = {x.name: x for x in body}, dict[str, set[str]]()
        for x in body:
            operands = [by_name[name] for name in x.operands if name in by_name]
            arrays = [y for y in operands if y.opcode != "constant" and y.bytes > 8]
            source = operands[0] if x.opcode.endswith("-done") else x
            gathers = [c for c in self._started(source) if c.kind == "all-gather"]
            if x.opcode == "get-tuple-element" and operands[0].opcode == "parameter":
                if int(re.findall(r"index=(\d+)", x.line)[0]) in carried:
                    buffers[x.name] = {x.name}
            elif any(map(_makes_whole, gathers)) and not x.opcode.endswith("-start"):
                buffers[x.name] = {x.name}
            elif arrays and all(y.name in buffers for y in arrays) and not gathers:
                shared = set().union(*(buffers[y.name] for y in arrays))
                buffers[x.name] = shared if x.opcode in _VIEWS else {x.name}
        return buffers


def _parse(line: str) -> _Instruction:
    match = _INSTRUCTION.match(line)
    assert match, line
    return _Instruction(match[1], match[2], match[3], re.findall(r"%([\w.-]+)", match[4]), line)


def _is_control(x: _Instruction) -> bool:
    return x.opcode in ("while", "conditional", "call")


def _is_asynchronous(x: _Instruction) -> bool:
    return x.opcode.endswith("-start") and '"is_sync":true' not in x.line


def _makes_whole(gather: hlo.Collective) -> bool:
    return gather.in_node > 0 or "weights_cross_node" not in gather.name


def _repeated(x: hlo.Collective, times: int) -> hlo.Collective:
    sent: dict[str, Any] = {n: times * getattr(x, n) for n in ("times", "in_node", "cross_node")}
    return dataclasses.replace(x, **sent)
