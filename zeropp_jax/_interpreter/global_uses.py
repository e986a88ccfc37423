"""Decides whether an equation can be a global operation, and what its weights' gradients cost."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._interpreter import partial_sums
from zeropp_jax._interpreter.abstract import (
    AbstractValue,
    AbstractWeight,
    depends_on_data,
    weights_in,
)
from zeropp_jax._interpreter.actions import Global
from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin
from zeropp_jax._interpreter.partial_sums import Value
from zeropp_jax._jaxpr.derivative import (
    Derivative,
    has_backward_rule,
    has_tangent,
    is_linear_backward,
    zero_outputs,
)
from zeropp_jax._jaxpr.higher_order import Form, higher_order
from zeropp_jax._jaxpr.interpret import bind, interpret
from zeropp_jax._jaxpr.primitives import has_dtype, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo


class GlobalUse(NamedTuple):
    """How an equation uses its weights as a global operation.

    Attributes:
      action: How to run it.
      summed: The operands whose gradient is summed over the devices before it can reach a sink.
      scattered: Those whose gradient may have zeros that fill no whole row or column.
      overwritten: Those whose gradient is new state, such as an fp8 scale, and so is no sum.
    """

    action: Global
    summed: Collection[int] = ()
    scattered: Collection[int] = ()
    overwritten: Collection[int] = ()


def global_use(
    mesh_info: MeshInfo,
    eqn: core.JaxprEqn,
    operands: Sequence[AbstractValue],
    results: Sequence[AbstractArray],
    trained: Sequence[int],
    is_gradient: bool,
) -> GlobalUse | None:
    """Traces its derivative by the operands at `trained`. Returns `None` if that cannot help.

    `is_gradient` says that the whole function is differentiated, and only in reverse mode.
    """
    has_rule = has_backward_rule(eqn)
    has_refs = not all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars)
    has_derivative = any(has_tangent(x.aval) for x in eqn.outvars)
    if has_refs or not has_derivative or not (has_rule or (trained and not eqn.effects)):
        return None
    sizes = frozenset(size_of(eqn.invars[i]) for i in weights_in(operands))
    batches = tuple(Origin.CONSTANT if isinstance(x, AbstractWeight) else x for x in operands)
    derived = [i for i, x in enumerate(eqn.outvars) if _is_weight(eqn, batches, x, sizes)]
    is_reverse_only = has_rule or is_gradient
    if not trained or (depends_on_data(operands) and not is_reverse_only):
        derived = []  # A derived weight has no forward derivative.
    # A scalar's cotangent is the same on every device.
    pairs = zip(results, eqn.outvars, strict=True)
    origins = [
        x if isinstance(x, int) else Origin.DATA if size_of(var) > 1 else Origin.CONSTANT
        for x, var in pairs
    ]
    action = Global(batches, origins, derived, sizes, is_reverse_only, is_linear_backward(eqn))
    if not trained:
        return GlobalUse(action)
    try:
        with eqn.ctx.manager:
            derivative = Derivative.of(
                lambda xs: bind(eqn, xs), [x.aval for x in eqn.invars], trained
            )
            backward, _ = derivative.backward(derivative.differentiable, is_linear=False)
    except Exception:  # JAX raises this again, if the function is ever differentiated.
        return None
    return _judge(mesh_info, eqn, action, derivative, backward)


def _judge(
    mesh_info: MeshInfo,
    eqn: core.JaxprEqn,
    action: Global,
    derivative: Derivative,
    backward: core.Jaxpr,
) -> GlobalUse:
    """Finds out how each of the derivative's gradients comes out."""

    def cotangent(i: int) -> Value:
        shape = shape_of(eqn.outvars[i])
        return Value.cotangent(shape, action.results[i], is_partial=i in action.derived)

    inputs = list(map(Value.unknown, map(shape_of, eqn.invars), action.operands))
    first = partial_sums.analyze(mesh_info, derivative.forward, inputs, action.sizes)
    inputs = [*first.outputs[derivative.count :], *map(cotangent, derivative.differentiable)]
    second = partial_sums.analyze(mesh_info, backward, inputs, action.sizes)
    gradients = dict(zip(derivative.wrt, second.outputs, strict=True))

    adding = _adds_up(derivative.forward, [x is not Origin.CONSTANT for x in action.operands])
    adding = _adds_up(
        backward, adding[derivative.count :] + [True] * len(derivative.differentiable)
    )
    zeros = zero_outputs(backward)
    overwritten = [i for k, i in enumerate(gradients) if not (adding[k] or k in zeros)]
    summed = [
        i for i, x in gradients.items() if not x.is_partial and x.batch is not Origin.CONSTANT
    ]
    if first.sums_early or second.sums_early:
        summed = list(gradients)
    scattered = [i for i, x in gradients.items() if x.is_partial and x.is_scattered]
    return GlobalUse(action, set(summed).difference(overwritten), scattered, overwritten)


def _adds_up(jaxpr: Any, inputs: list[bool]) -> list[bool]:
    """Says which outputs depend on the marked inputs in any other way than by a maximum."""

    def apply(eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if (nested := higher_order(eqn)) and nested.form is Form.CALL:
            return _adds_up(nested.bodies[0], operands)
        return [any(operands) and eqn.primitive.name != "reduce_max"] * len(eqn.outvars)

    consts = [True] * (len(open_jaxpr(jaxpr)[0].invars) - len(inputs))
    return interpret(jaxpr, consts + inputs, apply, lambda _: False)


def can_be_derived(var: Any) -> bool:
    """Says whether an array's gradient can be held as terms. In fp8, each would be rounded."""
    is_float = isinstance(var.aval, jax.core.ShapedArray) and has_dtype(var, jnp.floating)
    return is_float and size_of(var) > 1 and jax.dtypes.itemsize_bits(var.aval.dtype) >= 16


def _is_weight(
    eqn: core.JaxprEqn, operands: Sequence[AbstractArray], result: Any, sizes: Collection[int]
) -> bool:
    """Says whether a result is a weight again, such as a quantized one, and no activation."""
    pairs = zip(operands, eqn.invars, strict=True)
    has_data = any(x is Origin.DATA and len(shape_of(var)) > 1 for x, var in pairs)
    has_batch = any(isinstance(x, int) for x in operands)
    return can_be_derived(result) and not has_batch and (not has_data or size_of(result) in sizes)
