"""Turns the hosts' findings into the tables and the verdict that `zeropp check` prints."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zeropp_jax._cli.remote.group import RemoteProcess
from zeropp_jax._cli.remote.job import Abort
from zeropp_jax._tables import as_bytes, as_table, as_time

_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME to the interface that joins the hosts, and open the firewall between "
    "them. NCCL_DEBUG=INFO shows what NCCL chose."
)
# The stages of a check, in order, and what to try if one fails or hangs.
REMEDIES = {
    "start": "See that `zeropp ssh` reaches each host, and that each has this Python and folder.",
    "versions": "See that `nvidia-smi` answers on each host.",
    "join": "See that every host has JAX, and reaches --master_addr at --master_port.",
    "devices": "See that each host has as many free devices as slots, and a JAX that is for them.",
    "kernels": 'Train with implementation="xla".',
    "cross-node link": _INTERFACE,
    "in-node link": "Try NCCL_P2P_DISABLE=1, and give a container more shared memory.",
    "training": f"Try --no_overlap, and if that passes, train with overlap=False. {_INTERFACE}",
    "exit": "See that no host has lost its connection to the first one.",
}

# A host's findings. Those of a stage that it did not finish are missing.
Host = dict[str, Any]


def problems(hosts: Sequence[Host]) -> Iterator[str]:
    """Yields a description and a remedy for each fault in the hosts' findings."""
    for package, found in _versions(hosts).items():
        if len(found) > 1:
            yield f"The hosts differ in {package}: {_listed(found)}. Install the same on all."
    if len(found := _grouped(hosts, "devices", _devices)) > 1:
        yield f"The hosts differ in their devices: {_listed(found)}. Use hosts that are alike."
    if unused := [host["name"] for host in hosts if host.get("unused_gpus")]:
        yield (
            f"JAX does not use the GPUs of {_names(unused)}. Install zeropp-jax[cuda], or [cuda12] "
            "for a driver before 580, and see that CUDA_VISIBLE_DEVICES does not hide them."
        )
    for fault, names in _grouped(hosts, "kernels", lambda x: x["fault"]).items():
        if fault:
            yield f"On {_names(names)}, {fault}. {REMEDIES['kernels']}"
    for plans, names in _grouped(hosts, "training", _diverged).items():
        if plans:
            yield (
                f"On {_names(names)}, training with {plans} does not follow one device. Do not "
                "train here. Check each host alone, and then try --no_overlap."
            )


def interruption(hosts: Sequence[Host], abort: Abort) -> str:
    """Says in which stage the check was stopped, and what to try.

    A hang is blamed on the hosts that are furthest behind, since the others wait for them.
    """
    stage = min((host["stage"] for host in hosts), key=list(REMEDIES).index)
    if isinstance(abort.cause, TimeoutError):
        names = _names([host["name"] for host in hosts if host["stage"] == stage])
        return f"The stage '{stage}' hangs on {names}: {abort.message}. {REMEDIES[stage]}"
    if not isinstance(abort.cause, RemoteProcess):
        return f"The check was {abort.message}, in the stage '{stage}'."
    stage = next(host["stage"] for host in hosts if host["name"] == abort.cause.label)
    return f"In the stage '{stage}', {abort.message}. {REMEDIES[stage]}"


def paragraphs(result: dict[str, Any]) -> Iterator[str]:
    """Yields the text that is printed without `--json`."""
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
    return as_table([["codec, on the slowest host" if timed[1:] else "codec", *names], *rows])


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
            "3 + hpZ" if x["secondary_partition"] else "3",
            x["recipe"],
            as_bytes(x["cross_node_bytes"]),
            as_time(x["link_seconds"]) if x["link_seconds"] else "-",
        ]
        for x in recipes
    ]
    table = as_table([["stage", "recipe", "cross-node", "link"], *rows])
    return f"{table}\nThese are estimates, for a step of a GPT of that size in bfloat16."


def _grouped(hosts: Sequence[Host], key: str, show: Callable[[Any], str]) -> dict[str, list[str]]:
    """Groups the names of the hosts by how `show` describes their finding `key`."""
    groups: dict[str, list[str]] = {}
    for host in hosts:
        if key in host:
            groups.setdefault(show(host[key]), []).append(host["name"])
    return groups


def _versions(hosts: Sequence[Host]) -> dict[str, dict[str, list[str]]]:
    """Returns, for each package on any host, the names of the hosts that have each version."""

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


def _diverged(plans: Sequence[dict[str, Any]]) -> str:
    """Names the plans whose training did not follow one device's."""
    return " and ".join(x["plan"] for x in plans if not x["error"] <= x["limit"])  # NaN too.


def _listed(groups: dict[str, list[str]]) -> str:
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{value} on {_names(names)}" for value, names in groups.items())


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _rate(bytes_per_second: float) -> str:
    return f"{as_bytes(bytes_per_second)}/s"
