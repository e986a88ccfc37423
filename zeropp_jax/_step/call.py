"""One call of a user's function under a plan."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zeropp_jax._interpreter import Casts, Program, Trace
from zeropp_jax._params import weight_copy
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import Role
from zeropp_jax._pytree.tree import batch_dim_of
from zeropp_jax._sharding.explicit_axes import constrained, is_explicit
from zeropp_jax._step.arguments import Arguments
from zeropp_jax._step.leaves import Leaf, is_rounded, kept_in_float32, leaves_of, routed, type_of
from zeropp_jax._step.microbatches import Microbatch, Microbatches
from zeropp_jax._weights.accumulator import GradAccumulator
from zeropp_jax._weights.weight import Weight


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
        copy = kwargs.pop("weight_copy", None)
        self.arguments = given = Arguments(plan, f, trainable, params, args, kwargs)
        self.leaves = leaves_of(plan, given.weights, copy)
        self.microbatch: Microbatch | None = None
        if microbatches.count > 1 or microbatches.carry:
            self.microbatch = Microbatch(plan, given, self._types(), microbatches)
        self.program = program = self._trace()
        if program is None:
            return
        refreshed = copy is not None and copy._refreshed
        lossless = plan.is_noop or not (plan.weight_codec or refreshed)
        _, exact = given.separate([lossless or x for x in program.from_masters])
        given.changes.refuse_rounded(given.separate(program.is_new)[1], exact)
        if plan.is_noop:
            pairs = zip(self.leaves, program.usages, strict=True)
            self.leaves = [dataclasses.replace(x, usage=usage) for x, usage in pairs]
        else:
            accumulating = self.microbatch is not None
            self.leaves = routed(plan, self.leaves, program.usages, accumulating=accumulating)

    @property
    def uneven_rows(self) -> int | None:
        """The number of the batch's rows, if the devices cannot share them equally."""
        dims = ((x, batch_dim_of(x, self.plan.batch_dim)) for x in self.arguments.batch)
        sizes = [(x.size, x.shape[dim]) for x, dim in dims if dim is not None]
        return (
            max(sizes)[1] if sizes and all(n % self.plan.mesh_info.size for _, n in sizes) else None
        )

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
            results = self.program.evaluate(weights, given.batch, given.rest, GradAccumulator())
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
                x = weight_copy.as_if_copied(self.plan, leaf.path, x)
            if self.plan.is_noop:
                return x if isinstance(x, jax.Array) else jnp.asarray(x)
            return constrained(self.plan.mesh_info, x, leaf.layout.spec)

        return list(map(master, self.leaves))

    def weights(self, masters: Iterable[tuple[int, jax.Array]]) -> list[Weight]:
        """The weights for these masters, each given with its leaf's position."""
        assert self.program is not None
        leaves = ((i, master, self.leaves[i]) for i, master in masters)
        return self.program.weights({i: (m, x.route, x.timing, x.copy) for i, m, x in leaves})

    def program_of(self, trace: Trace) -> Program:
        plan = self.plan
        return Program(plan.mesh_info, trace, *self._arguments(), plan.batch_dim, plan.is_noop)

    def _arguments(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Those of the traced function, or their types."""
        if self.microbatch is None:
            return self._types(), self.arguments.batch, self.arguments.rest
        batch, rest = self.microbatch.arguments()
        return self._types(), batch, rest + self.microbatch.extras()

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        return [type_of(self.plan, leaf) for leaf in self.leaves]

    def _trace(self) -> Program | None:
        plan, given, part = self.plan, self.arguments, self.microbatch
        rounds_frozen = any(x.role is Role.FROZEN and is_rounded(plan, x) for x in self.leaves)
        is_plain = not (part or rounds_frozen or given.has_objects or is_explicit(plan.mesh_info))
        if plan.is_noop and is_plain:
            return None
        trace = part.trace if part else Trace.of(plan.mesh_info, given, *self._arguments())
        if rounds_frozen and (kept := kept_in_float32(plan, self.leaves, trace)):
            self.leaves = [kept.get(i, leaf) for i, leaf in enumerate(self.leaves)]
            trace = Casts(trace, kept).retraced(plan.mesh_info, *self._arguments())
        return self.program_of(trace)
