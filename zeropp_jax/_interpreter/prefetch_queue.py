"""Prefetches weights in a model whose layers are separate leaves, as in a Python loop.

Routing has put the leaves into groups, in the order of their first use. When an operation needs one
group, the all-gather of the next one starts.
"""

import collections
from collections.abc import Sequence
from typing import Any

from zeropp_jax._interpreter.expression import Expression, linearize, substitute
from zeropp_jax._weights.prefetch import PrefetchHandle, finish_gather, start_prefetch
from zeropp_jax._weights.weight import PendingWeight, ReadyWeight, Weight


class PrefetchQueue:
    """Tracks which prefetch groups have been all-gathered while one call is traced."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        """Takes all of the call's weights, in the order of their first use."""
        self._groups = collections.defaultdict(list)
        for x in weights:
            if isinstance(x, PendingWeight | ReadyWeight) and x.route.prefetch_group is not None:
                self._groups[x.route.prefetch_group].append(x)
        self._numbers = {id(x): i for i, group in self._groups.items() for x in group}
        self._gathered: dict[Weight, Weight] = {}
        self._in_flight: PrefetchHandle | None = None
        self._next = 0

    def ensure_gathered(self, operands: list[Any]) -> list[Any]:
        """Waits for the groups that an operation needs, and starts to prefetch the one after them.

        Returns:
          The operands, with ready weights. The activations among them have passed the barriers
          that order the collectives, so the operation must use these.
        """
        needed = [self._numbers[id(x)] for x in linearize(operands)[1] if id(x) in self._numbers]
        if not needed:
            return operands
        inputs = [None if isinstance(x, Expression) else x for x in operands]
        while self._next <= max(needed):
            inputs = self._advance(inputs)
        pairs = zip(inputs, substitute(operands, self._gathered), strict=True)
        return [old if new is None else new for new, old in pairs]

    def _advance(self, inputs: list[Any]) -> list[Any]:
        group, self._next = self._groups[self._next], self._next + 1
        if self._in_flight is None:  # No compute comes before the first group.
            _, weights = start_prefetch((), group)[1].wait(())
        else:
            inputs, weights = self._in_flight.wait(inputs)
        self._gathered.update(zip(group, map(finish_gather, weights), strict=True))
        if self._next in self._groups:
            inputs, self._in_flight = start_prefetch(inputs, self._groups[self._next])
        return inputs
