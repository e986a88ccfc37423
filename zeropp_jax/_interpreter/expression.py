"""Operations on weights that wait until the weights have been fetched."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._interpreter.operation import Lane, Step, expand
from zeropp_jax._weights.weight import Weight


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """A step whose operands are weights, other deferred steps and constants."""

    step: Step
    operands: tuple[Any, ...]


Expression = Weight | Deferred


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Expressions without their arrays: hashable, so that equal islands are traced once.

    Attributes:
      steps: Each operation, and where its operands are among the inputs and earlier results.
      outputs: Where the expressions are.
    """

    steps: tuple[tuple[Callable[..., Any], tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = self.values(inputs)
        return [values[i] for i in self.outputs]

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, and each step's result."""
        values = list(inputs)
        for operation, operands in self.steps:
            values.append(operation(*(values[i] for i in operands)))
        return values


def linearize(expressions: Sequence[Any]) -> tuple[Recipe, list[Any]]:
    """A recipe, and its inputs: the weights and arrays in `expressions`, each once."""
    inputs, steps = _nodes(expressions)
    position = {id(node): i for i, node in enumerate([*inputs, *steps])}

    def positions(nodes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(position[id(node)] for node in nodes)

    recipe = Recipe(
        tuple((node.step.operation, positions(node.operands)) for node in steps),
        positions(expressions),
    )
    return recipe, inputs


def substitute(values: Sequence[Any], weights: Mapping[Weight, Weight]) -> list[Any]:
    """`values`, with some of the weights in its expressions replaced."""
    inputs, steps = _nodes(values)
    new = {id(x): weights.get(x, x) if isinstance(x, Weight) else x for x in inputs}
    for node in steps:
        new[id(node)] = Deferred(node.step, tuple(new[id(x)] for x in node.operands))
    return [new[id(x)] for x in values]


def _nodes(expressions: Sequence[Any]) -> tuple[list[Any], list[Deferred]]:
    """The inputs and the steps, each once, and each step after its operands."""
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


def unstack(stack: Expression, dim: int) -> tuple[list[Any], Callable[[list[Any]], Expression]]:
    """Moves the slicing of an expression along `dim` before all its steps.

    Returns:
      The weights and constants that vary along `dim`, each with its entries along a first axis,
      and a function from one entry of each to that entry of `stack`. There `dim` has size 1.
    """
    stacks: dict[Hashable, Any] = {}

    def visit(node: Any, dim: int, windows: tuple[slice, ...], made: dict[Hashable, Any]) -> Any:
        key = id(node), dim, str(windows)
        if key in made:
            return made[key]
        if isinstance(node, Deferred):
            lane = node.step.lanes[dim]
            windows = windows if lane.window == slice(None) else (lane.window, *windows)
            operands = (
                x if d is None else visit(x, d, windows, made)
                for x, d in zip(node.operands, lane.dims, strict=True)
            )
            lanes = {**node.step.lanes, dim: Lane(lane.dims)}
            made[key] = Deferred(Step(node.step.operation.resized(dim, 1), lanes), tuple(operands))
        else:
            layers = node.layers(dim) if isinstance(node, Weight) else jnp.moveaxis(node, dim, 0)
            for window in windows:
                layers = jax.tree.map(operator.itemgetter(window), layers)
            stacks[key], made[key] = (layers, dim), None
        return made[key]

    def finish(layers: list[Any]) -> Expression:
        made = {
            key: _with_dim(layer, dim)
            for (key, (_, dim)), layer in zip(stacks.items(), layers, strict=True)
        }
        return visit(stack, dim, (), made)

    visit(stack, dim, (), {})
    return [layers for layers, _ in stacks.values()], finish


def _with_dim(layer: Any, dim: int) -> Any:
    if isinstance(layer, Weight):
        return Deferred(expand(layer.master.shape, dim), (layer.ready(),))
    return jnp.expand_dims(layer, dim)
