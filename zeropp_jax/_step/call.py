"""Prepares one call of a user's function: flattens it, traces it, and routes each weight."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._interpreter import Casts, Program, Trace
from zeropp_jax._optim.loss_scale import all_finite
from zeropp_jax._params.weight_copy import WeightCopy, as_if_copied
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import is_variable, nnx
from zeropp_jax._pytree.nnx_mutations import Mutation
from zeropp_jax._pytree.trainable import CAST, Role, is_overwritten
from zeropp_jax._pytree.tree import is_inexact, leaf_types, trace_with_aux
from zeropp_jax._sharding.explicit_axes import constrained, is_explicit, typed
from zeropp_jax._step.arguments import BATCHED_STATE, Arguments, OutputInfo
from zeropp_jax._step.leaves import Leaf, is_rounded, kept_in_float32, leaves_of, type_of
from zeropp_jax._step.microbatches import MicrobatchLoss, MicrobatchOptions
from zeropp_jax._step.outside_weights import Group, find_outside_weights
from zeropp_jax._step.routing import route_leaves
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.weight import Weight

State = list[list[Any]]  # The new arrays of each NNX Variable that a function has set.


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a user's function that is ready to run under a plan. `prepare_call` makes one.

    Attributes:
      plan: The plan.
      arguments: The function and its arguments, flattened.
      microbatches: How the batch is to be split.
      leaves: The weights among the parameters, with their routes.
      is_gradient: Whether `value_and_grad` differentiates it, and not the user in a mode of theirs.
      microbatch: The function of one micro-batch, if a loop runs over several.
      program: The traced function. `None` if it can simply be called, as on one device.
      info: What the outputs of `program` stand for.
      outside: The weights among its other arrays, which follow `leaves` in lists of weights.
    """

    plan: Plan
    arguments: Arguments
    microbatches: MicrobatchOptions
    leaves: list[Leaf]
    is_gradient: bool
    microbatch: MicrobatchLoss | None = None
    program: Program | None = None
    info: OutputInfo | None = None
    outside: Sequence[Leaf] = ()

    @property
    def trained(self) -> list[Any]:
        """The arrays to differentiate by. None is float16, where unscaled gradients underflow."""
        arrays = (leaf.array for leaf in self.leaves if leaf.role is Role.TRAINED)
        return [x.astype(jnp.float32) if x.dtype == jnp.float16 else x for x in arrays]

    @property
    def plain(self) -> set[int]:
        """The positions of the leaves that are no weights: the replicated state of fp8 layers."""
        return {i for i, x in enumerate(self.leaves) if is_overwritten(x.path)}

    def run(self, trained: Sequence[Any]) -> tuple[Any, State]:
        """Runs the function on the whole batch. Returns its result, and the state for `update`."""
        given, masters = self.arguments, self.masters(trained)
        if self.program is None:
            pairs = zip(masters, self.weight_types(), strict=True)
            cast = [x if x.dtype == to.dtype else x.astype(to.dtype) for x, to in pairs]
            (outputs, _), info = given.apply(cast, given.batch, given.rest)
            return info.rebuild(outputs), []
        weights = self.weights(enumerate(masters))
        outputs = self.program.evaluate(weights, given.batch, given.rest, GradAccumulator())
        return self.unflatten(self.program.typed(outputs, masters))

    def unflatten(self, outputs: list[Any], loss: Any = None) -> tuple[Any, State]:
        """Splits the program's outputs into the function's result and the state for `update`.

        Statistics keep their old values if the loss, which is by default the first result, is not
        finite. So does a BatchNorm statistic that is not finite itself. Counters still advance, so
        that the next step draws other random numbers, and so do metrics and caches.
        """
        assert self.info is not None
        first = outputs[: min(self.info.returned, 1)] if loss is None else [loss]
        losses = [x for x in first if jnp.ndim(x) == 0 and is_inexact(x)]

        def state(x: Mutation) -> list[Any]:
            olds, news = [self.arguments.inputs[i] for i in x.old], outputs[x.new]
            if len(olds) != 1 or leaf_types(olds) != leaf_types(news) or not is_inexact(olds[0]):
                return news
            if is_variable(x.variable, *BATCHED_STATE) or isinstance(
                x.variable, nnx().metrics.MetricState
            ):
                return news
            finite = all_finite(losses + news if is_variable(x.variable, "BatchStat") else losses)
            old = typed(self.plan.mesh_info, olds[0], jax.typeof(news[0]).sharding.spec)
            return [jnp.where(finite, news[0], old)]

        return self.info.rebuild(outputs), list(map(state, self.info.mutations))

    def update(self, state: State) -> None:
        """Makes the function's changes in the user's NNX objects, outside all transformations."""
        if self.info:
            self.arguments.update(self.info.mutations, state)

    def masters(self, trained: Sequence[Any]) -> list[jax.Array]:
        """Returns for each leaf the array that gets its gradient, or if it is frozen, its value."""
        remaining = iter(trained)

        def master(leaf: Leaf) -> jax.Array:
            if leaf.role is Role.TRAINED:
                x = next(remaining)
            else:
                x = lax.stop_gradient(leaf.copy if leaf.is_replaced else leaf.array)
            if leaf.in_reference_pair and leaf.copy is None:
                x = as_if_copied(self.plan, leaf.path, x)
            if self.plan.is_noop:
                return x if isinstance(x, jax.Array) else jnp.asarray(x)
            return constrained(self.plan.mesh_info, x, leaf.layout.spec)

        return [*map(master, self.leaves), *(x.array for x in self.outside)]

    def weights(self, masters: Iterable[tuple[int, jax.Array]]) -> list[Weight]:
        """Makes the program's weights from masters, each given with its position in `leaves`."""
        assert self.program is not None
        leaves = [*self.leaves, *self.outside]
        return self.program.weights({i: (x, leaves[i].route, leaves[i].copy) for i, x in masters})

    def weight_types(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the type in which the function sees each weight."""
        return [type_of(self.plan, leaf) for leaf in self.leaves]

    def input_types(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the weights, batch and rest that the function is traced with."""
        if self.microbatch is None:
            return self.weight_types(), self.arguments.batch, self.arguments.rest
        batch, rest = self.microbatch.arguments()
        return self.weight_types(), batch, rest + self.microbatch.extras()


def prepare_call(
    plan: Plan,
    f: Callable[..., Any],
    trainable: Any,
    params: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    microbatches: MicrobatchOptions,
    weight_copy: WeightCopy | None,
    *,
    is_gradient: bool = True,
) -> Call:
    """Traces `f(params, *args, **kwargs)`, and chooses how each weight is communicated."""
    arguments = Arguments(plan, f, trainable, params, args, kwargs)
    leaves = leaves_of(plan, arguments.weights, weight_copy)
    call = Call(plan, arguments, microbatches, leaves, is_gradient)
    is_looped = microbatches.count > 1 or microbatches.carry
    needs_trace = is_looped or arguments.has_objects or is_explicit(plan.mesh_info)
    if plan.is_noop and not (needs_trace or _rounds_frozen(call)):
        return call
    if is_looped:
        part = MicrobatchLoss(plan, arguments, call.weight_types(), microbatches)
        call = _analyse(dataclasses.replace(call, microbatch=part), part.trace, part.info)
    else:
        call = _analyse(call, *_trace(call))
    _check_masters_are_not_rounded(call, weight_copy)
    return _route(call)


def _trace(call: Call) -> tuple[Trace, OutputInfo]:
    mesh_info, inputs = call.plan.mesh_info, call.input_types()
    return trace_with_aux(call.arguments.apply, lambda f: Trace.of(mesh_info, f, *inputs))


def _rounds_frozen(call: Call) -> bool:
    return any(x.role is Role.FROZEN and is_rounded(call.plan, x) for x in call.leaves)


def _analyse(call: Call, trace: Trace, info: OutputInfo) -> Call:
    """Adds the program. Frozen leaves that the function casts back to float32 are not rounded."""
    if _rounds_frozen(call) and (kept := kept_in_float32(call.plan, call.leaves, trace)):
        call = dataclasses.replace(call, leaves=[kept.get(i, x) for i, x in enumerate(call.leaves)])
        trace = Casts(trace, kept).retraced(call.plan.mesh_info, *call.input_types())
    trained = {i for i, x in enumerate(call.leaves) if x.role is Role.TRAINED}

    def analyse(outside: Collection[int]) -> Program:
        return Program(
            call.plan,
            trace,
            *call.input_types(),
            trained=trained,
            plain=call.plain,
            outside=outside,
            is_gradient=call.is_gradient,
        )

    program, outside = find_outside_weights(call.plan, _other_arrays(call, trace), analyse)
    return dataclasses.replace(call, program=program, info=info, outside=outside)


def _other_arrays(call: Call, trace: Trace) -> list[Group]:
    """Lists the other arguments and the closure, without what differs between micro-batches."""
    given, part = call.arguments, call.microbatch
    start = len(call.leaves) + len(given.batch)

    def varies(i: int) -> bool:
        return part is not None and (
            part.dims[len(given.batch) + i] is not None or start + i in part.targets
        )

    groups = [
        {
            len(trace.closure) + start + i: (path, given.rest[i])
            for i, path in paths.items()
            if not varies(i)
        }
        for paths in given.others
    ]
    return [*groups, {i: (f"closure/{i}", x) for i, x in enumerate(trace.closure)}]


def _check_masters_are_not_rounded(call: Call, weight_copy: WeightCopy | None) -> None:
    """Raises if the function sets a parameter to a value made from a cast or quantized copy."""
    plan, program, info = call.plan, call.program, call.info
    assert program is not None
    assert info is not None
    quantizes = not plan.is_noop and (plan.weight_codec or (weight_copy and weight_copy._refreshed))
    for x in info.mutations:
        olds = [(call.leaves[i], old) for i, old in x.old.items() if i < len(call.leaves)]
        is_cast = any(old.dtype != jax.typeof(leaf.array).dtype for leaf, old in olds)
        is_quantized = quantizes and any(leaf.role in CAST for leaf, _ in olds)
        is_lossy = is_cast or (is_quantized and not all(program.from_masters[x.new]))
        if is_lossy and any(program.is_new[x.new]):
            raise ValueError(
                f"The wrapped function changed the parameter {x.name}, of which it has only a "
                "rounded copy, so that would round the master. Change it outside the function, "
                "or use compute_dtype=None and, if that is not enough, quantized_weights=False."
            )


def _route(call: Call) -> Call:
    assert call.program is not None
    is_looped, count = call.microbatch is not None, len(call.leaves)
    leaves = [*call.leaves, *call.outside]
    leaves = route_leaves(call.plan, leaves, call.program.usages, accumulating=is_looped)
    return dataclasses.replace(call, leaves=leaves[:count], outside=leaves[count:])
