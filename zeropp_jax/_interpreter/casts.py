"""Finds the weights that a function casts to float32 before it computes with them.

Such a weight can be passed to the traced function in float32, since everything before the cast only
moves its elements. Tracing the function again would not do: code that reads `w.dtype` would change.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from zeropp_jax._interpreter.actions import Action, Bind, Enter
from zeropp_jax._interpreter.execution import Execution
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._jaxpr.forwarding import forwarded
from zeropp_jax._jaxpr.higher_order import Form, HigherOrder, higher_order
from zeropp_jax._jaxpr.interpret import annotate
from zeropp_jax._jaxpr.primitives import Tag, has_tag, rules_of, size_of
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, typed_as
from zeropp_jax._sharding.mesh_info import MeshInfo


class _FromLeaf(NamedTuple):
    """A value that holds a leaf's elements or, after the cast, an elementwise function of them."""

    leaf: int
    is_cast: bool = False


Values = Sequence[_FromLeaf | None]
Decision = tuple[Action, Values]


class Casts:
    """Analyses how a traced function uses the weights at some positions.

    Attributes:
      widened: The weights whose every use starts with a cast to float32.
      elementwise: Those of them that meet no look-up, and then only elementwise arithmetic.
    """

    def __init__(self, trace: Trace, weights: Collection[int]) -> None:
        self._trace = trace
        self._cast: set[int] = set()
        self._uncast: set[int] = set()
        self._not_elementwise: set[int] = set()
        positions = range(-len(trace.closure), len(trace.jaxpr.invars) - len(trace.closure))
        inputs = [_FromLeaf(i) if i in weights else None for i in positions]
        self._actions, outputs = annotate(trace.jaxpr, inputs, self._decide, None)
        self._note_use(x for x in outputs if x and not x.is_cast)
        self.widened = self._cast - self._uncast
        self.elementwise = self.widened - self._not_elementwise

    def retraced(self, mesh_info: MeshInfo, *arguments: Sequence[Any]) -> Trace:
        """Traces the same equations on `arguments`, in which those weights are float32."""
        trace = self._trace

        def f(*arguments: Sequence[Any]) -> list[Any]:
            inputs = [*trace.closure, *(x for group in arguments for x in group)]
            with automatic(mesh_info):
                results = Execution(mesh_info).run(trace.jaxpr, self._actions, inputs)
                if not is_explicit(mesh_info):
                    return results
                pairs = zip(results, trace.jaxpr.outvars, strict=True)
                return [typed_as(mesh_info, x, var.aval) for x, var in pairs]

        return trace.rewritten(mesh_info, f, *arguments)

    def _note_use(self, values: Iterable[_FromLeaf | None]) -> None:
        """Notes that these values meet something other than a move or elementwise arithmetic."""
        for x in filter(None, values):
            (self._not_elementwise if x.is_cast else self._uncast).add(x.leaf)

    def _decide(self, eqn: core.JaxprEqn, operands: Values) -> Decision:
        nested = higher_order(eqn)
        if any(operands) and nested and not nested.is_opaque and nested.form is not Form.WHILE:
            return self._enter(eqn, nested, operands)
        return Bind(), [self._result(eqn, operands) if any(operands) else None] * len(eqn.outvars)

    def _result(self, eqn: Any, operands: Values) -> _FromLeaf | None:
        """Notes how an equation uses the weights, and says what its results hold of them."""
        name, first, linear = eqn.primitive.name, operands[0], rules_of(eqn).linear
        if first and name == "convert_element_type" and eqn.params["new_dtype"] == jnp.float32:
            self._cast.add(first.leaf)
            return _FromLeaf(first.leaf, is_cast=True)
        if name == "dot_general" and any(x.aval.dtype == jnp.float32 for x in eqn.invars):
            leaves = [x.leaf for x in operands if x]  # It casts a narrower operand by itself.
            self._cast.update(leaves)
            self._not_elementwise.update(leaves)
            return None
        only_first = set(operands[linear]) == {first} and not any(operands[rules_of(eqn).indices])
        if first and only_first and has_tag(eqn, Tag.MOVE | Tag.IDENTITY):
            if name == "gather":
                self._not_elementwise.add(first.leaf)
            return first
        if not has_tag(eqn, Tag.ELEMENTWISE):
            self._note_use(operands)
            return None
        self._note_use(x for x in operands if x and not x.is_cast)
        pairs, size = zip(operands, eqn.invars, strict=True), size_of(eqn.outvars[0])
        return next((x for x, var in pairs if x and x.is_cast and size_of(var) == size), None)

    def _enter(self, eqn: core.JaxprEqn, nested: HigherOrder, operands: Values) -> Decision:
        walks = (annotate(x, operands[nested.control :], self._decide, None) for x in nested.bodies)
        bodies, outputs = zip(*walks, strict=True)
        if nested.form in (Form.CALL, Form.REMAT):
            return Enter(nested, bodies), outputs[0]
        # Before its cast, a weight may leave a branch or a loop only as it came.
        passed, (_, _, carry, _) = forwarded(eqn), nested.split(operands)
        for xs in [carry, *outputs]:
            self._note_use(x for i, x in enumerate(xs) if x and not x.is_cast and i not in passed)
        results = [operands[passed[i]] if i in passed else None for i in range(len(eqn.outvars))]
        return Enter(nested, bodies), results
