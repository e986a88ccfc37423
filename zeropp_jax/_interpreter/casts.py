"""Finds the weights that a function casts to float32 before it computes with them.

Such a weight can be given to the traced function in float32, since all that comes before the cast
only moves its elements. Tracing the function again would also change what follows `w.dtype`.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._interpreter.actions import Action, Bind, Enter
from zeropp_jax._interpreter.execution import Execution
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.primitives import ELEMENTWISE, IDENTITIES, size_of
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, typed_as
from zeropp_jax._sharding.mesh_info import MeshInfo

_MOVES = IDENTITIES | frozenset(
    """
    broadcast_in_dim dynamic_slice gather reshape rev slice split squeeze stop_gradient tile
    transpose unstack
    """.split()
)


@dataclasses.dataclass(frozen=True)
class _Held:
    """A value has this weight's elements, or, after the cast, is made of them one by one."""

    leaf: int
    is_cast: bool = False


Decision = tuple[Action, Sequence[_Held | None]]


class Casts:
    """How a function uses the weights at some positions.

    Attributes:
      widened: Those of which every use starts with a cast to float32.
      elementwise: Those of them that meet no look-up, and then only elementwise arithmetic.
    """

    def __init__(self, trace: Trace, weights: Collection[int]) -> None:
        self._trace = trace
        self._cast: set[int] = set()
        self._uncast: set[int] = set()
        self._not_elementwise: set[int] = set()
        positions = range(-len(trace.closure), len(trace.jaxpr.invars) - len(trace.closure))
        inputs = [_Held(i) if i in weights else None for i in positions]
        self._actions, outputs = self._walk(trace.jaxpr, inputs)
        self._use(x for x in outputs if x and not x.is_cast)
        self.widened = self._cast - self._uncast
        self.elementwise = self.widened - self._not_elementwise

    def retraced(self, mesh_info: MeshInfo, *arguments: Sequence[Any]) -> Trace:
        """The function, for arguments in which those weights are float32."""
        trace = self._trace

        def f(*arguments: Sequence[Any]) -> list[Any]:
            inputs = [*trace.closure, *(x for group in arguments for x in group)]
            with automatic(mesh_info):
                results = Execution(mesh_info).run(trace.jaxpr, self._actions, inputs)
                pairs = zip(results, trace.jaxpr.outvars, strict=True)
                return [
                    typed_as(mesh_info, x, v.aval) if is_explicit(mesh_info) else x
                    for x, v in pairs
                ]

        return trace.rewritten(mesh_info, f, *arguments)

    def _use(self, values: Iterable[_Held | None]) -> None:
        for x in filter(None, values):
            (self._not_elementwise if x.is_cast else self._uncast).add(x.leaf)

    def _walk(
        self, closed: Any, inputs: Sequence[_Held | None]
    ) -> tuple[tuple[Action, ...], list[_Held | None]]:
        jaxpr, actions = open_jaxpr(closed)[0], []
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for eqn in jaxpr.eqns:
            operands = [known.get(id(x)) for x in eqn.invars]
            action, results = self._decide(eqn, operands) if any(operands) else (Bind(), [])
            known.update(zip(map(id, eqn.outvars), results, strict=False))
            actions.append(action)
        return tuple(actions), [known.get(id(x)) for x in jaxpr.outvars]

    def _decide(self, eqn: core.JaxprEqn, operands: list[_Held | None]) -> Decision:
        name, params, first = eqn.primitive.name, eqn.params, operands[0]
        if eqn.primitive in (primitives.jit_p, primitives.remat_p):
            body, results = self._walk(params["jaxpr"], operands)
            return Enter((body,)), results
        if name == "scan" or (name == "cond" and "branches_platforms" not in params):
            return self._enter(eqn, operands)
        if first and name == "convert_element_type" and params["new_dtype"] == jnp.float32:
            self._cast.add(first.leaf)
            return Bind(), [_Held(first.leaf, is_cast=True)]
        if name == "dot_general" and any(x.aval.dtype == jnp.float32 for x in eqn.invars):  # type: ignore[attr-defined]
            leaves = [x.leaf for x in operands if x]  # It casts a narrower operand by itself.
            self._cast.update(leaves)
            self._not_elementwise.update(leaves)
            return Bind(), []
        if name in ("concatenate", "stack") and len(set(operands)) == 1:
            return Bind(), [first]
        if first and name in _MOVES and not any(operands[1:]):
            self._not_elementwise.update([first.leaf] if name == "gather" else [])
            return Bind(), [first] * len(eqn.outvars)
        self._use(x for x in operands if x and not (x.is_cast and name in ELEMENTWISE))
        if name not in ELEMENTWISE:
            return Bind(), []
        pairs, size = zip(operands, eqn.invars, strict=True), size_of(eqn.outvars[0])
        return Bind(), [next((x for x, v in pairs if x and x.is_cast and size_of(v) == size), None)]

    def _enter(self, eqn: core.JaxprEqn, operands: list[_Held | None]) -> Decision:
        """A weight may leave a branch or a loop only as it came."""
        passed, start = forwarded(eqn), []
        if eqn.primitive.name == "cond":
            walks = [self._walk(x, operands[1:]) for x in eqn.params["branches"]]
        else:
            consts, carried = scan_arity(eqn)
            walks, start = [self._walk(eqn.params["jaxpr"], operands)], operands[consts:][:carried]
        for values in [start, *(results for _, results in walks)]:
            self._use(x for i, x in enumerate(values) if x and not x.is_cast and i not in passed)
        results = [operands[passed[i]] if i in passed else None for i in range(len(eqn.outvars))]
        return Enter(tuple(body for body, _ in walks)), results
