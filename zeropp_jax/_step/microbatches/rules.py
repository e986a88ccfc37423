"""Decides how a micro-batch evaluates an equation that has no jaxpr of its own.

What matters most is whether the operands and the results have a batch dimension. The table in
`_jaxpr/primitives.py` says what kind of primitive it is, and in which operands it is linear.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zeropp_jax._jaxpr.primitives import Tag, has_dtype, has_tag, rules_of, shape_of, size_of
from zeropp_jax._step.microbatches import abstract
from zeropp_jax._step.microbatches.abstract import AbstractValue, Action, Kind, Taint, Use
from zeropp_jax._step.microbatches.equation import MatchedEqn
from zeropp_jax._step.microbatches.row_order import order_taints, runs_along_rows

_SELECTS = Tag.SLICE | Tag.INDEX
_UNTIL_BATCHED = Taint.AVERAGE | Taint.SELECTED | Taint.POSITIONS


def decide(at: MatchedEqn) -> Action:
    """Describes the results of an equation, and chooses how their whole versions are made."""
    is_batched = any(x.is_batched for x in at.operands)
    if at.whole is None and not at.has_tag(Tag.ELIDED):
        return _batched(at) if is_batched else _local(at, Kind.UNKNOWN)
    if any(at.result_batch_dims()) or (at.whole is None and is_batched):
        return _batched(at)
    if any(at.operand_batch_dims()) and not (at.in_row_loop and at.has_tag(_SELECTS)):
        return _reduces_batch(at)
    if not is_batched:
        return _unbatched(at)
    if not at.in_row_loop:
        return _local(at, Kind.UNKNOWN)
    if at.has_tag(Tag.ADDITION) and any(x.kind is Kind.SUM for x in at.operands):
        return _rerun(at, Kind.SUM, [x.use_as(Kind.SUM) for x in at.operands])
    return _batched(at)


def _batched(at: MatchedEqn) -> Action:
    """Handles an equation whose results have a batch dimension."""
    if at.name == "iota":
        return _positions(at)
    operands, indices = at.operands, _row_indices(at)
    data = [(x, at.eqn.invars[i]) for i, x in enumerate(operands) if i not in indices]
    shared = [x.taints for x in operands if x.kind is Kind.SHARED]
    taints = order_taints(at, at.taints & ~_UNTIL_BATCHED)

    if max(map(len, at.result_batch_dims()), default=0) > 1 or runs_along_rows(at):
        return _local(at, Kind.MIXED_BATCHED, taints)
    if at.has_tag(Tag.PRODUCT) and any(x.kind is Kind.MIXED_BATCHED for x in operands):
        return _local(at, Kind.BATCHED, taints)  # As after a router, these are ordinary rows again.
    if at.has_tag(Tag.PRODUCT) and any(Taint.WEIGHTS in x for x in shared):
        return _layer(at, taints)
    if any(x.kind is Kind.MIXED_BATCHED or _is_divisor(x, var) for x, var in data):
        return _local(at, Kind.MIXED_BATCHED, taints)
    if at.name.startswith("random_"):
        return _local(at, Kind.BATCHED, taints | Taint.LOCAL_INDEX)
    positions = [Taint.POSITIONS in x.taints for x in operands if x.is_batched]
    if positions and all(positions):
        is_given = any(Taint.ARGUMENTS in x and Taint.COUNT not in x for x in shared)
        if is_given and at.has_tag(Tag.COMPARISON):  # The limit counts the whole batch's positions.
            taints |= Taint.UNSUPPORTED
        return _local(at, Kind.BATCHED, taints | Taint.POSITIONS)

    if any(x.kind is Kind.SHARED and Taint.COUNT in x.taints and size_of(v) > 1 for x, v in data):
        taints |= Taint.PER_CHANNEL
    uses = [Use.LOCAL if i in indices else x.use_as(Kind.BATCHED) for i, x in enumerate(operands)]
    return _rerun(at, Kind.BATCHED, uses, taints)


def _positions(at: MatchedEqn) -> Action:
    """Handles an `arange`. One over the rows gives each row its index in the whole batch."""
    (batch_dims,), dim = at.result_batch_dims(), at.eqn.params["dimension"]
    if len(batch_dims) > 1:
        return _local(at, Kind.MIXED_BATCHED, Taint.LOCAL_INDEX)
    if batch_dims != [dim]:
        return _local(at, Kind.BATCHED)
    if shape_of(at.eqn.outvars[0])[dim] != at.split.microbatch_size:
        return _local(at, Kind.BATCHED, Taint.LOCAL_INDEX | Taint.POSITIONS)
    return Action((), [AbstractValue(Kind.BATCHED, Taint.LOCAL_INDEX, ratio=None)])


def _layer(at: MatchedEqn, taints: Taint) -> Action:
    """Handles a product with a weight, which gets only one version so that the model runs once."""
    uses = [x.use_as(Kind.BATCHED) for x in at.operands]
    differs = any(x.used(use, 1).ratio != 1 for x, use in zip(at.operands, uses, strict=True))
    action = _local(at, Kind.BATCHED, taints)
    if differs and Taint.PER_CHANNEL not in taints:
        return action._replace(uses=uses, is_merged=True)
    return action


def _row_indices(at: MatchedEqn) -> range:
    """Finds the operands that index a micro-batch's own rows."""
    indices = range(len(at.operands))[rules_of(at.eqn).indices]
    return indices if indices and at.operands[0].kind is not Kind.SHARED else range(0)


