"""One call of a user's function under a plan."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax import _frozen
from zeropp_jax._arguments import Arguments
from zeropp_jax._explicit import constrained, is_explicit
from zeropp_jax._hops import Route
from zeropp_jax._interpreter import Program, Usage
from zeropp_jax._layout import Layout
from zeropp_jax._plan import Plan
from zeropp_jax._roles import Role
from zeropp_jax._routing import choose_route


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One weight of a call.

    Attributes:
      path: Its keys.
      array: Its master.
      role: Whether it is trained.
      copy: What is fetched in the master's place, if there is a lasting copy.
      layout: How the one that is fetched is split.
      usage: How the function uses it. `None` if that was not traced.
      route: How it travels, if it does.
    """

    path: str
    array: Any
    role: Role
    copy: jax.Array | None
    layout: Layout
    usage: Usage | None = None
    route: Route | None = None


def is_idle(plan: Plan) -> bool:
    """Whether nothing travels and nothing is quantized, so that a function can run as it is."""
    return plan._grid.size == 1 and not plan.force_codecs


class Call:
    """`f(params, *args, **kwargs)`, with a route for each weight.

    Attributes:
      arguments: The arguments, taken apart.
      leaves: The weights among the parameters.
    """

    def __init__(
        self,
        plan: Plan,
        f: Callable[..., Any],
        trainable: Any,
        params: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._plan, kwargs = plan, dict(kwargs)
        self._copy = kwargs.pop("weight_copy", None)
        self.arguments = given = Arguments(plan, f, trainable, params, args, kwargs)
        self.leaves = self._leaves()
        self._program = None
        if not is_idle(plan) or given.has_objects or is_explicit(plan._grid):
            types = [self._type(leaf) for leaf in self.leaves]
            self._program = Program(
                plan._grid, given, types, given.batch, given.rest, plan.batch_dim
            )
            lossless = is_idle(plan) or plan._weight_codec is None
            _, exact = given.separate([lossless or x for x in self._program.from_masters])
            given.changes.refuse_rounded(given.separate(self._program.is_new)[1], exact)
            self.leaves = list(map(self._routed, self.leaves, self._program.usages))

    @property
    def trained(self) -> list[Any]:
        return [leaf.array for leaf in self.leaves if leaf.role is Role.TRAINED]

    def run(self, trained: Sequence[Any]) -> tuple[Any, list[jax.Array]]:
        """The result with these trained masters, and the state for `arguments.update`."""
        grid, remaining = self._plan._grid, iter(trained)
        weights = [
            next(remaining)
            if leaf.role is Role.TRAINED
            else lax.stop_gradient(leaf.array if leaf.copy is None else leaf.copy)
            for leaf in self.leaves
        ]
        pairs = zip(weights, self.leaves, strict=True)
        if self._program and not is_idle(self._plan):
            masters = [constrained(grid, x, leaf.layout.spec) for x, leaf in pairs]
            results = self._program.run(masters, [leaf.route for leaf in self.leaves])
        else:
            weights = [_cast(x, self._type(leaf).dtype) for x, leaf in pairs]
            if self._program:
                results = self._program.run_as_it_is(weights)
            else:
                results, _ = self.arguments(weights, self.arguments.batch, self.arguments.rest)
        results, state = self.arguments.separate(results)
        if self._copy is not None:
            copied = {leaf.path: leaf.array for leaf in self.leaves if leaf.copy is not None}
            results = _frozen.spoil_if_stale(grid, self._copy, copied, results)
        return self.arguments.result(results), state

    def _leaves(self) -> list[Leaf]:
        plan, weights, copies = self._plan, self.arguments.weights, {}
        if self._copy is not None:
            frozen = {
                path: (x.shape, plan._compute_dtype_of(x, role))
                for path, x, role in weights
                if _frozen.can_copy(x, role)
            }
            copies = _frozen.read_copy(self._copy, frozen)
        leaves = []
        for path, x, role in weights:
            layout = plan._layout(path, x)
            layout = _frozen.copy_layout(plan, layout) if path in copies else layout
            leaves.append(Leaf(path, x, role, copies.get(path), layout))
        return leaves

    def _type(self, leaf: Leaf) -> jax.ShapeDtypeStruct:
        """A weight as the function sees it: whole, but for the user's own splits."""
        plan, grid = self._plan, self._plan._grid
        return jax.ShapeDtypeStruct(
            leaf.array.shape,
            plan._compute_dtype_of(leaf.array, leaf.role),
            sharding=grid.sharding(leaf.layout.whole_spec) if is_explicit(grid) else None,
        )

    def _routed(self, leaf: Leaf, usage: Usage) -> Leaf:
        route = None
        if usage.fetched and not is_idle(self._plan):
            route = choose_route(self._plan, leaf.path, leaf.array, leaf.role, leaf.layout, usage)
        return dataclasses.replace(leaf, usage=usage, route=route)


def _cast(x: Any, dtype: Any) -> jax.Array:
    return x if isinstance(x, jax.Array) and x.dtype == dtype else jnp.asarray(x, dtype)
