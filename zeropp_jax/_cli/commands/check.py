"""Check a node or a cluster: its versions, devices, kernels and links, and a few training steps."""

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

from zeropp_jax._cli.agent.protocol import GRACE_SECONDS, MODULE
from zeropp_jax._cli.arguments import Parser, count
from zeropp_jax._cli.checks import verdict
from zeropp_jax._cli.remote import group, job, tasks

_OF_THE_JOB = "nodes devices_per_node in_node_bytes_per_second cross_node_bytes_per_second".split()


def configure(parser: Parser) -> None:
    add = parser.add_argument
    tasks.add_options(parser)
    add("--params", type=count, help="a model's, such as 7B, for each recipe's time")
    parser.add_seconds("--time_limit", 120, "after which a stage counts as hung")
    add("--no_overlap", action="store_true", help="train with overlap=False")
    add("--json", action="store_true", help="print JSON instead of tables")


def run(args: argparse.Namespace) -> int:
    options = ["--no_overlap"] if args.no_overlap else []
    made = tasks.make(args, ["zeropp_jax._cli.checks", *options], MODULE)
    if args.dry_run:
        return group.show(made)
    labels = dict(enumerate((task.label for task in made), args.node_rank or 0))
    hosts = {rank: dict(rank=rank, name=label, stage="start") for rank, label in labels.items()}

    def receive(message: bytes) -> None:
        """Records a host's latest findings, and shows the first host's progress."""
        found = json.loads(message)
        rank, stage = found["rank"], found["stage"]
        if rank == min(labels) and stage not in (hosts[rank]["stage"], "exit"):
            print(f"zeropp check: {stage} ...", file=sys.stderr, flush=True)
        hosts[rank] = found | {"name": labels.get(rank, found["name"])}

    made = [dataclasses.replace(task, listener=receive) for task in made]
    abort = job.run(made, GRACE_SECONDS, args.time_limit)

    result: dict[str, Any] = {key: hosts[min(labels)].get(key) for key in _OF_THE_JOB}
    result["hosts"] = [hosts[rank] for rank in sorted(hosts)]
    result["recipes"] = _recipes(result, args.params) if args.params and result["nodes"] else []
    problems = list(verdict.problems(result["hosts"]))
    if abort:
        problems.append(verdict.interruption([hosts[rank] for rank in labels], abort))
    result = {"ok": not problems, "problems": problems} | result
    print(_as_json(result) if args.json else "\n\n".join(verdict.paragraphs(result)))
    return abort.status if abort and isinstance(abort.cause, int) else int(bool(problems))


def _recipes(result: dict[str, Any], params: int) -> list[dict[str, Any]]:
    """Returns what `zeropp estimate` gives for ZeRO-3 and each recipe with hpZ, on this link."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from zeropp_jax._report.estimate import Job, abstract_plan, candidates, estimate, usual_width

    nodes, local_size = result["nodes"], result["devices_per_node"]
    width, rate = usual_width(params), result["cross_node_bytes_per_second"]
    model, rows = Job(params, width + -width % (nodes * local_size)), []
    for recipe, options, bits in candidates(1):
        if options == dict(stage=3) or options.get("secondary_partition"):
            plan = abstract_plan(1, nodes, local_size, compute_dtype="bfloat16", **options)
            sent = estimate(plan, model, bits).cross_node_bytes
            row = dict(recipe=recipe, secondary_partition=plan.secondary_partition)
            rows.append(row | dict(cross_node_bytes=sent, link_seconds=rate and sent / rate))
    return rows


def _as_json(result: dict[str, Any]) -> str:
    """Returns strict JSON, in which a loss that is NaN becomes null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2)
