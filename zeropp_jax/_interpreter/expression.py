"""Expressions of weights, such as a transpose or a mask, which run only after the all-gather.

Deferring them keeps the weight in its sharded, encoded form until the island that uses it.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._interpreter.operation import DeferredOp, DimMap, Operation, expand, squeeze
from zeropp_jax._weights.weight import Weight, ready_layer


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """An operation that has not run yet. Its operands are expressions and constants."""

    op: DeferredOp
    operands: tuple[Any, ...]


Expression = Weight | Deferred


@dataclasses.dataclass(frozen=True)
class ExpressionGraph:
    """Expressions as a function of their arrays. It is hashable, so equal islands trace once.

    Attributes:
      steps: Each operation, and where its operands are among the inputs and earlier results.
      outputs: The same for the results.
    """

    steps: tuple[tuple[Callable[..., Any], tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = self.values(inputs)
        return [values[i] for i in self.outputs]

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns the inputs, followed by each step's result."""
        values = list(inputs)
        for operation, operands in self.steps:
            values.append(operation(*(values[i] for i in operands)))
        return values

    def differentiable(self, count: int) -> set[int]:
        """Finds which of its `count` inputs reach a result without passing `stop_gradient`."""
        found = set(self.outputs)
        for i, (operation, operands) in reversed(list(enumerate(self.steps, count))):
            is_stop = (
                isinstance(operation, Operation) and operation.primitive.name == "stop_gradient"
            )
            found.update(operands if i in found and not is_stop else ())
        return {i for i in found if i < count}


def linearize(expressions: Sequence[Any]) -> tuple[ExpressionGraph, list[Any]]:
    """Splits expressions into a graph and its inputs: their weights and arrays, each once."""
    inputs, steps = _nodes(expressions)
    position = {id(node): i for i, node in enumerate([*inputs, *steps])}

    def positions(nodes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(position[id(node)] for node in nodes)

    operations = tuple((node.op.operation, positions(node.operands)) for node in steps)
    return ExpressionGraph(operations, positions(expressions)), inputs


def substitute(values: Sequence[Any], weights: Mapping[Weight, Weight]) -> list[Any]:
    """Returns `values`, with the weights in its expressions replaced as the mapping says."""
    inputs, steps = _nodes(values)
    new = {id(x): weights.get(x, x) if isinstance(x, Weight) else x for x in inputs}
    for node in steps:
        new[id(node)] = Deferred(node.op, tuple(new[id(x)] for x in node.operands))
    return [new[id(x)] for x in values]


def _nodes(expressions: Sequence[Any]) -> tuple[list[Any], list[Deferred]]:
    """Lists the inputs and the steps, each once, with each step after its operands."""
    inputs: dict[int, Any] = {}
    steps: dict[int, Deferred] = {}
    pending = list(reversed(expressions))
    while pending:
        node = pending.pop()
        if not isinstance(node, Deferred):
            inputs[id(node)] = node
        elif waiting := [x for x in node.operands if id(x) not in inputs and id(x) not in steps]:
            pending += [node, *reversed(waiting)]
        else:
            steps[id(node)] = node
    return list(inputs.values()), list(steps.values())


def unstack(stack: Expression, dim: int) -> tuple[list[Any], Callable[..., Expression]]:
    """Slices an expression along `dim` before its steps run, so that one layer is gathered.

    Returns:
      The weights and constants that vary along `dim`, each with its entries along a first axis,
      and a function from one entry of each, and `keepdims`, to that entry of `stack`.
    """
    stacks: dict[Hashable, Any] = {}

    def visit(node: Any, dim: int, windows: tuple[slice, ...], made: dict[Hashable, Any]) -> Any:
        key = id(node), dim, str(windows)
        if key in made:
            return made[key]
        if isinstance(node, Deferred):
            op, mapped = node.op, node.op.dim_maps[dim]
            windows = windows if mapped.window == slice(None) else (mapped.window, *windows)
            pairs = zip(node.operands, mapped.dims, strict=True)
            operands = tuple(x if d is None else visit(x, d, windows, made) for x, d in pairs)
            dim_maps = {**op.dim_maps, dim: DimMap(mapped.dims)}
            resized = op._replace(operation=op.operation.resized(dim, 1), dim_maps=dim_maps)
            made[key] = Deferred(resized, operands)
        else:
            layers = node.layers(dim) if isinstance(node, Weight) else jnp.moveaxis(node, dim, 0)
            for window in windows:
                layers = jax.tree.map(operator.itemgetter(window), layers)
            stacks[key], made[key] = (layers, dim), None
        return made[key]

    def finish(layers: list[Any], *, keepdims: bool) -> Expression:
        pairs = zip(stacks.items(), layers, strict=True)
        entry = visit(stack, dim, (), {key: _with_dim(x, d) for (key, (_, d)), x in pairs})
        return entry if keepdims else Deferred(squeeze(entry.op.ndim, dim), (entry,))

    visit(stack, dim, (), {})
    return [layers for layers, _ in stacks.values()], finish


def _with_dim(layer: Any, dim: int) -> Any:
    if isinstance(layer, Weight):
        return Deferred(expand(layer.master.shape, dim), (ready_layer(layer),))
    return jnp.expand_dims(layer, dim)