def _is_divisor(value: AbstractValue, var: Any) -> bool:
    """Says whether it is one number that is summed over the rows, and so may normalize them."""
    is_extreme = value.cause is not None and has_tag(value.cause, Tag.EXTREME)
    summed = value.kind in (Kind.SUM, Kind.UNKNOWN) and Taint.WEIGHTS in value.taints
    return summed and size_of(var) == 1 and not is_extreme and Taint.SELECTED not in value.taints


def _reduces_batch(at: MatchedEqn) -> Action:
    """Handles an equation whose operands have a batch dimension, and whose results have none."""
    kinds, name, indices = {x.kind for x in at.operands}, at.name, at.operands[1:]
    taints = at.taints & ~Taint.POSITIONS
    if name == "top_k":
        taints |= Taint.LOCAL_INDEX | Taint.REARRANGED
    is_number = all(size_of(x) == 1 for x in at.eqn.outvars)
    mixes = max(map(len, at.operand_batch_dims())) > 1 or Kind.MIXED_BATCHED in kinds
    by_position = at.has_tag(_SELECTS) and Taint.LOCAL_INDEX not in abstract.taints_of(indices)
    to_fixed_size = name == "pad" or at.has_tag(Tag.ELEMENTWISE)
    if (by_position or to_fixed_size) and (is_number or not mixes):
        return _local(at, Kind.UNKNOWN, taints | Taint.SELECTED)
    if mixes:
        return _local(at, Kind.MIXED, taints)
    if kinds <= {Kind.SHARED, Kind.BATCHED}:
        uses = _whole(at)
        if name == "scatter-add":
            uses[0] = Use.TERM
        if Taint.WEIGHTS in taints and at.has_tag(Tag.SUM):
            return _rerun(at, Kind.SUM, uses, taints)
        if Taint.WEIGHTS not in taints and at.has_tag(Tag.SUM | Tag.EXTREME):
            total = AbstractValue(Kind.SHARED, taints | Taint.COUNT, ratio=None)
            reduction = name if at.has_tag(Tag.EXTREME) else "reduce_sum"
            return _rerun(at, Kind.SUM, uses, taints)._replace(
                results=[total], totals={0: reduction}
            )
    return _local(at, Kind.UNKNOWN if is_number else Kind.MIXED, taints)


def _unbatched(at: MatchedEqn) -> Action:
    """Handles an equation without any batch dimension, such as the division of a sum by a count."""
    operands, kinds = at.operands, {x.kind for x in at.operands}
    if kinds <= {Kind.SHARED}:
        is_draw = at.name.startswith("random_")
        return _local(at, Kind.SHARED) if is_draw else _rerun(at, Kind.SHARED, _whole(at))
    if kinds <= {Kind.SHARED, Kind.SUM} and _tests_finiteness(at.eqn):  # As in `nan_to_num`.
        return _rerun(at, Kind.SHARED, _whole(at))
    terms = _terms(at)
    if terms is None:
        sums = (v for x, v in zip(operands, at.eqn.invars, strict=True) if x.kind is Kind.SUM)
        mixes = Kind.MIXED in kinds or any(size_of(x) > 1 for x in sums)
        selects = Taint.SELECTED in at.taints
        return _local(at, Kind.MIXED if mixes and not selects else Kind.UNKNOWN)
    if max(kinds) is not Kind.SUM:
        return _local(at, max(kinds))
    if at.in_row_loop:  # Each iteration adds its own term. Nothing else keeps a sum's form.
        adds = at.has_tag(Tag.ADDITION | Tag.ELIDED)
        return _rerun(at, Kind.SUM, _whole(at)) if adds else _local(at, Kind.UNKNOWN)
    factors = {x.ratio for i, x in enumerate(operands) if i not in terms}
    scales = (at.has_tag(Tag.BILINEAR) or at.name == "div") and factors != {1}
    if scales and Taint.AVERAGE in at.taints:  # A MIXED term needs its own divisor.
        return _local(at, Kind.UNKNOWN if None in factors else Kind.MIXED)
    uses = [x.use_as(Kind.SUM) if i in terms else Use.WHOLE for i, x in enumerate(operands)]
    return _rerun(at, Kind.SUM, uses)


