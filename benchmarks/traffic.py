"""Counts the traffic and memory of a GPT's step in the compiled program. Nothing is run."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp

import zeropp_jax as zpp
from lib import h100, hlo
from lib.plans import PLANS
from lib.steps import GPT


def step(
    zero: zpp.Zero,
    model: GPT,
    microbatches: int,
    params: Any,
    copy: Any,
    tokens: jax.Array,
) -> Any:
    """Computes the loss and the gradients, and refreshes the weight copy if there is one."""
    gradient = zero.value_and_grad(model.loss, microbatches=microbatches)
    out = gradient(params, tokens, weight_copy=copy)
    return out, copy and zero.refresh_weight_copy(copy, params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--local-size", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--microbatches", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--h100", action="store_true", help="compile for H100s, not for the CPU")
    args = parser.parse_args()
    if args.nodes < 2 or args.local_size < 1:
        parser.error("cross-node traffic needs 2 or more --nodes, of 1 or more devices")
    if args.microbatches < 1:
        parser.error("--microbatches must be 1 or more")
    if args.h100 and (reason := h100.missing()):
        parser.error(reason)
    h100.compile_only()
    jax.config.update("jax_num_cpu_devices", args.nodes * args.local_size)
    devices = h100.devices(args.nodes, args.local_size) if args.h100 else jax.devices("cpu")
    mesh = zpp.make_mesh(args.local_size, devices)
    model = GPT(width=args.width, layers=args.layers, remat=True)
    tokens = jax.ShapeDtypeStruct((mesh.size * args.microbatches, model.context), jnp.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)

    hardware = f"{args.nodes} x {args.local_size} {devices[0].device_kind}"
    print(f"Compiled for {hardware}, JAX {jax.__version__}\n")
    print(
        "| Plan | Cross-node bits a parameter | By `report` | In-node MB | Temporary MB a device |"
    )
    print("|---|---|---|---|---|")
    for name in args.plans:
        zero = zpp.Zero(mesh, compute_dtype=jnp.bfloat16, strict=True, **PLANS[name])
        params = zero.abstract(shapes)
        copy = jax.eval_shape(zero.init_weight_copy, params) if zero.weight_differences else None
        own = functools.partial(step, zero, model, args.microbatches)
        jitted = jax.jit(own, donate_argnums=1, compiler_options=zero.compiler_options)
        compiled = jitted.lower(params, copy, tokens).compile()
        found = hlo.collectives(compiled, args.local_size)
        report = zero.report(
            model.loss, params, tokens, microbatches=args.microbatches, weight_copy=copy
        )
        print(
            f"| {name} | {hlo.bits_per_parameter(found, report.parameters, args.nodes):.2f} "
            f"| {report.cross_node_bits_per_parameter:.2f} "
            f"| {sum(c.in_node for c in found) / 1e6:.1f} "
            f"| {hlo.temporary_bytes(compiled) / 1e6:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
