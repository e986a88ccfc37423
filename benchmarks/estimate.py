"""Compares `zeropp estimate` with the example's step, compiled for simulated CPU devices."""

import argparse
import json
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import zeropp_jax as zpp
from lib import hlo
from lib.steps import GPT, OPTIMIZER, arguments


def plan_of(row: dict[str, Any], mesh: jax.sharding.Mesh) -> zpp.Zero:
    """Returns the plan that a row of the estimate stands for."""
    options = {name: row[name] for name in ("stage", "secondary_partition", "accumulate_in_node")}
    return zpp.Zero.from_recipe(mesh, row["recipe"], compute_dtype=jnp.bfloat16, **options)


def compiled_bytes(zero: zpp.Zero, model: GPT, microbatches: int) -> tuple[int, float]:
    """Returns the bytes of one device's masters and optimizer state, and of a node's traffic."""
    tx, gradient = zero.shard_optimizer(OPTIMIZER), zero.value_and_grad
    (params, state), tokens = arguments(zero, model, microbatches)
    copy = jax.eval_shape(zero.init_weight_copy, params) if zero.weight_differences else None

    def step(params: Any, state: Any, copy: Any, tokens: jax.Array) -> Any:
        loss, grads = gradient(model.loss, microbatches=microbatches)(
            params, tokens, weight_copy=copy
        )
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, copy and zero.refresh_weight_copy(copy, params), loss

    jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=zero.compiler_options)
    compiled = jitted.lower(params, state, copy, tokens).compile()
    memory, found = compiled.memory_analysis(), hlo.collectives(compiled, zero.mesh.shape["local"])
    assert memory is not None
    return memory.alias_size_in_bytes, sum(x.cross_node for x in found)


def size_of(model: GPT) -> int:
    row = jax.ShapeDtypeStruct((1, model.context), jnp.int32)
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0), row)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = dict(nodes=2, local_size=4, width=128, layers=2, microbatches=1)
    for name, default in defaults.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--tied", action="store_true", help="tell it of the tied embedding")
    args = parser.parse_args()
    if args.nodes < 2 or min(getattr(args, name) for name in defaults) < 1 or args.width % 32:
        parser.error("use 2 or more --nodes, a --width that 32 divides, and 1 or more of the rest")
    jax.config.update("jax_num_cpu_devices", args.nodes * args.local_size)
    mesh = zpp.make_mesh(args.local_size, jax.devices("cpu"))
    model = GPT(context=32, width=args.width, layers=args.layers, heads=args.width // 32)
    command = [sys.executable, "-m", "zeropp_jax", "estimate", "--json"]
    command += [f"--params={size_of(model)}", f"--microbatches={args.microbatches}"]
    command += [f"--nodes={args.nodes}", f"--devices-per-node={args.local_size}"]
    if args.tied:
        command.append(f"--tied-params={model.vocabulary * model.width}")
    print(f"{size_of(model):,} parameters, {mesh.size} CPU devices, JAX {jax.__version__}\n")
    print("| Stage | hpZ | Node sums | Recipe | Error in state bytes | In cross-node bytes |")
    print("|---|---|---|---|---|---|")
    for row in json.loads(subprocess.check_output(command))["plans"]:
        state, across = compiled_bytes(plan_of(row, mesh), model, args.microbatches)
        names = "stage", "secondary_partition", "accumulate_in_node", "recipe"
        print(
            f"| {' | '.join(str(row[name]) for name in names)} "
            f"| {row['state_bytes'] / state - 1:+.1%} "
            f"| {row['cross_node_bytes'] / across - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