def _tests_finiteness(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in ("eq", "ne"):
        return eqn.primitive.name == "is_finite"
    x, y = eqn.invars
    return x is y or (isinstance(y, core.Literal) and bool(np.all(np.isinf(y.val))))


def _whole(at: MatchedEqn) -> list[Use]:
    return [Use.WHOLE] * len(at.operands)


def _terms(at: MatchedEqn) -> Sequence[int] | None:
    """Finds the operands in which it is linear. Returns `None` if another depends on the rows."""
    varying = [i for i, x in enumerate(at.operands) if x.kind is not Kind.SHARED]
    if at.has_tag(Tag.BILINEAR):
        return varying if len(varying) == 1 else None
    terms = range(len(at.operands))[rules_of(at.eqn).linear]
    return terms if set(varying) <= set(terms) else None


def _local(
    at: MatchedEqn, kind: Kind, taints: Taint | None = None, is_zero: bool = False
) -> Action:
    """Makes the action for results that have only a local version."""
    taints = at.taints if taints is None else taints
    if at.has_effects:  # This keeps it out of the counting passes.
        taints |= Taint.WEIGHTS | Taint.ARGUMENTS
    cause = _cause(at, kind, taints)
    result = AbstractValue(kind, taints & ~Taint.PER_CHANNEL, is_zero=is_zero, cause=cause)
    return Action(at.operands, [result] * len(at.eqn.outvars), guarded=_pole(at))


def _rerun(at: MatchedEqn, kind: Kind, uses: Sequence[Use], taints: Taint | None = None) -> Action:
    """Makes the action that runs the equation again, if needed, for the whole versions."""
    used = [x.used(use, at.split.count) for x, use in zip(at.operands, uses, strict=True)]
    taints = abstract.taints_of(used) if taints is None else taints
    if at.has_effects:
        return _local(at, kind if kind is Kind.BATCHED else Kind.UNKNOWN, taints)
    if all(x.ratio == 1 for x in used):
        is_zero = at.has_tag(Tag.ELIDED) and all(x.is_zero for x in used)
        return _local(at, kind, taints, is_zero)
    result = AbstractValue(kind, taints, _ratio(at, used), cause=_cause(at, kind, taints))
    return Action(at.operands, [result] * len(at.eqn.outvars), uses, guarded=_pole(at))


def _ratio(at: MatchedEqn, operands: Sequence[AbstractValue]) -> float | None:
    """Derives the results' ratio from those of the operands, if it follows from them."""
    is_inexact = all(has_dtype(x, jnp.inexact) for x in at.eqn.outvars)
    ratios = [x.ratio for x in operands if x.ratio is not None]
    if len(ratios) < len(operands) or not is_inexact:
        return None
    if at.has_tag(Tag.BILINEAR):
        return math.prod(ratios)
    if at.name == "div":
        return ratios[0] / ratios[1] if ratios[1] else None
    terms = range(len(operands))[rules_of(at.eqn).linear]
    others = (ratio for i, ratio in enumerate(ratios) if i not in terms)
    return (
        abstract.common_ratio(operands[i] for i in terms) if all(x == 1 for x in others) else None
    )


def _cause(at: MatchedEqn, kind: Kind, taints: Taint) -> core.JaxprEqn | None:
    """Finds the equation to blame, if the results cannot go into the loss."""
    refused = taints & abstract.REFUSED
    if refused & ~at.taints:
        return at.eqn
    return (abstract.cause_of(at.operands) or at.eqn) if refused or kind is Kind.UNKNOWN else None


def _pole(at: MatchedEqn) -> int | None:
    """Finds an operand that may be zero in an empty micro-batch, and must not be."""
    operand = rules_of(at.eqn).pole
    if operand is None or at.operands[operand].is_batched:
        return None
    value = at.operands[operand]
    source = Taint.COUNT if value.kind is Kind.SHARED else Taint.BATCH
    return operand if source in value.taints else None
