"""Traces a function's reverse-mode derivative as two jaxprs: a forward and a backward pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._compat import prune, trace
from zeropp_jax._jaxpr.interpret import inner_eqns
from zeropp_jax._pytree.tree import trace_with_aux


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """What `jax.vjp` does for a function from a list of arrays to another, custom rules included.

    Attributes:
      forward: Takes `consts` and the inputs. Returns the results, and then the residuals.
      consts: The arrays that the forward pass closes over.
      wrt: The positions of the inputs that get a gradient.
      count: The number of results.
      pullback: The tree that `jax.vjp` returned, whose leaves are the residuals.
    """

    forward: core.Jaxpr
    consts: list[Any]
    wrt: Sequence[int]
    count: int
    pullback: Any

    @classmethod
    def of(cls, f: Callable[..., Sequence[Any]], inputs: Sequence[Any], wrt: Sequence[int]) -> Self:
        """Traces the forward pass on `inputs`, which may be abstract."""

        def forward(*inputs: Any) -> Any:
            def of_chosen(chosen: dict[int, Any]) -> Any:
                results = list(f([chosen.get(i, x) for i, x in enumerate(inputs)]))
                return {i: x for i, x in enumerate(results) if has_tangent(x)}, results

            _, pullback, results = jax.vjp(of_chosen, {i: inputs[i] for i in wrt}, has_aux=True)
            residuals, tree = jax.tree.flatten(pullback)
            return [*results, *residuals], (len(results), tree)

        (jaxpr, consts, _), (count, tree) = trace_with_aux(forward, lambda g: trace(g, *inputs))
        return cls(jaxpr, consts, sorted(wrt), count, tree)

    @property
    def differentiable(self) -> list[int]:
        """The positions of the results that can have a cotangent."""
        results = enumerate(self.forward.outvars[: self.count])
        return [i for i, x in results if has_tangent(x.aval)]

    def backward(self, given: Sequence[int], *, is_linear: bool) -> tuple[core.Jaxpr, list[Any]]:
        """Traces the backward pass, from the residuals and the cotangents of the results `given`.

        With `is_linear`, the other results' zeros stay symbolic, as they would in plain autodiff.
        Else an infinite derivative of an unused result would give NaN.

        Returns:
          A jaxpr with a gradient for each of `wrt`, and the constants that it takes first.
        """
        avals: list[Any] = [x.aval for x in self.forward.outvars]
        unused = [i for i in self.differentiable if i not in given]

        def backward(residuals: list[Any], cotangents: dict[int, Any]) -> Any:
            pullback = jax.tree.unflatten(self.pullback, residuals)
            zeros = {i: jnp.zeros(avals[i].shape, avals[i].dtype) for i in unused}
            if is_linear and unused:
                return jax.jvp(lambda x: pullback(x | zeros), (cotangents,), (cotangents,))[1]
            return pullback(cotangents | zeros)

        jaxpr, consts, _ = trace(backward, avals[self.count :], {i: avals[i] for i in given})
        return prune(jaxpr, [True] * len(jaxpr.outvars)), consts


def has_tangent(x: Any) -> bool:
    """Says whether an array or a type can have a derivative, as some extended dtypes do too."""
    aval = x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)
    return (
        isinstance(aval, jax.core.ShapedArray) and aval.to_tangent_aval().dtype != jax.dtypes.float0
    )


def is_linear_backward(eqn: core.JaxprEqn) -> bool:
    """Says whether its backward pass is JAX's own, and so is certain to be linear."""
    names = (x.primitive.name for x in (eqn, *inner_eqns(eqn)))
    return not any(x.startswith("custom_") or "call" in x.split("_") for x in names)


def has_backward_rule(eqn: core.JaxprEqn) -> bool:
    """Says whether a `custom_vjp` is in it, which leaves it no forward derivative."""
    return any(x.primitive.name == "custom_vjp_call" for x in (eqn, *inner_eqns(eqn)))


def zero_outputs(jaxpr: core.Jaxpr) -> set[int]:
    """Finds the outputs that are plain zeros, which is how a pullback says that it has none."""
    repeats = {
        x.outvars[0]: x.invars[0] for x in jaxpr.eqns if x.primitive.name == "broadcast_in_dim"
    }
    sources = (x if isinstance(x, core.Literal) else repeats.get(x) for x in jaxpr.outvars)
    return {i for i, x in enumerate(sources) if isinstance(x, core.Literal) and x.val == 0}
