"""Traces the user's function to a jaxpr, on a mesh with either kind of axes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.extend import core

from zeropp_jax._compat import prune, trace
from zeropp_jax._jaxpr import clamping
from zeropp_jax._jaxpr.editing import edited
from zeropp_jax._jaxpr.forwarding import identities
from zeropp_jax._jaxpr.interpret import used_inputs
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, trace_auto_then_explicit
from zeropp_jax._sharding.mesh_info import MeshInfo


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced `f(weights, batch, rest)`, without the results that equal what they replace.

    Attributes:
      jaxpr: Takes the closure, and then the three lists.
      closure: The arrays that `f` closes over.
      is_auto: Whether it was traced with Auto axes only.
      is_new: For each result of `f`, whether the jaxpr computes it.
    """

    jaxpr: core.Jaxpr
    closure: list[Any]
    is_auto: bool
    is_new: list[bool]

    @classmethod
    def of(cls, mesh_info: MeshInfo, f: Callable[..., Any], *arguments: Sequence[Any]) -> Self:
        """Traces `f` on lists of the weights, the batch's arrays and the others, or of their types.

        `f` returns a list of results, and a list with the argument that each result replaces, as
        new state does, or `None`.
        """
        auto, (jaxpr, closure, (_, replaced)) = trace_auto_then_explicit(
            mesh_info, lambda auto: _trace(mesh_info, f, arguments, auto)
        )
        _, found = identities(jaxpr, by_value=True)
        olds = iter(found[len(replaced) :])
        is_new = [x is None or next(olds) != found[i] for i, x in enumerate(replaced)]
        jaxpr = prune(jaxpr, is_new + [False] * (len(found) - len(replaced)))
        jaxpr = edited(jaxpr, clamping.clamped) if clamping.IS_NEEDED else jaxpr
        return cls(jaxpr, closure, auto, is_new)

    def rewritten(
        self, mesh_info: MeshInfo, f: Callable[..., list[Any]], *arguments: Sequence[Any]
    ) -> Self:
        """Traces, on the same axes, a function that returns what this jaxpr does, or more."""
        jaxpr, closure, _ = _trace(mesh_info, f, arguments, self.is_auto)
        more = [True] * (len(jaxpr.outvars) - len(self.jaxpr.outvars))
        return type(self)(jaxpr, closure, self.is_auto, self.is_new + more)

    def only(self, results: Sequence[int]) -> Self:
        """Prunes the trace to the results at these positions."""
        wanted = [i in results for i, is_new in enumerate(self.is_new) if is_new]
        is_new = [is_new and i in results for i, is_new in enumerate(self.is_new)]
        return dataclasses.replace(self, jaxpr=prune(self.jaxpr, wanted), is_new=is_new)

    def used_arguments(self) -> set[int]:
        """Returns the positions of the arguments that it reads, counted through the three lists."""
        return {i - len(self.closure) for i in used_inputs(self.jaxpr) if i >= len(self.closure)}


def _trace(mesh_info: MeshInfo, f: Callable[..., Any], arguments: Any, auto: bool) -> Any:
    def bare(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    if auto and is_explicit(mesh_info):
        arguments = jax.tree.map(bare, arguments)
    with automatic(mesh_info, auto):
        return trace(f, *arguments)
