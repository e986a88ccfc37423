"""Trains a small model for a few steps on the whole mesh, and on one device with plain JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from zeropp_jax._zero import Zero

_STEPS, _LAYERS, _ROWS = 5, 3, 8
_LEAST_WIDTH = 256
_OPTIMIZER = optax.sgd(0.5)  # Unlike Adam, it shows a gradient that has the wrong scale.


def check(mesh: Mesh, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields each plan's losses, and how far its change to the weights is from one device's."""
    width, rng = _LEAST_WIDTH + -_LEAST_WIDTH % mesh.size, np.random.default_rng(0)
    start = rng.standard_normal((_LAYERS, width, width), np.float32) / width**0.5
    batch = rng.standard_normal((_ROWS * mesh.size, width), np.float32)
    rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    sharded = jax.make_array_from_callback(batch.shape, rows, batch.__getitem__)
    wanted, wanted_losses = _train(jax.value_and_grad(_loss), jnp.asarray(start), batch, {})
    change = np.asarray(wanted) - start
    # Each plan with the error that it may have. One round of int4 is off by about a tenth.
    plans = {
        "ZeRO-3": (Zero(mesh, **options), 1e-3),
        "ZeRO++": (Zero.plus_plus(mesh, force_codecs=True, **options), 0.25),
    }
    for name, (zero, limit) in plans.items():
        params = zero.shard_params(start)
        params, losses = _train(zero.value_and_grad(_loss), params, sharded, zero.compiler_options)
        off = process_allgather(params, tiled=True) - start - change
        error = float(np.linalg.norm(off) / np.linalg.norm(change))
        yield dict(
            plan=name, losses=losses, one_device_losses=wanted_losses, error=error, limit=limit
        )


def _loss(layers: jax.Array, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
        return jnp.tanh(jnp.dot(x, w, precision="highest")), None

    return jnp.square(jax.lax.scan(layer, x, layers)[0] - jnp.tanh(x)).mean()


def _train(
    value_and_grad: Callable[..., Any], params: Any, batch: Any, compiler_options: dict[str, Any]
) -> tuple[jax.Array, list[float]]:
    @jax.jit(compiler_options=compiler_options)
    def step(params: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        loss, grads = value_and_grad(params, batch)
        updates, _ = _OPTIMIZER.update(grads, _OPTIMIZER.init(params))
        return optax.apply_updates(params, updates), loss

    losses = []
    for _ in range(_STEPS):
        params, loss = step(params, batch)
        losses.append(float(loss))
    return params, losses
