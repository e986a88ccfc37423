"""Decides on an equation that has no program of its own."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from zeropp_jax._jaxpr.primitives import ELEMENTWISE, PRODUCTS, shape_of, size_of
from zeropp_jax._step.microbatches.facts import (
    REFUSED,
    Fact,
    Kind,
    Step,
    Trait,
    Use,
    cause_of,
    common_ratio,
    traits_of,
)
from zeropp_jax._step.microbatches.matching import RESHAPES
from zeropp_jax._step.microbatches.order import runs_along_rows, with_order
from zeropp_jax._step.microbatches.site import Site, has_effects, is_inexact

_ADDITIONS = {"add", "add_any", "sub"}
_COMPARISONS = {"ge", "gt", "le", "lt"}
_PICKS = {"dynamic_slice", "gather", "slice", "split", "squeeze", "unstack"}
_SUMS = {"dot_general", "reduce_sum", "scatter-add"}
_EXTREMES = {"reduce_and", "reduce_max", "reduce_min", "reduce_or"}
_MULTIPLICATIONS = {"dot_general", "mul"}
_SCATTERS = {"scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"}
# The operands in which an operation is linear, if it has others, and else `None`.
_LINEAR: dict[str, slice] = {
    **dict.fromkeys(RESHAPES | _ADDITIONS, slice(None)),
    **dict.fromkeys(
        """
        concatenate cumsum imag neg optimization_barrier pad psum psum_invariant pvary real
        reduce_sum rev slice split stack stop_gradient tile transpose unstack
        """.split(),
        slice(None),
    ),
    **dict.fromkeys(["div", "dynamic_slice", "gather"], slice(1)),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(0, None, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
# The operand at whose zero an operation, or its derivative, is not finite.
_POLES = {"div": 1, "log": 0, "pow": 0, "rsqrt": 0, "sqrt": 0}
_UNTIL_ROWS = Trait.AVERAGE | Trait.PICK | Trait.POSITIONS


def decide(site: Site) -> Step:
    has_rows = any(x.has_rows for x in site.facts)
    if site.whole is None and site.name not in RESHAPES:
        return _on_rows(site) if has_rows else _local(site, Kind.UNKNOWN)
    if any(site.grown_results()) or (site.whole is None and has_rows):
        return _on_rows(site)
    if any(site.grown_operands()) and not (site.in_row_loop and site.name in _PICKS):
        return _over_rows(site)
    if not has_rows:
        return _without_rows(site)
    if not site.in_row_loop:
        return _local(site, Kind.UNKNOWN)
    if site.name in _ADDITIONS and any(x.kind is Kind.SUM for x in site.facts):
        return _step(site, Kind.SUM, [x.use_as(Kind.SUM) for x in site.facts])
    return _on_rows(site)


def _on_rows(site: Site) -> Step:
    """The results have rows."""
    facts, name = site.facts, site.name
    if name == "iota":
        return _positions(site)
    indices = _row_indices(site)
    data = [(x, site.eqn.invars[i]) for i, x in enumerate(facts) if i not in indices]
    traits = with_order(site, traits_of(facts) & ~_UNTIL_ROWS)

    if max(map(len, site.grown_results()), default=0) > 1 or runs_along_rows(site):
        return _local(site, Kind.MIXED_ROWS, traits)
    if name in PRODUCTS and any(x.kind is Kind.MIXED_ROWS for x in facts):
        return _local(site, Kind.ROWS, traits)  # As after a router, these are rows like any others.
    if name in PRODUCTS and any(x.kind is Kind.SHARED and Trait.WEIGHTS in x.traits for x in facts):
        return _layer(site, traits)
    if any(x.kind is Kind.MIXED_ROWS or _is_divisor(x, var) for x, var in data):
        return _local(site, Kind.MIXED_ROWS, traits)
    if name.startswith("random_"):
        return _local(site, Kind.ROWS, traits | Trait.NUMBERED)
    positions = [Trait.POSITIONS in x.traits for x in facts if x.has_rows]
    if positions and all(positions):
        limits = (x.traits for x in facts if x.kind is Kind.SHARED and name in _COMPARISONS)
        if any(Trait.ARGUMENTS in x and Trait.COUNT not in x for x in limits):
            traits |= Trait.UNREADABLE
        return _local(site, Kind.ROWS, traits | Trait.POSITIONS)

    if any(x.kind is Kind.SHARED and Trait.COUNT in x.traits and size_of(v) > 1 for x, v in data):
        traits |= Trait.PER_CHANNEL
    uses = [Use.LOCAL if i in indices else x.use_as(Kind.ROWS) for i, x in enumerate(facts)]
    return _step(site, Kind.ROWS, uses, traits)


def _positions(site: Site) -> Step:
    """An `arange` over the rows numbers them as the whole batch does."""
    (grown,), dim = site.grown_results(), site.eqn.params["dimension"]
    if len(grown) > 1:
        return _local(site, Kind.MIXED_ROWS, Trait.NUMBERED)
    if grown != [dim]:
        return _local(site, Kind.ROWS)
    if shape_of(site.eqn.outvars[0])[dim] != site.split.part_rows:
        return _local(site, Kind.ROWS, Trait.NUMBERED | Trait.POSITIONS)
    return Step((), [Fact(Kind.ROWS, Trait.NUMBERED, ratio=None)])


def _layer(site: Site, traits: Trait) -> Step:
    """A product with a weight has one version, so that the model runs once."""
    uses = [x.use_as(Kind.ROWS) for x in site.facts]
    differs = any(x.used(use, 1).ratio != 1 for x, use in zip(site.facts, uses, strict=True))
    step = _local(site, Kind.ROWS, traits)
    if differs and Trait.PER_CHANNEL not in traits:
        return dataclasses.replace(step, uses=uses, is_merged=True)
    return step


def _row_indices(site: Site) -> range:
    """The operands that index a micro-batch's own rows."""
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}.get(site.name)
    indices = range(1, 2) if site.name in _SCATTERS else range(first or 0, len(site.facts))
    indexes = first is not None or site.name in _SCATTERS
    return indices if indexes and site.facts[0].kind is not Kind.SHARED else range(0)


