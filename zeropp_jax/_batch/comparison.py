"""Compares each process's batches with the first process's. It does no I/O of its own."""

import collections
import dataclasses
import itertools
import json
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

# How long a batch that one process's threads have sharded may take to show up in another's.
_WAIT_SECONDS = 30
_MAIN = "main"
_own = threading.local()
_threads: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)


class Batch(NamedTuple):
    """A description of one call of `shard_batch`.

    Attributes:
      thread: The kind of thread that made it: its class and its name, without numbers.
      rank: How many threads of that kind had made a call before this thread did.
      number: Its place among this thread's calls, from 1.
      alone: Whether no other thread of that kind was running, and might have taken this batch.
      leaves: JSON of each leaf's path, and its type or its value.
      checksum: Of its rows, if those must be the same as the first process's.
    """

    thread: str
    rank: int
    number: int
    alone: bool
    leaves: str
    checksum: int | None

    @classmethod
    def next(cls, processes: tuple[int, ...], leaves: dict[str, str], checksum: int | None) -> Self:
        """Describes the current thread's next call, on a mesh of these processes."""
        kind = _kind(threading.current_thread())
        counters = vars(_own).setdefault("counters", {})
        if processes not in counters:
            counters[processes] = next(_threads[processes, kind]), itertools.count(1)
        rank, calls = counters[processes]
        alone = [_kind(thread) for thread in threading.enumerate()].count(kind) == 1
        return cls(kind, rank, next(calls), alone, json.dumps(leaves), checksum)


@dataclasses.dataclass
class _History:
    """One process's latest batches, how many it has had in all, and when it had the last."""

    latest: collections.OrderedDict[tuple[object, ...], Batch]
    count: int = 0
    time: float = 0
    ended: bool = False


class Comparison:
    """Finds batches that differ between processes.

    Calls are paired by thread and by number, since threads interleave differently in each process.
    The workers of a pool may also take batches in another order. So a pair of theirs that does not
    match is only an error if one of the two is still missing from the other process a while later.
    """

    def __init__(self, processes: Sequence[int]) -> None:
        self._first, *self._others = processes
        self._size = max(2**16 // len(processes), 2**10)
        self._histories = {p: _History(collections.OrderedDict()) for p in processes}
        self._unmatched: list[tuple[float, int, Batch, Batch]] = []
        self._reordered = False

    def add(self, process: int, batch: Batch, now: float) -> str | None:
        """Records a process's batch, and returns an error message if it shows a difference."""
        history, place = self._histories[process], batch[:3]
        history.latest[place] = batch._replace(leaves=sys.intern(batch.leaves))
        history.count, history.time = history.count + 1, now
        if len(history.latest) > self._size:
            history.latest.popitem(last=False)
        for other in self._others if process == self._first else [process]:
            ours, theirs = (self._histories[p].latest.get(place) for p in (self._first, other))
            if ours is None or theirs is None:
                continue
            alone = ours.alone and theirs.alone and not self._reordered
            ordered = alone or batch.thread == _MAIN
            if ours.leaves != theirs.leaves:
                if ordered:
                    return self._difference(other, ours, theirs)
                self._unmatched.append((now, other, ours, theirs))
            elif ordered and theirs.checksum not in (None, ours.checksum):
                return (
                    f"Processes {self._first} and {other} hold the same part of a batch, but gave "
                    f"shard_batch different rows in {_call(batch)}: give them the same ones."
                )
        return None

    def end(self, process: int) -> None:
        """Records that a process will have no more batches."""
        self._histories[process].ended = True

    def overdue(self, now: float) -> str | None:
        """Returns an error message for an unmatched pair that reordering has not explained."""
        is_final = all(history.ended for history in self._histories.values())
        due = sum(is_final or now - pair[0] > _WAIT_SECONDS for pair in self._unmatched)
        due_pairs, self._unmatched = self._unmatched[:due], self._unmatched[due:]
        histories = self._histories.items() if due else ()
        seen = {p: {x.leaves for x in history.latest.values()} for p, history in histories}
        for _, other, ours, theirs in due_pairs:
            missing = ours.leaves not in seen[other], theirs.leaves not in seen[self._first]
            one, two = self._histories[self._first], self._histories[other]
            is_quiet = is_final or now - max(one.time, two.time) > _WAIT_SECONDS / 2
            # Workers that are stopped leave a batch or two in one process only.
            may_be_extra = self._reordered and not (is_quiet and one.count == two.count)
            if all(missing) if may_be_extra else any(missing):
                return self._difference(other, ours, theirs)
            self._reordered = True
        return None

    def missing_batches(self, now: float) -> tuple[int, str, bool] | None:
        """Finds a process that has ended or stalled with fewer batches than another.

        Returns:
          The process that is ahead and may be waiting, a message for it, and whether the other one
          has ended. `None` if there is no such process.
        """
        histories = self._histories
        ahead = max(histories, key=lambda p: (not histories[p].ended, histories[p].count))
        most = histories[ahead].count
        for process, history in sorted(histories.items(), key=lambda pair: not pair[1].ended):
            if history.count < most and (history.ended or now - history.time > _WAIT_SECONDS):
                message = (
                    f"Process {process} has {'ended' if history.ended else 'stalled'} after "
                    f"{history.count} batches, but process {ahead} has had {most} and waits for "
                    "it: give all processes the same number of batches."
                )
                return ahead, message, history.ended
        return None

    def _difference(self, other: int, ours: Batch, theirs: Batch) -> str:
        """Describes how two batches differ."""
        one, two = json.loads(ours.leaves), json.loads(theirs.leaves)
        if one == two:
            one, two = ({"the order of the leaves": ", ".join(x)} for x in (one, two))
        found = [
            f"{path or 'the batch'} is {one.get(path, 'missing')} in process {self._first} and "
            f"{two.get(path, 'missing')} in process {other}"
            for path in one | two
            if one.get(path) != two.get(path)
        ]
        return (
            f"The processes' batches differ in {_call(ours)} of shard_batch: "
            f"{'; '.join(found[:3])}. Give all the same tree, shapes, dtypes and scalars: pad and "
            "mask the rows, and compute counts in the loss."
        )


def _kind(thread: threading.Thread) -> str:
    """Returns a thread's class and its name without numbers, which a pool's workers share."""
    if thread is threading.main_thread():
        return _MAIN
    return f"{type(thread).__name__} {re.sub(r'[0-9]+', '', thread.name)}"


def _call(batch: Batch) -> str:
    return f"call {batch.number}" if batch.thread == _MAIN else f"a thread's call {batch.number}"
