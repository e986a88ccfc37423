"""Evaluates a jaxpr as the analysis decided."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._interpreter.actions import Action, Bind, Defer, Enter, Island, OwnIsland, Pick
from zeropp_jax._interpreter.expression import Deferred, Expression, linearize, substitute, unstack
from zeropp_jax._interpreter.island import run_island, run_own_island
from zeropp_jax._interpreter.operation import Step, squeeze
from zeropp_jax._interpreter.prefetch_queue import PrefetchQueue
from zeropp_jax._jaxpr.primitives import CUSTOM_RULES, shape_of, static_indices
from zeropp_jax._sharding.explicit_axes import is_explicit, typed_as, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import prefetch_scan
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.prefetch import gather_layer, is_refetched
from zeropp_jax._weights.weight import Weight


@dataclasses.dataclass(frozen=True)
class Execution:
    """Runs one scope of a program.

    Attributes:
      mesh_info: The devices.
      refetch: Whether islands must drop their weights themselves. Directly under the user's `remat`
        they are fetched again anyway, and a third fetch would cost a third more traffic.
      accumulator: The totals that gradients are added to. Only the outermost scope can thread them.
      prefetches: The weights to send ahead, which only that scope does too.
      looped: For a scan's turn, whether it runs inside a loop. If not, XLA could merge what a
        `remat` computes again with the forward pass.
    """

    mesh_info: MeshInfo
    refetch: bool = True
    accumulator: GradAccumulator = dataclasses.field(default_factory=GradAccumulator)
    prefetches: PrefetchQueue | None = None
    looped: bool | None = None

    def run(self, closed: Any, actions: Sequence[Action], inputs: Sequence[Any]) -> list[Any]:
        """The jaxpr's outputs. Some may still be expressions."""
        jaxpr, consts = open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(variables: Iterable[Any]) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for eqn, action in zip(jaxpr.eqns, actions, strict=True):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                results = self._apply(eqn, action, read(eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return self._untyped(read(jaxpr.outvars))

    def arrays(self, values: Sequence[Any], *, gather: bool) -> list[Any]:
        """`values`, with each expression computed by XLA, from gathered weights or from masters."""
        recipe, inputs = linearize(values)
        return recipe(
            [x.as_array(self.mesh_info, gather) if isinstance(x, Weight) else x for x in inputs]
        )

    def _untyped(self, values: list[Any]) -> list[Any]:
        return (
            [untyped(self.mesh_info, x) for x in values] if is_explicit(self.mesh_info) else values
        )

    def _apply(self, eqn: core.JaxprEqn, action: Action, operands: list[Any]) -> Sequence[Any]:
        if self.prefetches and _fetches(eqn, action, operands):
            operands = self.prefetches.reach(self._untyped(operands))
        if isinstance(action, Bind):
            return self._bind(eqn, self.arrays(operands, gather=action.gather))
        operands = self._untyped(operands)
        match action:
            case Defer(steps):
                return [_defer(chain, operands) for chain in steps]
            case Pick(dim):
                return _pick(eqn, dim, operands)
            case Island():
                return [run_island(self.mesh_info, eqn, action, operands, self.refetch)]
            case OwnIsland():
                return run_own_island(self.mesh_info, eqn, operands, self.refetch)
            case Enter(bodies) if eqn.primitive.name == "jit":
                return self.run(eqn.params["jaxpr"], bodies[0], operands)
            case Enter():
                return self._enter(eqn, action, operands)

    def _bind(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in CUSTOM_RULES:  # Those take a constant to be a JAX array.
            operands = [x if isinstance(x, jax.Array | jax.Ref) else jnp.array(x) for x in operands]
        with eqn.ctx.manager:
            if is_explicit(self.mesh_info):
                pairs = zip(operands, eqn.invars, strict=True)
                operands = [typed_as(self.mesh_info, x, var.aval) for x, var in pairs]
            out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return out if eqn.primitive.multiple_results else [out]

    def _enter(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        """Inside JAX's control flow, `None` takes the place of each weight that is only passed."""
        for i in action.gathered:
            (operands[i],) = self.arrays([operands[i]], gather=True)
        kinds = {"cond": self._cond, "scan": self._scan, "while": self._while}
        results = kinds.get(eqn.primitive.name, self._remat)(eqn, action, operands)
        return [operands[action.passed[i]] if x is None else x for i, x in enumerate(results)]

    def _body(
        self, jaxpr: Any, body: Sequence[Action], passed: Collection[int], inputs: list[Any]
    ) -> list[Any]:
        inner = dataclasses.replace(self, accumulator=GradAccumulator(), prefetches=None)
        results = inner.run(jaxpr, body, inputs)
        return self.arrays(_without(results, passed), gather=True)

    def _remat(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        jaxpr, policy, prevent_cse = (eqn.params[x] for x in ("jaxpr", "policy", "prevent_cse"))
        inner = dataclasses.replace(self, refetch=False)
        layer = list(filter(is_refetched, linearize(operands)[1]))

        def body() -> list[Any]:
            inputs = substitute(operands, gather_layer(layer))
            return inner._body(jaxpr, action.bodies[0], action.passed, inputs)

        prevent_cse = self.looped is False or bool(np.any(prevent_cse))
        if self.looped and layer:
            # The loop keeps the two passes apart. A barrier would keep the gather in its own turn.
            prevent_cse = False
        policy = policy and _without_weights(policy)
        return jax.checkpoint(body, policy=policy, prevent_cse=prevent_cse)()

    def _cond(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        branches = [
            functools.partial(self._body, jaxpr, body, action.passed, operands[1:])
            for jaxpr, body in zip(eqn.params["branches"], action.bodies, strict=True)
        ]
        return lax.switch(operands[0], branches)

    def _scan(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        consts, carried = scan_arity(eqn)
        start, scanned = operands[consts : consts + carried], operands[consts + carried :]
        stacks = [unstack(x, 0) if isinstance(x, Expression) else (x, None) for x in scanned]

        def turn(carry: list[Any], layers: list[Any], looped: bool) -> tuple[Any, list[Any]]:
            inputs = [*operands[:consts], *_filled(carry, start)]
            for (_, finish), layer in zip(stacks, layers, strict=True):
                ndim = len(shape_of(eqn.invars[len(inputs)]))
                inputs.append(_defer([squeeze(ndim, 0)], [finish(layer)]) if finish else layer)
            inner = dataclasses.replace(self, refetch=True, looped=looped)
            results = inner._body(eqn.params["jaxpr"], action.bodies[0], action.passed, inputs)
            return results[:carried], results[carried:]

        carry, stacked = prefetch_scan.scan(
            turn,
            _without(start, action.passed),
            [
                prefetch_scan.unscheduled(layers) if i in action.unfetched else layers
                for i, (layers, _) in enumerate(stacks, consts + carried)
            ],
            self.accumulator,
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *stacked]

    def _while(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        first, params = eqn.params["cond_nconsts"], eqn.params
        consts = first + params["body_nconsts"]
        start, (test, body) = operands[consts:], action.bodies

        def goes_on(carry: list[Any]) -> jax.Array:
            inputs = [*operands[:first], *_filled(carry, start)]
            return self._body(params["cond_jaxpr"], test, (), inputs)[0]

        def step(carry: list[Any]) -> list[Any]:
            inputs = [*operands[first:consts], *_filled(carry, start)]
            return self._body(params["body_jaxpr"], body, action.passed, inputs)

        return lax.while_loop(goes_on, step, _without(start, action.passed))


def _fetches(eqn: core.JaxprEqn, action: Action, operands: Sequence[Any]) -> bool:
    """Whether weights among its operands may be needed. A `jit`'s equations say so themselves."""
    if isinstance(action, Bind):
        return action.gather and any(isinstance(x, Expression) for x in operands)
    return not isinstance(action, Defer | Pick) and eqn.primitive.name != "jit"


def _without(values: Sequence[Any], passed: Collection[int]) -> list[Any]:
    return [None if i in passed else x for i, x in enumerate(values)]


def _filled(carry: Sequence[Any], start: Sequence[Any]) -> list[Any]:
    return [first if x is None else x for x, first in zip(carry, start, strict=True)]


def _defer(steps: Sequence[Step], operands: Sequence[Any]) -> Any:
    for step in steps:
        operands = [Deferred(step, tuple(operands))]
    return operands[0]


def _pick(eqn: core.JaxprEqn, dim: int, operands: list[Any]) -> list[Expression]:
    layers, finish = unstack(operands[0], dim)
    last = [squeeze(len(shape_of(eqn.invars[0])), dim)] * (eqn.primitive.name == "unstack")
    results: list[Expression] = []
    for entry in static_indices(eqn, dim):
        if entry is None:
            take = functools.partial(
                lax.dynamic_index_in_dim,
                index=operands[1 + dim],
                keepdims=False,
                allow_negative_indices=False,
            )
        else:
            take = functools.partial(lax.index_in_dim, index=entry, keepdims=False)
        results.append(_defer(last, [finish(jax.tree.map(take, layers))]))
    return results


def _without_weights(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A `remat` policy that cannot save a fetched weight, as one that saves by default would."""

    def saves(primitive: core.Primitive, *operands: Any, **params: Any) -> Any:
        per_device = any(x.sharding.mesh.manual_axes for x in operands if hasattr(x, "sharding"))
        if per_device and primitive.name not in ("conv_general_dilated", "dot_general", "name"):
            return False
        return policy(primitive, *operands, **params)

    return saves
