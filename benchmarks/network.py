"""Times a GPT's training step over a slow link, and counts the bytes that cross it.

Each node is a process with CPU devices, in a network namespace of its own. The plans alternate
step by step, so that all of them meet the same noise. It needs Linux and iproute2.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any

from lib import namespaces
from lib.network_results import BASELINE, OURS, Result, plot, rate_name, table
from lib.plots import plot_file
from zeropp_jax._cli.arguments import whole_number

PLANS = ["jit FSDP", "jit HSDP", BASELINE, "qwZ", "hpZ", "qgZ", "paper's recipe", *OURS]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, positive = parser.add_argument, whole_number(1)
    add("--nodes", type=positive, nargs="+", default=[2, 3], help="a job for each count")
    add("--local-size", type=positive, default=2, help="devices in a node")
    add("--rates", type=positive, nargs="*", default=[500, 100, 25], help="limits, in Mbit/s")
    add("--plans", nargs="+", choices=PLANS, default=PLANS, help="which to compare")
    add("--width", type=positive, default=384, help="a multiple of 64")
    add("--layers", type=positive, default=4, help="scanned and rematerialized")
    add("--rows", type=positive, default=1, help="of 128 tokens, on each device")
    add("--microbatches", type=positive, default=1, help="each of that many rows")
    add("--steps", type=positive, default=3, help="timed at each limit; five times as many at none")
    add("--plot", type=plot_file, help="an SVG or PNG file to draw in")
    args = parser.parse_args()
    if min(args.nodes) < 2:
        parser.error("cross-node traffic needs 2 or more --nodes")
    if args.width % 64:
        parser.error(f"--width {args.width} is not a multiple of 64, the size of a head")
    if args.microbatches > 1 and any(plan.startswith("jit") for plan in args.plans):
        parser.error("the jit plans have no --microbatches: name others in --plans")
    if reason := namespaces.missing():
        parser.error(reason)
    return args


class Job:
    """A worker on each host of a network. The workers end on `close`, or when this process does."""

    def __init__(self, network: namespaces.Network, args: argparse.Namespace) -> None:
        self._network = network
        self._workers: list[Any] = []
        model = json.dumps(
            {x: getattr(args, x) for x in ("width", "layers", "rows", "microbatches")}
        )
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        inherited["PYTHONPATH"] = os.pathsep.join(path)  # So that the workers find `lib`.
        for rank in range(len(network.addresses)):
            variables = dict(
                JAX_PLATFORMS="cpu",
                JAX_NUM_CPU_DEVICES=str(args.local_size),
                MASTER_ADDR=network.addresses[0],
                RANK=str(rank),
                WORLD_SIZE=str(len(network.addresses)),
            )
            self._workers.append(
                subprocess.Popen(
                    [*network.on(rank), sys.executable, "-Pm", "lib.network_worker", model],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=inherited | variables,
                )
            )

    def close(self) -> None:
        for worker in self._workers:
            worker.stdin.close()
        for worker in self._workers:
            worker.wait()
            worker.stdout.close()

    def step(self, plan: str) -> dict[str, Any]:
        """Runs a step, and returns the slowest node's time and the mean bytes into a node."""
        hosts = range(len(self._workers))
        before = sum(map(self._network.received, hosts))
        for worker in self._workers:
            print(plan, file=worker.stdin, flush=True)
        waiting, answers = [worker.stdout for worker in self._workers], []
        while waiting:
            for stream in select.select(waiting, [], [])[0]:
                if not (line := stream.readline()):
                    sys.exit(f"error: a worker ended during a step of {plan}")
                answers.append(json.loads(line))
                waiting.remove(stream)
        received = (sum(map(self._network.received, hosts)) - before) / len(hosts)
        return max(answers, key=lambda answer: answer["seconds"]) | {"received": received}


def measure(nodes: int, args: argparse.Namespace) -> list[Result]:
    """Times every plan at every rate limit, on this many nodes."""
    steps: dict[str, dict[int | None, list[dict[str, Any]]]] = {plan: {} for plan in args.plans}
    with namespaces.Network(nodes) as network, contextlib.closing(Job(network, args)) as job:
        print(f"{nodes} nodes: compiling", file=sys.stderr)
        for plan in [*steps, *steps]:
            job.step(plan)
        for rate in [None, *sorted(set(args.rates), reverse=True)]:
            print(f"{nodes} nodes: {rate_name(rate)}", file=sys.stderr)
            network.limit(rate)
            for _ in range(args.steps * (1 if rate else 5)):
                for plan in steps:
                    steps[plan].setdefault(rate, []).append(job.step(plan))
    return [Result.of(plan, nodes, by_rate) for plan, by_rate in steps.items()]


def main() -> None:
    args = parse_arguments()
    jobs = [measure(nodes, args) for nodes in args.nodes]
    print(
        f"{jobs[0][0].parameters:,} parameters, {args.local_size} CPU devices a node, "
        f"{os.cpu_count()} cores in all, JAX {importlib.metadata.version('jax')}"
    )
    for results in jobs:
        print(f"\n{table(results)}")
    if args.plot:
        plot(jobs, args.plot)


if __name__ == "__main__":
    main()
