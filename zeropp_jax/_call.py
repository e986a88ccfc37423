"""One call of a user's function under a plan."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax import _copy
from zeropp_jax._arguments import Arguments
from zeropp_jax._explicit import constrained, is_explicit
from zeropp_jax._hops import Level, Route
from zeropp_jax._interpreter import Casts, Ledger, Program, Timing, Trace, Usage, Weight
from zeropp_jax._layout import Layout
from zeropp_jax._microbatches import Microbatch, Microbatches
from zeropp_jax._placement import ruled
from zeropp_jax._plan import Plan
from zeropp_jax._roles import Role
from zeropp_jax._routing import choose_route, choose_timing
from zeropp_jax._wire import Plain

_MOST_AHEAD = 16  # More large leaves than a layer has.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One weight of a call.

    Attributes:
      path: Its keys.
      array: Its master.
      role: Whether it is trained.
      copy: What its value is made from, if there is a lasting copy.
      layout: How the master is split, or the copy that takes its place.
      keeps_float32: Whether it is spared the compute dtype, since the function would cast it back.
      twin: Whether it is one of `_copy.twins`.
      usage: How the function uses it. `None` if that was not traced.
      route: How it travels, if it does.
      timing: When it does.
    """

    path: str
    array: Any
    role: Role
    copy: jax.Array | None
    layout: Layout
    keeps_float32: bool = False
    twin: bool = False
    usage: Usage | None = None
    route: Route | None = None
    timing: Timing = Timing.ALONE

    @property
    def is_replaced(self) -> bool:
        """Whether its copy takes the master's place altogether."""
        return self.copy is not None and self.role is not Role.TRAINED and not self.twin


def is_idle(plan: Plan) -> bool:
    """Whether nothing travels and nothing is quantized, so that a function can run as it is."""
    return plan._grid.size == 1 and not plan.force_codecs


