"""Measures how much device memory offloading AdamW frees in a GPT's step.

By default that is read from the step as compiled for H100s. With `--run` it is measured on this
machine's first device, with the step's time.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import zeropp_jax as zpp
from lib import h100, hlo
from lib.steps import GPT, by_rows

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
STEPS = 8


def jit_step(zero: zpp.Zero, loss: Any, tx: Any) -> Any:
    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = zero.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1), compiler_options=zero.compiler_options)


def compile_step(
    zero: zpp.Zero, loss: Any, params: Any, batch: Any, tx: Any, *, offload: bool
) -> jax.stages.Compiled:
    """Compiles a step with the sharded optimizer `tx`, whose state is on the host if `offload`."""

    def pinned(x: Any) -> Any:
        return x.update(sharding=h100.Pinned(zero.mesh, x.sharding.spec)) if x.ndim else x

    params = zero.abstract(params)
    state = zero.abstract(jax.eval_shape(tx.init, params))
    batch = jax.ShapeDtypeStruct(batch.shape, batch.dtype, sharding=by_rows(zero))
    state = jax.tree.map(pinned, state) if offload else state
    return jit_step(zero, loss, tx).lower(params, state, batch).compile()


def train(model: GPT, *, offload: bool) -> tuple[list[float], float]:
    """Trains a few steps on one device, and returns their losses and their median time."""
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=jax.devices()[:1]), compute_dtype=jnp.bfloat16)
    tokens = np.random.default_rng(0).integers(0, model.vocabulary, (1, model.context + 1))
    params = zero.init(model.init, jax.random.key(0), tokens[:, 1:])
    tx = zero.shard_optimizer(OPTIMIZER, offload=offload)
    state, step, batch = tx.init(params), jit_step(zero, model.loss, tx), zero.shard_batch(tokens)
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    return losses, statistics.median(seconds[1:])


def measure(model: GPT, count: int) -> None:
    device, losses = jax.devices()[0], []
    print(f"{count:,} parameters, with {8 * count / 1e9:.2f} GB of state,", end=" ")
    print(f"on one {device.device_kind}, JAX {jax.__version__}\n")
    print("| State | Peak GB | Milliseconds a step | First loss | Last loss |")
    print("|---" * 5 + "|")
    for offload in (True, False):  # The allocator's peak never falls, so the lower one goes first.
        own, seconds = train(model, offload=offload)
        memory = device.memory_stats()
        peak = f"{memory['peak_bytes_in_use'] / 1e9:.2f}" if memory else "not counted"
        place = "On the host" if offload else "On the device"
        print(f"| {place} | {peak} | {1000 * seconds:.1f} | {own[0]:.4f} | {own[-1]:.4f} |")
        losses.append(own)
    if not np.allclose(losses[0], losses[1], atol=0.01 * losses[1][0]):
        sys.exit(f"Offload changes the losses: {losses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=24, help="default: %(default)s")
    parser.add_argument("--context", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--run", action="store_true", help="measure, on the first device")
    args = parser.parse_args()
    if not args.run:
        if reason := h100.missing():
            parser.error(reason)
        h100.compile_only()
    heads = max(1, args.width // 128)
    model = GPT(32768, args.context, args.width, args.layers, heads, remat=True)
    row = jax.ShapeDtypeStruct((1, model.context), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), row)
    count = sum(x.size for x in jax.tree.leaves(params))
    if args.run:
        return measure(model, count)
    print(f"{count:,} parameters, compiled for H100s, JAX {jax.__version__}\n")
    print("| Devices | State GB a device | Peak GB | With offload | Share of the state freed |")
    print("|---|---|---|---|---|")
    for nodes, local_size in (1, 1), (2, 8):
        mesh = zpp.make_mesh(local_size, h100.devices(nodes, local_size))
        zero = zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16)
        tokens = jax.ShapeDtypeStruct((mesh.size, model.context + 1), jnp.int32)
        peaks = []
        for offload in (False, True):
            tx = zero.shard_optimizer(OPTIMIZER, offload=offload)
            compiled = compile_step(zero, model.loss, params, tokens, tx, offload=offload)
            peaks.append(hlo.peak_bytes(compiled))
        state = 8 * count / mesh.size
        sizes = " | ".join(f"{size / 1e9:.2f}" for size in (state, *peaks))
        freed = (peaks[0] - peaks[1]) / state
        print(f"| {nodes} x {local_size} | {sizes} | {freed:.0%} |", flush=True)


if __name__ == "__main__":
    main()
