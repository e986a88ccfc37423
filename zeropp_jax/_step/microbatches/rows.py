"""Finds the arrays that have an entry for each row of the batch, by how the loss uses them.

Sizes cannot tell: 16 labels and the weights of 16 classes look the same beside 16 rows. So each
dimension gets a label, and an operation joins the labels of the dimensions that it lines up.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from zeropp_jax._compat import open_jaxpr, scan_arity
from zeropp_jax._jaxpr.parallel_dims import parallel_dims
from zeropp_jax._jaxpr.primitives import shape_of

_CALLS = "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "checkpoint", "shard_map"


@dataclasses.dataclass(frozen=True)
class _Labels:
    """Those of an array.

    Attributes:
      dims: One for each dimension.
      counts: If it holds positions, as `arange` does, the dimension that they count. Indices that
        were concatenated have an entry for each column.
      from_weights: Whether weights went into it.
    """

    dims: tuple[int, ...]
    counts: tuple[int | None, ...] = (None,)
    from_weights: bool = False


class RowFinder:
    """Knows which dimensions of a function's arguments and constants are the batch's rows.

    Args:
      jaxpr: The function, traced on the whole batch.
      consts: Its first operands.
      weights: How many of the next ones are weights.
      known: For some of the others, by position, the dimension with the rows.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, consts: Sequence[Any], weights: int, known: dict[int, int]
    ) -> None:
        self._parents: list[int] = []
        self._sizes: list[int] = []
        self._constants: list[tuple[Any, _Labels]] = []
        closure = list(map(self._constant, consts))
        self._arguments = [self._fresh(shape_of(x)) for x in jaxpr.invars[len(consts) :]]
        self._arguments[:weights] = [
            _Labels(x.dims, from_weights=True) for x in self._arguments[:weights]
        ]
        self._walk(jaxpr, [*closure, *self._arguments])
        self._rows, *others = (self._arguments[i].dims[dim] for i, dim in known.items())
        for other in others:
            self._join(self._rows, other)

    def batch_dim_of(self, argument: int) -> int | None:
        """Its rows may be flattened with what follows them."""
        root, rows = self._root(self._rows), self._sizes[self._rows]
        dims = enumerate(self._arguments[argument].dims)
        return next(
            (d for d, x in dims if self._root(x) == root and self._sizes[x] % rows == 0), None
        )

    def closed_over(self) -> list[Any]:
        """The constants that hold data for each row."""
        found = ((x, self._row_dims(labels)) for x, labels in self._constants)
        return [x for x, dims in found if dims and not _follows_from_size(x, dims)]

    def _row_dims(self, labels: _Labels) -> list[int]:
        rows = self._root(self._rows), self._sizes[self._rows]
        return [d for d, x in enumerate(labels.dims) if (self._root(x), self._sizes[x]) == rows]

    def _fresh(self, shape: Sequence[int]) -> _Labels:
        labels = range(len(self._parents), len(self._parents) + len(shape))
        self._parents += labels
        self._sizes += shape
        return _Labels(tuple(labels))

    def _constant(self, x: Any) -> _Labels:
        labels = self._fresh(np.shape(x))
        self._constants.append((x, labels))
        long = [label for label in labels.dims if self._sizes[label] > 1]
        is_host = len(long) == 1 and not isinstance(x, jax.Array)
        if is_host and np.array_equal(np.ravel(x), range(np.size(x))):
            return _Labels(labels.dims, tuple(long))
        return labels

    def _root(self, label: int) -> int:
        while self._parents[label] != label:
            self._parents[label] = label = self._parents[self._parents[label]]
        return label

    def _join(self, a: int, b: int) -> None:
        if min(self._sizes[a], self._sizes[b]) > 1:
            self._parents[self._root(a)] = self._root(b)

    def _join_all(self, a: Sequence[int], b: Sequence[int]) -> None:
        for x, y in zip(a, b, strict=False):
            if self._sizes[x] == self._sizes[y]:
                self._join(x, y)

    def _walk(self, closed: Any, inputs: Sequence[_Labels]) -> list[_Labels]:
        jaxpr, consts = open_jaxpr(closed)
        labels = [*map(self._constant, consts), *inputs]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], labels, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Labels]:
            return [
                self._constant(x.val) if isinstance(x, core.Literal) else known[x] for x in atoms
            ]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: core.JaxprEqn, operands: list[_Labels]) -> list[_Labels]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self._walk(params.get("call_jaxpr", params.get("jaxpr")), operands)
        results = [self._fresh(shape_of(x)) for x in eqn.outvars]
        if name in ("cond", "scan", "while"):
            for ours, theirs in self._enter(eqn, operands, results):
                self._join_all(ours, theirs)
        elif results:
            self._line_up(eqn, operands, results)
            results[0] = _Labels(results[0].dims, _counts(eqn, operands, results[0]))
        from_weights = any(x.from_weights for x in operands)
        return [dataclasses.replace(x, from_weights=from_weights) for x in results]

    def _enter(
        self, eqn: core.JaxprEqn, operands: list[_Labels], results: list[_Labels]
    ) -> list[tuple[Sequence[int], Sequence[int]]]:
        """The labels to join round a branch or a loop."""
        params, stacked = eqn.params, []
        if eqn.primitive.name == "cond":
            outputs = [self._walk(x, operands[1:]) for x in params["branches"]]
        elif eqn.primitive.name == "while":
            body = self._walk(params["body_jaxpr"], operands[params["cond_nconsts"] :])
            outputs = [body, operands[len(operands) - len(results) :]]
        else:
            consts, carried = scan_arity(eqn)
            start, stacks = operands[consts : consts + carried], operands[consts + carried :]
            layers = [_Labels(x.dims[1:], from_weights=x.from_weights) for x in stacks]
            body = self._walk(params["jaxpr"], [*operands[: consts + carried], *layers])
            stacked = [x.dims[:1] for x in (*stacks, *results[carried:])]
            results = [*results[:carried], *(_Labels(x.dims[1:]) for x in results[carried:])]
            outputs = [body, start]
        same = [(a.dims, b.dims) for xs in outputs for a, b in zip(results, xs, strict=False)]
        return [*same, *itertools.pairwise(stacked)]

    def _line_up(self, eqn: core.JaxprEqn, operands: list[_Labels], results: list[_Labels]) -> None:
        name, params, lanes = eqn.primitive.name, eqn.params, parallel_dims(eqn)
        for result, (out, dims) in itertools.product(results, lanes.items()):
            for operand, dim in zip(operands, dims, strict=True):
                if dim is not None:
                    self._join(result.dims[out], operand.dims[dim])
        if name == "dot_general":
            for left, right in zip(*params["dimension_numbers"][0], strict=True):
                self._join(operands[0].dims[left], operands[1].dims[right])
        elif name == "reshape":  # Rows that are flattened with what follows them stay outermost.
            before, after = (self._starts(x.dims) for x in (operands[0], results[0]))
            for start in before.keys() & after.keys():
                self._join(before[start], after[start])
        elif name == "concatenate":  # Two inputs are two batches. Features may meet a queue.
            along = [x.dims[params["dimension"]] for x in operands if not x.from_weights]
            for label in along:
                self._join_all(along[:1], [label])
        elif name in ("pad", "slice", "split", "dynamic_slice"):
            for a, b in zip(operands[0].dims, results[0].dims, strict=True):
                self._join_all([a], [b])
        elif name == "gather" or name.startswith("scatter"):
            self._index(eqn, operands, results[0])
        elif not lanes and not name.startswith(("reduce_", "arg")):  # Sorting, keys and kernels.
            for operand, result in itertools.product(operands, results):
                if len(operand.dims) == len(result.dims) or name.startswith("random_"):
                    self._join_all(operand.dims, result.dims)

    def _starts(self, dims: Sequence[int]) -> dict[int, int]:
        sizes = [self._sizes[x] for x in dims]
        return {math.prod(sizes[:d]): x for d, x in enumerate(dims) if sizes[d] > 1}

    def _index(self, eqn: core.JaxprEqn, operands: list[_Labels], result: _Labels) -> None:
        """`x[arange(n), y]` lines the rows of `x` up with those of `y`."""
        numbers, (x, indices, *updates) = eqn.params["dimension_numbers"], operands
        indexed = numbers.scatter_dims_to_operand_dims if updates else numbers.start_index_map
        for dim, counted in zip(indexed, indices.counts, strict=False):
            if counted is not None:
                self._join_all([x.dims[dim]], [counted])
        if updates:
            batch = [
                d for i, d in enumerate(updates[0].dims) if i not in numbers.update_window_dims
            ]
            self._join_all(x.dims, result.dims)
            self._join_all(batch, indices.dims[:-1])
            pairs = zip(
                numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
            )
            for a, b in pairs:
                self._join(x.dims[a], indices.dims[b])


def _counts(eqn: core.JaxprEqn, operands: list[_Labels], result: _Labels) -> tuple[int | None, ...]:
    if eqn.primitive.name == "iota":
        return (result.dims[eqn.params["dimension"]],)
    if eqn.primitive.name == "concatenate":
        return tuple(x.counts[0] for x in operands)
    found = {x.counts for x in operands if x.dims}
    return found.pop() if len(found) == 1 else (None,)


def _follows_from_size(x: Any, dims: list[int]) -> bool:
    """Whether NumPy may have made it from the number of rows alone, as `np.arange` does."""
    if isinstance(x, jax.Array):
        return False
    return len(dims) > 1 or np.allclose(
        np.diff(np.sort(np.float64(x), dims[0]), 2, dims[0]), 0, atol=1e-5
    )