def _is_divisor(fact: Fact, var: Any) -> bool:
    """Whether it is one number that is summed over these rows, which it may thus normalize."""
    is_extreme = fact.cause is not None and fact.cause.primitive.name in _EXTREMES
    summed = fact.kind in (Kind.SUM, Kind.UNKNOWN) and Trait.WEIGHTS in fact.traits
    return summed and size_of(var) == 1 and not is_extreme and Trait.PICK not in fact.traits


def _over_rows(site: Site) -> Step:
    """The operands have rows, and the results have none."""
    facts, name, traits = site.facts, site.name, traits_of(site.facts) & ~Trait.POSITIONS
    is_number = all(size_of(x) == 1 for x in site.eqn.outvars)
    mixes = max(map(len, site.grown_operands())) > 1 or Kind.MIXED_ROWS in (x.kind for x in facts)
    by_position = name in _PICKS and Trait.NUMBERED not in traits_of(facts[1:])
    picks = (
        by_position or name == "pad" or name in ELEMENTWISE
    )  # That meets a fixed number of rows.
    traits |= Trait.NUMBERED | Trait.REARRANGED if name == "top_k" else Trait.NONE
    if picks and (is_number or not mixes):
        return _local(site, Kind.UNKNOWN, traits | Trait.PICK)
    if mixes:
        return _local(site, Kind.MIXED, traits)
    if all(x.kind in (Kind.SHARED, Kind.ROWS) for x in facts):
        uses = [Use.WHOLE] * len(facts)
        if name == "scatter-add":
            uses[0] = Use.TERM
        if Trait.WEIGHTS in traits and name in _SUMS:
            return _step(site, Kind.SUM, uses, traits)
        if Trait.WEIGHTS not in traits and name in _SUMS | _EXTREMES:
            total = Fact(Kind.SHARED, traits | Trait.COUNT, ratio=None)
            reduction = name if name in _EXTREMES else "reduce_sum"
            step = _step(site, Kind.SUM, uses, traits)
            return dataclasses.replace(step, results=[total], totals={0: reduction})
    return _local(site, Kind.UNKNOWN if is_number else Kind.MIXED, traits)


