"""A user's function and its arguments, as a function of lists of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._explicit import constrained, typed
from zeropp_jax._flax import is_variable, nnx
from zeropp_jax._graph import Graph, is_node, name_of, without_nodes
from zeropp_jax._int8 import is_int8
from zeropp_jax._interpreter import row_dim
from zeropp_jax._plan import Plan
from zeropp_jax._roles import CAST, Role, roles
from zeropp_jax._state import check_rows
from zeropp_jax._tree import (
    PyTree,
    entries,
    is_array,
    is_equinox,
    named_arrays,
    split_arrays,
    with_arrays,
)

_RESERVED_KEYWORDS = ("loss_scale", "rounding_key")
_HAS_ROWS = "Cache", "Intermediate"  # NNX state that is split as the batch is, not as weights are.


class Arguments:
    """`f(params, *args, **kwargs)`, taken apart. Calling it calls `f` on other arrays.

    Attributes:
      weights: The path, master and role of each weight.
      batch: The arrays of the first argument that has rows.
      rest: All other arrays, the state of NNX objects included.
      has_objects: Whether there are NNX objects.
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
        for name in _RESERVED_KEYWORDS:
            if name in kwargs:
                raise ValueError(
                    f"The keyword {name}= is reserved for zeropp_jax: pass that argument by "
                    "position, or under another name."
                )
        self._plan, self._f, self._params, self._keywords = plan, f, params, list(kwargs)
        others = [*args, *kwargs.values()]
        self._graph = Graph([params, *others])
        self.has_objects = bool(self._graph)
        pure, *pure_others = self._graph.pure
        self._boxes = {id(x.box): x.path for x in entries(pure) if x.box is not None}
        self._pure = pure = with_arrays(pure)
        plan._accept(pure, in_use=True)
        self._roles = roles(params, pure, trainable, plan.min_shard_size)
        leaves = list(zip(entries(pure), self._roles, strict=True))
        self.weights = [(x.path, x.array, role) for x, role in leaves if role is not Role.STATE]
        state = [
            x.array if is_variable(x.box, *_HAS_ROWS) else typed(plan._grid, x.array, jax.P())
            for x, role in leaves
            if role is Role.STATE
        ]
        at = _find_batch(plan, without_nodes(others))
        _, self._rebuild_params = split_arrays(pure)
        self.batch, self._rebuild_batch = split_arrays(pure_others[at : at + 1])
        self.rest, self._rebuild_rest = split_arrays(
            (state, pure_others[:at], pure_others[at + 1 :])
        )

    def __call__(
        self, weights: Sequence[Any], batch: Sequence[Any], rest: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """The arrays of the result and of the state that `f` has set, and those they replace."""
        state, before, after = self._rebuild_rest(rest)
        sources = {True: iter(state), False: iter(weights)}
        arrays = [next(sources[role is Role.STATE]) for role in self._roles]
        # For each weight that may be rounded on its way: whether it has its master's dtype.
        uncast = {
            id(x): x.dtype == master.dtype
            for x, (_, master, role) in zip(weights, self.weights, strict=True)
            if role in CAST
        }

        def dequantized(x: Any) -> Any:
            if is_int8(x):
                x = x.dequantize(self._plan.compute_dtype)
                uncast[id(x)] = False
            return x

        params = jax.tree.map(dequantized, self._rebuild_params(arrays), is_leaf=is_int8)
        inputs = self._graph.merge([params, *before, *self._rebuild_batch(batch), *after])
        copies = Graph(inputs)
        count = len(inputs) - len(self._keywords)
        out = _call_purely(
            self._f, inputs[:count], dict(zip(self._keywords, inputs[count:], strict=True))
        )

        results, self.result = split_arrays(out)
        replaced: list[Any] = [None] * len(results)
        self._results, self._changes, self._rewritten = len(results), {}, {}
        for path, old, variable in copies.changes():
            new, rebuild = split_arrays(variable)
            self._changes[path] = len(new), rebuild
            old = list(filter(is_array, old))
            if dtypes := [uncast[id(x)] for x in old if id(x) in uncast]:
                self._rewritten[len(results)] = name_of(path), all(dtypes)
            # A Variable with several arrays is written back whole.
            replaced += old if len(old) == len(new) == 1 else [None] * len(new)
            results += new
        return results, replaced

    def refuse_rounded_weights(self, is_new: Sequence[bool], exact: Sequence[bool]) -> None:
        """Raises if `f` sets a parameter to something made from a rounded copy of it."""
        for i, (name, uncast) in self._rewritten.items():
            if is_new[i] and not (uncast and exact[i]):
                raise ValueError(
                    f"The wrapped function changed the parameter {name}, of which it has only a "
                    "rounded copy, so that would round the master. Change it outside the function, "
                    "or use compute_dtype=None and, if that is not enough, quantized_weights=False."
                )

    def separate(self, outputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """The arrays of the result, for `result`, and those of changed state, for `update`."""
        return outputs[: self._results], outputs[self._results :]

    def update(self, state: Sequence[Any]) -> None:
        """Makes the function's changes in the user's NNX objects."""
        plan, remaining, changes = self._plan, iter(state), {}
        for path, (count, rebuild) in self._changes.items():
            arrays, old = [next(remaining) for _ in range(count)], self._graph.variable(path)
            if any(x is None for x in arrays):  # It was only handed on.
                continue
            if id(old) in self._boxes and not is_variable(old, *_HAS_ROWS):
                specs = (plan._layout(self._boxes[id(old)], x).spec for x in arrays)
                arrays = list(map(functools.partial(constrained, plan._grid), arrays, specs))
            changes[path] = rebuild(arrays)
        self._graph.update(changes)

    def gradients(self, trained: Sequence[jax.Array]) -> PyTree:
        """The parameters' tree with these gradients.

        A frozen leaf gets zeros, and one that can have no gradient `None`. An NNX module becomes
        the state of its trained Variables, as in `nnx.grad`.
        """
        plan, remaining, pure = self._plan, iter(trained), self._pure

        def gradient(path: str, x: Any, role: Role) -> jax.Array | None:
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return None
            value = next(remaining) if role is Role.TRAINED else jnp.zeros(x.shape, x.dtype)
            return constrained(plan._grid, value, plan._layout(path, x).spec)

        found = [
            gradient(*named, role)
            for named, role in zip(named_arrays(pure), self._roles, strict=True)
        ]
        kept = {id(x) for x, role in zip(found, self._roles, strict=True) if role is Role.TRAINED}

        def finished(original: Any, part: Any) -> Any:
            if not is_node(original):
                return part if is_array(part) else None
            is_trained = lambda _, x: any(id(leaf) in kept for leaf in jax.tree.leaves(x))  # noqa: E731
            return nnx().filter_state(part, is_trained)

        return jax.tree.map(finished, self._params, self._rebuild_params(found), is_leaf=is_node)


def _find_batch(plan: Plan, arguments: list[Any]) -> int:
    """The position of the first argument with rows, which the devices must be able to share."""
    for position, argument in enumerate(arguments):
        dims = ((path, x, row_dim(x, plan.batch_dim)) for path, x in named_arrays(argument))
        if arrays := [(x.size, path, x.shape[dim]) for path, x, dim in dims if dim is not None]:
            if all(rows % plan._grid.size for *_, rows in arrays):
                check_rows(*max(arrays)[1:], plan._grid.size)
            return position
    return len(arguments)


def _call_purely(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `f`, and raises if it changes a plain argument: that is a copy, so it would be lost."""

    def arrays() -> list[tuple[str, Any]]:
        def hidden(x: Any) -> bool:  # Equinox's state cannot be read again once it has been used.
            return is_node(x) or is_equinox(x)

        return named_arrays(
            jax.tree.map(lambda x: None if hidden(x) else x, (args, kwargs), is_leaf=hidden)
        )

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
