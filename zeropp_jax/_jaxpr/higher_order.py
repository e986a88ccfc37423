"""The table of primitives that have jaxprs of their own: calls, branches and loops.

All of them fit one pattern. The operands are `control, consts, carry, stacks`, in that order. A
body takes the consts, the carry and one layer of each stack. It returns the next carry and then
the other results, which a scan stacks. A call has only consts, and a `cond` has a control operand
too. Analyses are written against this pattern, and read no primitive's parameters for it.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jax.extend import core

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._jaxpr.primitives import shape_of

T = TypeVar("T")


class Form(enum.Enum):
    """How an equation runs its bodies."""

    CALL = enum.auto()
    REMAT = enum.auto()
    COND = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    CUSTOM_DERIVATIVE = enum.auto()
    SHARD_MAP = enum.auto()


class HigherOrder(NamedTuple):
    """How an equation's operands map to its jaxprs.

    Attributes:
      form: How it runs them.
      bodies: The jaxpr, or for a `cond` one for each branch.
      control: The number of operands that no body takes: a `cond`'s index, or `test`'s consts.
      consts: The number of a loop's consts. `None` if it is no loop, and all operands are consts.
      carried: The number of a loop's carries.
      test: The jaxpr that says whether a `while` goes on. It takes `control` and the carry.
      is_opaque: Whether the equation must be bound as it is. If not, it can be built again from
        its form, with rewritten bodies.
    """

    form: Form
    bodies: Sequence[Any]
    control: int = 0
    consts: int | None = None
    carried: int = 0
    test: Any = None
    is_opaque: bool = False

    @property
    def is_loop(self) -> bool:
        return self.consts is not None

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """Divides a list with an entry for each operand into control, consts, carry and stacks."""
        xs = list(operands)
        start = len(xs) if self.consts is None else self.control + self.consts
        end = start + self.carried
        return xs[: self.control], xs[self.control : start], xs[start:end], xs[end:]


def higher_order(eqn: core.JaxprEqn) -> HigherOrder | None:
    """Describes an equation's jaxprs. Returns `None` if its primitive is not in the table."""
    rule = HIGHER_ORDER.get(eqn.primitive.name)
    return rule(eqn) if rule else None


def solve_of(eqn: core.JaxprEqn) -> tuple[HigherOrder, list[int]] | None:
    """Describes a `custom_linear_solve` as a call of its solver, and lists that call's operands."""
    if eqn.primitive.name != "custom_linear_solve":
        return None
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    operands = [*range(start, start + counts.solve), *range(sum(counts), len(eqn.invars))]
    return HigherOrder(Form.CALL, [eqn.params["jaxprs"].solve]), operands


def _call(form: Form, param: str, is_opaque: bool = False) -> Callable[[Any], HigherOrder]:
    return lambda eqn: HigherOrder(form, [eqn.params[param]], is_opaque=is_opaque)


def _cond(eqn: core.JaxprEqn) -> HigherOrder:
    # In `platform_dependent`, the other platforms' branches must never be lowered.
    by_platform = "branches_platforms" in eqn.params
    return HigherOrder(Form.COND, eqn.params["branches"], control=1, is_opaque=by_platform)


def _while(eqn: core.JaxprEqn) -> HigherOrder:
    params, test = eqn.params, eqn.params["cond_jaxpr"]
    counts = params["cond_nconsts"], params["body_nconsts"], len(eqn.outvars)
    # Under `vmap` each example leaves the loop at its own iteration, which `while_loop` cannot say.
    is_mapped = bool(shape_of(open_jaxpr(test)[0].outvars[0]))
    return HigherOrder(Form.WHILE, [params["body_jaxpr"]], *counts, test, is_mapped)


HIGHER_ORDER: dict[str, Callable[[core.JaxprEqn], HigherOrder]] = {
    "cond": _cond,
    "custom_jvp_call": _call(Form.CUSTOM_DERIVATIVE, "call_jaxpr", is_opaque=True),
    "custom_vjp_call": _call(Form.CUSTOM_DERIVATIVE, "call_jaxpr", is_opaque=True),
    "jit": _call(Form.CALL, "jaxpr"),
    "remat2": _call(Form.REMAT, "jaxpr"),
    "scan": lambda eqn: HigherOrder(Form.SCAN, [eqn.params["jaxpr"]], 0, *scan_arity(eqn)),
    "shard_map": _call(Form.SHARD_MAP, "jaxpr", is_opaque=True),
    "while": _while,
}
