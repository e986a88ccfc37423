"""A user's function and its arguments, as a function of lists of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._explicit import constrained, typed
from zeropp_jax._flax import is_variable, nnx
from zeropp_jax._graph import Graph, is_node, without_nodes
from zeropp_jax._int8 import is_int8
from zeropp_jax._interpreter import row_dim
from zeropp_jax._plan import Plan
from zeropp_jax._roles import Role, roles
from zeropp_jax._state import check_rows
from zeropp_jax._tree import PyTree, entries, is_array, named_arrays, split_arrays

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
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """The arrays of the result and of changed state, and each weight that `f` has replaced.

        NNX's transforms replace every parameter, by one that is the same.
        """
        state, before, after = self._rebuild_rest(rest)
        sources = {True: iter(state), False: iter(weights)}
        arrays = [next(sources[role is Role.STATE]) for role in self._roles]
        cast = {id(x) for x, role in zip(arrays, self._roles, strict=True) if role in _CAST}

        def dequantized(x: Any) -> Any:
            if is_int8(x):
                x = x.dequantize(self._plan.compute_dtype)
                cast.add(id(x))
            return x

        params = jax.tree.map(dequantized, self._rebuild_params(arrays), is_leaf=is_int8)
        inputs = self._graph.merge([params, *before, *self._rebuild_batch(batch), *after])
        copies = Graph(inputs)
        count = len(inputs) - len(self._keywords)
        out = _call_purely(
            self._f, inputs[:count], dict(zip(self._keywords, inputs[count:], strict=True))
        )

        pairs: list[tuple[Any, Any]] = []
        changed, self._replaced = {}, []
        for path, old, new in copies.changes():
            if not cast.isdisjoint(map(id, old)):
                pairs += zip(old, jax.tree.leaves(new), strict=True)
                self._replaced += [path] * len(old)
            else:
                changed[path] = new
        results, self.result = split_arrays(out)
        new_state, self._rebuild_state = split_arrays(list(changed.values()))
        self._changed, self._results = list(changed), len(results)
        return [*results, *new_state], pairs

    def refuse_changed_weights(self, unchanged: Sequence[bool]) -> None:
        for path, same in zip(self._replaced, unchanged, strict=True):
            if not same:
                raise ValueError(
                    f"The wrapped function changed the parameter {_name(path)}, of which it has "
                    "only a compute copy. Change it outside the function, or keep it in another "
                    "kind of Variable than nnx.Param."
                )

    def separate(self, outputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """The arrays of the result, for `result`, and those of changed state, for `update`."""
        return outputs[: self._results], outputs[self._results :]

    def update(self, state: Sequence[Any]) -> None:
        """Makes the function's changes in the user's NNX objects."""
        modules = sum(1 for _ in jax.tree.leaves(self._params, is_leaf=is_node))

        def placed(path: tuple[Any, ...], x: Any) -> Any:
            if path[0] >= modules or is_variable(x, *_HAS_ROWS):
                return x
            plan, name = self._plan, _name(path)
            return jax.tree.map(lambda x: constrained(plan._grid, x, plan._layout(name, x).spec), x)

        changes = zip(self._changed, self._rebuild_state(state), strict=True)
        self._graph.update({path: placed(path, x) for path, x in changes})

    def gradients(self, trained: Sequence[jax.Array]) -> PyTree:
        """The parameters' tree with these gradients.

        A frozen leaf gets zeros, and one that can have no gradient `None`. An NNX module becomes
        the state of its trained Variables, as in `nnx.grad`.
        """
        plan, remaining, pure = self._plan, iter(trained), self._graph.pure[0]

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


_CAST = Role.TRAINED, Role.FROZEN


def _name(path: tuple[Any, ...]) -> str:
    """A Variable's path within its object."""
    return "/".join(map(str, path[1:]))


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
    before = dict(named_arrays(without_nodes((args, kwargs))))
    out = f(*args, **kwargs)
    for path, leaf in named_arrays(without_nodes((args, kwargs))):
        if before.get(path) is not leaf:
            raise ValueError(
                f"The wrapped function changed {path.split('/', 2)[-1]} in one of its arguments, "
                "and that change would be lost. Return new state as an auxiliary output instead, "
                "or keep it in an NNX module."
            )
    return out
