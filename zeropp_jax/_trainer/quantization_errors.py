"""Measures what a plan's codecs do to each leaf of a user's own model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from zeropp_jax._comm.route import make_route
from zeropp_jax._comm.wire import Packed
from zeropp_jax._optim import gradient_notes
from zeropp_jax._params.rounding import rounded
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.trainable import CAST
from zeropp_jax._sharding.explicit_axes import run_automatically
from zeropp_jax._step.leaves import Leaf, type_of
from zeropp_jax._tables import as_table
from zeropp_jax._trainer.flat import Flat
from zeropp_jax._trainer.step import Step


@dataclasses.dataclass(frozen=True)
class QuantizationErrors:
    """Relative L2 errors by path. It prints as a table, with the worst gradient first.

    Attributes:
      weights: Of what the loss sees, against the master in the compute dtype.
      gradients: Of each trained leaf's gradient, against that of the same step without codecs. The
        weights' errors are part of it.
    """

    weights: dict[str, float]
    gradients: dict[str, float]

    def __str__(self) -> str:
        def row(path: str) -> tuple[str, str, str]:
            gradient = f"{self.gradients[path]:.2%}" if path in self.gradients else "-"
            return path or "params", f"{self.weights[path]:.2%}", gradient

        paths = sorted(self.weights, key=lambda path: -self.gradients.get(path, -1))
        return as_table([("leaf", "weight error", "gradient error"), *map(row, paths)])

    __repr__ = __str__


def measure(
    step: Step, options: dict[str, Any], state: Flat, arguments: Flat
) -> QuantizationErrors:
    """Takes one batch's gradients with and without the codecs. The state stays as it is."""
    plan = step.plan
    exact_step = dataclasses.replace(step, plan=plan.without_codecs())

    def errors(state: Flat, arguments: Flat) -> Any:
        found = step.gradient(state.build(), *arguments.build())
        exact = exact_step.gradient(state.build().replace(weight_copy=None), *arguments.build())
        leaves = [x for x in found.call.leaves if x.role in CAST]

        def compare(weights: list[Any], got: Any, want: Any) -> Any:
            pairs = zip(leaves, weights, strict=True)
            seen = {leaf.path: _weight_error(plan, leaf, *x) for leaf, x in pairs}
            return seen, jax.tree.map(_distance, got, want)

        weights = [(x.array, x.copy) for x in leaves]
        specs = lambda out: [jax.P()] * len(jax.tree.leaves(out))  # noqa: E731
        return run_automatically(
            plan.mesh_info, compare, specs, weights, found.leaves, exact.leaves
        )

    with gradient_notes.recording(False):
        found = jax.jit(errors, compiler_options=options)(state, arguments)
    return QuantizationErrors(*jax.tree.map(float, jax.device_get(found)))


def _weight_error(plan: Plan, leaf: Leaf, master: jax.Array, copy: jax.Array | None) -> jax.Array:
    """Encodes and decodes each device's shard of what the step reads, as its route would."""
    dtype, layout = type_of(plan, leaf).dtype, plan.layout(leaf.path, master)
    seen = master if copy is None else copy
    if leaf.route and isinstance(leaf.route.weights, Packed):
        codec, shard = leaf.route.weights.codec, layout.shard()
        form = make_route(shard, seen.dtype, dtype, codec, (None, None), force_codecs=True).weights

        def round_trip(x: jax.Array) -> jax.Array:
            wire = form.encode(shard.to_rows(x), shard.rows)
            return shard.from_rows(form.decode_sum(wire[None], shard.rows, dtype))

        seen = plan.mesh_info.per_device(round_trip, layout.spec, layout.spec)(seen)
    return _distance(rounded(seen, dtype), rounded(master, dtype))


def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (got, want))
    off, size = (jnp.sqrt(jnp.sum(jnp.abs(x) ** 2)) for x in (got - want, want))
    return jnp.where(off == 0, 0, off / size)
