"""The function that a trainer compiles: gradients, the update, and the weight copy's refresh."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zeropp_jax import _checks
from zeropp_jax._optim import loss_scale as scaling
from zeropp_jax._optim.sharded import ShardedOptimizer, shard_optimizer
from zeropp_jax._params.refresh import refresh
from zeropp_jax._params.shard import examine
from zeropp_jax._params.weight_copy import WeightCopy, as_last_read, init_weight_copy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.nnx_graph import Graph, without_variables
from zeropp_jax._pytree.trainable import Role, is_overwritten
from zeropp_jax._pytree.tree import PyTree, is_array, map_arrays, named_arrays, without
from zeropp_jax._sharding.explicit_axes import constrained, run_automatically
from zeropp_jax._step.call import Call
from zeropp_jax._step.microbatches import MicrobatchOptions
from zeropp_jax._step.wrap import pair_of, run_gradient
from zeropp_jax._trainer import linen
from zeropp_jax._trainer.state import Skips, TrainState


class Gradient(NamedTuple):
    """What a forward and a backward pass give.

    Attributes:
      loss: The whole batch's.
      aux: The loss's auxiliary output, or `None`.
      collections: The new values of Linen's mutable collections.
      leaves: The gradient of each trained leaf, by its path.
      call: How the weights were routed.
    """

    loss: jax.Array
    aux: Any
    collections: linen.Collections
    leaves: dict[str, jax.Array]
    call: Call


@dataclasses.dataclass(frozen=True)
class Step:
    """One training step, as a pure function. The fields are `Zero.trainer`'s arguments."""

    plan: Plan
    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    has_aux: bool
    trainable: Any
    microbatches: MicrobatchOptions
    offload: bool
    mutable: linen.Mutable
    copy_frozen: bool

    def mask(self, params: PyTree) -> Any:
        """Returns `trainable` for the parameters without their mutable collections."""
        weights, collections = self.mutable.split(params)
        if self.trainable is None and self.mutable.names is None:
            linen.check_clear(weights)
        if not collections:
            return self.trainable
        mask = self.trainable(params) if callable(self.trainable) else self.trainable
        if not isinstance(mask, Mapping):
            return mask
        return type(weights)({x: mask[x] for x in mask if x not in collections})

    def roles(self, params: PyTree) -> dict[str, Role]:
        """Returns the role of each leaf outside the mutable collections, by its path."""
        leaves = examine(self.plan, self.mutable.split(params)[0], self.mask(params))[1]
        return {x.path: x.role for x in leaves}

    def optimized(self, params: PyTree) -> PyTree:
        """Returns the tree that `tx` sees: the parameters, with `None` for all but trained leaves.

        As for `nnx.Optimizer`, a module's other Variables are left out.
        """
        roles = self.roles(params)
        trained = {p for p, x in roles.items() if x is Role.TRAINED and not is_overwritten(p)}
        kept = map_arrays(lambda path, x: x if path in trained else None, Graph(params).pure)
        return without_variables(without(kept, _is_other_leaf), lambda x: not named_arrays(x))

    def optimizer(self, optimized: PyTree) -> optax.GradientTransformationExtraArgs:
        tx = self.tx
        if self.plan.uses_float16(optimized):
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), optimized)
            has_scale = scaling.scalers_in(jax.eval_shape(tx.init, types))
            tx = tx if has_scale else scaling.dynamic_loss_scale(tx)
        return shard_optimizer(self.plan, tx, False, True, self.offload, always_skips=True)

    def weight_copy(self, params: PyTree) -> WeightCopy | None:
        refreshes = self.plan.difference_codec is not None
        if not (refreshes or self.copy_frozen):
            return None
        weights = self.mutable.split(params)[0]
        return init_weight_copy(self.plan, weights, self.mask(params), refreshes)

    def call_of(self, state: TrainState, batch: PyTree, rest: Sequence[Any]) -> tuple[Any, ...]:
        """Returns a loss that takes the collections after the batch, its options and arguments."""
        weights, collections = self.mutable.split(state.params)

        def loss(weights: Any, batch: Any, old: Any, /, *rest: Any, **kwargs: Any) -> Any:
            out = self.loss_fn(linen.join(weights, old), batch, *rest, **kwargs)
            value, aux = pair_of(out) if self.has_aux else (out, None)
            return value, (linen.changed(weights, old, aux), aux)

        parts = given = self.microbatches

        def carry(out: Any, _: Any, *rest: Any) -> tuple[Any, ...]:
            return out[0], *(given.carry(out[1], *rest) if given.carry else rest)

        if given.carry or (collections and given.count > 1):
            parts = dataclasses.replace(given, carry=carry)
        return loss, parts, weights, (batch, collections, *rest)

    def gradient(
        self, state: TrainState, batch: PyTree, rest: Sequence[Any], kwargs: dict[str, Any]
    ) -> Gradient:
        loss, parts, weights, args = self.call_of(state, batch, rest)
        options = dict(weight_copy=state.weight_copy, loss_scale=_scale_of(state.opt_state))
        if reserved := options.keys() & kwargs.keys():
            raise ValueError(f"The trainer passes {min(reserved)}= itself: leave it out.")
        (value, (collections, aux)), gradients, call = run_gradient(
            self.plan, loss, True, self.mask(state.params), parts, weights, args, kwargs | options
        )
        if parts.carry:
            collections = jax.tree.map(lambda x: x[-1], collections)
        trained = {x.path for x in call.leaves if x.role is Role.TRAINED}
        leaves = {path: x for path, x in named_arrays(gradients) if path in trained}
        return Gradient(value, aux, collections, leaves, call)

    def __call__(
        self, state: TrainState, batch: PyTree, rest: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[TrainState, dict[str, Any]]:
        """Takes a step. It changes NNX objects in place, so they must be copies."""
        plan = self.plan
        found = self.gradient(state, batch, rest, kwargs)
        overwritten = {x.path for x in found.call.leaves if x.is_overwritten}
        weights, old_collections = self.mutable.split(state.params)
        optimized = self.optimized(state.params)

        def gradient_of(path: str, _: Any) -> jax.Array:
            x = found.leaves[path]
            return jnp.zeros_like(x) if path in overwritten else x

        gradients = map_arrays(gradient_of, optimized)
        gradients, norm, finite = self._measured(found.loss, gradients)
        tx = self.optimizer(optimized)
        updates, opt_state = tx.update(gradients, state.opt_state, optimized, value=found.loss)
        new = dict(named_arrays(optax.apply_updates(optimized, updates)))

        def next_value(path: str, x: jax.Array) -> jax.Array:
            if path in overwritten and path in found.leaves:
                return self._choose(path, finite, found.leaves[path].astype(x.dtype), x)
            return new.get(path, x)

        graph = Graph(weights)
        weights = graph.merge(map_arrays(next_value, graph.pure))
        copy = state.weight_copy and as_last_read(state.weight_copy)
        metrics = {"loss": found.loss, "grad_norm": norm}
        if copy and plan.difference_codec:
            copy = refresh(plan, copy, weights, plan.difference_codec)
            metrics["copy_error"] = copy.error
        skips = _counted(state._skips, finite, *map(_scale_of, (state.opt_state, opt_state)))
        metrics["skipped_steps"] = skips.total
        if (scale := _scale_of(opt_state)) is not None:
            metrics["loss_scale"] = scale
        if self.has_aux:
            metrics["aux"] = found.aux
        params = linen.join(weights, self._kept(found, old_collections))
        return TrainState(params, opt_state, state.step, copy, skips), metrics

    def _measured(self, loss: jax.Array, gradients: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
        """Adds the gradients' norm, and whether the step is finite.

        The optimizer skips by the gradients alone, so the smallest one takes on the loss's NaN.
        """
        leaves, structure = jax.tree.flatten(gradients)
        at = min(range(len(leaves)), key=lambda i: leaves[i].size or float("inf"))

        def measure(loss: jax.Array, leaves: list[jax.Array]) -> list[jax.Array]:
            wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in leaves]
            marked = jnp.where(jnp.isfinite(loss), leaves[at], jnp.nan)
            finite = scaling.all_finite([*leaves[:at], marked, *leaves[at + 1 :]])
            return [marked, optax.tree.norm(wide), finite]

        specs = self.plan.specs(gradients)[at], jax.P(), jax.P()
        leaves[at], norm, finite = run_automatically(
            self.plan.mesh_info, measure, lambda _: specs, loss, leaves
        )
        return jax.tree.unflatten(structure, leaves), norm, finite

    def _kept(self, found: Gradient, old: linen.Collections) -> linen.Collections:
        """Returns the new collections, or the old if they or the loss are not finite."""
        finite = scaling.all_finite((found.loss, found.collections))
        news = dict(named_arrays(found.collections))
        return map_arrays(lambda path, x: self._choose(path, finite, news[path], x), old)

    def _choose(self, path: str, wanted: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        spec = self.plan.layout(path, old).spec
        new, old = (constrained(self.plan.mesh_info, x, spec) for x in (new, old))
        return jnp.where(wanted, new, old)


def make_step(
    plan: Plan,
    loss_fn: Any,
    tx: Any,
    has_aux: bool,
    trainable: Any,
    microbatches: MicrobatchOptions,
    offload: bool,
    mutable: Any,
    copy_frozen: bool,
) -> Step:
    """Checks the arguments of `Zero.trainer`. An optimizer that is sharded already is unwrapped."""
    if not callable(loss_fn):
        raise _checks.invalid("loss_fn", loss_fn, "a function of (params, batch, *rest)")
    scaling.check_transformation("tx", tx)
    offload = _checks.flag("offload", offload)
    if isinstance(tx, ShardedOptimizer):
        tx, its_mask, its_offload = tx.made_from
        trainable, offload = its_mask if trainable is None else trainable, offload or its_offload
    if _checks.flag("copy_frozen", copy_frozen) and trainable is None:
        raise ValueError("copy_frozen=True needs frozen weights: pass trainable= too.")
    mutable = linen.Mutable.of(mutable)
    return Step(plan, loss_fn, tx, has_aux, trainable, microbatches, offload, mutable, copy_frozen)


def _is_other_leaf(x: Any) -> bool:
    return jax.tree_util.all_leaves([x]) and not is_array(x)


def _scale_of(opt_state: optax.OptState) -> jax.Array | None:
    return scaling.loss_scale(opt_state) if scaling.scalers_in(opt_state) else None


def _counted(skips: Skips, finite: jax.Array, old_scale: Any, new_scale: Any) -> Skips:
    """Counts a step. One that lowers the loss scale does not lengthen a run of skipped ones."""
    is_stuck = True if old_scale is None else new_scale >= old_scale
    return Skips(skips.total + ~finite, jnp.where(finite, 0, skips.in_a_row + is_stuck))
