"""What `network.py` measured, as a table and as a plot."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lib.plots import save

BASELINE = "ZeRO-3"
OURS = "ZeRO++", "int4 differences", "int2 differences", "g3w1", "g2w1"


@dataclasses.dataclass(frozen=True)
class Result:
    """One plan on one number of nodes."""

    plan: str
    nodes: int
    parameters: int
    received: float  # Bytes that enter a node in a step, at the limit where there were the most.
    predicted: int | None  # The same by `Zero.report`.
    loss: float  # At the first timed step, which shows that all plans learn alike.
    seconds: dict[int | None, float]  # The median step at each limit, in Mbit/s.

    @classmethod
    def of(cls, plan: str, nodes: int, steps: Mapping[int | None, Sequence[Any]]) -> Self:
        def medians(key: str) -> dict[int | None, float]:
            return {rate: statistics.median(step[key] for step in steps[rate]) for rate in steps}

        first = steps[None][0]
        received = max(medians("received").values())
        return cls(
            plan,
            nodes,
            first["parameters"],
            received,
            first["predicted"],
            first["loss"],
            medians("seconds"),
        )

    def link_share(self, rate: int) -> float:
        """Returns the share of a step's time that the rate limit adds."""
        return 1 - self.seconds[None] / self.seconds[rate]


def rate_name(rate: int | None) -> str:
    return f"{rate} Mbit/s" if rate else "no limit"


def table(results: Sequence[Result]) -> str:
    """Returns the bytes, and the seconds a step at each limit, as Markdown."""
    rates = list(results[0].seconds)
    rows = [
        [f"{results[0].nodes} nodes", "MB a step", "By `report`", "Loss"]
        + [f"s, {rate_name(rate)}" for rate in rates]
    ]
    for x in results:
        predicted = f"{x.predicted / 1e6:.2f}" if x.predicted else ""
        seconds = [f"{x.seconds[rate]:.2f}" for rate in rates]
        rows.append([x.plan, f"{x.received / 1e6:.2f}", predicted, f"{x.loss:.3f}", *seconds])
    if baseline := next((x for x in results if x.plan == BASELINE), None):
        for ours in (x for x in results if x.plan in OURS):
            fewer = f"{baseline.received / ours.received:.2f}"
            faster = [f"{baseline.seconds[rate] / ours.seconds[rate]:.2f}" for rate in rates]
            rows.append([f"{BASELINE} over {ours.plan}", fewer, "", "", *faster])
        shares = [f"{baseline.link_share(rate):.0%}" if rate else "" for rate in rates]
        rows.append([f"{BASELINE}'s time on the link", "", "", "", *shares])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def plot(jobs: Sequence[Sequence[Result]], path: Path) -> None:
    """Plots step time against the link's rate, in a panel for each number of nodes."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(jobs), 4.2), layout="constrained")
    panels = figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0]
    for axes, results in zip(panels, jobs, strict=True):
        rates = [rate_name(rate) for rate in results[0].seconds]
        for x in results:
            axes.plot(
                rates,
                list(x.seconds.values()),
                "o-" if x.predicted else "o--",
                label=f"{x.plan}, {x.received / 1e6:.1f} MB",
                linewidth=3 if x.plan in (BASELINE, *OURS) else 1.2,
                markersize=4,
            )
        axes.set(title=f"{results[0].nodes} nodes of CPU devices", yscale="log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        axes.legend(title="Received a step", fontsize=8, title_fontsize=8)
    panels[0].set_ylabel("Seconds a step")
    save(figure, path)
