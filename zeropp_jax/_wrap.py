"""Turns a user's function into one that runs under a plan."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from zeropp_jax._call import Call, Leaf, is_idle
from zeropp_jax._interpreter import Fallback
from zeropp_jax._plan import Plan
from zeropp_jax._routing import is_small
from zeropp_jax._tree import PyTree


class FallbackWarning(UserWarning):
    """A large parameter meets an operation that is left to XLA: exact, but not compressed."""


class FallbackError(ValueError):
    """What `FallbackWarning` becomes under `strict=True`."""


def wrap(plan: Plan, f: Callable[..., Any], trainable: Any) -> Callable[..., Any]:
    @functools.wraps(f)
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(plan, f, trainable, params, args, kwargs)
        _announce_fallbacks(plan, call.leaves)
        out, state = call.run(call.trained)
        call.arguments.update(state)
        return out

    return wrapped


def value_and_grad(
    plan: Plan, f: Callable[..., Any], has_aux: bool, trainable: Any
) -> Callable[..., Any]:
    @functools.wraps(f)
    def sharded(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        call = Call(plan, f, trainable, params, args, kwargs)
        _announce_fallbacks(plan, call.leaves)
        if not call.trained:
            raise ValueError(
                f"With trainable={trainable!r}, params has no floating-point array to train: "
                "select one, or use wrap to evaluate."
            )

        def loss(trained: list[jax.Array]) -> tuple[jax.Array, Any]:
            out, state = call.run(trained)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise ValueError("has_aux=True needs a function that returns (loss, aux).")
            value, aux = out if has_aux else (out, None)
            return value, (aux, state)

        (value, (aux, state)), gradients = jax.value_and_grad(loss, has_aux=True)(call.trained)
        gradients = call.arguments.gradients(gradients)
        call.arguments.update(state)
        return (value, aux) if has_aux else value, gradients

    return sharded


def _costly_fallbacks(plan: Plan, leaf: Leaf) -> tuple[Fallback, ...]:
    """The fallbacks that make a step send much more than the plan promises."""
    usage = leaf.usage
    if usage is None or is_idle(plan) or plan.stage == 0 or is_small(plan, leaf.array, usage):
        return ()
    # A frozen weight has no gradient to send, so its gather is all that counts.
    frozen = leaf.route is not None and leaf.route.sink is None
    return tuple(x for x in usage.fallbacks if not (frozen and x.gathered))


def _announce_fallbacks(plan: Plan, leaves: list[Leaf]) -> None:
    found = dict.fromkeys(
        f"{leaf.path or 'the parameter'} in {fallback}"
        for leaf in leaves
        for fallback in _costly_fallbacks(plan, leaf)
    )
    new = [line for line in found if plan.strict or line not in plan._warned]
    if not new:
        return
    message = (
        "These uses of parameters fall back to XLA's partitioner, which is exact but sends "
        "their gradients uncompressed:\n  " + "\n  ".join(new) + "\nUse them in a matmul, "
        "an embedding look-up, a convolution or elementwise arithmetic instead"
    )
    if plan.strict:
        raise FallbackError(f"{message}, or accept the traffic with strict=False.")
    plan._warned.update(new)
    warnings.warn(f"{message}. Zero.report lists every leaf.", FallbackWarning, stacklevel=3)
