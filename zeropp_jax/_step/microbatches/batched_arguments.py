"""Finds the arrays that have an entry for each row of the batch, by how the loss uses them.

Sizes cannot tell: 16 labels and the weights of 16 classes look the same beside 16 rows. So each
dimension gets a label, and an equation joins the labels of the dimensions that it lines up. The
labels form a union-find structure, in which one set is the batch dimension.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from zeropp_jax._jaxpr.higher_order import Form, HigherOrder, higher_order
from zeropp_jax._jaxpr.interpret import interpret
from zeropp_jax._jaxpr.primitives import Tag, has_tag, parallel_dims, shape_of


class _Labels(NamedTuple):
    """The labels of an array.

    Attributes:
      dims: One for each dimension.
      counts: If it holds positions, as `arange` does, the dimension that they count. Indices that
        were concatenated have an entry for each column.
      from_weights: Whether weights went into it.
    """

    dims: tuple[int, ...]
    counts: tuple[int | None, ...] = (None,)
    from_weights: bool = False


class BatchDimFinder:
    """Finds the batch dimension of each of a function's arguments and constants.

    Args:
      jaxpr: The function, traced on the whole batch.
      consts: The values of its first arguments.
      weights: How many of the next arguments are weights.
      known: For some of the others, by position, the batch dimension.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, consts: Sequence[Any], weights: int, known: dict[int, int]
    ) -> None:
        self._parents: list[int] = []
        self._sizes: list[int] = []
        self._constants: list[tuple[Any, _Labels]] = []
        closure = list(map(self._constant, consts))
        arguments = enumerate(self._fresh(shape_of(x)) for x in jaxpr.invars[len(consts) :])
        self._arguments = [x._replace(from_weights=i < weights) for i, x in arguments]
        self._walk(jaxpr, [*closure, *self._arguments])
        self._batch, *others = (self._arguments[i].dims[dim] for i, dim in known.items())
        for other in others:
            self._join(self._batch, other)

    def batch_dim(self, argument: int) -> int | None:
        """Returns an argument's batch dimension, which may be flattened with those after it."""
        dims = self._batch_dims(self._arguments[argument])
        return next((dim for dim, size in dims if size % self._sizes[self._batch] == 0), None)

    def closed_over(self) -> list[Any]:
        """Lists the constants that hold data for each row."""
        found = []
        for x, labels in self._constants:
            dims = [dim for dim, n in self._batch_dims(labels) if n == self._sizes[self._batch]]
            if dims and not _follows_from_size(x, dims):
                found.append(x)
        return found

    def _batch_dims(self, labels: _Labels) -> list[tuple[int, int]]:
        """Lists the dimensions that are lined up with the batch's, each with its size."""
        root = self._root(self._batch)
        return [(dim, self._sizes[x]) for dim, x in enumerate(labels.dims) if self._root(x) == root]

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
        """Joins labels pair by pair, where their sizes are equal."""
        for x, y in zip(a, b, strict=False):
            if self._sizes[x] == self._sizes[y]:
                self._join(x, y)

    def _walk(self, jaxpr: Any, inputs: Sequence[_Labels]) -> list[_Labels]:
        return interpret(jaxpr, inputs, self._apply, self._constant)

    def _apply(self, eqn: core.JaxprEqn, operands: list[_Labels]) -> list[_Labels]:
        nested = higher_order(eqn)
        if nested and not (nested.is_loop or nested.form is Form.COND):
            return self._walk(nested.bodies[0], operands)
        results = [self._fresh(shape_of(x)) for x in eqn.outvars]
        if nested:
            self._enter(nested, operands, results)
        elif results:
            self._line_up(eqn, operands, results)
            results[0] = _Labels(results[0].dims, _counts(eqn, operands, results[0]))
        from_weights = any(x.from_weights for x in operands)
        return [x._replace(from_weights=from_weights) for x in results]

    def _enter(self, nested: HigherOrder, operands: list[_Labels], results: list[_Labels]) -> None:
        """Joins the results of a `cond` or a loop with what its bodies return, and its carry."""
        _, consts, carry, stacks = nested.split(operands)
        layers = [_Labels(x.dims[1:], from_weights=x.from_weights) for x in stacks]
        outputs = [self._walk(body, [*consts, *carry, *layers]) for body in nested.bodies]
        stacked = results[len(carry) :] if nested.form is Form.SCAN else []
        unstacked = results[: len(results) - len(stacked)] + [_Labels(x.dims[1:]) for x in stacked]
        for values in [*outputs, carry]:
            for ours, theirs in zip(unstacked, values, strict=False):
                self._join_all(ours.dims, theirs.dims)
        for a, b in itertools.pairwise([*stacks, *stacked]):
            self._join_all(a.dims[:1], b.dims[:1])

    def _line_up(self, eqn: core.JaxprEqn, operands: list[_Labels], results: list[_Labels]) -> None:
        """Joins the parallel dimensions of an equation, and others that it lines up."""
        name, params, parallel = eqn.primitive.name, eqn.params, parallel_dims(eqn)
        for result, (out, dims) in itertools.product(results, parallel.items()):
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
        elif name == "pad" or has_tag(eqn, Tag.SLICE):
            self._join_all(operands[0].dims, results[0].dims)
        elif name == "gather" or has_tag(eqn, Tag.SCATTER):
            self._index(eqn, operands, results[0])
        elif not parallel and not name.startswith(("reduce_", "arg")):  # Sorting, keys and kernels.
            for operand, result in itertools.product(operands, results):
                if len(operand.dims) == len(result.dims) or name.startswith("random_"):
                    self._join_all(operand.dims, result.dims)

    def _starts(self, dims: Sequence[int]) -> dict[int, int]:
        """Keys each label by the number of elements before its dimension."""
        sizes = [self._sizes[x] for x in dims]
        return {math.prod(sizes[:d]): x for d, x in enumerate(dims) if sizes[d] > 1}

    def _index(self, eqn: core.JaxprEqn, operands: list[_Labels], result: _Labels) -> None:
        """Handles a gather or a scatter. `x[arange(n), y]` lines up the rows of `x` and `y`."""
        numbers, (x, indices, *updates) = eqn.params["dimension_numbers"], operands
        indexed = numbers.scatter_dims_to_operand_dims if updates else numbers.start_index_map
        for dim, counted in zip(indexed, indices.counts, strict=False):
            if counted is not None:
                self._join_all([x.dims[dim]], [counted])
        if updates:
            windows = numbers.update_window_dims
            scattered = [label for dim, label in enumerate(updates[0].dims) if dim not in windows]
            self._join_all(x.dims, result.dims)
            self._join_all(scattered, indices.dims[:-1])
            ours, theirs = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
            for a, b in zip(ours, theirs, strict=True):
                self._join(x.dims[a], indices.dims[b])


def _counts(eqn: core.JaxprEqn, operands: list[_Labels], result: _Labels) -> tuple[int | None, ...]:
    """Works out `_Labels.counts` for a result."""
    if eqn.primitive.name == "iota":
        return (result.dims[eqn.params["dimension"]],)
    if eqn.primitive.name == "concatenate":
        return tuple(x.counts[0] for x in operands)
    found = {x.counts for x in operands if x.dims}
    return found.pop() if len(found) == 1 else (None,)


def _follows_from_size(x: Any, dims: list[int]) -> bool:
    """Says whether NumPy may have made a constant from the batch's size alone, as `arange` does."""
    if isinstance(x, jax.Array):
        return False
    dim, *others = dims
    return bool(others) or np.allclose(np.diff(np.sort(np.float64(x), dim), 2, dim), 0, atol=1e-5)
