"""Estimate each plan's memory and traffic from a model's size. It needs no accelerator."""

import argparse
import dataclasses
import functools
import json
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zeropp_jax._cli.arguments import Parser, count, rate, size, whole_number
from zeropp_jax._errors import warn
from zeropp_jax._tables import as_bytes, as_table, as_time

_NOT_COUNTED = (
    "Activations are not counted, nor the layer being computed: a plan that fits must leave room."
)


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--params", type=count, required=True, help="the model's, such as 70B or 124M")
    tied = "how many of those are used twice, as a tied embedding is (default: none)"
    add("--tied_params", type=functools.partial(count, least=0), default=0, help=tied)
    add("--width", type=whole_number(1, 10**6), help="its hidden size (default: a power of two)")
    add("--nodes", type=whole_number(1, 10**6), required=True, metavar="N")
    add("--devices_per_node", type=whole_number(1, 10**6), required=True, metavar="L")
    add("--microbatches", type=whole_number(1, 10**6), metavar="K", help="in a step (default: 1)")
    add("--bandwidth", type=rate, help="into one node, such as 100Gbit or 12.5GB/s")
    add("--device_memory", type=size, metavar="SIZE", help="such as 80GB or 16GiB")
    add("--offload", action="store_true", help="keep the optimizer's state in host memory")
    add("--config", type=Path, metavar="FILE", help="a DeepSpeed config, whose plan comes first")
    add("--ignore", action="append", default=[], metavar="KEY", help="of the config; repeatable")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    if args.ignore and args.config is None:
        raise ValueError("--ignore names a key of a config: add --config FILE")
    if args.tied_params > args.params:
        raise ValueError(f"--tied-params {args.tied_params} is more than --params {args.params}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = _estimate(args)
    for warning in caught:
        print(f"zeropp estimate: warning: {warning.message}", file=sys.stderr)
    print(json.dumps(result, indent=2) if args.json else "\n\n".join(_paragraphs(result)))
    return 0


def _estimate(args: argparse.Namespace) -> dict[str, Any]:
    """Estimates every plan for the command's options, and returns what `--json` prints."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # A job may be using this host's accelerators.
    from zeropp_jax._deepspeed.estimate import read_plan
    from zeropp_jax._report import estimate

    nodes, local_size = args.nodes, args.devices_per_node
    width = args.width or estimate.usual_width(args.params)
    microbatches = args.microbatches or 1
    job = estimate.Job(args.params, width, args.tied_params, microbatches, offload=args.offload)
    plans: list[tuple[str, Any, int | None]] = []
    dtype: Any = "bfloat16"
    if args.config is not None:
        try:
            plan, job = read_plan(
                args.config, args.ignore, nodes, local_size, job, args.microbatches
            )
        except ValueError as error:
            flag = lambda key: f"pass --ignore {shlex.quote(key[1])}"  # noqa: E731
            raise ValueError(re.sub(r'list "(.*?)" in ignore', flag, str(error))) from None
        plans, dtype = [("config", plan, None)], plan.compute_dtype and plan.compute_dtype.name
    for recipe, options, bits in estimate.candidates(job.microbatches):
        plan = estimate.abstract_plan(1, nodes, local_size, compute_dtype=dtype, **options)
        plans.append((recipe, plan, bits))
    if any(estimate.undivided(plan, job) for _, plan, _ in plans):
        warn(
            f"{nodes} x {local_size} devices do not divide a width of {width}, so several hold "
            "each shard, and the figures depend on your model's shapes. "
            + ("Zero.report has its own." if args.width else "Name its --width.")
        )

    def row(recipe: str, plan: Any, bits: int | None) -> dict[str, Any]:
        found, room = estimate.estimate(plan, job, bits), args.device_memory
        return dict(
            stage=plan.stage,
            secondary_partition=plan.secondary_partition,
            accumulate_in_node=plan.accumulate_in_node,
            replicas=plan.mesh_info.replicas,
            recipe=recipe,
            memory_bytes=found.memory_bytes,
            **dataclasses.asdict(found),
            link_seconds=args.bandwidth and found.cross_node_bytes / args.bandwidth,
            fits=room and found.memory_bytes <= room,
        )

    return dataclasses.asdict(job) | dict(
        nodes=nodes,
        devices_per_node=local_size,
        compute_dtype=dtype or "float32",
        bandwidth_bytes_per_second=args.bandwidth,
        device_memory_bytes=args.device_memory,
        plans=[row(*plan) for plan in plans],
        note=_NOT_COUNTED,
    )


def _paragraphs(result: dict[str, Any]) -> Iterator[str]:
    """Yields the text that is printed without `--json`."""
    plans, parts, room = result["plans"], result["microbatches"], result["device_memory_bytes"]
    yield (
        f"A GPT of {result['parameters']:,} parameters and width {result['width']}, on "
        f"{result['nodes']} x {result['devices_per_node']} devices (nodes x local)\n"
        f"In {result['compute_dtype']}, with {parts} "
        f"micro-batch{'es' if parts > 1 else ''} a step. Optimizer moments: {result['moments']}, "
        f"in {'host' if result['offload'] else 'device'} memory"
    )
    columns = {
        "stage": _stage,
        "recipe": lambda x: x["recipe"],
        "state": lambda x: as_bytes(x["state_bytes"]),
        "memory": lambda x: as_bytes(x["memory_bytes"]),
        "host": result["offload"] and (lambda x: as_bytes(x["host_bytes"])),
        "cross-node": lambda x: as_bytes(x["cross_node_bytes"]),
        "link": result["bandwidth_bytes_per_second"] and (lambda x: as_time(x["link_seconds"])),
        "fits": room and (lambda x: "yes" if x["fits"] else "no"),
    }
    shown = {name: cell for name, cell in columns.items() if cell}
    yield as_table([list(shown), *([cell(plan) for cell in shown.values()] for plan in plans)])
    yield (
        "Memory is per device: the state (float32 masters and moments), gradients and weight "
        f"copies.\nTraffic is what enters one node in a step.\n{result['note']}"
    )
    if room and not any(plan["fits"] for plan in plans):
        remedy = "use more devices" if result["offload"] else "use more devices, or --offload"
        yield f"No plan fits into {as_bytes(room)}: {remedy}."


def _stage(plan: dict[str, Any]) -> str:
    return (
        f"{plan['stage']}{' + hpZ' if plan['secondary_partition'] else ''}"
        + ("" if plan["accumulate_in_node"] else ", no node sums")
        + (f", {plan['replicas']} replicas" if plan["replicas"] > 1 else "")
    )
