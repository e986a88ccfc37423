"""Runs an operation on whole weights and the global batch, where an island would change it.

A `custom_vjp` is the usual case: its rule may mix rows, as fp8's scales do. Its forward and its
backward pass are traced, and run by `partial_sums`. A weight's gradient then comes out as one term
for each device, and goes to the weight's sink as an island's does.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from zeropp_jax._comm.route import Level, Route
from zeropp_jax._compat import prune
from zeropp_jax._interpreter import partial_sums
from zeropp_jax._interpreter.actions import Global
from zeropp_jax._interpreter.batch_dims import Origin
from zeropp_jax._interpreter.expression import ExpressionGraph, linearize
from zeropp_jax._interpreter.partial_sums import Terms, Value
from zeropp_jax._interpreter.partial_sums.analysis import is_large
from zeropp_jax._jaxpr.derivative import Derivative, has_tangent, zero_outputs
from zeropp_jax._jaxpr.primitives import shape_of, size_of
from zeropp_jax._pytree.tree import is_inexact
from zeropp_jax._sharding.explicit_axes import automatic
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._weights import derived, ops
from zeropp_jax._weights.barriers import island_barrier
from zeropp_jax._weights.weight import ReadyWeight, is_weight, sliced

Arrays = dict[int, Any]  # By the position of an input or of a result.


def run_global(
    mesh_info: MeshInfo,
    f: Callable[[list[Any]], Sequence[Any]],
    action: Global,
    operands: Sequence[Any],
    refetch: bool,
) -> list[Any]:
    """Calls `f` on arrays in place of `operands`. A result is an array or a `derived.Derived`."""
    graph, inputs = linearize(operands)
    batches = {id(x): batch for x, batch in zip(operands, action.operands, strict=True)}
    ready = {i: x for i, x in enumerate(inputs) if isinstance(x, ReadyWeight)}
    plain = {i: x for i, x in enumerate(inputs) if i not in ready}
    plain = {i: x.as_array(mesh_info, True) if is_weight(x) else x for i, x in plain.items()}
    shapes = [x.master.shape if is_weight(x) else jnp.shape(x) for x in inputs]
    known = list(map(Value.unknown, shapes, (batches.get(id(x), Origin.CONSTANT) for x in inputs)))
    routes = {i: x.route for i, x in ready.items()}
    sizes = action.sizes.union(x.master.size for x in ready.values())
    op = _Op(mesh_info, f, graph, action, routes, known, sizes, refetch)
    weights = {i: x.compute_weight for i, x in ready.items()}
    # Else the rule that made such an input would run, on zeros.
    live = graph.differentiable(len(inputs))
    plain = {i: x if i in live else lax.stop_gradient(x) for i, x in plain.items()}
    trained = {i: (x.master, x.grad_sink) for i, x in ready.items() if i in live}
    trained = {i: x for i, x in trained.items() if x[1] is not None}
    is_traced = any(isinstance(x, jax.core.Tracer) and is_inexact(x) for x in plain.values())
    if action.is_reverse_only or action.derived or not is_traced:
        results, sinks = op(weights, plain, trained)
        return [derived.Derived(x, sinks[i]) if i in sinks else x for i, x in enumerate(results)]

    # Plain autodiff takes the activations' derivative, which thus has a forward mode too.
    inputs = op.inputs(weights, plain)
    routes = {i: route.with_compute_level(Level.DEVICE) for i, route in routes.items()}
    op = dataclasses.replace(op, routes=routes)
    by_weights, _ = op({i: inputs[i] for i in routes}, lax.stop_gradient(plain), trained)
    pairs = zip(op.compute(inputs), by_weights, strict=True)
    return [_with_both_derivatives(x, y) if is_inexact(x) else x for x, y in pairs]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Saved:
    """What the backward pass needs to know of the forward pass.

    Attributes:
      derivative: The two passes.
      residuals: What is known of each residual.
      dtypes: Those of the trained weights' masters.
    """

    derivative: Derivative
    residuals: Sequence[Value]
    dtypes: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class _Op:
    """The static part of a global operation.

    Attributes:
      mesh_info: The devices.
      f: Computes the results from the operands.
      graph: Computes the operands from the inputs, which are whole weights and plain arrays.
      action: What analysis found.
      routes: Those of the inputs that are weights.
      known: What is known of each input.
      sizes: Those of the weights, as inputs and as operands.
      refetch: Whether to free the gathered weights, and gather them again in the backward pass.
    """

    mesh_info: MeshInfo
    f: Callable[[list[Any]], Sequence[Any]]
    graph: ExpressionGraph
    action: Global
    routes: dict[int, Route]
    known: Sequence[Value]
    sizes: frozenset[int]
    refetch: bool

    def __call__(self, weights: Arrays, plain: Arrays, trained: Arrays) -> tuple[list[Any], Arrays]:
        """Returns the results, and a sink for each derived one.

        Args:
          weights: The compute weights.
          plain: The other inputs.
          trained: The master and the sink of each weight that has one. Only gradients go there.
        """
        call = jax.custom_vjp(lambda *x: self._with_sinks(self.compute(self.inputs(*x[:2]))))
        call.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return call(weights, plain, trained)

    def inputs(self, weights: Arrays, plain: Arrays) -> list[Any]:
        """All-gathers the weights, and puts them in order with the other inputs."""
        if self._gathers and self.mesh_info.platform == "cpu":
            rows = {i: x for i, x in plain.items() if isinstance(self.known[i].batch, int)}
            weights, _ = _after(weights, lax.stop_gradient(rows))
        wholes = {i: ops.gather_whole(self.routes[i], sliced(x)) for i, x in weights.items()}
        return [x for _, x in sorted((wholes | plain).items())]

    def compute(self, inputs: Sequence[Any]) -> list[Any]:
        with automatic(self.mesh_info):
            return list(self.f(self.graph(inputs)))

    @property
    def _gathers(self) -> bool:
        return any(route.compute_level < Level.DEVICE for route in self.routes.values())

    def _with_sinks(self, results: list[Any]) -> tuple[list[Any], Arrays]:
        sinks = {i: derived.sink_for(self.mesh_info, results[i]) for i in self.action.derived}
        return results, sinks

    def _run(
        self, jaxpr: Any, known: Sequence[Value], inputs: list[Any]
    ) -> tuple[partial_sums.Analysis, list[Any]]:
        found = partial_sums.analyze(self.mesh_info, jaxpr, known, self.sizes)
        return found, partial_sums.run(self.mesh_info, jaxpr, found.actions, inputs)

    def _forward(self, *primals: Any) -> tuple[Any, Any]:
        weights, plain, trained = custom_vjp_primal_tree_values(primals)
        wrt = [i for i, x in primals[1].items() if x.perturbed and has_tangent(x.value)]
        wrt += [i for i, (master, sink) in primals[2].items() if master.perturbed or sink.perturbed]
        with automatic(self.mesh_info):
            inputs = self.inputs(weights, plain)
            derivative = Derivative.of(self.compute, inputs, wrt)
            jaxpr, count = derivative.forward, derivative.count
            found, outputs = self._run(jaxpr, self.known, derivative.consts + inputs)
            results = self._with_sinks(
                [partial_sums.summed(self.mesh_info, x) for x in outputs[:count]]
            )

        known, kept = found.outputs[count:], dict(enumerate(outputs[count:]))
        if self.refetch and self._gathers and not jaxpr.effects:
            large = [is_large(size_of(x), self.sizes) for x in jaxpr.outvars[count:]]
            kept = {
                i: x
                for i, x in kept.items()
                if not (large[i] and known[i].batch is Origin.CONSTANT)
            }
        saved = _Saved(derivative, known, {i: master.dtype for i, (master, _) in trained.items()})
        return results, (saved, kept, (weights, plain) if len(kept) < len(known) else None)

    def _backward(self, residuals: Any, cotangents: Any) -> tuple[None, Arrays, Arrays]:
        saved, kept, sources = residuals

        def describe(i: int, x: Any) -> Value:
            shape = shape_of(saved.derivative.forward.outvars[i])
            return Value.cotangent(shape, self.action.results[i], is_partial=isinstance(x, Terms))

        with automatic(self.mesh_info):
            given = self._cotangents(*cotangents)
            if sources:
                weights, given = _after(sources[0], given)
                kept = self._recompute(saved.derivative, kept, self.inputs(weights, sources[1]))
            jaxpr, consts = saved.derivative.backward(list(given), is_linear=self.action.is_linear)
            known = [*saved.residuals, *map(describe, given, given.values())]
            found, outputs = self._run(
                jaxpr, known, [*consts, *(x for _, x in sorted(kept.items())), *given.values()]
            )
            zeros = zero_outputs(jaxpr)
            gradients = {
                i: outputs[k] for k, i in enumerate(saved.derivative.wrt) if k not in zeros
            }
            is_sharded = found.sums_early or any(
                x.primitive.name == "shard_map" for x in jaxpr.eqns
            )
            return None, *self._delivered(gradients, saved.dtypes, is_sharded)

    def _cotangents(self, results: list[Any], sinks: Arrays) -> Arrays:
        """Returns those that are not zero. A derived weight has one in its sink too."""
        given = {i: x for i, x in enumerate(results) if not isinstance(x, SymbolicZero)}
        for i, terms in sinks.items():
            if not isinstance(terms, SymbolicZero):
                if i in given:
                    terms += partial_sums.as_terms(self.mesh_info, given[i]).array
                given[i] = Terms(terms.astype(results[i].dtype))
        return {i: x for i, x in sorted(given.items()) if has_tangent(jax.tree.leaves(x)[0])}

    def _recompute(self, derivative: Derivative, kept: Arrays, inputs: list[Any]) -> Arrays:
        """Makes the residuals that were not kept, which depend on no activation."""
        places = range(-derivative.count, len(derivative.forward.outvars) - derivative.count)
        missing = [i for i in places if i >= 0 and i not in kept]
        jaxpr = prune(derivative.forward, [i in missing for i in places])
        _, outputs = self._run(jaxpr, self.known, derivative.consts + inputs)
        return kept | dict(zip(missing, outputs, strict=True))

    def _delivered(
        self, gradients: Arrays, dtypes: dict[int, Any], is_sharded: bool
    ) -> tuple[Arrays, Arrays]:
        """Returns the cotangents of the plain inputs, and of each master and its sink."""
        plain: Arrays = dict.fromkeys(i for i in range(len(self.known)) if i not in self.routes)
        trained: Arrays = dict.fromkeys(dtypes, (None, None))
        for i, x in gradients.items():
            if i in plain:
                plain[i] = jnp.asarray(partial_sums.summed(self.mesh_info, x))
            elif isinstance(x, Terms):
                trained[i] = None, ops.reduce_to_sink(self.routes[i], x.array)
            else:
                if not is_sharded:  # Or XLA might split all that leads to it as the master is.
                    x = self.mesh_info.constrain(x, self.routes[i].layout.whole_spec)
                trained[i] = x.astype(dtypes[i]), None
        return plain, trained


def _after(weights: Arrays, activations: Arrays) -> tuple[Arrays, Arrays]:
    """Holds back the weights' all-gathers until the activations exist."""
    held, passed = island_barrier(list(weights.values()), list(activations.values()))
    return dict(zip(weights, held, strict=True)), dict(zip(activations, passed, strict=True))


@jax.custom_jvp
def _with_both_derivatives(x: jax.Array, _: jax.Array) -> jax.Array:
    """Returns `x`, whose derivative becomes the sum of both arguments'."""
    return x


@functools.partial(_with_both_derivatives.defjvp, symbolic_zeros=True)
def _add_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    live = [x for x in tangents if not isinstance(x, SymbolicZero)]
    return _with_both_derivatives(*primals), functools.reduce(lax.add, live) if live else tangents[
        0
    ]
