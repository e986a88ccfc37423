"""What the findings of `zeropp check` mean, and how they are shown."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zeropp_jax._cli.checks.stages import REMEDIES
from zeropp_jax._cli.remote.group import Member
from zeropp_jax._cli.remote.job import Trouble
from zeropp_jax._tables import as_bytes, as_table, as_time

# A host's findings. Those of a stage that it did not finish are missing.
Host = dict[str, Any]


def problems(hosts: Sequence[Host]) -> Iterator[str]:
    for package, found in _versions(hosts).items():
        if len(found) > 1:
            yield f"The hosts differ in {package}: {_listed(found)}. Install the same on all."
    if len(found := _grouped(hosts, "devices", _devices)) > 1:
        yield f"The hosts differ in their devices: {_listed(found)}. Use hosts that are alike."
    if idle := [host["name"] for host in hosts if host.get("unused_gpus")]:
        yield (
            f"JAX does not use the GPUs of {_names(idle)}. Install zeropp-jax[cuda], or [cuda12] "
            "for a driver before 580, and see that CUDA_VISIBLE_DEVICES does not hide them."
        )
    for fault, names in _grouped(hosts, "kernels", lambda x: x["fault"]).items():
        if fault:
            yield f"On {_names(names)}, {fault}. {REMEDIES['kernels']}"
    for plans, names in _grouped(hosts, "training", _astray).items():
        if plans:
            yield (
                f"On {_names(names)}, training with {plans} does not follow one device. Do not "
                "train here. Check each host alone, and then try --no_overlap."
            )


def interruption(hosts: Sequence[Host], trouble: Trouble) -> str:
    """The hosts that are furthest behind are those that the others wait for."""
    stage = min((host["stage"] for host in hosts), key=list(REMEDIES).index)
    if isinstance(trouble.cause, TimeoutError):
        names = _names([host["name"] for host in hosts if host["stage"] == stage])
        return f"The stage '{stage}' hangs on {names}: {trouble.message}. {REMEDIES[stage]}"
    if not isinstance(trouble.cause, Member):
        return f"The check was {trouble.message}, in the stage '{stage}'."
    stage = next(host["stage"] for host in hosts if host["name"] == trouble.cause.label)
    return f"In the stage '{stage}', {trouble.message}. {REMEDIES[stage]}"


def paragraphs(result: dict[str, Any]) -> Iterator[str]:
    hosts = result["hosts"]
    facts = _versions(hosts)
    if any(host.get("driver") for host in hosts):
        facts["NVIDIA driver"] = _grouped(hosts, "driver", lambda x: x or "none")
    facts["devices"] = _grouped(hosts, "devices", _devices)
    facts["codecs run on"] = _grouped(hosts, "kernels", _back_end)
    rows = [["hosts", ", ".join(host["name"] for host in hosts)]]
    yield as_table(rows + [[name, _listed(found)] for name, found in facts.items() if found])
    if timed := [host["kernels"]["bytes_per_second"] for host in hosts if "kernels" in host]:
        yield _kernel_rates(timed)
    if result["nodes"]:
        yield _links(result)
    if plans := next((host["training"] for host in hosts if "training" in host), None):
        yield _training(plans)
    if result["recipes"]:
        yield _recipes(result["recipes"])
    found = "".join(f"\n- {problem}" for problem in result["problems"])
    yield f"Verdict: FAILED.{found}" if found else "Verdict: every check passed."


def _kernel_rates(timed: Sequence[dict[str, dict[str, float]]]) -> str:
    names = [x for x in ("mosaic_gpu", "xla") if all(x in rates["quantize"] for rates in timed)]
    rows = [
        [operation, *(_rate(min(rates[operation][x] for rates in timed)) for x in names)]
        for operation in timed[0]
    ]
    return as_table([["codec" + ", on the slowest host" * (len(timed) > 1), *names], *rows])


def _links(result: dict[str, Any]) -> str:
    def row(label: str, rate: float | None, peers: int) -> list[str]:
        if rate is None:
            return [label, "not measured" if peers > 1 else "no such link"]
        return [label, f"{_rate(rate)} ({8 * rate / 1e9:.4g} Gbit/s)"]

    nodes, local_size = result["nodes"], result["devices_per_node"]
    return as_table(
        [
            ["mesh", f"{nodes} x {local_size} devices (nodes x local)"],
            row("in-node, into one device", result["in_node_bytes_per_second"], local_size),
            row("cross-node, into one node", result["cross_node_bytes_per_second"], nodes),
        ]
    )


def _training(plans: Sequence[dict[str, Any]]) -> str:
    def ends(losses: Sequence[float]) -> list[str]:
        return [f"{losses[0]:.5f}", f"{losses[-1]:.5f}"]

    return as_table(
        [
            ["training", "first loss", "last loss", "error of the update", "limit"],
            ["one device", *ends(plans[0]["one_device_losses"]), "", ""],
            *([x["plan"], *ends(x["losses"]), f"{x['error']:.2g}", f"{x['limit']}"] for x in plans),
        ]
    )


def _recipes(recipes: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            "3" + " + hpZ" * x["secondary_partition"],
            x["recipe"],
            as_bytes(x["cross_node_bytes"]),
            as_time(x["link_seconds"]) if x["link_seconds"] else "-",
        ]
        for x in recipes
    ]
    table = as_table([["stage", "recipe", "cross-node", "link"], *rows])
    return f"{table}\nThese are estimates, for a step of a GPT of that size in bfloat16."


def _grouped(hosts: Sequence[Host], key: str, show: Callable[[Any], str]) -> dict[str, list[str]]:
    """The names of the hosts that have each value."""
    groups = collections.defaultdict(list)
    for host in hosts:
        if key in host:
            groups[show(host[key])].append(host["name"])
    return groups


def _versions(hosts: Sequence[Host]) -> dict[str, dict[str, list[str]]]:
    """For each package that any host has, the names of the hosts that have each version."""

    def of(package: str) -> dict[str, list[str]]:
        return _grouped(hosts, "versions", lambda versions: versions.get(package, "none"))

    packages = dict.fromkeys(name for host in hosts for name in host.get("versions", ()))
    return {package: of(package) for package in packages}


def _devices(kinds: dict[str, int]) -> str:
    return " and ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items()))


def _back_end(kernels: dict[str, Any]) -> str:
    if kernels["reason"]:
        return f"xla, and not mosaic_gpu: {kernels['reason']}"
    return "xla, in this check" if kernels["fault"] else "mosaic_gpu, which matches XLA"


def _astray(plans: Sequence[dict[str, Any]]) -> str:
    return " and ".join(x["plan"] for x in plans if not x["error"] <= x["limit"])  # NaN too.


def _listed(groups: dict[str, list[str]]) -> str:
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{value} on {_names(names)}" for value, names in groups.items())


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def _rate(bytes_per_second: float) -> str:
    return f"{as_bytes(bytes_per_second)}/s"
