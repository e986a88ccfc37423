"""Finds operations that depend on which rows are where, as `x[:n]` does.

A micro-batch has some rows of each device, so such an operation would meet other rows than it does
in the whole batch.
"""

import math
from typing import Any

from zeropp_jax._jaxpr.primitives import CUMULATIVE, shape_of
from zeropp_jax._step.microbatches.facts import Kind, Trait
from zeropp_jax._step.microbatches.site import Site

_SLICES = {"dynamic_slice", "slice", "split"}


def runs_along_rows(site: Site) -> bool:
    if site.name not in CUMULATIVE | {"sort"}:
        return False
    return site.eqn.params.get("axis", site.eqn.params.get("dimension")) in site.grown_results()[0]


def with_order(site: Site, traits: Trait) -> Trait:
    """The traits of a result with rows, with what the equation does to their order."""
    if site.whole is None or not site.facts:
        return traits | Trait.NUMBERED
    name, grown = site.name, site.grown_operands()[0]
    if runs_along_rows(site) or name in ("call_hi_primitive", "top_k"):  # As `nonzero` is.
        return traits | Trait.NUMBERED | Trait.REARRANGED
    if name == "concatenate" and site.eqn.params["dimension"] in site.grown_results()[0]:
        return traits & ~Trait.CUT | Trait.REARRANGED
    if name == "pad" and any(any(site.eqn.params["padding_config"][dim]) for dim in grown):
        return traits | Trait.REARRANGED
    if name in _SLICES and site.facts[0].kind is Kind.SHARED and not grown:
        return traits | Trait.UNREADABLE  # Each micro-batch would take the same entries.
    if name == "gather" or name.startswith("scatter"):
        return traits | (Trait.UNREADABLE if _takes_rows_by_data(site, grown) else Trait.NONE)
    if site.facts[0].kind is not Kind.ROWS or Trait.REARRANGED in traits or len(grown) != 1:
        return traits
    if name in _SLICES | {"dynamic_update_slice"} and not site.in_row_loop:
        return traits | (Trait.CUT if _cuts(site, *grown) else Trait.NONE)
    return traits | (Trait.UNREADABLE if name == "reshape" and _regroups(site) else Trait.NONE)


def _takes_rows_by_data(site: Site, grown: list[int]) -> bool:
    """Whether its indices number the whole batch's rows, since the loss has not made them."""
    numbers = site.eqn.params["dimension_numbers"]
    dims = (
        numbers.start_index_map if site.name == "gather" else numbers.scatter_dims_to_operand_dims
    )
    is_own = site.in_row_loop or Trait.NUMBERED in site.facts[1].traits
    return not (is_own or set(dims).isdisjoint(grown))


def _cuts(site: Site, dim: int) -> bool:
    """Equal chunks of flattened tokens, and one of each few rows, keep their meaning."""
    assert site.whole is not None
    windows = (
        x.invars[1] if site.name == "dynamic_update_slice" else x.outvars[0]
        for x in (site.eqn, site.whole)
    )
    length, (ours, theirs) = shape_of(site.eqn.invars[0])[dim], (shape_of(x)[dim] for x in windows)
    if (ours, theirs) == (length, shape_of(site.whole.invars[0])[dim]):
        return False
    if theirs != ours * site.split.count:
        return True
    stride = (site.eqn.params.get("strides") or {dim: 1})[dim]
    by_stride = stride * ours == length and site.split.device_rows % stride == 0
    return length == site.split.part_rows and not by_stride


def _regroups(site: Site) -> bool:
    """Whether it makes groups of rows that micro-batches would part, or rows from such groups."""
    assert site.whole is not None
    ours, theirs = ([shape_of(x.invars[0]), shape_of(x.outvars[0])] for x in (site.eqn, site.whole))
    grown = site.grown_operands()[0], site.grown_results()[0]
    if len(grown[1]) != 1 or list(map(len, ours)) != list(map(len, theirs)):
        return False
    sides = [(shape, dim) for shape, (dim,) in zip(theirs, grown, strict=True)]
    return _parts_groups(site, *sides[0], *sides[1]) or _parts_groups(site, *sides[1], *sides[0])


def _parts_groups(site: Site, flat: Any, rows: int, grouped: Any, grown: int) -> bool:
    """For the whole batch's shapes, of which `flat` may have just the rows along one dimension."""
    starts = [math.prod(grouped[:dim]) for dim in range(len(grouped) + 1)]
    first, last = math.prod(flat[:rows]), math.prod(flat[: rows + 1])
    if (
        flat[rows] != site.split.rows
        or not {first, last} <= set(starts)
        or last < starts[grown + 1]
    ):
        return False
    return starts[grown] != first or site.split.device_rows % (last // starts[grown + 1]) != 0
