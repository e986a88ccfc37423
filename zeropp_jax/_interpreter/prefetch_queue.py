"""Sends weights ahead in a model whose layers are leaves of their own, as in a Python loop.

Leaves are grouped in the order of their first use, and an operation of the outermost scope, such as
a layer under `remat`, is never split between groups. When one group is needed, the next sets out.
"""

import collections
from collections.abc import Sequence
from typing import Any

from zeropp_jax._interpreter.expression import Expression, linearize, substitute
from zeropp_jax._weights.prefetch import PrefetchHandle, finish_gather, start_prefetch
from zeropp_jax._weights.weight import Timing, Weight

# About a transformer's layer. No compute hides the in-node hops at a group's two ends.
_GROUP_LEAVES = 4


class PrefetchQueue:
    """The weights of one call that are to be sent ahead, and how far they have come."""

    def __init__(self, weights: Sequence[Weight], stops: Sequence[int]) -> None:
        self._groups = _groups(weights, stops)
        self._places = {x: i for i, group in enumerate(self._groups) for x in group}
        self._arrived: dict[Weight, Weight] = {}
        self._under_way: PrefetchHandle | None = None
        self._next = 0

    def reach(self, operands: list[Any]) -> list[Any]:
        """An operation's operands, with its weights ready and the next group's tied to the rest."""
        needed = (x for x in linearize(operands)[1] if isinstance(x, Weight) and x in self._places)
        place = max(map(self._places.__getitem__, needed), default=None)
        if place is None:
            return operands
        inputs = [None if isinstance(x, Expression) else x for x in operands]
        while self._next <= place:
            inputs = self._advance(inputs)
        pairs = zip(inputs, substitute(operands, self._arrived), strict=True)
        return [old if new is None else new for new, old in pairs]

    def _advance(self, inputs: list[Any]) -> list[Any]:
        group, self._next = self._groups[self._next], self._next + 1
        if self._under_way is None:
            _, weights = start_prefetch((), group)[1].wait(())
        else:
            inputs, weights = self._under_way.wait(inputs)
        self._arrived.update(zip(group, map(finish_gather, weights), strict=True))
        if self._next < len(self._groups):
            inputs, self._under_way = start_prefetch(inputs, self._groups[self._next])
        return inputs


def _groups(weights: Sequence[Weight], stops: Sequence[int]) -> list[list[Weight]]:
    by_stop = collections.defaultdict(list)
    for weight, stop in zip(weights, stops, strict=True):
        if weight.timing is Timing.AHEAD and weight.route and not weight.route.layout.stack:
            by_stop[stop].append(weight)
    groups: list[list[Weight]] = []
    for _, leaves in sorted(by_stop.items()):
        if not groups or len(groups[-1]) >= _GROUP_LEAVES:
            groups.append([])
        groups[-1] += leaves
    return groups
