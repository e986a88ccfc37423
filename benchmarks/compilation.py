"""Times tracing and compiling the step of a Python-loop transformer, beside plain `jit` FSDP."""

import argparse
import statistics
import sys
import time

import jax
import jax.numpy as jnp

import zeropp_jax as zpp
from lib import h100, steps
from lib.steps import GPT

LIMIT = 2


def seconds(zero: zpp.Zero, model: GPT, *, plain: bool) -> tuple[float, float]:
    """How long a whole step with AdamW takes to trace and lower, and then to compile."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = steps.lower_plain(zero, model, pinned=False) if plain else steps.lower(zero, model)
    middle = time.perf_counter()
    lowered.compile(None if plain else zero.compiler_options)
    return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--h100", action="store_true", help="compile for H100s, not for the CPU")
    args = parser.parse_args()
    if args.h100 and (reason := h100.missing()):
        parser.error(reason)
    h100.compile_only()
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_compilation_cache", False)
    mesh = zpp.make_mesh(8, h100.devices(2, 8)) if args.h100 else zpp.make_mesh(4)
    model = GPT(width=args.width, layers=args.layers, heads=8, scan=False)
    plans = {
        "jit FSDP": zpp.Zero(mesh, compute_dtype=jnp.bfloat16),
        "ZeRO-3": zpp.Zero(mesh, compute_dtype=jnp.bfloat16, strict=True),
        "ZeRO++": zpp.Zero.plus_plus(mesh, compute_dtype=jnp.bfloat16, strict=True),
    }
    runs = [
        {name: seconds(zero, model, plain=name == "jit FSDP") for name, zero in plans.items()}
        for _ in range(args.repeats)
    ]

    shape = " x ".join(map(str, mesh.devices.shape))
    print(f"Compiled for {shape} {mesh.devices.flat[0].device_kind}, JAX {jax.__version__}\n")
    print("| Plan | s to trace and lower | s to compile | Both, over jit FSDP |\n|---|---|---|---|")
    totals = {name: statistics.median(sum(run[name]) for run in runs) for name in plans}
    for name, total in totals.items():
        trace, build = (statistics.median(run[name][i] for run in runs) for i in (0, 1))
        print(f"| {name} | {trace:.1f} | {build:.1f} | {total / totals['jit FSDP']:.2f} |")
    if max(totals.values()) > LIMIT * totals["jit FSDP"]:
        sys.exit(f"A plan takes more than {LIMIT} times as long as jit FSDP.")


if __name__ == "__main__":
    main()
