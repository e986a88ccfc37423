"""Times a ZeRO++ step on one device, where nothing is communicated, beside plain `jit`.

With `--force-codecs` it also times that step with every codec at work, on each back end. One device
then encodes the whole model, where each of many would encode only its shard of the weights.
"""

import argparse
import dataclasses
import statistics
import sys
import time

import jax
import jax.numpy as jnp

import pallas_kernels as pk
import zeropp_jax as zpp
from lib import steps
from lib.steps import GPT

LIMIT = 1.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=384, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--context", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--rows", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--force-codecs", action="store_true", help="and hold no step to a limit")
    parser.add_argument("--repeats", type=int, default=200, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.width, args.layers, args.context, args.rows, args.repeats) < 1 or args.width % 64:
        parser.error("the sizes must be positive, and --width a multiple of 64")
    device = jax.devices()[0]
    zero = zpp.Zero.plus_plus(zpp.make_mesh(devices=[device]), compute_dtype=jnp.bfloat16)
    model = GPT(256, args.context, args.width, args.layers, args.width // 64, remat=True)
    plans = {"ZeRO++": zero}
    backends: list[pk.Implementation] = [pk.default_implementation(device), "xla"]
    for backend in backends if args.force_codecs else []:
        plans[f"Codecs forced, on {backend}"] = dataclasses.replace(
            zero, force_codecs=True, implementation=backend
        )
    programs = {"jit": steps.lower_plain(zero, model, pinned=False, rows=args.rows).compile()}
    for label, plan in plans.items():
        programs[label] = steps.lower(plan, model, rows=args.rows).compile(plan.compiler_options)
    shape = args.rows, model.context + 1
    tokens = zero.shard_batch(jax.random.randint(jax.random.key(1), shape, 0, 256))
    params = zero.init(model.init, jax.random.key(0), tokens[:, 1:])
    state = params, zero.shard_optimizer(steps.OPTIMIZER).init(params)

    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for repeat in range(args.repeats + 1):
        for name in sorted(programs, reverse=bool(repeat % 2)):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(programs[name](state, tokens))
            if repeat > 0:  # The first is a warm-up.
                seconds[name].append(time.perf_counter() - start)

    count = sum(x.size for x in jax.tree.leaves(state[0]))
    print(f"One {device.device_kind}, JAX {jax.__version__}, {count:,} parameters,", end=" ")
    print(f"{args.rows * args.context:,} tokens, the median of {args.repeats} steps\n")
    print("| Step | Milliseconds | Over jit, pair by pair |\n|---|---|---|")
    ratios = {
        name: statistics.median(a / b for a, b in zip(times, seconds["jit"], strict=True))
        for name, times in seconds.items()
    }
    for name, times in seconds.items():
        print(f"| {name} | {1000 * statistics.median(times):.2f} | {ratios[name]:.3f} |")
    if ratios["ZeRO++"] > LIMIT and not args.force_codecs:
        sys.exit(f"ZeRO++ takes more than {LIMIT} times as long.")


if __name__ == "__main__":
    main()
