"""A function of parameters, traced and analysed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import PartitionSpec

from zeropp_jax._compat import trace
from zeropp_jax._explicit import automatic, either_way, is_explicit, typed, untyped
from zeropp_jax._grid import Grid
from zeropp_jax._hops import Route
from zeropp_jax._interpreter.actions import Bind
from zeropp_jax._interpreter.analysis import Analysis
from zeropp_jax._interpreter.batch import Origin, Rows, row_dim
from zeropp_jax._interpreter.execution import Execution
from zeropp_jax._interpreter.lazy import Lazy
from zeropp_jax._interpreter.usage import summarize
from zeropp_jax._interpreter.weight import Weight


class Program:
    """`f(weights, batch, rest)`, where each argument is a list of arrays.

    It returns a list of arrays too, and a list of pairs of them, which are only compared.

    Attributes:
      usages: How `f` uses each weight.
      unchanged: For each pair, whether both are sure to be the same weight.
    """

    def __init__(
        self,
        grid: Grid,
        f: Callable[..., tuple[list[Any], list[tuple[Any, Any]]]],
        weights: Sequence[jax.ShapeDtypeStruct],
        batch: Sequence[Any],
        rest: Sequence[Any],
        batch_dim: int,
    ) -> None:
        self._grid, self._dtypes = grid, [weight.dtype for weight in weights]

        def counted(*arguments: Any) -> Any:
            results, pairs = f(*arguments)
            self._count = len(results)
            return results, pairs

        attempt = functools.partial(_trace, grid, counted, (weights, batch, rest))
        self._auto, self._jaxpr, consts = either_way(grid, attempt)
        self._consts, self._arguments = consts, [*batch, *rest]

        def size(x: Any) -> int | None:
            dim = row_dim(x, batch_dim)
            return None if dim is None or x.shape[dim] % grid.size else x.shape[dim]

        def fact(x: Any, has_rows: bool, origin: Origin = Origin.CONSTANT) -> Rows:
            dim = row_dim(x, batch_dim)
            return dim if dim is not None and size(x) is not None and has_rows else origin

        # Without a batch among its arguments, a function has usually closed over one.
        rows = next(filter(None, map(size, batch or consts)), None)
        leaves = [
            Lazy.of_leaf(i, w.shape, opaque=not _can_travel(w)) for i, w in enumerate(weights)
        ]
        facts = [
            *(fact(x, not batch and size(x) == rows, _origin(x)) for x in consts),
            *leaves,
            *(fact(x, True, Origin.DATA) for x in batch),
            *(fact(x, size(x) == rows, Origin.DATA) for x in rest),
        ]
        analysis = Analysis(grid, rows)
        self._actions, outputs = analysis.walk(self._jaxpr, facts)
        self._results, pairs = outputs[: self._count], outputs[self._count :]
        analysis.leave_sharded(self._results)
        self.usages = summarize(analysis.uses, len(weights))
        self.unchanged = [
            isinstance(old, Lazy) and old.equals(new)
            for old, new in zip(pairs[::2], pairs[1::2], strict=True)
        ]

    def run(self, masters: Sequence[jax.Array], routes: Sequence[Route | None]) -> list[Any]:
        """The results of `f`, with each weight travelling by its route."""

        def weight(master: jax.Array, dtype: Any, route: Route | None) -> Weight:
            trained = route is not None and route.sink is not None
            return Weight(_first_order(master) if trained else master, None, None, dtype, route)

        with automatic(self._grid):
            masters = [untyped(self._grid, master) for master in masters]
            weights = [x.ready() for x in map(weight, masters, self._dtypes, routes)]
            return self._evaluate(self._actions, weights)

    def run_as_it_is(self, weights: Sequence[jax.Array]) -> list[Any]:
        """The results of `f`, where nothing has to travel."""
        with automatic(self._grid):
            return self._evaluate([Bind()] * len(self._actions), weights)

    def _evaluate(self, actions: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        execution = Execution(self._grid)
        results = execution.run(self._jaxpr, actions, [*self._consts, *weights, *self._arguments])
        results = execution.arrays(results[: self._count], gather=False)
        if not is_explicit(self._grid):
            return results
        return [typed(self._grid, x, self._spec(i)) for i, x in enumerate(results)]

    def _spec(self, result: int) -> PartitionSpec:
        if not self._auto:
            aval: Any = self._jaxpr.outvars[result].aval
            return aval.sharding.spec
        fact = self._results[result]
        return self._grid.rows(fact if isinstance(fact, int) else None)


def _trace(
    grid: Grid, f: Callable[..., Any], arguments: tuple[Sequence[Any], ...], auto: bool
) -> tuple[bool, core.Jaxpr, list[Any]]:
    def bare(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    if auto and is_explicit(grid):
        arguments = jax.tree.map(bare, arguments)
    with automatic(grid, auto):
        return auto, *trace(f, *arguments)


def _origin(constant: Any) -> Origin:
    return Origin.DATA if isinstance(constant, jax.core.Tracer) else Origin.CONSTANT


def _can_travel(weight: jax.ShapeDtypeStruct) -> bool:
    """Whether it has elements, each of a whole number of bytes that an integer type has too."""
    if weight.size == 0:
        return False
    if jnp.issubdtype(weight.dtype, jnp.floating):
        return jnp.finfo(weight.dtype).bits >= 8
    if jnp.issubdtype(weight.dtype, jnp.integer):
        return jnp.iinfo(weight.dtype).bits >= 8
    return weight.dtype == jnp.bool


@jax.custom_vjp
def _first_order(master: jax.Array) -> jax.Array:
    """The identity, which refuses a second derivative: a weight's value would count as constant."""
    return master


@jax.custom_jvp
def _constant(master: jax.Array) -> jax.Array:
    return master


@_constant.defjvp
def _refuse(*_: Any) -> Any:
    raise ValueError(
        "A wrapped function can be differentiated only once with respect to its parameters. Take "
        "the inner derivative inside the function that you wrap."
    )


_first_order.defvjp(lambda master: (_constant(master), None), lambda _, gradient: (gradient,))
