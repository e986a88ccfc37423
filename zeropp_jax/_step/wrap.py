"""Turns a user's function into one that runs under a plan."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from zeropp_jax._errors import announce
from zeropp_jax._interpreter import Fallback
from zeropp_jax._jaxpr import checkify
from zeropp_jax._optim import gradient_notes
from zeropp_jax._optim.loss_scale import check_scale
from zeropp_jax._plan import Name, Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import PyTree
from zeropp_jax._step.call import Call, Leaf
from zeropp_jax._step.gradients import differentiate
from zeropp_jax._step.microbatches import Microbatches
from zeropp_jax._step.routing import is_small


def wrap(plan: Plan, f: Callable[..., Any], trainable: Any) -> Callable[..., Any]:
    @functools.wraps(f)
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(plan, f, trainable, params, args, kwargs, Microbatches())
        tell, trained = functools.partial(_announce_fallbacks, call), call.trained
        if call.uneven_rows:  # To evaluate a prompt or a last batch, that costs no traffic.
            trained = _on_backward(tell, trained)
        else:
            tell()
        out, state = checkify.run(lambda: call.run(trained), differentiable=True)
        call.arguments.update(state)
        gradient_notes.note_frozen(plan.memory, _names(call, Role.FROZEN))
        gradient_notes.forget_scaling()  # The next gradients may be the user's own, scaled or not.
        return out

    return wrapped


def value_and_grad(
    plan: Plan, f: Callable[..., Any], has_aux: bool, trainable: Any, microbatches: Microbatches
) -> Callable[..., Any]:
    def loss_of(out: Any) -> Any:
        if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise ValueError("has_aux=True needs a function that returns (loss, aux).")
        return out[0] if has_aux else out

    @functools.wraps(f)
    def sharded(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        scale = check_scale(kwargs.pop("loss_scale", None))
        call = Call(plan, f, trainable, params, args, kwargs, microbatches)
        _announce_fallbacks(call)
        if not call.trained:
            raise ValueError(
                f"With trainable={trainable!r}, params has no floating-point array to train: "
                "select one, or use wrap to evaluate."
            )
        value, out, state, gradients = checkify.run(lambda: differentiate(call, loss_of, scale))
        gradients = call.arguments.gradients(gradients)
        call.arguments.update(state)
        trained, frozen = _names(call, Role.TRAINED), _names(call, Role.FROZEN)
        gradient_notes.note_frozen(plan.memory, frozen)
        gradient_notes.note(trained, frozen, gradients, scaled=scale is not None)
        return (value, out[1]) if has_aux else value, gradients

    return sharded


def _names(call: Call, role: Role) -> set[Name]:
    return {(leaf.path, leaf.array.shape) for leaf in call.leaves if leaf.role is role}


def _costly_fallbacks(plan: Plan, leaf: Leaf) -> tuple[Fallback, ...]:
    """The fallbacks that make a step send much more than the plan promises."""
    usage = leaf.usage
    if usage is None or plan.is_noop or plan.stage == 0 or is_small(plan, leaf.array, usage):
        return ()
    # A frozen weight has no gradient to send, so its gather is all that counts.
    frozen = leaf.route is not None and leaf.route.sink is None
    return tuple(x for x in usage.fallbacks if not (frozen and x.gathered))


def _announce_fallbacks(call: Call) -> None:
    plan = call.plan
    uses = (
        f"{leaf.path or 'the parameter'} in {fallback}"
        for leaf in call.leaves
        for fallback in _costly_fallbacks(plan, leaf)
    )
    _announce_uses(plan, uses, call.uneven_rows)


def _announce_uses(plan: Plan, uses: Iterable[str], uneven_rows: int | None) -> None:
    new = [line for line in dict.fromkeys(uses) if plan.strict or line not in plan.warned]
    if not new:
        return
    plan.warned.update(new)
    remedy = "Use them in a matmul, an embedding look-up, a convolution or elementwise arithmetic"
    if uneven_rows:
        remedy = (
            f"The batch has {uneven_rows} rows, which {plan.mesh_info.size} devices cannot share "
            "equally. Pad and mask it"
        )
    announce(
        "These uses of parameters fall back to XLA's partitioner, which is exact but sends their "
        "gradients uncompressed:\n  " + "\n  ".join(new) + f"\n{remedy} instead",
        strict=plan.strict,
    )


def _on_backward(action: Callable[[], None], arrays: list[Any]) -> list[Any]:
    """`arrays`. If their gradient is traced, that calls `action`."""

    def backward(_: None, gradients: list[Any]) -> tuple[list[Any]]:
        action()
        return (gradients,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity(arrays)
