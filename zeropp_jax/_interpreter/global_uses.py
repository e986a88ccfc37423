"""Decides whether an equation can be a global operation, and what its weights' gradients cost."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._interpreter import partial_sums
from zeropp_jax._interpreter.abstract import AbstractValue, AbstractWeight, weights_in
from zeropp_jax._interpreter.actions import Global
from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin
from zeropp_jax._interpreter.partial_sums import Value
from zeropp_jax._jaxpr.derivative import Derivative, has_backward_rule
from zeropp_jax._jaxpr.interpret import bind
from zeropp_jax._jaxpr.primitives import has_dtype, shape_of, size_of
from zeropp_jax._sharding.mesh_info import MeshInfo


class GlobalUse(NamedTuple):
    """How an equation uses its weights as a global operation.

    Attributes:
      action: How to run it.
      summed: The operands whose gradient is summed over the devices before it can reach a sink.
      scattered: Those whose gradient may have zeros that fill no whole row or column.
    """

    action: Global
    summed: Collection[int] = ()
    scattered: Collection[int] = ()


def global_use(
    mesh_info: MeshInfo,
    eqn: core.JaxprEqn,
    operands: Sequence[AbstractValue],
    results: Sequence[AbstractArray],
    trained: Sequence[int],
) -> GlobalUse | None:
    """Traces its derivative by the operands at `trained`. Returns `None` if that cannot help."""
    has_rule = has_backward_rule(eqn)
    has_refs = not all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars)
    has_derivative = any(
        has_dtype(x, jnp.inexact) for x in eqn.outvars if isinstance(x.aval, jax.core.ShapedArray)
    )
    if has_refs or not has_derivative or not (has_rule or (trained and not eqn.effects)):
        return None
    sizes = frozenset(size_of(eqn.invars[i]) for i in weights_in(operands))
    batches = tuple(Origin.CONSTANT if isinstance(x, AbstractWeight) else x for x in operands)
    derived = [
        i for i, x in enumerate(eqn.outvars) if trained and _is_weight(eqn, batches, x, sizes)
    ]
    # A scalar's cotangent is the same on every device.
    pairs = zip(results, eqn.outvars, strict=True)
    origins = [
        x if isinstance(x, int) else Origin.DATA if size_of(var) > 1 else Origin.CONSTANT
        for x, var in pairs
    ]
    action = Global(batches, origins, derived, sizes, has_rule)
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

    inputs = list(map(Value.unknown, map(shape_of, eqn.invars), batches))
    first = partial_sums.analyze(mesh_info, derivative.forward, inputs, sizes)
    cotangents = [
        Value.cotangent(
            shape_of(eqn.outvars[i]), origins[i], is_partial=i in derived, is_linear=not has_rule
        )
        for i in derivative.differentiable
    ]
    inputs = [*first.outputs[derivative.count :], *cotangents]
    second = partial_sums.analyze(mesh_info, backward, inputs, sizes)
    gradients = dict(zip(derivative.wrt, second.outputs, strict=True))
    summed = [
        i for i, x in gradients.items() if not x.is_partial and x.batch is not Origin.CONSTANT
    ]
    scattered = [i for i, x in gradients.items() if x.is_partial and x.is_scattered]
    return GlobalUse(
        action, trained if first.sums_early or second.sums_early else summed, scattered
    )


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
