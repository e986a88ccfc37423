"""Lets `checkify` run around a step, by hiding this package's `shard_map`s from it.

JAX's rule for a `shard_map` gives the error an entry for each device, which the next check cannot
take. So that no fault in there is missed, the user's function also runs as it is. XLA keeps only as
much of that as the checks need.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from zeropp_jax._compat import trace
from zeropp_jax._jaxpr.editing import edited
from zeropp_jax._jaxpr.interpret import bind
from zeropp_jax._pytree.tree import split_arrays, trace_with_aux

T = TypeVar("T")

_hidden = core.Primitive("hidden_shard_map")
_hidden.multiple_results = True


def run(f: Callable[[], T], *, differentiable: bool = False) -> T:
    """Calls `f`, and hides its `shard_map`s if `checkify` is tracing the call.

    With `differentiable`, those of the backward pass are hidden too.
    """
    if not is_checking():
        return f()
    (program, closure, _), rebuild = trace_with_aux(lambda: split_arrays(f()), trace)
    plain = functools.partial(jax.core.eval_jaxpr, program, [])
    hidden = functools.partial(jax.core.eval_jaxpr, edited(program, _hide), [])
    if not differentiable:
        return rebuild(hidden(*closure))
    whole = jax.custom_vjp(lambda *inputs: hidden(*inputs))
    whole.defvjp(
        lambda *inputs: run(lambda: jax.vjp(plain, *inputs)),
        lambda pull_back, gradients: run(lambda: pull_back(gradients)),
    )
    return rebuild(whole(*closure))


def without_prints(program: core.Jaxpr) -> core.Jaxpr | None:
    """Removes the prints, so that a second run goes unnoticed. With I/O, it returns `None`."""
    if any("IO" in type(x).__name__ for x in program.effects):
        return None
    return edited(program, lambda eqn: [] if eqn.primitive.name.startswith("debug_") else None)


def is_checking() -> bool:
    """Says whether `checkify` is tracing. It traces as `jit` does, so only the stack shows that."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(x.f_code.co_qualname.startswith("checkify.<locals>.") for x in frames)


def _hide(eqn: core.JaxprEqn) -> list[core.JaxprEqn] | None:
    if eqn.primitive.name != "shard_map" or eqn.effects:
        return None

    def call(*operands: Any) -> Any:
        with eqn.ctx.manager:
            return list(bind(eqn, operands))

    params = {"call": call, "types": tuple(x.aval for x in eqn.outvars)}
    return [eqn.replace(primitive=_hidden, params=params)]


def _call(*operands: Any, call: Callable[..., Any], types: Any) -> Any:
    return call(*operands)


def _batched(operands: Any, dims: Any, *, call: Callable[..., Any], types: Any) -> Any:
    mapped = jax.vmap(call, tuple(dims))
    types = tuple(jax.make_jaxpr(mapped)(*operands).out_avals)
    return _hidden.bind(*operands, call=mapped, types=types), [0] * len(types)


_hidden.def_impl(_call)
_hidden.def_abstract_eval(lambda *_, call, types: types)
mlir.register_lowering(_hidden, mlir.lower_fun(_call, multiple_results=True))
batching.primitive_batchers[_hidden] = _batched
