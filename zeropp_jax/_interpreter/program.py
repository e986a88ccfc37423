"""The interpreter's entry point: analyses a traced function, and then runs it on routed weights."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zeropp_jax._comm.route import Route
from zeropp_jax._interpreter.abstract import AbstractWeight
from zeropp_jax._interpreter.actions import Bind
from zeropp_jax._interpreter.analysis import analyze
from zeropp_jax._interpreter.batch_dims import AbstractArray, Origin
from zeropp_jax._interpreter.execution import Execution
from zeropp_jax._interpreter.prefetch_queue import PrefetchQueue
from zeropp_jax._interpreter.trace import Trace
from zeropp_jax._interpreter.usage import summarize
from zeropp_jax._jaxpr import checkify
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.tree import batch_dim_of
from zeropp_jax._sharding.explicit_axes import automatic, is_explicit, typed, untyped
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.ops import first_order
from zeropp_jax._weights.weight import PendingWeight, Weight, ready_hoisted


class Program:
    """A traced `f(weights, batch, rest)`, with a decision on how to run each of its equations.

    If the plan is a no-op, every operation runs unchanged. A result that only repeats an argument
    comes back as `None`.

    Args:
      plan: The plan.
      trace: The function.
      weights: The types of its weights.
      batch: Its batch, or the types of that.
      rest: The same for its other arrays.
      trained: The positions of the weights that have gradients.
      plain: Those of the weights that are replicated, and so are ordinary arrays.
      outside: The positions, among all inputs of the jaxpr, of other arrays that are weights too.
        They follow the `weights` in every list.
      is_gradient: Whether it is only ever differentiated in reverse mode.

    Attributes:
      usages: How `f` uses each weight.
      is_new: For each result, whether it is computed.
      from_masters: For each, whether it is computed from masters and not from compute weights.
    """

    def __init__(
        self,
        plan: Plan,
        trace: Trace,
        weights: Sequence[jax.ShapeDtypeStruct],
        batch: Sequence[Any],
        rest: Sequence[Any],
        *,
        trained: Collection[int] = (),
        plain: Collection[int] = (),
        outside: Collection[int] = (),
        is_gradient: bool = False,
    ) -> None:
        mesh_info, batch_dim = plan.mesh_info, plan.batch_dim
        self._mesh_info, self._dtypes = mesh_info, [weight.dtype for weight in weights]
        self._jaxpr, consts, self._auto = trace.jaxpr, trace.closure, trace.is_auto
        self._closure, self._rest, self.is_new = consts, rest, trace.is_new
        self._plain, self._outside = plain, list(outside)

        def size(x: Any) -> int | None:
            dim = batch_dim_of(x, batch_dim)
            return None if dim is None or x.shape[dim] % mesh_info.size else x.shape[dim]

        def abstract(x: Any, is_batched: bool, origin: Origin) -> AbstractArray:
            dim = batch_dim_of(x, batch_dim)
            return dim if dim is not None and size(x) is not None and is_batched else origin

        # Without a batch among its arguments, a function has usually closed over one.
        batch_size = next(filter(None, map(size, batch or consts)), None)
        inputs = [
            *(abstract(x, not batch and size(x) == batch_size, _origin(x)) for x in consts),
            *(
                Origin.CONSTANT if i in plain else _abstract_weight(i, x)
                for i, x in enumerate(weights)
            ),
            *(abstract(x, True, Origin.DATA) for x in batch),
            *(abstract(x, size(x) == batch_size, Origin.DATA) for x in rest),
        ]
        for i in outside:
            aval: Any = self._jaxpr.invars[i].aval
            inputs[i] = _abstract_weight(len(self._dtypes), aval)
            self._dtypes.append(aval.dtype)
        self._actions, self._results, uses = analyze(
            mesh_info, batch_size, () if plan.is_noop else trained, is_gradient, self._jaxpr, inputs
        )
        if plan.is_noop:
            self._actions = (Bind(gather=False),) * len(self._actions)
        self.usages = summarize(uses, len(self._dtypes))
        self.from_masters = [
            isinstance(x, AbstractWeight) and not x.is_derived for x in self._spread(self._results)
        ]

    def weights(self, leaves: Mapping[int, tuple[Any, Route | None, Any]]) -> list[Weight]:
        """Makes the weights for `evaluate`, and all-gathers those whose schedules are hoisted.

        Args:
          leaves: By position: the master, its route or `None`, and any copy that the route reads.
        """
        mesh_info = self._mesh_info

        def weight(dtype: Any, master: Any, route: Route | None, copy: Any) -> Weight:
            master = untyped(mesh_info, master)
            if route is None:
                return Weight(master, dtype)
            master = master if route.grad_sink_level is None else first_order(master)
            source = untyped(mesh_info, copy).astype(dtype) if route.copy_level else None
            return PendingWeight(master, dtype, route, source)

        with automatic(mesh_info):
            return ready_hoisted([weight(self._dtypes[i], *x) for i, x in leaves.items()])

    def evaluate(
        self, weights: list[Weight], batch: list[Any], rest: list[Any], accumulator: GradAccumulator
    ) -> list[Any]:
        """Runs `f` with these weights, and returns its results on Auto mesh axes."""
        by_use = sorted(zip(self.usages, weights, strict=True), key=lambda x: x[0].use_order)
        prefetches = PrefetchQueue([weight for _, weight in by_use])
        execution = Execution(self._mesh_info, accumulator=accumulator, prefetches=prefetches)
        with automatic(self._mesh_info):
            count = len(weights) - len(self._outside)
            inputs = [*self._closure, *weights[:count], *batch, *rest]
            for i in self._plain:
                inputs[len(self._closure) + i] = weights[i].as_array(self._mesh_info, False)
            for i, weight in zip(self._outside, weights[count:], strict=True):
                inputs[i] = weight
            if checkify.is_checking() and (plain := checkify.without_prints(self._jaxpr)):
                constant = jax.tree.map(jax.lax.stop_gradient, inputs)
                unchanged = [Bind(gather=False)] * len(plain.eqns)
                Execution(self._mesh_info).run(plain, unchanged, constant)
            results = execution.run(self._jaxpr, self._actions, inputs)
            return self._spread(execution.arrays(results, gather=False))

    def typed(
        self, results: Sequence[Any], masters: Sequence[jax.Array], stacked: Collection[int] = ()
    ) -> list[Any]:
        """Moves results to the user's mesh. Those in `stacked` have a new first dimension."""
        if not is_explicit(self._mesh_info):
            return list(results)
        computed = zip(self._results, self._jaxpr.outvars, strict=True)
        specs = self._spread([self._spec(result, var.aval, masters) for result, var in computed])
        specs = [jax.P(None, *x) if i in stacked else x for i, x in enumerate(specs)]
        pairs = zip(results, specs, strict=False)
        return [None if x is None else typed(self._mesh_info, x, spec) for x, spec in pairs]

    def _spec(self, result: Any, aval: Any, masters: Sequence[jax.Array]) -> PartitionSpec:
        """Chooses how a result is split on Explicit axes. New state is split like the old."""
        if isinstance(result, AbstractWeight):
            peers: Sequence[Any] = [masters[x.leaf] for x in result.sources]
        elif not self._auto:
            return aval.sharding.spec
        elif isinstance(result, int):
            return self._mesh_info.batch_spec(result)
        else:
            peers = self._rest
        return next((jax.typeof(x).sharding.spec for x in peers if x.shape == aval.shape), jax.P())

    def _spread(self, computed: Sequence[Any]) -> list[Any]:
        remaining = iter(computed)
        return [next(remaining) if is_new else None for is_new in self.is_new]


def _origin(constant: Any) -> Origin:
    return Origin.DATA if isinstance(constant, jax.core.Tracer) else Origin.CONSTANT


def can_be_sent(x: Any) -> bool:
    """Says whether an array's elements can be sent as unsigned integers, or packed into bytes."""
    is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
    return x.size > 0 and is_real and jax.dtypes.itemsize_bits(x.dtype) in (2, 4, 8, 16, 32, 64)


def _abstract_weight(position: int, x: jax.ShapeDtypeStruct) -> AbstractWeight:
    return AbstractWeight.of_leaf(position, x.shape, opaque=not can_be_sent(x))
