"""Measures for each kind of model its gradients' error, and the bytes that ZeRO++ sends."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import zeropp_jax as zpp
from lib import hlo
from lib.zoo import MODELS, Case

WIDTH, SMALL_WIDTH = 1024, 32


def gradient_error(name: str, mesh: jax.sharding.Mesh) -> float:
    """Returns the largest relative L2 error of the loss or a leaf's gradient, with no codec."""
    case = MODELS[name](SMALL_WIDTH)
    zero = zpp.Zero(mesh, secondary_partition=True, min_shard_size=64, strict=True)
    params = jax.jit(case.init)()
    got = _step(zero, case)(zero.shard_params(params), zero.shard_batch(case.batch))
    if isinstance(params, nnx.Module):
        wrt = nnx.DiffState(0, case.trainable or nnx.Param)
        want = nnx.jit(nnx.value_and_grad(case.loss, argnums=wrt))(params, case.batch)
    else:
        want = jax.jit(jax.value_and_grad(case.loss))(params, case.batch)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *jax.device_get((got, want))
    )
    return float(np.max(jax.tree.leaves(errors)))


def cross_node_bits(name: str, mesh: jax.sharding.Mesh, width: int = WIDTH) -> list[float]:
    """Returns the compiled step's cross-node bits a parameter: all, activations', and `audit`'s."""
    case = MODELS[name](width)
    zero = zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16, strict=True)
    step, params = _step(zero, case), zero.abstract(jax.eval_shape(case.init))
    batch = zero.shard_batch(case.batch)
    found = hlo.collectives(step.lower(params, batch).compile(), mesh.shape["local"], rings=True)
    others = [c for c in found if "weights_" not in c.name and "gradients_" not in c.name]
    count, nodes = sum(x.size for x in jax.tree.leaves(params)), mesh.shape["node"]
    audited = 8 * zero.audit(step, params, batch).cross_node_bytes / (count * (nodes - 1) / nodes)
    return [*(hlo.bits_per_parameter(x, count, nodes) for x in (found, others)), audited]


def _step(zero: zpp.Zero, case: Case) -> Any:
    gradient = zero.value_and_grad(case.loss, trainable=case.trainable)
    return jax.jit(gradient, compiler_options=zero.compiler_options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=WIDTH, help="default: %(default)s")
    width = parser.parse_args().width
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = zpp.make_mesh(4, jax.devices("cpu"))
    print(
        "| Model | Gradient error | Cross-node bits a parameter | Of those, activations | Audit |"
    )
    print("|---|---|---|---|---|")
    for name in MODELS:
        bits = " | ".join(f"{x:.2f}" for x in cross_node_bits(name, mesh, width))
        print(f"| {name} | {gradient_error(name, mesh):.0e} | {bits} |", flush=True)


if __name__ == "__main__":
    main()