class Call:
    """`f(params, *args, **kwargs)`, with a route for each weight.

    Attributes:
      plan: The plan.
      microbatches: How the batch is to be split.
      microbatch: `f` of one part, if a loop runs over them.
      arguments: The arguments, taken apart.
      leaves: The weights among the parameters.
      program: `f` of one micro-batch, traced. `None` if it can simply be called.
    """

    def __init__(
        self,
        plan: Plan,
        f: Callable[..., Any],
        trainable: Any,
        params: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        microbatches: Microbatches,
    ) -> None:
        self.plan, self.microbatches, kwargs = plan, microbatches, dict(kwargs)
        self._copy = kwargs.pop("weight_copy", None)
        self.arguments = given = Arguments(plan, f, trainable, params, args, kwargs)
        self.leaves = self._leaves()
        self.microbatch = self.program = None
        if microbatches.count > 1 or microbatches.carry:
            self.microbatch = Microbatch(plan, given, self._types(), microbatches)
        rounds_frozen = any(x.role is Role.FROZEN and self._is_rounded(x) for x in self.leaves)
        runs_as_it_is = is_idle(plan) and not (given.has_objects or is_explicit(plan._grid))
        if self.microbatch or rounds_frozen or not runs_as_it_is:
            part = self.microbatch
            trace = part.trace if part else Trace.of(plan._grid, given, *self._arguments())
            self.program = self.program_of(self._widened(trace) if rounds_frozen else trace)
            refreshed = self._copy is not None and self._copy._refreshed
            lossless = is_idle(plan) or not (plan._weight_codec or refreshed)
            _, exact = given.separate([lossless or x for x in self.program.from_masters])
            given.changes.refuse_rounded(given.separate(self.program.is_new)[1], exact)
            self.leaves = _uncrowded(list(map(self._routed, self.leaves, self.program.usages)))

    @property
    def trained(self) -> list[Any]:
        """What gradients are taken of: not float16, in which unscaled ones would underflow."""
        arrays = (leaf.array for leaf in self.leaves if leaf.role is Role.TRAINED)
        return [x.astype(jnp.float32) if x.dtype == jnp.float16 else x for x in arrays]

    def run(self, trained: Sequence[Any]) -> tuple[Any, list[jax.Array]]:
        """The result with these trained masters, and the state for `arguments.update`."""
        given, masters = self.arguments, self.masters(trained)
        if self.program:
            weights = self.weights(enumerate(masters))
            results = self.program.evaluate(weights, given.batch, given.rest, Ledger())
            results = self.program.typed(results, masters)
        else:
            dtypes = (x.dtype for x in self._types())
            cast = [
                x if x.dtype == to else x.astype(to) for x, to in zip(masters, dtypes, strict=True)
            ]
            results, _ = given(cast, given.batch, given.rest)
        results, state = given.separate(results)
        return given.result(results), given.unless_failed(results[:1], state)

    def masters(self, trained: Sequence[Any]) -> list[jax.Array]:
        """For each leaf, the array that gradients go to, or that a frozen one is read from."""
        remaining = iter(trained)

        def master(leaf: Leaf) -> jax.Array:
            if leaf.role is Role.TRAINED:
                x = next(remaining)
            else:
                x = lax.stop_gradient(leaf.copy if leaf.is_replaced else leaf.array)
            if leaf.twin and leaf.copy is None:
                x = _copy.as_if_copied(self.plan, leaf.path, x)
            if is_idle(self.plan):
                return x if isinstance(x, jax.Array) else jnp.asarray(x)
            return constrained(self.plan._grid, x, leaf.layout.spec)

        return list(map(master, self.leaves))

    def weights(self, masters: Iterable[tuple[int, jax.Array]]) -> list[Weight]:
        """The weights for these masters, each given with its leaf's position."""
        assert self.program is not None
        leaves = ((i, master, self.leaves[i]) for i, master in masters)
        return self.program.weights({i: (m, x.route, x.timing, x.copy) for i, m, x in leaves})

    def program_of(self, trace: Trace) -> Program:
        plan = self.plan
        return Program(plan._grid, trace, *self._arguments(), plan.batch_dim, is_idle(plan))

    def _arguments(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Those of the traced function, or their types."""
        if self.microbatch is None:
            return self._types(), self.arguments.batch, self.arguments.rest
        batch, rest = self.microbatch.arguments()
        return self._types(), batch, rest + self.microbatch.extras()

    def _is_rounded(self, leaf: Leaf) -> bool:
        """Whether the plan's compute dtype rounds a float32 leaf that no rule speaks of."""
        plan, path = self.plan, leaf.path
        if ruled(plan.rules, path, "dtype") is not None or ruled(plan.rules, path, "quantize"):
            return False
        dtypes = jax.typeof(leaf.array).dtype, plan._compute_dtype_of(leaf.array, leaf.role, path)
        return dtypes[0] == jnp.float32 != dtypes[1]

    def _widened(self, trace: Trace) -> Trace:
        """Keeps in float32 the frozen leaves that the function casts straight to it.

        A large matrix is left out, since it would then send four times the bytes. Trained leaves of
        the same shape and use come along, so that a model and its frozen reference start equal.
        """
        plan, leaves = self.plan, self.leaves
        casts = Casts(trace, {i for i, x in enumerate(leaves) if self._is_rounded(x)})
        small = {i for i in casts.widened if leaves[i].array.size < plan.min_shard_size}
        found = {i: leaves[i] for i in small | casts.elementwise}
        shapes = {x.array.shape for x in found.values() if x.role is Role.FROZEN}
        chosen = {i: x for i, x in found.items() if x.array.shape in shapes}
        for i, x in chosen.items():
            leaves[i] = Leaf(x.path, x.array, x.role, None, plan._layout(x.path, x.array), True)
        return Casts(trace, chosen).retraced(plan._grid, *self._arguments()) if chosen else trace

    def _leaves(self) -> list[Leaf]:
        plan, weights, copies = self.plan, self.arguments.weights, {}
        if self._copy is not None:
            copies = _copy.read_copy(plan, self._copy, weights)
        leaves, twins = [], _copy.twins(plan, weights, copies)
        for path, x, role in weights:
            leaf = Leaf(path, x, role, copies.get(path), plan._layout(path, x), twin=path in twins)
            if leaf.is_replaced:
                leaf = dataclasses.replace(leaf, layout=_copy.copy_layout(plan, leaf.layout))
            leaves.append(leaf)
        return leaves

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        """The weights as the function sees them: whole, but for the user's own splits."""
        plan, grid = self.plan, self.plan._grid
        return [
            jax.ShapeDtypeStruct(
                x.array.shape,
                jnp.float32 if x.keeps_float32 else plan._compute_dtype_of(x.array, x.role, x.path),
                sharding=grid.sharding(x.layout.whole_spec) if is_explicit(grid) else None,
            )
            for x in self.leaves
        ]

    def _routed(self, leaf: Leaf, usage: Usage) -> Leaf:
        if not usage.fetched or is_idle(self.plan):
            return dataclasses.replace(leaf, usage=usage)
        choose = functools.partial(
            choose_route,
            self.plan,
            leaf.path,
            leaf.array,
            leaf.role,
            leaf.layout,
            usage,
            accumulating=self.microbatch is not None,
        )
        route = choose(copied=leaf.copy is not None and not leaf.is_replaced)
        if (
            leaf.twin
            and leaf.copy is not None
            and any(x.twin and x.copy is None for x in self.leaves)
        ):
            weights = choose(copied=False).weights  # Even a copy that is at hand has to be rounded.
            if weights != route.weights:
                route = dataclasses.replace(route, weights=weights, copy=Level.NODE)
        if leaf.keeps_float32:
            wide = jnp.dtype(jnp.float32)
            route = dataclasses.replace(route, dtype=wide, weights=Plain(wide))
        timing = choose_timing(self.plan, leaf.array, usage, route)
        return dataclasses.replace(leaf, usage=usage, route=route, timing=timing)


def _uncrowded(leaves: list[Leaf]) -> list[Leaf]:
    """A `remat` or `cond` round many layers is one stop, and would hold all that is sent ahead."""
    stops = {
        i: x.usage.stop
        for i, x in enumerate(leaves)
        if x.timing is Timing.AHEAD and x.usage and not x.usage.stack
    }
    sizes = collections.Counter(stops.values())
    return [
        dataclasses.replace(x, timing=Timing.ALONE)
        if i in stops and sizes[stops[i]] > _MOST_AHEAD
        else x
        for i, x in enumerate(leaves)
    ]
