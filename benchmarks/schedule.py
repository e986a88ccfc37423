"""Compiles whole training steps for H100s, and reads their overlap, bytes and memory."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import zeropp_jax as zpp
from lib import h100, hlo, steps
from lib.hlo_schedule import LINK, Schedule
from lib.steps import GPT

LOCAL_SIZE, HIDDEN, LAYERS_ALIVE, CAPACITY = 8, 0.8, 3, 80e9
LARGE = {  # Nodes, and the model.
    "18B": (8, GPT(50304, 2048, width=6144, layers=40, heads=32, remat=True)),
    "70B": (32, GPT(50304, 2048, width=8192, layers=87, heads=64, remat=True)),
}
# What XLA offers plain `jit` for overlap, on top of a plan's own options.
TUNED = {
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_experimental_parallel_collective_overlap_limit": 4,
}
Row = tuple[list[Any], bool]  # Its cells, and whether it meets its target.


def plan(nodes: int = 2, *, plus_plus: bool = True, **options: Any) -> zpp.Zero:
    mesh = zpp.make_mesh(LOCAL_SIZE, h100.devices(nodes, LOCAL_SIZE))
    make: Any = zpp.Zero.plus_plus if plus_plus else zpp.Zero
    return make(mesh, compute_dtype=jnp.bfloat16, strict=True, **options)


def build(zero: zpp.Zero, model: GPT, microbatches: int = 1) -> jax.stages.Compiled:
    return steps.lower(zero, model, microbatches).compile(zero.compiler_options)


def describe(name: str, compiled: Any, model: GPT, *, has_target: bool = False) -> Row:
    schedule = Schedule(compiled, LOCAL_SIZE)
    sent = sum(x.collective.cross_node for x in schedule.transfers())
    cross_node, in_node = map(schedule.hidden_share, ("cross_node", "in_node"))
    layers = schedule.gathered_bytes() / (12 * model.width**2 * jnp.bfloat16.dtype.itemsize)
    cells = [
        name,
        f"{sent / 1e6:.0f}",
        f"{1000 * schedule.exposed_seconds():.0f} of {1000 * sent / LINK:.0f}",
        f"{cross_node:.0%}",
        f"{in_node:.0%}",
        f"{layers:.1f}" if name.startswith("ZeRO") else "",
        f"{hlo.temporary_bytes(compiled) / 1e9:.2f}",
    ]
    return cells, not has_target or (cross_node >= HIDDEN and layers <= LAYERS_ALIVE)


def overlap(model: GPT) -> Iterator[Row]:
    fsdp = steps.lower_plain(plan(), model, pinned=True)
    yield describe("`jit` FSDP", fsdp.compile(), model)
    tuned = fsdp.compile(plan().compiler_options | TUNED)
    yield describe("`jit` FSDP, XLA's overlap options", tuned, model)
    yield describe("ZeRO++, `overlap=False`", build(plan(overlap=False), model), model)
    yield describe("ZeRO++", build(plan(), model), model, has_target=True)
    yield describe("ZeRO-3", build(plan(plus_plus=False), model), model, has_target=True)
    stage_2 = plan(plus_plus=False, stage=2)
    yield describe("Stage 2", build(stage_2, model), model)
    yield describe("Stage 2, 4 micro-batches", build(stage_2, model, 4), model)
    yield describe("ZeRO++, 4 micro-batches", build(plan(), model, 4), model)
    longer = steps.lower(plan(), model, rows=4).compile(plan().compiler_options)
    yield describe("ZeRO++, 4 rows a device", longer, model)
    looped = dataclasses.replace(model, scan=False)
    yield describe("ZeRO++, Python loop", build(plan(), looped), model, has_target=True)
    yield describe("ZeRO-3, Python loop", build(plan(plus_plus=False), looped), model)


def options(model: GPT) -> Iterator[Row]:
    def without(name: str, zero: zpp.Zero, *groups: str) -> Iterator[Row]:
        lowered, given = steps.lower(zero, model), zero.compiler_options
        for word in groups:
            kept = {key: value for key, value in given.items() if word not in key}
            left_out = "any" if not kept else f"`*{word}*`"
            yield describe(f"{name} without {left_out}", lowered.compile(kept), model)

    yield from without("ZeRO++", plan(), "xla", "domain", "experimental", "combine")
    yield from without("ZeRO-3", plan(plus_plus=False), "pipeline")


def memory(_: GPT) -> Iterator[Row]:
    for name, (nodes, model) in LARGE.items():
        zero = plan(nodes)
        compiled, (params, _) = build(zero, model), steps.arguments(zero, model)[0]
        total, schedule = hlo.peak_bytes(compiled), Schedule(compiled, LOCAL_SIZE)
        sent = sum(x.collective.cross_node for x in schedule.transfers())
        cells = [
            f"{name}: {model.layers} layers of width {model.width}",
            f"{sum(x.size for x in jax.tree.leaves(params)) / 1e9:.1f}",
            f"{nodes} x {LOCAL_SIZE}",
            f"{total / 1e9:.1f}",
            f"{hlo.temporary_bytes(compiled) / 1e9:.1f}",
            f"{sent / 1e9:.1f}",
            f"{schedule.hidden_share('cross_node'):.0%}",
        ]
        yield cells, total <= CAPACITY


def scaling(model: GPT) -> Iterator[Row]:
    """Yields compile times and program sizes. Only the size has a target, since times vary."""
    sizes = []
    for nodes, layers in (2, 8), (2, 32), (2, 128), (8, 8), (32, 8):
        jax.clear_caches()
        zero, start = plan(nodes), time.perf_counter()
        compiled = build(zero, dataclasses.replace(model, layers=layers))
        seconds = time.perf_counter() - start
        sizes.append(sum(map(len, hlo.Module(compiled, LOCAL_SIZE).lines.values())))
        allowed = 1.05 if nodes == 2 else (nodes / 2) ** 0.5
        cells = [f"{nodes} x {LOCAL_SIZE}", layers, f"{seconds:.0f}", sizes[-1]]
        yield cells, sizes[-1] <= allowed * sizes[0]


_OVERLAP = (
    "Step | Cross-node MB | Exposed ms | Beside a matmul | In-node, the same | Layers alive "
    "| Temporary GB"
)
TABLES = {
    "overlap": (overlap, _OVERLAP),
    "options": (options, _OVERLAP),
    "memory": (
        memory,
        "Model | Billion parameters | H100s | GB a device | Of those, temporary | Cross-node GB "
        "| Beside a matmul",
    ),
    "scaling": (scaling, "H100s | Layers | s to trace and compile | Instructions"),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    sizes = dict(layers=16, width=2048, context=2048, vocabulary=32000)
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help="default: %(default)s")
    args = parser.parse_args(arguments)
    sizes = {name: getattr(args, name) for name in sizes}
    if min(sizes.values()) < 1 or args.width % 128:
        parser.error(f"the sizes {sizes} must be positive, and --width a multiple of 128")
    if reason := h100.missing():
        parser.error(reason)
    h100.compile_only()
    jax.config.update("jax_enable_compilation_cache", False)
    model = GPT(
        args.vocabulary, args.context, args.width, args.layers, args.width // 128, remat=True
    )

    print(f"Compiled for H100s, not run. JAX {jax.__version__}, {sizes}")
    missed = []
    for name in args.tables:
        rows, header = TABLES[name]
        print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|")
        for cells, met in rows(model):
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            missed += [] if met else [cells[0]]
    if missed:
        sys.exit(f"These rows miss their targets: {missed}")


if __name__ == "__main__":
    main()
