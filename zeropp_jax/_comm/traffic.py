"""Counts the bytes that the collectives of a traced program communicate, for the report."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core

from zeropp_jax._compat import open_jaxpr, prune, trace
from zeropp_jax._jaxpr.primitives import bytes_of
from zeropp_jax._sharding.mesh_info import MeshInfo

_COLLECTIVES = ("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter")
HEALING = "copy_healing"  # The name of the scope in which masters replace a weight copy.
# The names of the scopes in which the plan's own collectives run.
PLANNED = (
    "weights_cross_node",
    "weights_in_node",
    "gradients_in_node",
    "gradients_cross_node",
    "gradients_to_copies",
    "replicated_user_axes",
    "copy_checks",
)


def received_bytes(mesh_info: MeshInfo, f: Callable[..., Any], *args: Any) -> tuple[int, int]:
    """Returns the bytes that one device receives in `f(*args)`, from its node and from others.

    A `cond` counts as its busiest branch, and a `while` as one iteration. The all-gathers that
    replace a stale weight copy are left out.
    """

    def count(jaxpr: Any) -> np.ndarray:
        received = np.zeros(2, np.int64)
        for eqn in open_jaxpr(jaxpr)[0].eqns:
            name = eqn.primitive.name
            if HEALING in str(eqn.source_info.name_stack):
                continue
            inner = [count(body) for body in core.jaxprs_in_params(eqn.params)]
            if name in _COLLECTIVES:
                axes = eqn.params["axis_name"]
                axes = axes if isinstance(axes, tuple) else (axes,)
                if set(axes) <= set(mesh_info.mesh.axis_names):
                    peers = mesh_info.count(axes)
                    across = not set(axes).isdisjoint(mesh_info.inter_node_axes)
                    whole = max(map(bytes_of, [eqn.invars[0], eqn.outvars[0]]))
                    received[int(across)] += whole // peers * (peers - 1)
            elif name == "cond":
                received += np.max(inner, axis=0)
            else:
                received += sum(inner) * (eqn.params["length"] if name == "scan" else 1)
        return received

    jaxpr, *_ = trace(f, *args)
    in_node, cross_node = count(prune(jaxpr, [True] * len(jaxpr.outvars))).tolist()
    return in_node, cross_node
