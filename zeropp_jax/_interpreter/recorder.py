"""Writes down each use of a weight that the analysis meets."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

from zeropp_jax._interpreter.abstract import AbstractValue, AbstractWeight, weights_in
from zeropp_jax._interpreter.usage import Contact, Fallback, Fetch, Source, is_scattered
from zeropp_jax._jaxpr.interpret import user_line

Values = Sequence[AbstractValue]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recorder:
    """Records the uses in one jaxpr.

    Attributes:
      trained: The positions of the leaves that have gradients.
      depth: How many loops enclose the jaxpr.
      calls: The `jit`s that enclose it, innermost first.
      uses: Collects the uses.
    """

    trained: Collection[int]
    depth: int = 0
    calls: tuple[core.JaxprEqn, ...] = ()
    uses: list[Fetch | Fallback] = dataclasses.field(default_factory=list)

    def _trained_in(self, values: Values) -> list[int]:
        """Lists the trained leaves that some values are made of."""
        views = (view for x in weights_in(values).values() if not x.opaque for view in x.views)
        return [x.source.leaf for x in views if x.source.leaf in self.trained and not x.is_stopped]

    def note_left_sharded(self, values: Values) -> None:
        """Notes values that XLA computes from the masters, which is free unless data must move."""
        for x in weights_in(values).values():
            if x.moved_by is not None and not x.is_derived:
                self._note_fallback(x.moved_by, [x], gathered=False)

    def _fall_back(self, eqn: core.JaxprEqn, values: Values) -> None:
        """Notes weights that are all-gathered whole, for an equation that is left to XLA."""
        self._note_whole(values)
        self._note_fallback(eqn, weights_in(values).values())

    def _note_whole(
        self, values: Values, scattered: Iterable[int] = (), met: Mapping[int, Contact] = {}
    ) -> None:
        """Notes all-gathers outside an island, where no mask goes along with the gradient."""
        sent = [x for x in weights_in(values).values() if not x.opaque]
        masked = {view.source.leaf for x in sent for view in x.views if is_scattered(view.cuts)}
        self._note_gather(sent, masked.union(scattered), met)

    def _note_gather(
        self, values: Values, elementwise: Collection[int] = (), met: Mapping[int, Contact] = {}
    ) -> None:
        cuts: dict[Source, Any] = {}
        for view in (view for x in weights_in(values).values() for view in x.views):
            cuts[view.source] = view.cuts.union(cuts.get(view.source, ()))
        for x, own in cuts.items():
            self.uses.append(
                Fetch(x, self.depth, own, x.leaf in elementwise, met.get(x.leaf, Contact.NONE))
            )

    def _note_fallback(
        self, eqn: core.JaxprEqn, weights: Iterable[AbstractWeight], *, gathered: bool = True
    ) -> None:
        for source, opaque in {source: x.opaque for x in weights for source in x.sources}.items():
            # Inside one of JAX's own functions, the user's line is that of the call.
            location = next(filter(None, map(user_line, (eqn, *self.calls))), "")
            self.uses.append(
                Fallback(source, eqn.primitive.name, location, gathered and not opaque)
            )
