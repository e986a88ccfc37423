"""Evaluates a jaxpr, and applies to each equation the action that analysis chose for it.

A value is either an array or an expression of weights. Control flow is built again with JAX's own
functions, so that weights can enter its bodies while they are still sharded.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from zeropp_jax._interpreter.actions import Action, Bind, Defer, Enter, Global, SliceLayer
from zeropp_jax._interpreter.batch_dims import Origin
from zeropp_jax._interpreter.expression import Deferred, Expression, linearize, substitute, unstack
from zeropp_jax._interpreter.global_op import run_global
from zeropp_jax._interpreter.island import run_island
from zeropp_jax._interpreter.operation import DeferredOp
from zeropp_jax._interpreter.prefetch_queue import PrefetchQueue
from zeropp_jax._jaxpr.higher_order import Form
from zeropp_jax._jaxpr.interpret import interpret, source_of
from zeropp_jax._sharding.explicit_axes import bind_typed, is_explicit, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import prefetch_scan, regather
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.derived import Derived
from zeropp_jax._weights.weight import ReadyWeight, Weight, is_weight


@dataclasses.dataclass(frozen=True)
class Execution:
    """Runs the equations of one jaxpr: the function's own, or a body of its control flow.

    Attributes:
      mesh_info: The devices.
      refetch: Whether islands have to free their gathered weights themselves. Directly under the
        user's `remat` those are gathered again anyway, and a third time would only add traffic.
      accumulator: The totals that gradients are added to. It has some only at the top level.
      prefetches: The queue of weights to prefetch, also only at the top level.
      in_loop: Where the innermost scan's iteration runs, as `regather.remat` describes.
    """

    mesh_info: MeshInfo
    refetch: bool = True
    accumulator: GradAccumulator = dataclasses.field(default_factory=GradAccumulator)
    prefetches: PrefetchQueue | None = None
    in_loop: bool | None = None

    def run(self, closed: Any, actions: Sequence[Action], inputs: Sequence[Any]) -> list[Any]:
        """Returns the jaxpr's outputs, of which some may still be expressions."""
        remaining = iter(actions)

        def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            with source_of(eqn):
                return self._apply(eqn, next(remaining), operands)

        return self._untyped(interpret(closed, inputs, apply))

    def arrays(self, values: Sequence[Any], *, gather: bool) -> list[Any]:
        """Has XLA compute the expressions in `values`, from gathered weights or from masters."""
        graph, inputs = linearize(values)
        return graph([x.as_array(self.mesh_info, gather) if is_weight(x) else x for x in inputs])

    def _untyped(self, values: list[Any]) -> list[Any]:
        if not is_explicit(self.mesh_info):
            return values
        return [untyped(self.mesh_info, x) for x in values]

    def _apply(self, eqn: core.JaxprEqn, action: Action, operands: list[Any]) -> Sequence[Any]:
        if self.prefetches and _gathers(action, operands):
            operands = self.prefetches.ensure_gathered(self._untyped(operands))
        if isinstance(action, Bind):
            return bind_typed(self.mesh_info, eqn, self.arrays(operands, gather=action.gather))
        operands = self._untyped(operands)
        match action:
            case Defer(chains):
                return [_defer(chain, operands) for chain in chains]
            case SliceLayer():
                return _slice_layers(eqn, action, operands)
            case Global():
                return self._global(eqn, action, operands)
            case Enter(nested, bodies) if nested.form is Form.CALL:
                return self.run(nested.bodies[0], bodies[0], operands)
            case Enter():
                return self._enter(eqn, action, operands)
        return run_island(self.mesh_info, eqn, action, operands, self.refetch)

    def _global(self, eqn: core.JaxprEqn, action: Global, operands: list[Any]) -> list[Any]:
        def f(arrays: list[Any]) -> list[Any]:
            return self._untyped(list(bind_typed(self.mesh_info, eqn, arrays)))

        # A derived weight is split along the user's own axes like a weight of its shape.
        ready = (x for x in linearize(operands)[1] if isinstance(x, ReadyWeight))
        specs = {x.master.shape: x.route.layout.user_spec for x in ready}
        return [
            x.as_weight(self.mesh_info, specs.get(x.value.shape)) if isinstance(x, Derived) else x
            for x in run_global(self.mesh_info, f, action, operands, self.refetch)
        ]

    def _derived(self, value: Any) -> Derived:
        """Computes an expression, or takes an array, as a weight that control flow can pass on."""
        action = Global([Origin.CONSTANT], [Origin.DATA], [0])
        value = value if isinstance(value, Expression) else jnp.asarray(value)
        return run_global(self.mesh_info, list, action, [value], refetch=False)[0]

    def _weights(self, values: Sequence[Any]) -> list[Any]:
        return [x.as_weight(self.mesh_info) if isinstance(x, Derived) else x for x in values]

    def _enter(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        """Runs control flow. Inside it, `None` stands for each weight that is passed through."""
        for i in action.gathered:
            if i in action.derived_operands:
                operands[i] = self._derived(operands[i])
            else:
                (operands[i],) = self.arrays([operands[i]], gather=True)
        rules = {
            Form.COND: self._cond,
            Form.REMAT: self._remat,
            Form.SCAN: self._scan,
            Form.WHILE: self._while,
        }
        results = self._weights(rules[action.nested.form](eqn, action, operands))
        return [operands[action.passed[i]] if x is None else x for i, x in enumerate(results)]

    def _body(self, action: Enter, inputs: list[Any], branch: int = 0) -> list[Any]:
        """Runs a body of an entered equation, and returns `None` for each unchanged weight."""
        inner = dataclasses.replace(self, accumulator=GradAccumulator(), prefetches=None)
        results = inner.run(
            action.nested.bodies[branch], action.bodies[branch], self._weights(inputs)
        )
        for i in action.derived_results:
            results[i] = self._derived(results[i])
        return self.arrays(_without(results, action.passed), gather=True)

    def _remat(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        def body(gathered: dict[Weight, Weight]) -> list[Any]:
            inner = dataclasses.replace(self, refetch=False)
            return inner._body(action, substitute(operands, gathered))

        return regather.remat(body, linearize(operands)[1], eqn.params, self.in_loop)

    def _cond(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        run = functools.partial(self._body, action, operands[1:])
        branches = [functools.partial(run, i) for i in range(len(action.bodies))]
        return lax.switch(operands[0], branches)

    def _scan(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        _, consts, start, scanned = action.nested.split(operands)
        stacks = [
            unstack(x, 0) if isinstance(x, Expression) else (x, None)
            for x in self._weights(scanned)
        ]

        def body(carry: list[Any], layers: list[Any], in_loop: bool) -> tuple[Any, list[Any]]:
            pairs = zip(stacks, layers, strict=True)
            layers = [finish(x, keepdims=False) if finish else x for (_, finish), x in pairs]
            inner = dataclasses.replace(self, refetch=True, in_loop=in_loop)
            results = inner._body(action, [*consts, *_filled(carry, start), *layers])
            return results[: len(start)], results[len(start) :]

        carry, stacked = prefetch_scan.scan(
            body,
            _without(start, action.passed),
            [layers for layers, _ in stacks],
            self.accumulator,
            unfetched={i - len(consts) - len(start) for i in action.unfetched},
            params=eqn.params,
        )
        # A sink's first dimension numbers the devices.
        stacked = [
            x._replace(sink=x.sink.swapaxes(0, 1)) if isinstance(x, Derived) else x for x in stacked
        ]
        return [*carry, *stacked]

    def _while(self, eqn: core.JaxprEqn, action: Enter, operands: list[Any]) -> list[Any]:
        control, consts, start, _ = action.nested.split(operands)
        test = Enter(action.nested._replace(bodies=[action.nested.test]), [action.test])
        return lax.while_loop(
            lambda carry: self._body(test, [*control, *_filled(carry, start)])[0],
            lambda carry: self._body(action, [*consts, *_filled(carry, start)]),
            _without(start, action.passed),
        )


def _gathers(action: Action, operands: Sequence[Any]) -> bool:
    """Says whether an action may all-gather its operands. In a `jit`, each equation is asked."""
    if isinstance(action, Bind):
        return action.gather and any(isinstance(x, Expression) for x in operands)
    if isinstance(action, Enter):
        return action.nested.form is not Form.CALL
    return not isinstance(action, Defer | SliceLayer)


def _without(values: Sequence[Any], passed: Collection[int]) -> list[Any]:
    return [None if i in passed else x for i, x in enumerate(values)]


def _filled(carry: Sequence[Any], start: Sequence[Any]) -> list[Any]:
    return [first if x is None else x for x, first in zip(carry, start, strict=True)]


def _defer(steps: Sequence[DeferredOp], operands: Sequence[Any]) -> Any:
    for step in steps:
        operands = [Deferred(step, tuple(operands))]
    return operands[0]


def _slice_layers(eqn: core.JaxprEqn, action: SliceLayer, operands: list[Any]) -> list[Expression]:
    layers, finish = unstack(operands[0], action.dim)

    def take(index: int | None, x: jax.Array) -> jax.Array:
        if index is not None:
            return lax.index_in_dim(x, index, keepdims=False)
        computed = operands[1 + action.dim]
        return lax.dynamic_index_in_dim(x, computed, keepdims=False, allow_negative_indices=False)

    taken = (jax.tree.map(functools.partial(take, i), layers) for i in action.indices)
    return [finish(x, keepdims=eqn.primitive.name != "unstack") for x in taken]
