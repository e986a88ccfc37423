"""A user's function and its arguments, as a function of lists of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._optim.loss_scale import all_finite
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import is_variable, nnx
from zeropp_jax._pytree.int8 import is_int8
from zeropp_jax._pytree.nnx_graph import Graph, Path, is_node
from zeropp_jax._pytree.nnx_mutations import Changes
from zeropp_jax._pytree.trainable import CAST, NamedLeaf, Role, roles
from zeropp_jax._pytree.tree import (
    PyTree,
    batch_dim_of,
    entries,
    is_array,
    is_equinox,
    is_inexact,
    leaf_types,
    named_arrays,
    split_arrays,
    with_arrays,
    without,
)
from zeropp_jax._sharding.explicit_axes import constrained, typed

_RESERVED_KEYWORDS = ("loss_scale", "rounding_key")
_HAS_ROWS = "Cache", "Intermediate"  # NNX state that is split as the batch is, not as weights are.


class Arguments:
    """`f(params, *args, **kwargs)`, taken apart. Calling it calls `f` on other arrays.

    Attributes:
      weights: The path, master and role of each weight.
      whole_batch: The first argument that has rows.
      batch: Its arrays.
      rest: All other arrays, the state of NNX objects included.
      plain: For each of those, whether it is outside those objects.
      has_objects: Whether there are NNX objects.
      changes: What the last call set in those.
      result: Makes the last call's result from arrays.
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
                    f"The keyword {name}= is reserved for value_and_grad: if the function needs "
                    "that argument, pass it by position, or under another name."
                )
        self._plan, self._f, self._params, self._keywords = plan, f, params, list(kwargs)
        others = [*args, *kwargs.values()]
        self._graph = Graph([params, *others])
        self.has_objects = bool(self._graph)
        pure, *pure_others = self._graph.pure
        self._boxes = {id(x.box): x.path for x in entries(pure) if x.box is not None}
        pure = with_arrays(pure)
        plan.accept(pure, in_use=True)
        self._roles = roles(params, pure, trainable, plan.min_shard_size)
        leaves = list(zip(entries(pure), self._roles, strict=True))
        self.weights = [
            NamedLeaf(x.path, x.array, role) for x, role in leaves if role is not Role.STATE
        ]
        state = [
            x.array if is_variable(x.box, *_HAS_ROWS) else typed(plan.mesh_info, x.array, jax.P())
            for x, role in leaves
            if role is Role.STATE
        ]
        at = _find_batch(without(others, _is_nnx), plan.batch_dim)
        _, self._rebuild_params = split_arrays(pure)
        self.whole_batch = pure_others[at] if at < len(others) else None
        self.batch, self._rebuild_batch = split_arrays(pure_others[at : at + 1])
        self.rest, self._rebuild_rest = split_arrays(
            (state, pure_others[:at], pure_others[at + 1 :])
        )
        held = set(map(id, self._graph.arrays()))
        originals = [x.array for x, role in leaves if role is Role.STATE] + self.rest[len(state) :]
        self.plain = [id(x) not in held for x in originals]

    def __call__(
        self, weights: Sequence[Any], batch: Sequence[Any], rest: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """The arrays of the result and of the state that `f` has set, and those they replace."""
        state, before, after = self._rebuild_rest(rest)
        sources = {True: iter(state), False: iter(weights)}
        arrays = [next(sources[role is Role.STATE]) for role in self._roles]
        uncast = {
            id(x): x.dtype == master.dtype
            for x, (_, master, role) in zip(weights, self.weights, strict=True)
            if role in CAST
        }
        paths = {id(x): leaf.path for x, leaf in zip(weights, self.weights, strict=True)}

        def dequantized(x: Any) -> Any:
            if is_int8(x):
                x = x.dequantize(self._plan.compute_dtype_at(paths[id(x.codes)]))
                uncast[id(x)] = False
            return x

        params = jax.tree.map(dequantized, self._rebuild_params(arrays), is_leaf=is_int8)
        inputs = self._graph.merge([params, *before, *self._rebuild_batch(batch), *after])
        copies = Graph(inputs)
        count = len(inputs) - len(self._keywords)
        out = _call_purely(
            self._f, inputs[:count], dict(zip(self._keywords, inputs[count:], strict=True))
        )

        self._inputs = {"weights": weights, "rest": rest}
        results, self.result = split_arrays(out)
        self.changes, self._results = Changes(copies, uncast), len(results)
        return results + self.changes.arrays, [None] * len(results) + self.changes.replaced

    def separate(self, outputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """A list with an entry for each output, as the part for `result` and that for `update`."""
        return outputs[: self._results], outputs[self._results :][: len(self.changes.arrays)]

    def targets(self, is_new: Sequence[bool]) -> list[tuple[str, int] | None]:
        """For each array of the new state, which of `weights` or `rest` it replaces, if any."""
        places = {id(x): (kind, i) for kind, xs in self._inputs.items() for i, x in enumerate(xs)}
        pairs = zip(self._inputs["weights"], self.weights, strict=True)
        trained = {id(x) for x, leaf in pairs if leaf.role is Role.TRAINED}
        return [
            None if x is None else places[id(x)] for x in self.changes.to_hand_on(is_new, trained)
        ]

    def batch_of(self, arrays: Sequence[Any]) -> PyTree:
        """The batch, with other arrays."""
        return self._rebuild_batch(arrays)[0]

    def changed_rest(self, rest: Sequence[Any], change: Callable[..., Any]) -> list[Any]:
        """`rest`, with `change` applied to the positional arguments after the batch."""
        state, before, after = self._rebuild_rest(rest)
        old = tuple(after[: max(0, len(after) - len(self._keywords))])
        new = change(*old)
        if (jax.tree.structure(new), leaf_types(new)) != (jax.tree.structure(old), leaf_types(old)):
            raise ValueError(
                f"microbatch_carry returned {leaf_types(new)}, but must return a tuple like the "
                f"arguments after the batch, {leaf_types(old)}, in which only arrays change."
            )
        return split_arrays((state, before, new, after[len(old) :]))[0]

    def unless_failed(self, losses: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """`state`, with the old statistics where a loss, or BatchNorm's new one, is not finite.

        Counts go on, so that the next step draws other random numbers. So do logs and caches.
        """
        if all(x is None for x in state):
            return list(state)
        is_finite = all_finite([x for x in losses if jnp.ndim(x) == 0 and is_inexact(x)])
        sources = {"weights": [x.array for x in self.weights], "rest": self.rest}
        olds = {
            id(x): y for k, xs in self._inputs.items() for x, y in zip(xs, sources[k], strict=True)
        }

        def chosen(new: Any, replaced: Any, owner: Any) -> Any:
            old = None if new is None or replaced is None else olds[id(replaced)]
            if old is None or not is_inexact(new) or leaf_types(old) != leaf_types(new):
                return new
            if is_variable(owner, *_HAS_ROWS) or isinstance(owner, nnx().metrics.MetricState):
                return new
            is_sound = is_finite & all_finite([new] if is_variable(owner, "BatchStat") else [])
            return jnp.where(
                is_sound, new, typed(self._plan.mesh_info, old, jax.typeof(new).sharding.spec)
            )

        return list(map(chosen, state, self.changes.replaced, self.changes.owners))

    def update(self, state: Sequence[Any]) -> None:
        """Makes the function's changes in the user's NNX objects."""

        def placed(path: Path, new: Any) -> Any:
            name = self._boxes.get(id(self._graph.variable(path)))
            if name is None or is_variable(new, *_HAS_ROWS):
                return new
            arrays, rebuild = split_arrays(new)
            return rebuild(self._placed(name, x) for x in arrays)

        self._graph.update({path: placed(path, x) for path, x in self.changes.variables(state)})

    def gradients(self, trained: Sequence[jax.Array]) -> PyTree:
        """The parameters' tree with these gradients.

        A frozen leaf gets zeros, and one that can have no gradient `None`. An NNX module becomes
        the state of its trained Variables, as in `nnx.grad`.
        """
        remaining = iter(trained)
        found = self._rebuild_params(
            next(remaining) if x is Role.TRAINED else None for x in self._roles
        )

        def finished(original: Any, gradient: Any) -> Any:
            if is_node(original):
                return nnx().filter_state(gradient, lambda _, x: bool(named_arrays(x)))
            if gradient is None and is_inexact(original):
                return jnp.zeros_like(original)
            return gradient if is_array(gradient) else None

        tree = jax.tree.map(finished, self._params, found, is_leaf=is_node)
        return split_arrays(tree)[1](self._placed(path, x) for path, x in named_arrays(tree))

    def _placed(self, path: str, x: jax.Array) -> jax.Array:
        return constrained(self._plan.mesh_info, x, self._plan.layout(path, x).spec)


def _is_nnx(x: Any) -> bool:
    return is_node(x) or is_variable(x)


def _find_batch(arguments: list[Any], batch_dim: int) -> int:
    """The position of the first argument with rows."""
    for position, argument in enumerate(arguments):
        if any(batch_dim_of(x, batch_dim) is not None for _, x in named_arrays(argument)):
            return position
    return len(arguments)


def _call_purely(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `f`, and raises if it changes a plain argument: that is a copy, so it would be lost."""

    def kept_apart(x: Any) -> bool:
        # Equinox's state cannot be read again once it has been used.
        return _is_nnx(x) or is_equinox(x)

    def arrays() -> list[tuple[str, Any]]:
        return named_arrays(without((args, kwargs), kept_apart))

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
