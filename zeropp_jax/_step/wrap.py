"""Implements `Zero.wrap` and `Zero.value_and_grad`, and warns of fallbacks in the user's loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from zeropp_jax._errors import announce
from zeropp_jax._interpreter import Fallback
from zeropp_jax._jaxpr import checkify
from zeropp_jax._optim import gradient_notes
from zeropp_jax._optim.loss_scale import check_scale
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree, row_counts
from zeropp_jax._step.call import Call, prepare_call
from zeropp_jax._step.gradients import differentiate
from zeropp_jax._step.leaves import Leaf
from zeropp_jax._step.microbatches import MicrobatchOptions
from zeropp_jax._step.routing import is_small


def wrap(plan: Plan, f: Callable[..., Any], trainable: Any) -> Callable[..., Any]:
    """Returns a function that computes what `f` does, and all-gathers weights as the plan says."""

    @functools.wraps(f)
    def wrapped(params: PyTree, /, *args: Any, weight_copy: Any = None, **kwargs: Any) -> Any:
        if "loss_scale" in kwargs:
            raise ValueError(
                "The keyword loss_scale= is reserved for value_and_grad: if the function needs "
                "that argument, pass it by position, or under another name."
            )
        call = prepare_call(
            plan,
            f,
            trainable,
            params,
            args,
            kwargs,
            MicrobatchOptions(),
            weight_copy,
            is_gradient=False,
        )
        trained = call.trained
        if _uneven_batch_size(call):  # Such a batch costs traffic only in a backward pass.
            trained = _on_backward(lambda: _announce_fallbacks(call), trained)
        else:
            _announce_fallbacks(call)
        out, state = checkify.run(lambda: call.run(trained), differentiable=True)
        call.update(state)
        _record(call, None, scaled=False)
        return out

    return wrapped


def value_and_grad(
    plan: Plan,
    f: Callable[..., Any],
    has_aux: bool,
    trainable: Any,
    microbatches: MicrobatchOptions,
) -> Callable[..., Any]:
    """Returns a function that computes the loss `f` and its gradients, sharded like the masters."""

    @functools.wraps(f)
    def sharded(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        return run_gradient(plan, f, has_aux, trainable, microbatches, params, args, kwargs)[:2]

    return sharded


def run_gradient(
    plan: Plan,
    f: Callable[..., Any],
    has_aux: bool,
    trainable: Any,
    microbatches: MicrobatchOptions,
    params: PyTree,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, PyTree, Call]:
    """Makes one call of a `value_and_grad` function, and also returns how it was routed."""

    def loss_of(out: Any) -> Any:
        return pair_of(out)[0] if has_aux else out

    kwargs = dict(kwargs)
    scale, copy = check_scale(kwargs.pop("loss_scale", None)), kwargs.pop("weight_copy", None)
    call = prepare_call(plan, f, trainable, params, args, kwargs, microbatches, copy)
    _announce_fallbacks(call)
    if not call.trained:
        raise ValueError(
            f"With trainable={trainable!r}, params has no floating-point array to train: "
            "select one, or use wrap to evaluate."
        )
    value, out, state, gradients = checkify.run(lambda: differentiate(call, loss_of, scale))
    gradients = call.arguments.gradients(gradients)
    call.update(state)
    _record(call, gradients, scaled=scale is not None)
    return (value, out[1]) if has_aux else value, gradients, call


def pair_of(out: Any) -> tuple[Any, Any]:
    """Returns the loss and the auxiliary output of a function that is said to have one."""
    if not (isinstance(out, tuple | list) and len(out) == 2):
        raise ValueError("has_aux=True needs a function that returns (loss, aux).")
    return out[0], out[1]


def _record(call: Call, gradients: PyTree, *, scaled: bool) -> None:
    trained, frozen = (
        {(x.path, x.array.shape) for x in call.leaves if x.role is role}
        for role in (Role.TRAINED, Role.FROZEN)
    )
    gradient_notes.record(call.plan.memory, trained, frozen, gradients, scaled=scaled)


def _uneven_batch_size(call: Call) -> int | None:
    """Returns the batch size, if the devices cannot share the batch equally."""
    counts = row_counts(call.arguments.batch, call.plan.batch_dim)
    return counts[0] if counts and all(n % call.plan.mesh_info.size for n in counts) else None


def _costly_fallbacks(plan: Plan, leaf: Leaf) -> tuple[Fallback, ...]:
    """Returns the fallbacks of a leaf that cost much more than the plan promises."""
    usage = leaf.usage
    if usage is None or plan.is_noop or plan.stage == 0 or is_small(plan, leaf.array, usage):
        return ()
    # A frozen weight has no gradient to send, so its all-gather is all that counts.
    frozen = leaf.route is not None and leaf.route.grad_sink_level is None
    return tuple(x for x in usage.fallbacks if not (frozen and x.gathered))


def _announce_fallbacks(call: Call) -> None:
    """Warns once of each costly fallback, or raises if the plan is strict."""
    plan = call.plan
    uses = dict.fromkeys(
        f"{leaf.path or 'the parameter'} in {fallback}"
        for leaf in call.leaves
        for fallback in _costly_fallbacks(plan, leaf)
    )
    new = [line for line in uses if plan.strict or line not in plan.warned]
    if not new:
        return
    plan.warned.update(new)
    remedy = "Use them in a matmul, an embedding look-up, a convolution or elementwise arithmetic"
    if size := _uneven_batch_size(call):
        remedy = (
            f"The batch has {size} rows, which {plan.mesh_info.size} devices cannot share "
            "equally. Pad and mask it"
        )
    announce(
        "These uses of parameters fall back to XLA's partitioner, which is exact, but holds them "
        "whole on every device and may send their gradients uncompressed:\n  "
        + "\n  ".join(new)
        + f"\n{remedy} instead. "
        "Zero.report lists every leaf.",
        strict=plan.strict,
    )


def _on_backward(action: Callable[[], None], arrays: list[Any]) -> list[Any]:
    """Returns `arrays` unchanged, and calls `action` if their gradient is ever traced."""

    def backward(_: None, gradients: list[Any]) -> tuple[list[Any]]:
        action()
        return (gradients,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity(arrays)