def _without_rows(site: Site) -> Step:
    facts, kinds = site.facts, {x.kind for x in site.facts}
    if kinds <= {Kind.SHARED}:
        is_draw = site.name.startswith("random_")
        return _local(site, Kind.SHARED) if is_draw else _step(site, Kind.SHARED, _whole(site))
    if kinds <= {Kind.SHARED, Kind.SUM} and _tests_finiteness(site.eqn):  # As in `nan_to_num`.
        return _step(site, Kind.SHARED, _whole(site))
    terms = _terms(site)
    if terms is None:
        sums = (v for x, v in zip(facts, site.eqn.invars, strict=True) if x.kind is Kind.SUM)
        mixes = Kind.MIXED in kinds or any(size_of(x) > 1 for x in sums)
        picks = Trait.PICK in traits_of(facts)
        return _local(site, Kind.MIXED if mixes and not picks else Kind.UNKNOWN)
    if max(kinds) is not Kind.SUM:
        return _local(site, max(kinds))
    if site.in_row_loop:  # Each turn adds a term of its own, and nothing else keeps the sum's form.
        adds = site.name in _ADDITIONS | RESHAPES
        return _step(site, Kind.SUM, _whole(site)) if adds else _local(site, Kind.UNKNOWN)
    factors = {x.ratio for i, x in enumerate(facts) if i not in terms}
    scales = site.name in _MULTIPLICATIONS | {"div"} and factors != {1}
    if scales and Trait.AVERAGE in traits_of(facts):  # A MIXED term needs its own divisor.
        return _local(site, Kind.UNKNOWN if None in factors else Kind.MIXED)
    uses = [x.use_as(Kind.SUM) if i in terms else Use.WHOLE for i, x in enumerate(facts)]
    return _step(site, Kind.SUM, uses)


def _tests_finiteness(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in ("eq", "ne"):
        return eqn.primitive.name == "is_finite"
    x, y = eqn.invars
    return x is y or (isinstance(y, core.Literal) and bool(np.all(np.isinf(y.val))))


def _whole(site: Site) -> list[Use]:
    return [Use.WHOLE] * len(site.facts)


def _terms(site: Site) -> Sequence[int] | None:
    """The operands in which it is linear, unless another one depends on the rows too."""
    varying = [i for i, x in enumerate(site.facts) if x.kind is not Kind.SHARED]
    if site.name in _MULTIPLICATIONS:
        return varying if len(varying) == 1 else None
    terms = range(len(site.facts))[_LINEAR.get(site.name, slice(0))]
    return terms if set(varying) <= set(terms) else None


def _local(site: Site, kind: Kind, traits: Trait | None = None) -> Step:
    """The results have no version but the local one."""
    traits = traits_of(site.facts) if traits is None else traits
    if has_effects(site.eqn):  # It cannot run ahead, as counts do.
        traits |= Trait.WEIGHTS | Trait.ARGUMENTS
    result = Fact(kind, traits & ~Trait.PER_CHANNEL, cause=_cause(site, kind, traits))
    return Step(site.facts, [result] * len(site.eqn.outvars), guarded=_pole(site))


def _step(site: Site, kind: Kind, uses: Sequence[Use], traits: Trait | None = None) -> Step:
    """The results' whole versions come from the same equation."""
    used = [x.used(use, site.split.count) for x, use in zip(site.facts, uses, strict=True)]
    is_zero = site.name in RESHAPES and all(x.is_zero for x in used)
    traits = traits_of(used) if traits is None else traits
    if has_effects(site.eqn):
        return _local(site, kind if kind is Kind.ROWS else Kind.UNKNOWN, traits)
    if all(x.ratio == 1 for x in used):
        step = _local(site, kind, traits)
        results = [dataclasses.replace(x, is_zero=is_zero) for x in step.results]
        return dataclasses.replace(step, results=results)
    result = Fact(kind, traits, _ratio(site, used), cause=_cause(site, kind, traits))
    results = [result] * len(site.eqn.outvars)
    return Step(site.facts, results, uses, guarded=_pole(site))


def _ratio(site: Site, operands: Sequence[Fact]) -> float | None:
    ratios = [x.ratio for x in operands if x.ratio is not None]
    if len(ratios) < len(operands) or not all(map(is_inexact, site.eqn.outvars)):
        return None
    if site.name in _MULTIPLICATIONS:
        return math.prod(ratios)
    if site.name == "div":
        return ratios[0] / ratios[1] if ratios[1] else None
    terms = range(len(operands))[_LINEAR.get(site.name, slice(0))]
    others = (ratio for i, ratio in enumerate(ratios) if i not in terms)
    return common_ratio(operands[i] for i in terms) if all(x == 1 for x in others) else None


def _cause(site: Site, kind: Kind, traits: Trait) -> core.JaxprEqn | None:
    if traits & REFUSED & ~traits_of(site.facts):
        return site.eqn
    return (cause_of(site.facts) or site.eqn) if kind is Kind.UNKNOWN or traits & REFUSED else None


def _pole(site: Site) -> int | None:
    """The operand that may be zero in an empty micro-batch, and must not be."""
    operand = _POLES.get(site.name)
    if operand is None or site.facts[operand].has_rows:
        return None
    fact = site.facts[operand]
    source = Trait.COUNT if fact.kind is Kind.SHARED else Trait.BATCH
    return operand if source in fact.traits else None
