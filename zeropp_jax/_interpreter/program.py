"""A function of parameters, analysed and ready to run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zeropp_jax._comm.route import Route
from zeropp_jax._interpreter.abstract import AbstractWeight
from zeropp_jax._interpreter.actions import Bind
from zeropp_jax._interpreter.analysis import Analysis
from zeropp_jax._interpreter.batch_dims import Origin, Rows
from zeropp_jax._interpreter.execution import Execution
from zeropp_jax._interpreter.prefetch_queue import PrefetchQueue
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._interpreter.usage import summarize
from zeropp_jax._jaxpr import checkify
from zeropp_jax._pytree.tree import batch_dim_of
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, typed, untyped
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.ops import without_derivative
from zeropp_jax._weights.weight import Timing, Weight, ready_together


class Program:
    """A traced `f(weights, batch, rest)`. A result that is not new comes back as `None`.

    With `idle`, nothing has to travel, and every operation runs as it is.

    Attributes:
      usages: How `f` uses each weight.
      is_new: For each result, whether it is computed.
      from_masters: For each, whether it is computed from masters and not from fetched weights.
    """

    def __init__(
        self,
        mesh_info: MeshInfo,
        trace: Trace,
        weights: Sequence[jax.ShapeDtypeStruct],
        batch: Sequence[Any],
        rest: Sequence[Any],
        batch_dim: int,
        idle: bool,
    ) -> None:
        self._mesh_info, self._dtypes = mesh_info, [weight.dtype for weight in weights]
        self._jaxpr, consts, self._auto = trace.jaxpr, trace.closure, trace.is_auto
        self._closure, self._rest, self.is_new = consts, rest, trace.is_new

        def size(x: Any) -> int | None:
            dim = batch_dim_of(x, batch_dim)
            return None if dim is None or x.shape[dim] % mesh_info.size else x.shape[dim]

        def fact(x: Any, has_rows: bool, origin: Origin) -> Rows:
            dim = batch_dim_of(x, batch_dim)
            return dim if dim is not None and size(x) is not None and has_rows else origin

        # Without a batch among its arguments, a function has usually closed over one.
        rows = next(filter(None, map(size, batch or consts)), None)
        facts = [
            *(fact(x, not batch and size(x) == rows, _origin(x)) for x in consts),
            *(
                AbstractWeight.of_leaf(i, w.shape, opaque=not _can_travel(w))
                for i, w in enumerate(weights)
            ),
            *(fact(x, True, Origin.DATA) for x in batch),
            *(fact(x, size(x) == rows, Origin.DATA) for x in rest),
        ]
        analysis = Analysis(mesh_info, rows)
        self._actions, self._results = analysis.walk(self._jaxpr, facts)
        analysis.leave_sharded(self._results)
        if idle:
            self._actions = (Bind(gather=False),) * len(self._actions)
        self.usages = summarize(analysis.uses, len(weights))
        self.from_masters = [isinstance(x, AbstractWeight) for x in self._spread(self._results)]

    def weights(self, leaves: Mapping[int, tuple[Any, Route | None, Timing, Any]]) -> list[Weight]:
        """Weights, with all that can be made before `f` starts.

        Args:
          leaves: By position: the master, its route and timing, and any copy that the route reads.
        """
        mesh_info, weights = self._mesh_info, []
        with automatic(mesh_info):
            for position, (master, route, timing, copy) in leaves.items():
                master, dtype = untyped(mesh_info, master), self._dtypes[position]
                if route is not None and route.sink is not None:
                    master = _first_order(master)
                copy = untyped(mesh_info, copy).astype(dtype) if route and route.copy else None
                weights.append(Weight(master, None, None, dtype, route, copy, timing=timing))
            return ready_together(weights)

    def evaluate(
        self,
        weights: Sequence[Weight],
        batch: Sequence[Any],
        rest: Sequence[Any],
        accumulator: GradAccumulator,
    ) -> list[Any]:
        """The results of `f`, on Auto axes."""
        prefetches = PrefetchQueue(weights, [usage.stop for usage in self.usages])
        execution = Execution(self._mesh_info, accumulator=accumulator, prefetches=prefetches)
        with automatic(self._mesh_info):
            inputs = [*self._closure, *weights, *batch, *rest]
            if checkify.is_checking() and (plain := checkify.without_prints(self._jaxpr)):
                constant = jax.tree.map(jax.lax.stop_gradient, inputs)
                Execution(self._mesh_info).run(
                    plain, [Bind(gather=False)] * len(plain.eqns), constant
                )
            results = execution.run(self._jaxpr, self._actions, inputs)
            return self._spread(execution.arrays(results, gather=False))

    def typed(
        self, results: Sequence[Any], masters: Sequence[jax.Array], stacked: Collection[int] = ()
    ) -> list[Any]:
        """Those results on the user's axes. The ones in `stacked` have a new first dimension."""
        if not is_explicit(self._mesh_info):
            return list(results)
        specs = self._spread([self._spec(i, masters) for i in range(len(self._results))])
        return [
            None if x is None else typed(self._mesh_info, x, jax.P(*[None] * (i in stacked), *spec))
            for i, (x, spec) in enumerate(zip(results, specs, strict=False))
        ]

    def _spec(self, result: int, masters: Sequence[jax.Array]) -> PartitionSpec:
        """How a result is split on Explicit axes. New state is split as the old is."""
        fact, aval = self._results[result], cast(Any, self._jaxpr.outvars[result].aval)
        peers = (
            [masters[x.leaf] for x in fact.sources]
            if isinstance(fact, AbstractWeight)
            else self._rest
        )
        if not self._auto and not isinstance(fact, AbstractWeight):
            return aval.sharding.spec
        if isinstance(fact, int):
            return self._mesh_info.batch_spec(fact)
        return next((jax.typeof(x).sharding.spec for x in peers if x.shape == aval.shape), jax.P())

    def _spread(self, computed: Sequence[Any]) -> list[Any]:
        remaining = iter(computed)
        return [next(remaining) if is_new else None for is_new in self.is_new]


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


_constant = without_derivative(
    "A wrapped function can be differentiated only once with respect to its parameters."
)
_first_order.defvjp(lambda master: (_constant(master), None), lambda _, gradient: (gradient,))
