"""Evaluates a jaxpr as the analysis decided."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from zeropp_jax._interpreter.actions import (
    Action,
    Bind,
    Defer,
    Enter,
    Island,
    SliceLayer,
    UserIsland,
)
from zeropp_jax._interpreter.expression import Deferred, Expression, linearize, substitute, unstack
from zeropp_jax._interpreter.island import run_island, run_own_island
from zeropp_jax._interpreter.operation import DeferredOp, squeeze
from zeropp_jax._interpreter.prefetch_queue import PrefetchQueue
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, interpret, source_of
from zeropp_jax._jaxpr.primitives import shape_of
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
        remaining = iter(actions)

        def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            with source_of(eqn):
                return self._apply(eqn, next(remaining), operands)

        return self._untyped(interpret(closed, inputs, apply))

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
            case Defer(chains):
                return [_defer(chain, operands) for chain in chains]
            case SliceLayer():
                return _slice_layers(eqn, action, operands)
            case Island():
                return [run_island(self.mesh_info, eqn, action, operands, self.refetch)]
            case UserIsland():
                return run_own_island(self.mesh_info, eqn, operands, self.refetch)
            case Enter(nested, bodies) if nested.form is Form.CALL:
                return self.run(nested.bodies[0], bodies[0], operands)
            case Enter():
                return self._enter(eqn, action, operands)

    def _bind(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        nested = higher_order(eqn)
        if nested and nested.form is Form.CUSTOM_DERIVATIVE:  # Its rule expects JAX arrays.
            operands = [x if isinstance(x, jax.Array | jax.Ref) else jnp.array(x) for x in operands]
        with eqn.ctx.manager:
            if is_explicit(self.mesh_info):
                pairs = zip(operands, eqn.invars, strict=True)
                operands = [typed_as(self.mesh_info, x, var.aval) for x, var in pairs]
            return bind(eqn, operands)

    def _enter(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        """Inside JAX's control flow, `None` takes the place of each weight that is only passed."""
        for i in action.gathered:
            (operands[i],) = self.arrays([operands[i]], gather=True)
        rules = {
            Form.COND: self._cond,
            Form.REMAT: self._remat,
            Form.SCAN: self._scan,
            Form.WHILE: self._while,
        }
        results = rules[action.nested.form](eqn, action, operands)
        return [operands[action.passed[i]] if x is None else x for i, x in enumerate(results)]

    def _body(self, action: Enter, inputs: list[Any], branch: int = 0) -> list[Any]:
        """Runs a body of an entered equation, and returns `None` for each unchanged weight."""
        inner = dataclasses.replace(self, accumulator=GradAccumulator(), prefetches=None)
        results = inner.run(action.nested.bodies[branch], action.bodies[branch], inputs)
        return self.arrays(_without(results, action.passed), gather=True)

    def _remat(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        policy, prevent_cse = eqn.params["policy"], eqn.params["prevent_cse"]
        inner = dataclasses.replace(self, refetch=False)
        layer = list(filter(is_refetched, linearize(operands)[1]))

        def body() -> list[Any]:
            return inner._body(action, substitute(operands, gather_layer(layer)))

        prevent_cse = self.looped is False or bool(np.any(prevent_cse))
        if self.looped and layer:
            # The loop keeps the two passes apart. A barrier would keep the gather in its own turn.
            prevent_cse = False
        policy = policy and _without_weights(policy)
        return jax.checkpoint(body, policy=policy, prevent_cse=prevent_cse)()

    def _cond(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        run = functools.partial(self._body, action, operands[1:])
        branches = [functools.partial(run, i) for i in range(len(action.bodies))]
        return lax.switch(operands[0], branches)

    def _scan(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        _, consts, start, scanned = action.nested.split(operands)
        stacks = [unstack(x, 0) if isinstance(x, Expression) else (x, None) for x in scanned]

        def turn(carry: list[Any], layers: list[Any], looped: bool) -> tuple[Any, list[Any]]:
            inputs = [*consts, *_filled(carry, start)]
            for (_, finish), layer in zip(stacks, layers, strict=True):
                ndim = len(shape_of(eqn.invars[len(inputs)]))
                inputs.append(_defer([squeeze(ndim, 0)], [finish(layer)]) if finish else layer)
            inner = dataclasses.replace(self, refetch=True, looped=looped)
            results = inner._body(action, inputs)
            return results[: len(start)], results[len(start) :]

        carry, stacked = prefetch_scan.scan(
            turn,
            _without(start, action.passed),
            [
                prefetch_scan.unscheduled(layers) if i in action.unfetched else layers
                for i, (layers, _) in enumerate(stacks, len(consts) + len(start))
            ],
            self.accumulator,
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *stacked]

    def _while(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        control, consts, start, _ = action.nested.split(operands)
        test = Enter(action.nested._replace(bodies=[action.nested.test]), [action.test])
        return lax.while_loop(
            lambda carry: self._body(test, [*control, *_filled(carry, start)])[0],
            lambda carry: self._body(action, [*consts, *_filled(carry, start)]),
            _without(start, action.passed),
        )


def _fetches(eqn: core.JaxprEqn, action: Action, operands: Sequence[Any]) -> bool:
    """Whether weights among its operands may be needed. A `jit`'s equations say so themselves."""
    if isinstance(action, Bind):
        return action.gather and any(isinstance(x, Expression) for x in operands)
    return not isinstance(action, Defer | SliceLayer) and eqn.primitive.name != "jit"


def _without(values: Sequence[Any], passed: Collection[int]) -> list[Any]:
    return [None if i in passed else x for i, x in enumerate(values)]


def _filled(carry: Sequence[Any], start: Sequence[Any]) -> list[Any]:
    return [first if x is None else x for x, first in zip(carry, start, strict=True)]


def _defer(steps: Sequence[DeferredOp], operands: Sequence[Any]) -> Any:
    for step in steps:
        operands = [Deferred(step, tuple(operands))]
    return operands[0]


def _slice_layers(eqn: core.JaxprEqn, action: SliceLayer, operands: list[Any]) -> list[Expression]:
    dim = action.dim
    layers, finish = unstack(operands[0], dim)
    last = [squeeze(len(shape_of(eqn.invars[0])), dim)] if eqn.primitive.name == "unstack" else []
    results: list[Expression] = []
    for entry in action.indices:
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
