"""Lays a micro-batch's trace beside the whole batch's.

The two are nearly the same. JAX leaves out a reshape or a broadcast that would do nothing, however,
and Python may loop over the rows. So equations are matched backwards from the results, for as long
as they agree.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._jaxpr.primitives import IDENTITIES, shape_of

RESHAPES = IDENTITIES | {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}


@dataclasses.dataclass(frozen=True)
class Scope:
    """A jaxpr, with the values of its constants and the variables that are left to pass."""

    jaxpr: core.Jaxpr
    constants: dict[core.Var, Any]
    inputs: list[core.Var]

    @classmethod
    def of(cls, closed: Any, first: Sequence[Any] = ()) -> Self:
        """`first` has the values of its first operands."""
        jaxpr, consts = open_jaxpr(closed)
        known = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *first], strict=False)
        return cls(jaxpr, dict(known), list(jaxpr.invars[len(first) :]))

    def constant(self, atom: Any) -> Any:
        """Its value, or `None` if it is computed."""
        return atom.val if isinstance(atom, core.Literal) else self.constants.get(atom)


class Matching:
    """What the whole batch's trace has in the place of each part of a micro-batch's.

    With `last_only`, only what leads to the last result is matched.

    Attributes:
      eqns: For each equation, the same one there, or `None`.
      operands: For each equation, what stands there for each operand, or `None`.
      outputs: The same for the results.
      sliced: The equations with an operand that is a slice in one trace alone, as `x[:n]` is if
        the other has no more than `n` rows.
    """

    def __init__(self, part: Scope, whole: Scope | None, last_only: bool) -> None:
        eqns, theirs = part.jaxpr.eqns, whole.jaxpr.outvars if whole else []
        self._whole, theirs = whole, theirs[-1:] if last_only else theirs
        self._makers = {x: e for e in (whole.jaxpr.eqns if whole else []) for x in e.outvars}
        self._makers |= {x: eqn for eqn in eqns for x in eqn.outvars}
        self.sliced: set[int] = set()
        self._partners: dict[core.Var, Any] = {}
        self.eqns: list[core.JaxprEqn | None] = [None] * len(eqns)
        self.operands: list[list[Any]] = [[None] * len(eqn.invars) for eqn in eqns]
        self.outputs = [*[None] * (len(part.jaxpr.outvars) - len(theirs)), *theirs]
        self._pair(part.jaxpr.outvars, self.outputs)
        for i, eqn in reversed(list(enumerate(eqns))):
            partner = next((self._partners[x] for x in eqn.outvars if x in self._partners), None)
            if partner is None:
                continue
            origin = self._origin(partner)
            options = (self._maker(x) for x in (partner, origin))
            if same := next((x for x in options if x and _is_alike(eqn, x)), None):
                self.eqns[i], self.operands[i] = same, list(same.invars)
                self.sliced.update(
                    [i] if any(map(self._is_sliced, eqn.invars, same.invars)) else []
                )
            elif eqn.primitive.name in RESHAPES and len(eqn.invars) == 1:
                self.operands[i] = [origin]
            self._pair(eqn.invars, self.operands[i])

    def constant(self, partner: Any) -> Any:
        """The value of an entry of `operands` or `outputs`, or `None` if it is computed."""
        assert self._whole is not None
        return self._whole.constant(self._origin(partner))

    def _pair(self, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        for x, partner in zip(ours, theirs, strict=True):
            if partner is not None and not isinstance(x, core.Literal):
                self._partners.setdefault(x, partner)

    def _is_sliced(self, ours: Any, theirs: Any) -> bool:
        makers = (self._maker(self._origin(x)) for x in (ours, theirs))
        slices = {x is not None and x.primitive.name == "slice" for x in makers}
        return len(slices) == 2 and shape_of(ours) != shape_of(theirs)

    def _maker(self, atom: Any) -> core.JaxprEqn | None:
        return None if isinstance(atom, core.Literal) else self._makers.get(atom)

    def _origin(self, atom: Any) -> Any:
        while (eqn := self._maker(atom)) and eqn.primitive.name in RESHAPES:
            atom = eqn.invars[eqn.outvars.index(atom)]
        return atom


def _is_alike(a: core.JaxprEqn, b: core.JaxprEqn) -> bool:
    ours, theirs = (
        (x.primitive, x.params.get("name"), len(x.invars), len(x.outvars)) for x in (a, b)
    )
    return ours == theirs
