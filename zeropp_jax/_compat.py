"""All that differs between the supported versions of JAX. XLA refuses options it does not know."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def scan_arity(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """Returns a jaxpr and the values of its `constvars`, which JAX 0.10 keeps in a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def trace(f: Callable[..., Any], *args: Any) -> tuple[core.Jaxpr, list[Any], Any]:
    """Traces `f`. Returns its jaxpr, the constants that are its first inputs, and its shapes."""
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    jaxpr, consts = open_jaxpr(closed)
    if hasattr(partial_eval, "convert_constvars_jaxpr"):
        jaxpr = partial_eval.convert_constvars_jaxpr(jaxpr)
    else:
        jaxpr = jaxpr.replace(
            constvars=[],
            invars=[*jaxpr.constvars, *jaxpr.invars],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
    return jaxpr, consts, shapes


def prune(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> core.Jaxpr:
    """Drops the outputs that are not `wanted` from a jaxpr, and its dead code, but no input."""
    return partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=True)[0]


def register_dce(primitive: core.Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """Registers a primitive's rule for dead-code elimination.

    `rule` takes which results are used, and the equation. Newer versions of JAX pass more.
    """
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def cpu_options() -> dict[str, Any]:
    """Returns the options that keep XLA's CPU back end from holding all layers' weights at once."""
    if jax.__version_info__ < (0, 11):
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def overlap_options(*, start_early: bool) -> dict[str, Any]:
    """Returns XLA's options for GPUs that overlap communication with compute.

    Args:
      start_early: Whether a collective starts as soon as it can, and not just in time for a fast
        link. Of two that share a link and a layer, one would then get all of that layer's time.
    """
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # If a layer's in-node all-gathers were combined, its first matmul would wait for all.
        "xla_gpu_all_gather_combine_threshold_bytes": 2**20,
    }
    if jax.__version_info__ < (0, 11):
        return options
    # In-node collectives get a stream of their own, and do not queue behind a cross-node one.
    options["xla_gpu_collective_domain_assignment"] = "scale_up_fabric"
    options["xla_gpu_pipeline_all_gather"] = "COLLECTIVE_PIPELINING_MODE_EXPLICIT"
    if start_early:
        options["xla_gpu_experimental_collective_start_as_early_as_possible"] = True
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 2  # Or that is ignored.
    return options
