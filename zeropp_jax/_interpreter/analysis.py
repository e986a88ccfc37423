"""Decides what to do with each equation, and so finds every use of a weight."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._interpreter import island_splits, masks
from zeropp_jax._interpreter.abstract import (
    AbstractValue,
    AbstractWeight,
    abstract_eval,
    depends_on_data,
    weights_in,
)
from zeropp_jax._interpreter.actions import Action, Bind, Defer, Enter, SliceLayer, UserIsland
from zeropp_jax._interpreter.batch_dims import Origin, follow_batch, join, scanned
from zeropp_jax._interpreter.contacts import contacts
from zeropp_jax._interpreter.global_uses import can_be_derived, global_use
from zeropp_jax._interpreter.operation import deferred_ops, squeeze
from zeropp_jax._interpreter.recorder import Recorder, Values
from zeropp_jax._interpreter.usage import Fallback, Fetch, is_scattered
from zeropp_jax._jaxpr import primitives
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.higher_order import Form, HigherOrder, higher_order
from zeropp_jax._jaxpr.interpret import annotate
from zeropp_jax._jaxpr.primitives import Tag, has_dtype, has_tag, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo

Decision = tuple[Action, Values]  # What to do with an equation, and its results.


def analyze(
    mesh_info: MeshInfo,
    batch_size: int | None,
    trained: Collection[int],
    is_gradient: bool,
    jaxpr: core.Jaxpr,
    inputs: Values,
) -> tuple[Sequence[Action], Values, list[Fetch | Fallback]]:
    """Analyses a whole program, in which the leaves at the positions `trained` have gradients.

    Returns:
      The action for each equation, what is known of each output, and every use of a weight.
    """
    scope = _Scope(mesh_info, batch_size, is_gradient, trained=trained)
    actions, outputs = scope.walk(jaxpr, inputs)
    scope.note_left_sharded(outputs)
    return actions, outputs, scope.uses


@dataclasses.dataclass(frozen=True)
class _Scope(Recorder):
    """Analyses one jaxpr, in the context of the equations that enclose it.

    Attributes:
      mesh_info: The devices.
      batch_size: The number of examples, if there is a batch.
      is_gradient: Whether the program is only ever differentiated in reverse mode.
      in_remat: Whether the backward pass runs the jaxpr again.
    """

    mesh_info: MeshInfo
    batch_size: int | None
    is_gradient: bool
    in_remat: bool = False

    def walk(self, jaxpr: Any, inputs: Values) -> tuple[Sequence[Action], Values]:
        """Returns the action for each equation, and what is known of the outputs."""
        return annotate(jaxpr, inputs, self._visit, Origin.CONSTANT)

    def _visit(self, eqn: core.JaxprEqn, operands: Values) -> Decision:
        first, nested = len(self.uses), higher_order(eqn)
        if nested and not nested.is_opaque:
            enter = self._inline if nested.form is Form.CALL else self._enter
            action, results = enter(eqn, nested, operands)
            action = action if weights_in(operands) else Bind()
        else:
            action, results = self._decide(eqn, operands)
        if not (nested and nested.form is Form.CALL):  # Its equations have their own order.
            self.uses[first:] = [_with_order(use, first) for use in self.uses[first:]]
        return action, results

    def _decide(self, eqn: core.JaxprEqn, operands: Values) -> Decision:
        """Decides on an equation that is not entered. The last resort is to leave it to XLA."""
        weights, nested = weights_in(operands), higher_order(eqn)
        if not eqn.outvars:  # A print, a check or a callback must not change a weight's route.
            arrays = (x for i, x in weights.items() if size_of(eqn.invars[i]) > 1)
            self._note_fallback(eqn, arrays, gathered=False)
            return Bind(gather=False), []
        results: Values = follow_batch(self.mesh_info, eqn, operands)
        can_send = weights and not any(x.opaque for x in weights.values())
        if can_send and (decision := self._use_weights(eqn, operands, results)):
            return decision
        is_custom = bool(nested and nested.form is Form.CUSTOM_DERIVATIVE)
        if nested and is_custom:
            _, results = self.walk(nested.bodies[0], [join([x]) for x in operands])
        if weights and (decision := self._use_globally(eqn, operands, results, is_custom)):
            return decision
        self._fall_back(eqn, operands)
        return Bind(), results

    def _use_globally(
        self, eqn: core.JaxprEqn, operands: Values, results: Any, is_custom: bool
    ) -> Decision | None:
        """Makes it a global operation. Unless it has a custom rule, that counts as a fallback."""
        weights = weights_in(operands)
        trained = [
            i
            for i, x in weights.items()
            if self._trained_in([x]) and has_dtype(eqn.invars[i], jnp.inexact)
        ]
        use = global_use(self.mesh_info, eqn, operands, results, trained, self.is_gradient)
        if use is None:
            return None
        scattered = self._trained_in([operands[i] for i in use.scattered])
        first, state = len(self.uses), self._trained_in([operands[i] for i in use.overwritten])
        self._note_whole(operands, scattered, contacts(eqn, operands, None) if is_custom else {})
        for i, x in enumerate(self.uses[first:], first):
            if isinstance(x, Fetch) and x.source.leaf in state:
                self.uses[i] = dataclasses.replace(x, overwrites=True)
        self._note_fallback(
            eqn, [x for i, x in weights.items() if i in use.summed or x.opaque or not is_custom]
        )
        leaves = self._trained_in(operands)
        derived = {
            i: AbstractWeight.derived(leaves, shape_of(eqn.outvars[i])) for i in use.action.derived
        }
        return use.action, [derived.get(i, x) for i, x in enumerate(results)]

    def _join(self, var: Any, options: Values) -> AbstractValue:
        """Describes a value that control flow makes of any of these, with each weight gathered."""
        leaves, array = self._trained_in(options), join(options)
        is_derived = leaves and can_be_derived(var) and not isinstance(array, int)
        if (
            depends_on_data(options) and not self.is_gradient
        ):  # It would lose its forward derivative.
            return array if isinstance(array, int) else Origin.DATA
        return AbstractWeight.derived(leaves, shape_of(var)) if is_derived else array

    def _use_weights(self, eqn: core.JaxprEqn, operands: Values, results: Any) -> Decision | None:
        """Looks for a way to run an equation in which its weights keep their routes."""
        if island_splits.is_user_island(self.mesh_info, eqn, operands):
            self._note_gather(
                operands, self._masked_inside(eqn, operands), contacts(eqn, operands, None)
            )
            return UserIsland(), results
        devices, has_batch = self.mesh_info.size, any(isinstance(x, int) for x in operands)
        if has_batch:
            island = island_splits.along_batch(devices, eqn, results[0])
        else:
            island = island_splits.without_batch(devices, self.batch_size, eqn, operands)
        if island:
            used = masks.with_cuts(eqn, operands) if eqn.primitive.name == "gather" else operands
            self._note_gather(
                used, masks.used_elementwise(eqn, operands), contacts(eqn, operands, island)
            )
            return island, [island.result_dim]
        if has_batch:
            return None
        if has_tag(eqn, Tag.REDUCTION) and size_of(eqn.outvars[0]) == 1:  # A penalty, or a norm.
            (weight,) = weights_in(operands).values()
            gather = weight.moved_by is not None or weight.is_crossed
            self._note_gather([weight] * gather)
            if weight.moved_by is not None and not weight.is_derived:
                self._note_fallback(weight.moved_by, [weight])
            return Bind(gather), [Origin.CONSTANT]
        return self._slice_layers(eqn, operands) or _defer(eqn, operands)

    def _slice_layers(self, eqn: core.JaxprEqn, operands: Values) -> Decision | None:
        """Handles `w[i]` and the like on a stacked weight."""
        weights, entries = weights_in(operands), primitives.indexed_entries(eqn)
        if not entries or list(weights) != [0] or entries[0] not in weights[0].separable:
            return None
        (dim, indices), squeezed = entries, eqn.primitive.name == "unstack"
        layers = [self._layer(weights[0], dim, i, scan=False, squeezed=squeezed) for i in indices]
        return SliceLayer(dim, indices), layers

    def _layer(
        self, stack: AbstractWeight, dim: int, index: int | None, *, scan: bool, squeezed: bool
    ) -> AbstractWeight:
        layer = stack.layer(dim, index, depth=self.depth, in_remat=self.in_remat, scan=scan)
        return abstract_eval(squeeze(len(stack.views[0].dims), dim), [layer]) if squeezed else layer

    def _inline(self, eqn: core.JaxprEqn, nested: HigherOrder, operands: Values) -> Decision:
        """Analyses a `jit` as if its equations stood here, so that it can return weights."""
        inner = dataclasses.replace(self, calls=(eqn, *self.calls))
        actions, results = inner.walk(nested.bodies[0], operands)
        return Enter(nested, [actions]), results

    def _enter(self, eqn: core.JaxprEqn, nested: HigherOrder, operands: Values) -> Decision:
        """Analyses a `remat`, a `cond` or a loop.

        A weight can go in as a const or as a stack. It can be carried or returned only unchanged.
        Any other is all-gathered whole, falls back, and goes on as a derived weight.
        """
        if nested.form is Form.WHILE and self.trained:  # It has no backward pass.
            return dataclasses.replace(self, trained=())._enter(eqn, nested, operands)
        weights = weights_in(operands)
        passed = {i: j for i, j in forwarded(eqn).items() if j in weights}
        control, consts, carry, stacks = nested.split(operands)
        at_control, _, at_carry, at_stacks = nested.split(range(len(operands)))
        whole = [j for j in at_stacks if j in weights and 0 not in weights[j].separable]
        pairs = zip(at_stacks, stacks, strict=True)
        stacks = [self._join(eqn.invars[j], [x]) if j in whole else x for j, x in pairs]
        layers = list(map(self._scanned, stacks))
        depth = self.depth + 1 if nested.is_loop else self.depth
        in_remat = self.in_remat or nested.form is Form.REMAT
        while True:  # A carry may start as zeros, and gain its batch dimension in the body.
            inner = dataclasses.replace(self, depth=depth, in_remat=in_remat, uses=[])
            walks = [inner.walk(body, [*consts, *carry, *layers]) for body in nested.bodies]
            outputs = list(zip(*(results for _, results in walks), strict=True))
            joined = [
                x if i in passed else self._join(eqn.outvars[i], [x, *outputs[i]])
                for i, x in enumerate(carry)
            ]
            if joined == carry:
                break
            carry = joined
        for _, returned in walks:
            inner._fall_back(eqn, [x for i, x in enumerate(returned) if i not in passed])
        test, verdict = inner.walk(nested.test, [*control, *carry]) if nested.test else ((), ())
        inner._fall_back(eqn, verdict)

        gathered = [
            *(at_control if nested.form is Form.COND else ()),
            *(j for i, j in enumerate(at_carry) if i not in passed),
            *whole,
        ]
        self._fall_back(eqn, [operands[j] for j in gathered])
        self.uses.extend(inner.uses)
        fetched = {use.source.leaf for use in inner.uses if isinstance(use, Fetch)}
        unfetched = [j for j, x in weights.items() if fetched.isdisjoint(s.leaf for s in x.sources)]

        results = list(carry)
        for i, options in enumerate(outputs[len(carry) :], len(carry)):
            x = operands[passed[i]] if i in passed else self._join(eqn.outvars[i], options)
            results.append(x + 1 if nested.form is Form.SCAN and isinstance(x, int) else x)
        bodies = [actions for actions, _ in walks]
        entering = weights_in(
            [*[Origin.DATA] * (len(operands) - len(carry + stacks)), *carry, *stacks]
        )
        derived = (
            [j for j in gathered if j in entering],
            [i for i in weights_in(results) if i not in passed],
        )
        return Enter(nested, bodies, passed, test, gathered, unfetched, *derived), results

    def _scanned(self, stack: AbstractValue) -> AbstractValue:
        """Describes what one iteration of a scan gets of a stack."""
        if isinstance(stack, AbstractWeight) and 0 in stack.separable:
            return self._layer(stack, 0, None, scan=True, squeezed=True)
        return scanned(stack)

    def _masked_inside(self, eqn: core.JaxprEqn, operands: Values) -> set[int]:
        """Finds the leaves that a user's `shard_map` masks, as each device may do differently."""
        inner = dataclasses.replace(self, trained=(), uses=[])
        inputs = [x if isinstance(x, AbstractWeight) else Origin.DATA for x in operands]
        inner.walk(eqn.params["jaxpr"], inputs)
        return {x.source.leaf for x in inner.uses if isinstance(x, Fetch) and is_scattered(x.cuts)}


def _defer(eqn: core.JaxprEqn, operands: Values) -> Decision | None:
    """Postpones an equation of weights and constants until the weights have been all-gathered."""
    may_be_activation = has_tag(eqn, Tag.PRODUCT) or island_splits.grows(eqn, operands)
    if not primitives.is_splittable(eqn) or (Origin.DATA in operands and may_be_activation):
        return None
    stays_on_device = has_tag(eqn, Tag.ELEMENTWISE | Tag.REDUCTION | Tag.LOCAL)
    chains, results = deferred_ops(eqn), []
    for first, *others in chains:
        result = abstract_eval(first, masks.with_cuts(eqn, operands))
        for op in others:
            result = abstract_eval(op, [result])
        if result.moved_by is None and not stays_on_device:
            result = dataclasses.replace(result, moved_by=eqn)
        results.append(result.stopped() if eqn.primitive.name == "stop_gradient" else result)
    return Defer(chains), results


def _with_order(use: Fetch | Fallback, order: int) -> Fetch | Fallback:
    return dataclasses.replace(use, use_order=order) if isinstance(use, Fetch) else use
