"""All that differs between the supported versions of JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def scan_arity(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr and the values of its `constvars`, which JAX 0.10 keeps in a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def trace(f: Callable[..., Any], *args: Any) -> tuple[core.Jaxpr, list[Any], Any]:
    """`f`, the constants that it takes before its own arguments, and the shapes that it returns."""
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
    """A jaxpr with only these outputs, and no dead code. It keeps all its inputs."""
    return partial_eval.dce_jaxpr(jaxpr, list(wanted), instantiate=True)[0]


def compiler_options(platform: str) -> dict[str, Any]:
    """XLA's options come and go, and one that it does not know is an error."""
    if platform != "cpu":
        return {}
    options = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    if jax.__version_info__ >= (0, 11):
        options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return options
