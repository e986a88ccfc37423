"""Runs a function on the unquantized weights, for a batch with any number of rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from zeropp_jax._batch.shard import shard_batch
from zeropp_jax._plan import Plan
from zeropp_jax._pytree.flax_boxes import nnx
from zeropp_jax._pytree.nnx_graph import Graph, is_node
from zeropp_jax._pytree.tree import PyTree, batch_dim_of, is_key, split_arrays
from zeropp_jax._sharding import multihost
from zeropp_jax._step.wrap import wrap
from zeropp_jax._trainer import linen
from zeropp_jax._trainer.flat import Flat, changes_of, flatten
from zeropp_jax._trainer.step import Step


def evaluator(step: Step, options: dict[str, Any]) -> Callable[..., Flat]:
    """Returns a jitted `(f, params, arguments)` to `f`'s result and its changes to `arguments`."""
    plan = step.plan.without_codecs()

    @functools.partial(jax.jit, static_argnums=0, compiler_options=options)
    def evaluate(f: Callable[..., Any], flat: Flat, arguments: Flat) -> Flat:
        params, given = flat.build(), arguments.build()
        for module in filter(is_node, jax.tree.leaves(params, is_leaf=is_node)):
            if isinstance(module, nnx().Module):
                module.eval()

        def joined(weights: Any, batch: Any, collections: Any, /, *rest: Any, **kwargs: Any) -> Any:
            return f(linen.join(weights, collections), batch, *rest, **kwargs)

        (batch, rest, kwargs), objects = given, Graph(given)
        weights, collections = step.mutable.split(params)
        out = wrap(plan, joined, step.mask(params))(weights, batch, collections, *rest, **kwargs)
        return flatten((out, changes_of(objects)))

    return evaluate


def shard_any_batch(plan: Plan, batch: PyTree) -> PyTree:
    """Does as `shard_batch`, but the processes may have any numbers of rows, even none."""
    mesh_info, (arrays, rebuild) = plan.mesh_info, split_arrays(batch)
    dims = [
        batch_dim_of(x, plan.batch_dim, keys=True) if multihost.is_own(mesh_info, x) else None
        for x in arrays
    ]
    own = [x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None]
    if not own:
        return shard_batch(mesh_info, batch, plan.batch_dim)
    counts = np.array(list(multihost.from_each_process(mesh_info, own).values()))
    if (counts == own).all() and not (counts % mesh_info.mesh.local_mesh.size).any():
        return shard_batch(mesh_info, batch, plan.batch_dim)
    columns = iter(counts.T)

    def joined(x: Any, dim: int | None) -> Any:
        if dim is None:
            return x
        whole = _all_rows(multihost.on_host(x), dim, next(columns))
        is_even = whole.shape[dim] % mesh_info.size == 0
        sharding = mesh_info.sharding(mesh_info.batch_spec(dim if is_even else None))
        made = multihost.from_whole(whole, sharding)
        return jax.random.wrap_key_data(made, dtype=x.dtype) if is_key(x) else made

    return shard_batch(mesh_info, rebuild(map(joined, arrays, dims)), plan.batch_dim)


def _all_rows(x: np.ndarray, dim: int, counts: np.ndarray) -> np.ndarray:
    """Gives each process the rows of all, of which each has its entry in `counts`."""
    rows = np.moveaxis(x, dim, 0)
    padded = np.pad(rows, [(0, counts.max() - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    parts = multihost_utils.process_allgather(padded[None], tiled=True)
    return np.moveaxis(np.concatenate([x[:n] for x, n in zip(parts, counts, strict=True)]), 0, dim)
