"""Times the GPU kernels on the device, beside XLA and a plain copy, and checks them against XLA.

Rates count each byte of a call's arguments and results once. Without a GPU, `--compile` compiles
the same cases for an H100, and `--interpret` runs a small size in Pallas's interpreter.
"""

import argparse
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
import zeropp_jax as zpp
from lib import h100, hlo, ptx

SMALL, LARGE = 2**22, 2**28
PEERS, WIDTH = 8, 2048
HALFWAY = 0.005  # The share of codes that may round the other way: a GPU divides approximately.


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    f: Callable[..., Any]  # Takes one argument, and `implementation`.
    prepare: Callable[[jax.Array], Any]  # Makes that argument from a bfloat16 array.
    target: float = 0  # The least share of the copy's rate, from `LARGE` elements on.
    slack: float = 0  # The share of a decoded result that may differ from XLA's.

    def meets_target(self, elements: int, rate: float, xla: float, copy: float) -> bool:
        return rate >= xla if elements < LARGE else rate > xla and rate >= self.target * copy

    def describe_target(self, elements: int) -> str:
        if elements < LARGE:
            return "XLA"
        return f"{self.target:.0%}, over XLA" if self.target else "over XLA"


def cases(device: Any) -> Iterator[Case]:
    def encoder(bits: int, block_size: int, hadamard: bool = False) -> Callable[..., Any]:
        options = dict(block_size=block_size, hadamard=hadamard, mid_rise=bits < 4)
        return functools.partial(pk.quantize, bits=bits, **options)

    def stack(*format_: Any, terms: int = PEERS) -> Callable[[jax.Array], pk.Quantized]:
        encode = functools.partial(encoder(*format_), implementation="xla")
        return lambda x: jax.vmap(encode)(x.reshape(terms, -1))

    decode = functools.partial(pk.dequantize, dtype=jnp.bfloat16)
    for bits, size in (8, 256), (4, 128):
        yield Case(f"quantize int{bits}/{size}", encoder(bits, size), jnp.asarray, 0.95)
        yield Case(f"dequantize int{bits}/{size}", decode, stack(bits, size, terms=1), 0.95)
    for bits in 8, 4:
        yield Case(f"Hadamard + int{bits}/128", encoder(bits, 128, True), jnp.asarray, 0.85)
    yield Case("float32, Hadamard + int8/128", encoder(8, 128, True), jnp.float32, 0.85)

    recode = functools.partial(pk.requantize_sum, bits=4)
    yield Case(f"sum {PEERS} x int8/128 to int4", recode, stack(8, 128), 0.7)
    yield Case(f"sum {PEERS} x int4/2048 to int4", recode, stack(4, 2048), 0.7)
    yield Case(f"sum {PEERS} x int8/128 to float32", pk.dequantize_sum, stack(8, 128), 0.7)
    for terms in 2, 32:
        name = f"sum {terms} x int4/128, inverse Hadamard"
        yield Case(name, pk.dequantize_sum, stack(4, 128, True, terms=terms), 0.7)

    for bits in 3, 2:
        name = f"{bits}-bit mid-rise/64"
        yield Case(f"float32, Hadamard + {name}", encoder(bits, 64, True), jnp.float32, 0.85)
        yield Case(
            f"sum {PEERS} x {name}, inverse Hadamard", pk.dequantize_sum, stack(bits, 64, True), 0.7
        )
    yield Case("quantize signs/128", encoder(1, 128), jnp.asarray, 0.85)
    yield Case("dequantize signs/128", decode, stack(1, 128, terms=1), 0.85)

    zero = zpp.Zero.plus_plus(
        zpp.make_mesh(devices=[device]), compute_dtype=jnp.bfloat16, force_codecs=True
    )

    def stepped(x: jax.Array) -> Any:
        params = {"w": x.reshape(-1, WIDTH).astype(jnp.float32)}
        return zero.init_weight_copy({"w": params["w"] + params["w"][::-1] / 16}), params

    def refresh(argument: Any, *, bits: int, implementation: Any) -> Any:
        plan = dataclasses.replace(zero, implementation=implementation)
        copy, params = argument
        return plan.refresh_weight_copy(copy, params, bits).values["w"]

    for bits, name in (4, "int4"), (2, "int2"), (1, "sign"):
        move = functools.partial(refresh, bits=bits)
        yield Case(f"{name} differences", move, stepped, slack=HALFWAY)


def agree(got: Any, want: Any, slack: float = 0) -> bool:
    """Returns whether results differ only by halfway cases and by the order of summing."""
    if isinstance(want, pk.Quantized):
        got, want = (dataclasses.replace(q, hadamard=False) for q in (got, want))
        first, second = (pk.dequantize(q, implementation="xla") for q in (got, want))
        levels = jnp.abs(first - second).reshape(-1, want.block_size) / want.scales[:, None]
        ulp = 0.04 * want.mid_rise  # A bfloat16 scale may round the other way too.
        return bool(levels.max() < 1.01 + 5 * ulp and (levels > 0.01 + ulp).mean() < HALFWAY)
    close = jnp.isclose(got, want, rtol=4 * jnp.finfo(want.dtype).eps, atol=1e-4)
    return int((~close).sum()) <= slack * close.size


