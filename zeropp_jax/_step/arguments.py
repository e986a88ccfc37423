"""Flattens a user's function and its arguments to a function of lists of arrays.

The function's *flat inputs* are its weights, the arrays of its batch and all other arrays, in that
order. Its *flat outputs* are the arrays that it returns, and then those that it writes to NNX
Variables.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import is_variable, nnx
from zeropp_jax._pytree.int8 import is_int8
from zeropp_jax._pytree.nnx_graph import Graph, is_nnx, is_node
from zeropp_jax._pytree.nnx_mutations import Mutation, find_mutations
from zeropp_jax._pytree.trainable import Role, classify
from zeropp_jax._pytree.tree import (
    PyTree,
    batch_dim_of,
    entries,
    is_array,
    is_equinox,
    is_inexact,
    leaf_types,
    map_arrays,
    named_arrays,
    split_arrays,
    with_arrays,
    without,
)
from zeropp_jax._sharding.explicit_axes import constrained, typed

BATCHED_STATE = "Cache", "Intermediate"  # NNX state that is split like the batch, not like weights.


class OutputInfo(NamedTuple):
    """What the flat outputs of a traced function stand for. It holds no tracers.

    Attributes:
      rebuild: Builds the function's return value from the flat outputs.
      returned: How many of the flat outputs belong to that value.
      mutations: The NNX Variables that the others are written to.
    """

    rebuild: Callable[[Sequence[Any]], Any]
    returned: int
    mutations: list[Mutation]


class Arguments:
    """The call `f(params, *args, **kwargs)`, with its arguments sorted into lists of arrays.

    Nothing in it changes after it is made, however often `apply` is traced.

    Attributes:
      weights: The path, master and role of each weight in `params`.
      whole_batch: The first argument after `params` that has a batch dimension.
      batch: The arrays of `whole_batch`.
      rest: All other arrays, the state of NNX objects included.
      plain: For each array of `rest`, whether it is outside all NNX objects.
      others: For each argument but `params` and the batch, its arrays' paths by place in `rest`.
      inputs: The flat inputs: the weights' masters, `batch` and `rest`.
      has_objects: Whether any argument holds an NNX object or Variable.
    """

    def __init__(
        self,
        plan: Plan,
        f: Callable[..., Any],
        trainable: Any,
        params: PyTree,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._plan, self._f, self._params, self._keywords = plan, f, params, list(kwargs)
        others = [*args, *kwargs.values()]
        self._graph = Graph([params, *others])
        self.has_objects = not self._graph.is_empty
        pure, *pure_others = self._graph.pure
        self._boxes = {id(x.box): x.path for x in entries(pure) if x.box is not None}
        pure = with_arrays(pure)
        plan.accept(pure, in_use=True)
        leaves = classify(params, pure, trainable, plan.min_shard_size)
        self._roles = [x.role for x in leaves]
        self.weights = [x for x in leaves if x.role is not Role.STATE]
        state = [
            x for x, role in zip(entries(pure), self._roles, strict=True) if role is Role.STATE
        ]
        replicated = [
            x if is_variable(box, *BATCHED_STATE) else typed(plan.mesh_info, x, jax.P())
            for _, x, box, _ in state
        ]
        at = _find_batch(without(others, is_nnx), plan.batch_dim)
        _, self._rebuild_params = split_arrays(pure)
        self.whole_batch = pure_others[at] if at < len(others) else None
        self.batch, self._rebuild_batch = split_arrays(pure_others[at : at + 1])
        self.rest, self._rebuild_rest = split_arrays(
            (replicated, pure_others[:at], pure_others[at + 1 :])
        )
        names = [*(f"args/{i}" for i in range(len(args))), *kwargs]
        places = itertools.count(len(state))
        self.others = [
            {next(places): path for path, _ in named_arrays({names[i]: x})}
            for i, x in enumerate(pure_others)
            if i != at
        ]
        self.inputs = [*(x.array for x in self.weights), *self.batch, *self.rest]
        held = set(map(id, jax.tree.leaves(list(self._graph.variables.values()))))
        self.plain = [id(x) not in held for x in [x.array for x in state] + self.rest[len(state) :]]

    def apply(
        self, weights: Sequence[Any], batch: Sequence[Any], rest: Sequence[Any]
    ) -> tuple[tuple[list[Any], list[Any]], OutputInfo]:
        """Calls `f` on other arrays, such as tracers, and on copies of the user's NNX objects.

        Returns:
          `((outputs, replaced), info)`: the flat outputs; for each, the input array that it
          replaces, or `None`; and what the outputs stand for.
        """
        state, before, after = self._rebuild_rest(rest)
        sources = {True: iter(state), False: iter(weights)}
        params = self._rebuild_params(next(sources[role is Role.STATE]) for role in self._roles)
        positions = {id(x): i for i, x in enumerate([*weights, *batch, *rest])}

        def dequantize(x: Any) -> Any:
            if is_int8(x):
                position = positions[id(x.codes)]
                x = x.dequantize(self._plan.compute_dtype_at(self.weights[position].path))
                positions[id(x)] = position
            return x

        params = jax.tree.map(dequantize, params, is_leaf=is_int8)
        inputs = self._graph.merge([params, *before, *self._rebuild_batch(batch), *after])
        copies, count = Graph(inputs), len(inputs) - len(self._keywords)
        kwargs = dict(zip(self._keywords, inputs[count:], strict=True))
        results, rebuild = split_arrays(_call_purely(self._f, inputs[:count], kwargs))
        outputs, replaced, mutations = find_mutations(copies, positions, results)
        return (outputs, replaced), OutputInfo(rebuild, len(results), mutations)

    def carry_targets(self, info: OutputInfo, is_new: Sequence[bool]) -> list[int | None]:
        """Finds the flat input that each flat output becomes in the next micro-batch, if any.

        Args:
          info: From `apply`.
          is_new: For each flat output, whether it can differ from the array that it replaces.
        """
        targets: list[int | None] = [None] * info.returned
        trained = {i for i, x in enumerate(self.weights) if x.role is Role.TRAINED}
        for x in info.mutations:
            if not (x.old and any(is_new[x.new])):
                targets += [None] * len(is_new[x.new])
                continue
            if trained & x.old.keys():
                raise ValueError(
                    f"The function changes the trained parameter {x.name}, but all microbatches "
                    "must see the same one: change it outside the function, or use microbatches=1."
                )
            old, new = leaf_types(list(x.old.values())), leaf_types(split_arrays(x.variable)[0])
            if old != new:
                raise ValueError(
                    f"The function changes {x.name} from {old} to {new}, so microbatches cannot "
                    "hand it on: keep its shape and dtype, or remove it first."
                )
            targets += x.old
        return targets

    def batch_of(self, arrays: Sequence[Any]) -> PyTree:
        """Builds the batch argument around other arrays."""
        return self._rebuild_batch(arrays)[0]

    def changed_rest(self, rest: Sequence[Any], change: Callable[..., Any]) -> list[Any]:
        """Applies `microbatch_carry` to the positional arguments after the batch, within `rest`."""
        state, before, after = self._rebuild_rest(rest)
        old = tuple(after[: max(0, len(after) - len(self._keywords))])
        new = change(*old)
        if (jax.tree.structure(new), leaf_types(new)) != (jax.tree.structure(old), leaf_types(old)):
            raise ValueError(
                f"microbatch_carry returned {leaf_types(new)}, but must return a tuple like the "
                f"arguments after the batch, {leaf_types(old)}, in which only arrays change."
            )
        return split_arrays((state, before, new, after[len(old) :]))[0]

    def update(self, mutations: Sequence[Mutation], state: Sequence[list[Any]]) -> None:
        """Writes the new arrays of each mutation to the user's own NNX objects.

        A Variable whose array is `None` was set to the value that it had, and is left alone.
        """
        changes = {}
        for (path, variable, *_), arrays in zip(mutations, state, strict=True):
            if any(x is None for x in arrays):
                continue
            name = self._boxes.get(id(self._graph.variables.get(path)))
            if name is not None and not is_variable(variable, *BATCHED_STATE):
                arrays = [self._shard(name, x) for x in arrays]
            changes[path] = split_arrays(variable)[1](arrays)
        self._graph.update(changes)

    def gradients(self, trained: Sequence[jax.Array]) -> PyTree:
        """Builds the tree of gradients that the user gets, from those of the trained leaves.

        A frozen leaf gets zeros, and one that can have no gradient `None`. An NNX module becomes
        the state of its trained Variables, as in `nnx.grad`.
        """
        remaining = iter(trained)
        found = self._rebuild_params(
            next(remaining) if x is Role.TRAINED else None for x in self._roles
        )

        def fill(original: Any, gradient: Any) -> Any:
            if is_node(original):
                return nnx().filter_state(gradient, lambda _, x: bool(named_arrays(x)))
            if gradient is None and is_inexact(original):
                return jnp.zeros_like(original)
            return gradient if is_array(gradient) else None

        return map_arrays(self._shard, jax.tree.map(fill, self._params, found, is_leaf=is_node))

    def _shard(self, path: str, x: jax.Array) -> jax.Array:
        return constrained(self._plan.mesh_info, x, self._plan.layout(path, x).spec)


def _find_batch(arguments: list[Any], batch_dim: int) -> int:
    """Returns the position of the first argument with a batch dimension, or else their number."""
    for position, argument in enumerate(arguments):
        if any(batch_dim_of(x, batch_dim) is not None for _, x in named_arrays(argument)):
            return position
    return len(arguments)


def _call_purely(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `f`, and raises if it changes a plain argument: that is a copy, so it would be lost."""

    def arrays() -> list[tuple[str, Any]]:
        # Equinox's state cannot be read again once it has been used.
        return named_arrays(without((args, kwargs), lambda x: is_nnx(x) or is_equinox(x)))

    before = dict(arrays())
    out = f(*args, **kwargs)
    for path, leaf in arrays():
        if before.get(path) is not leaf:
            name = "/".join(path.split("/")[2:]) or "the value"
            raise ValueError(
                f"The wrapped function changed {name} in one of its arguments, "
                "and that change would be lost. Return new state as an auxiliary output instead, "
                "or keep it in an NNX module."
            )
    return out
