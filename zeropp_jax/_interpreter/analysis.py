"""Decides what to do with each equation, and records every use of a weight."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax.extend import core, source_info_util

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._interpreter import control_flow, masks
from zeropp_jax._interpreter.abstract import AbstractWeight, Fact, combine, lazies_in
from zeropp_jax._interpreter.actions import Action, Bind, Defer, Island, OwnIsland, Pick
from zeropp_jax._interpreter.batch_dims import Origin, Rows, follow
from zeropp_jax._interpreter.operation import squeeze, steps_of
from zeropp_jax._interpreter.usage import Fallback, Fetch, Source, is_scattered
from zeropp_jax._jaxpr.parallel_dims import parallel_dims
from zeropp_jax._jaxpr.primitives import (
    IN_PLACE,
    PRODUCTS,
    REDUCTIONS,
    REPEATS,
    indexed_dim,
    is_deferrable,
    shape_of,
    size_of,
    static_indices,
)
from zeropp_jax._sharding.mesh_info import MeshInfo

Decision = tuple[Action, Sequence[Fact]]


@dataclasses.dataclass
class Analysis:
    """Walks one scope of a program.

    Attributes:
      mesh_info: The devices.
      rows: The batch's size, if there is one.
      depth: How many loops enclose the scope.
      in_remat: Whether the backward pass runs it again.
      calls: The `jit`s that enclose it, innermost first.
      uses: The uses of weights found so far.
    """

    mesh_info: MeshInfo
    rows: int | None
    depth: int = 0
    in_remat: bool = False
    calls: tuple[core.JaxprEqn, ...] = ()
    uses: list[Fetch | Fallback] = dataclasses.field(default_factory=list)

    def walk(self, closed: Any, inputs: Sequence[Fact]) -> tuple[tuple[Action, ...], list[Fact]]:
        """The action for each equation, and what is known of the outputs."""
        jaxpr, _ = open_jaxpr(closed)
        known: dict[Any, Fact] = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Iterable[Any]) -> list[Fact]:
            return [
                Origin.CONSTANT if isinstance(v, core.Literal) else known.get(v, Origin.CONSTANT)
                for v in variables
            ]

        actions = []
        for eqn in jaxpr.eqns:
            before = len(self.uses)
            action, results = self._decide(eqn, read(eqn.invars))
            if eqn.primitive.name != "jit":  # Its equations belong to this scope.
                self.uses[before:] = [_at_stop(use, before) for use in self.uses[before:]]
            actions.append(action)
            for var, fact in zip(eqn.outvars, results, strict=True):
                uneven = isinstance(fact, int) and shape_of(var)[fact] % self.mesh_info.size
                known[var] = Origin.DATA if uneven else fact
        return tuple(actions), read(jaxpr.outvars)

    def leave_sharded(self, facts: Iterable[Fact]) -> None:
        """Notes values that XLA computes from the masters, which is free unless data must move."""
        for lazy in lazies_in(facts):
            if lazy.moved_by is not None:
                self._note_fallback(lazy.moved_by, lazy.sources, gathered=False)

    def fall_back(self, eqn: core.JaxprEqn, facts: Iterable[Fact]) -> None:
        """Notes weights that are gathered whole, for an operation that is left to XLA."""
        lazies = lazies_in(facts)
        carried, opaque = ([x for x in lazies if x.opaque == kind] for kind in (False, True))
        self._note_fetch(carried)
        self._note_fallback(eqn, _sources(carried), gathered=True)
        self._note_fallback(eqn, _sources(opaque), gathered=False)

    def _decide(self, eqn: core.JaxprEqn, facts: list[Fact]) -> Decision:
        lazies = lazies_in(facts)
        if entered := control_flow.enter(self, eqn, facts):
            return entered if lazies else (Bind(), entered[1])
        if not eqn.outvars:  # A print, a check or a callback must not change how weights travel.
            arrays = (x for x, var in zip(facts, eqn.invars, strict=True) if size_of(var) > 1)
            self._note_fallback(eqn, _sources(lazies_in(arrays)), gathered=False)
            return Bind(gather=False), []
        followed = follow(self.mesh_info, eqn, facts)
        if lazies and not any(lazy.opaque for lazy in lazies):
            if self._is_island(eqn, facts):
                self._note_own_fetch(eqn, facts)
                return OwnIsland(), followed
            batched = any(isinstance(fact, int) for fact in facts)
            island = self._along_batch(eqn, followed[0]) if batched else self._new_rows(eqn, facts)
            if island:
                taken = masks.cut(eqn, facts) if eqn.primitive.name == "gather" else facts
                self._note_fetch(lazies_in(taken), masks.elementwise(eqn, facts))
                return island, [island.result_dim]
            if not batched and (decision := self._weights_only(eqn, facts)):
                return decision
        self.fall_back(eqn, facts)
        return Bind(), control_flow.look_inside(self, eqn, facts) or followed

    def _is_island(self, eqn: core.JaxprEqn, facts: list[Fact]) -> bool:
        """Whether it is a `shard_map` that gives each device whole weights, and a gradient of each.

        With `check_vma`, its body sums those gradients itself.
        """
        mesh_info, params = self.mesh_info, eqn.params
        if (
            eqn.primitive.name != "shard_map"
            or params["check_vma"]
            or eqn.effects
            or mesh_info.user_axes
        ):
            return False
        meshes = (
            mesh_info.mesh,
            mesh_info.auto_mesh,
            mesh_info.mesh.abstract_mesh,
            mesh_info.auto_mesh.abstract_mesh,
        )
        specs = (
            s
            for s, x in zip(params["in_specs"], facts, strict=True)
            if isinstance(x, AbstractWeight)
        )
        return (
            params["mesh"] in meshes
            and params["newly_manual_axes"] == set(mesh_info.mesh.axis_names)
            and not any(map(any, specs))
        )

    def _along_batch(self, eqn: core.JaxprEqn, dim: Rows) -> Island | None:
        parallel = parallel_dims(eqn)
        if not isinstance(dim, int) or dim not in parallel:
            return None
        return (
            None
            if shape_of(eqn.outvars[0])[dim] % self.mesh_info.size
            else Island(parallel[dim], dim)
        )

    def _new_rows(self, eqn: core.JaxprEqn, facts: list[Fact]) -> Island | None:
        """An island for an activation whose rows are not known to come from the batch.

        That is noise, tokens that were sent to experts, or a weight that is repeated for each row.
        It is split along a dimension that the weights do not have.
        """
        name, shape = eqn.primitive.name, shape_of(eqn.outvars[0])
        looks_up = name == "gather" and facts[1] is Origin.DATA
        if not (name in PRODUCTS or looks_up or _grows(eqn, facts)):
            return None
        parallel = parallel_dims(eqn)
        free = [
            dim
            for dim, operand_dims in parallel.items()
            if shape[dim] % self.mesh_info.size == 0
            and all(
                d is None
                for d, x in zip(operand_dims, facts, strict=True)
                if isinstance(x, AbstractWeight)
            )
        ]
        constant = name not in PRODUCTS and Origin.DATA not in facts and self.rows is not None
        if name in REPEATS or constant:  # Unless it looks like a batch, every row needs it whole.
            free = [dim for dim in free if shape[dim] == self.rows and dim < 2]
        dim = min(free, key=lambda d: shape[d] % (self.rows or 1) != 0, default=None)
        return None if dim is None else Island(parallel[dim], dim)

    def _weights_only(self, eqn: core.JaxprEqn, facts: list[Fact]) -> Decision | None:
        name, first = eqn.primitive.name, facts[0]
        dim = indexed_dim(eqn)
        if (
            isinstance(first, AbstractWeight)
            and dim in first.separable
            and not lazies_in(facts[1:])
        ):
            assert dim is not None
            return Pick(dim), [self._pick(eqn, first, dim, i) for i in static_indices(eqn, dim)]
        if name in REDUCTIONS and size_of(eqn.outvars[0]) == 1:  # A penalty, or a norm to log.
            self.leave_sharded(facts)
            return Bind(gather=False), [Origin.CONSTANT]
        if not is_deferrable(eqn):
            return None
        if Origin.DATA in facts and (name in PRODUCTS or _grows(eqn, facts)):
            return None
        all_steps, results = steps_of(eqn), []
        for steps, var in zip(all_steps, eqn.outvars, strict=True):
            operands = masks.cut(eqn, facts)
            for i, step in enumerate(steps, 1):  # Only a last step removes a dimension.
                lazy = combine(step, len(shape_of(var)) + len(steps) - i, operands)
                operands = [lazy]
            if lazy.moved_by is None and name not in IN_PLACE:
                lazy = dataclasses.replace(lazy, moved_by=eqn)
            results.append(lazy)
        return Defer(all_steps), results

    def _pick(
        self, eqn: core.JaxprEqn, stack: AbstractWeight, dim: int, index: int | None
    ) -> AbstractWeight:
        layer = stack.pick(dim, index, depth=self.depth, in_remat=self.in_remat, scan=False)
        if eqn.primitive.name != "unstack":
            return layer
        ndim = len(shape_of(eqn.invars[0]))
        return combine(squeeze(ndim, dim), ndim - 1, [layer])

    def _note_fetch(
        self, lazies: Sequence[AbstractWeight], elementwise: Collection[int] = ()
    ) -> None:
        for source in _sources(lazies):
            cuts = frozenset().union(*(lazy.cuts(source) for lazy in lazies))
            self.uses.append(Fetch(source, self.depth, cuts, source.leaf in elementwise))

    def _note_own_fetch(self, eqn: core.JaxprEqn, facts: list[Fact]) -> None:
        """Inside the user's own `shard_map`, each device may have masks of its own."""
        inner = dataclasses.replace(self, uses=[])
        inputs = [x if isinstance(x, AbstractWeight) else Origin.DATA for x in facts]
        inner.walk(eqn.params["jaxpr"], inputs)
        masked = {
            x.source.leaf for x in inner.uses if isinstance(x, Fetch) and is_scattered(x.cuts)
        }
        self._note_fetch(lazies_in(facts), masked)

    def _note_fallback(
        self, eqn: core.JaxprEqn, sources: Iterable[Source], *, gathered: bool
    ) -> None:
        for source in sources:
            # Inside one of JAX's own functions, the user's line is that of the call.
            lines = (source_info_util.summarize(e.source_info) for e in (eqn, *self.calls))
            location = next(filter(None, lines), "")
            self.uses.append(Fallback(source, eqn.primitive.name, location, gathered))


def _at_stop(use: Fetch | Fallback, stop: int) -> Fetch | Fallback:
    return dataclasses.replace(use, stop=stop) if isinstance(use, Fetch) else use


def _sources(lazies: Iterable[AbstractWeight]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for lazy in lazies for source in lazy.sources))


def _grows(eqn: core.JaxprEqn, facts: Sequence[Fact]) -> bool:
    """Whether the result is larger than the weights in it, and so may be an activation."""
    weights = (
        var for var, fact in zip(eqn.invars, facts, strict=True) if isinstance(fact, AbstractWeight)
    )
    return eqn.primitive.name != "pad" and size_of(eqn.outvars[0]) > sum(map(size_of, weights))