def on_device(f: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    """The result, and the median milliseconds that the GPU spends in its kernels."""
    from jax.experimental.mosaic.gpu import profiler

    result, milliseconds = profiler.measure(jax.jit(f), iterations=11)(argument)
    return result, float(np.median(np.asarray(milliseconds)))


def on_host(f: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    compiled, start = jax.jit(f).lower(argument).compile(), time.perf_counter()
    return jax.block_until_ready(compiled(argument)), 1000 * (time.perf_counter() - start)


def measure(chosen: Sequence[Case], elements: int, clock: Callable[..., Any]) -> bool:
    """Prints a table. Only a GPU's rates are held to the targets."""

    def rate(f: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
        result, milliseconds = clock(f, argument)
        moved = sum(x.nbytes for x in jax.tree.leaves((argument, result)))
        return moved / milliseconds / 1e6, result

    x = jax.random.normal(jax.random.key(0), (elements,), jnp.bfloat16)
    copy, _ = rate(jnp.negative, x.astype(jnp.float32))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {elements:,} elements.", end=" ")
    print(f"A copy moves {copy:.0f} GB/s.\n")
    print("| Case | Mosaic GB/s | Of copy | XLA GB/s | Target | Met | Matches XLA |")
    print("|---" * 7 + "|")
    passed = True
    for case in chosen:
        argument = jax.jit(case.prepare)(x)
        (fast, got), (slow, want) = (
            rate(functools.partial(case.f, implementation=backend), argument)
            for backend in ("mosaic_gpu", "xla")
        )
        met = case.meets_target(elements, fast, slow, copy) if clock is on_device else "no GPU"
        matches = agree(got, want, case.slack)
        passed &= matches and bool(met)
        rates = f"{fast:.0f} | {fast / copy:.0%} | {slow:.0f}"
        print(f"| {case.name} | {rates} | {case.describe_target(elements)} | {met} | {matches} |")
    print()
    return passed


def compile_cases(chosen: Sequence[Case], elements: int, device: Any) -> bool:
    on_gpu = jax.NamedSharding(zpp.make_mesh(devices=[device]), jax.P())
    print(f"Compiled for an H100, not run. JAX {jax.__version__}, {elements:,} elements.\n")
    print("| Case | Kernel | Registers | Spilled bytes | Widest load, store | Temporary MiB |")
    print("|---" * 6 + "|")
    passed = True
    for case in chosen:
        argument = jax.eval_shape(case.prepare, jax.ShapeDtypeStruct((elements,), jnp.bfloat16))
        f = jax.jit(functools.partial(case.f, implementation="mosaic_gpu"), in_shardings=on_gpu)
        compiled, kernels = ptx.compile_kernels(f.lower(argument))
        for kernel in kernels:
            passed &= kernel.spilled_bytes == 0
            print(
                f"| {case.name} | `{kernel.name}` | {kernel.registers} | {kernel.spilled_bytes} "
                f"| {kernel.widest('ld')}, {kernel.widest('st')} "
                f"| {hlo.temporary_bytes(compiled) / 2**20:.0f} |"
            )
    print()
    return passed


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", help=f"default: {SMALL} and {LARGE}")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with this in a name")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compile", action="store_true", help=f"for an H100, {LARGE} elements")
    mode.add_argument("--interpret", action="store_true", help=f"{PEERS * WIDTH} elements")
    args = parser.parse_args(arguments)
    if not args.elements:
        args.elements = [PEERS * WIDTH] if args.interpret else [SMALL, LARGE][args.compile :]
    if any(n <= 0 or n % (PEERS * WIDTH) for n in args.elements):
        parser.error(f"--elements {args.elements} are not positive multiples of {PEERS * WIDTH}")
    if jax.__version_info__ < (0, 11):
        parser.error(f"the kernels need JAX 0.11 or later, not {jax.__version__}")
    if args.compile:
        if reason := h100.missing():
            parser.error(reason)
        h100.compile_only()
    args.device = h100.devices(1, 1)[0] if args.compile else jax.devices()[0]
    if not args.interpret and pk.default_implementation(args.device) != "mosaic_gpu":
        parser.error(
            f"timing needs an Ampere or later GPU, not {args.device.device_kind!r}; "
            "--compile and --interpret need none"
        )
    args.cases = [case for case in cases(args.device) if args.only in case.name]
    if not args.cases:
        parser.error(f"--only {args.only!r} is not part of any case's name")
    return args


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse(arguments)
    from jax.experimental.pallas import mosaic_gpu as plgpu

    clock = on_host if args.interpret else on_device
    with plgpu.force_gpu_interpret_mode() if args.interpret else contextlib.nullcontext():
        passed = [
            compile_cases(args.cases, n, args.device)
            if args.compile
            else measure(args.cases, n, clock)
            for n in args.elements
        ]
    if not all(passed):
        sys.exit("A kernel spills registers, differs from XLA or misses its target.")


if __name__ == "__main__":
    main()
