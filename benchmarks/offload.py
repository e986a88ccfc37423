"""Reads from a GPT's step, compiled for H100s, how much device memory offloading AdamW frees."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import h100
import hlo
import zeropp_jax as zpp
from steps import GPT, by_rows

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def compile_step(
    zero: zpp.Zero, loss: Any, params: Any, batch: Any, tx: Any, *, offload: bool
) -> jax.stages.Compiled:
    """`tx` is sharded already, and `offload` says whether it keeps its state on the host."""

    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = zero.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def pinned(x: Any) -> Any:
        return x.update(sharding=h100.Pinned(zero.mesh, x.sharding.spec)) if x.ndim else x

    params = zero.abstract(params)
    state = zero.abstract(jax.eval_shape(tx.init, params))
    batch = jax.ShapeDtypeStruct(batch.shape, batch.dtype, sharding=by_rows(zero))
    jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=zero.compiler_options)
    return jitted.lower(params, jax.tree.map(pinned, state) if offload else state, batch).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=24, help="default: %(default)s")
    args = parser.parse_args()
    if reason := h100.missing():
        parser.error(reason)
    h100.compile_only()
    model = GPT(32768, 1024, args.width, args.layers, max(1, args.width // 128), remat=True)
    row = jax.ShapeDtypeStruct((1, model.context), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), row)
    count = sum(x.size for x in jax.tree.leaves(params))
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
