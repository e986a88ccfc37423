"""Pairs the equations of a micro-batch's trace with those of the whole batch's.

The two are nearly the same. JAX leaves out a reshape or a broadcast that would do nothing, however,
and Python may loop over the rows. So equations are matched backwards from the results, for as long
as they agree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from zeropp_jax._compat import open_jaxpr
from zeropp_jax._jaxpr.primitives import Tag, has_tag, shape_of


class BoundJaxpr(NamedTuple):
    """A jaxpr, the values of its constants, and the variables that are left as its inputs."""

    jaxpr: core.Jaxpr
    constants: dict[core.Var, Any]
    inputs: list[core.Var]

    @classmethod
    def of(cls, closed: Any, first: Sequence[Any] = ()) -> "BoundJaxpr":
        """Binds a jaxpr's constants, and also its first arguments to the values in `first`."""
        jaxpr, consts = open_jaxpr(closed)
        known = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *first], strict=False)
        return cls(jaxpr, dict(known), list(jaxpr.invars[len(first) :]))

    def constant(self, atom: Any) -> Any:
        """Returns the value of a literal or a bound variable, and `None` for any other."""
        return atom.val if isinstance(atom, core.Literal) else self.constants.get(atom)


class Matching:
    """Finds what the whole batch's jaxpr has in the place of each equation of a micro-batch's.

    With `last_only`, only what leads to the last result is matched.

    Attributes:
      eqns: For each equation, the matching one in the whole batch's jaxpr, or `None`.
      operands: For each equation, the variable or literal there for each operand, or `None`.
      outputs: The variable or literal there for each output, or `None`.
      sliced: The equations with an operand that is a slice in one trace alone, as `x[:n]` is if
        the other has no more than `n` rows.
    """

    def __init__(self, part: BoundJaxpr, whole: BoundJaxpr | None, last_only: bool) -> None:
        eqns, theirs = part.jaxpr.eqns, whole.jaxpr.outvars if whole else []
        self._whole, theirs = whole, theirs[-1:] if last_only else theirs
        both = [*(whole.jaxpr.eqns if whole else []), *eqns]
        self._producers = {id(x): eqn for eqn in both for x in eqn.outvars}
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
            options = (self._producers.get(id(x)) for x in (partner, origin))
            if same := next((x for x in options if x and _is_alike(eqn, x)), None):
                self.eqns[i], self.operands[i] = same, list(same.invars)
                if any(map(self._is_sliced, eqn.invars, same.invars)):
                    self.sliced.add(i)
            elif has_tag(eqn, Tag.ELIDED) and len(eqn.invars) == 1:
                self.operands[i] = [origin]
            self._pair(eqn.invars, self.operands[i])

    def constant(self, partner: Any) -> Any:
        """Returns the value of an entry of `operands` or `outputs`, or `None` if it is computed."""
        assert self._whole is not None
        return self._whole.constant(self._origin(partner))

    def _pair(self, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        for x, partner in zip(ours, theirs, strict=True):
            if partner is not None and not isinstance(x, core.Literal):
                self._partners.setdefault(x, partner)

    def _is_sliced(self, ours: Any, theirs: Any) -> bool:
        producers = (self._producers.get(id(self._origin(x))) for x in (ours, theirs))
        slices = {x is not None and x.primitive.name == "slice" for x in producers}
        return len(slices) == 2 and shape_of(ours) != shape_of(theirs)

    def _origin(self, atom: Any) -> Any:
        """Follows a value back through the equations that only one of the traces may have."""
        while (eqn := self._producers.get(id(atom))) and has_tag(eqn, Tag.ELIDED):
            atom = eqn.invars[eqn.outvars.index(atom)]
        return atom


def _is_alike(a: core.JaxprEqn, b: core.JaxprEqn) -> bool:
    ours, theirs = (
        (x.primitive, x.params.get("name"), len(x.invars), len(x.outvars)) for x in (a, b)
    )
    return ours == theirs
