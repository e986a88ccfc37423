"""Check a node or a cluster: its versions, devices, kernels and links, and a few training steps."""

import argparse
import dataclasses
import functools
import json
import os
import sys
from typing import Any

from zeropp_jax._cli import quantities
from zeropp_jax._cli.agent.protocol import GRACE_SECONDS
from zeropp_jax._cli.arguments import Parser, whole_number
from zeropp_jax._cli.checks import verdict
from zeropp_jax._cli.checks.stages import REMEDIES
from zeropp_jax._cli.remote import job, tasks

_OF_THE_JOB = "nodes devices_per_node in_node_bytes_per_second cross_node_bytes_per_second".split()


def configure(parser: Parser) -> None:
    add = parser.add_argument
    tasks.add_options(parser)
    add("--params", type=quantities.count, help="a model's, such as 7B, for each recipe's time")
    add(
        "--time_limit",
        type=whole_number(1),
        default=120,
        metavar="SECONDS",
        help="after which a stage counts as hung (default: %(default)s)",
    )
    add("--no_overlap", action="store_true", help="train with overlap=False")
    add("--json", action="store_true", help="print JSON instead of tables")


def run(args: argparse.Namespace) -> int:
    made = tasks.make(
        args, ["zeropp_jax._cli.checks", *["--no_overlap"] * args.no_overlap], module=True
    )
    if args.dry_run:
        for task in made:
            task.show()
        return 0
    labels = dict(enumerate((task.label for task in made), args.node_rank or 0))
    hosts = {rank: dict(rank=rank, name=label, stage="start") for rank, label in labels.items()}
    listener = functools.partial(_hear, hosts, labels)
    made = [dataclasses.replace(task, listener=listener) for task in made]
    trouble = job.run(made, GRACE_SECONDS, args.time_limit)

    result: dict[str, Any] = {key: hosts[min(labels)].get(key) for key in _OF_THE_JOB}
    result["hosts"] = [hosts[rank] for rank in sorted(hosts)]
    result["recipes"] = _recipes(result, args.params) if args.params and result["nodes"] else []
    problems = list(verdict.problems(result["hosts"]))
    if trouble:
        problems.append(verdict.interruption([hosts[rank] for rank in labels], trouble))
    result = {"ok": not problems, "problems": problems} | result
    print(_as_json(result) if args.json else "\n\n".join(verdict.paragraphs(result)))
    return trouble.status if trouble and isinstance(trouble.cause, int) else int(bool(problems))


def _hear(hosts: dict[int, Any], labels: dict[int, str], message: bytes) -> None:
    try:
        found = json.loads(message)
    except ValueError:  # The host died while it wrote, which its exit status tells.
        return
    rank, stage = found["rank"], found["stage"]
    if rank == min(labels) and stage not in (hosts[rank]["stage"], list(REMEDIES)[-1]):
        print(f"zeropp check: {stage} ...", file=sys.stderr, flush=True)
    hosts[rank] = found | {"name": labels.get(rank, found["name"])}


def _recipes(result: dict[str, Any], parameters: int) -> list[dict[str, Any]]:
    """What `zeropp estimate` gives for stage 3 on this mesh and this link."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from zeropp_jax._report.estimate import Job, abstract_plan, candidates, estimate, usual_width

    nodes, local_size = result["nodes"], result["devices_per_node"]
    width, rate = usual_width(parameters), result["cross_node_bytes_per_second"]
    model, rows = Job(parameters, width + -width % (nodes * local_size)), []
    for recipe, options, bits in candidates(1):
        if options == dict(stage=3) or options.get("secondary_partition"):
            plan = abstract_plan(1, nodes, local_size, compute_dtype="bfloat16", **options)
            sent = estimate(plan, model, bits).cross_node_bytes
            rows.append(
                dict(
                    recipe=recipe,
                    secondary_partition=plan.secondary_partition,
                    cross_node_bytes=sent,
                    link_seconds=rate and sent / rate,
                )
            )
    return rows


def _as_json(result: dict[str, Any]) -> str:
    """JSON has no NaN, so a loss that is one becomes null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2)
