"""What `convergence.py` measured, as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from lib.plots import save

BASELINE, PAPER = "unquantized", "paper"

Runs = dict[str, list[dict[str, Any]]]  # For each recipe, a run for each seed.


def paired_gaps(runs: Runs, name: str, other: str) -> np.ndarray:
    """Returns for each seed by how many percent one recipe's loss is above another's."""
    ours, theirs = (np.array([run["validation"] for run in runs[x]]) for x in (name, other))
    return 100 * (ours / theirs - 1)


def half_width(gaps: Sequence[float] | np.ndarray) -> float:
    """Returns half the mean's 95% confidence interval, by Student's t. One seed gives none."""
    return stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps) if len(gaps) > 1 else np.inf


def table(runs: Runs) -> str:
    """Returns each recipe's traffic and final loss, as Markdown."""

    def gap(name: str, other: str) -> str:
        if name == other or other not in runs:
            return ""
        gaps = paired_gaps(runs, name, other)
        return f"{gaps.mean():+.2f} ± {half_width(gaps):.2f}"

    def spread(name: str) -> str:
        gaps = paired_gaps(runs, name, BASELINE) if gap(name, BASELINE) else None
        return "" if gaps is None else f"{gaps.min():+.2f} to {gaps.max():+.2f}"

    lines = [
        "| Recipe | Cross-node bits a parameter | Validation loss | % above unquantized "
        "| Its range over seeds | % above the paper's |",
        "|---" * 6 + "|",
    ]
    for name, own in runs.items():
        loss = np.mean([run["validation"] for run in own])
        lines.append(
            f"| {name} | {own[0]['bits']:.2f} | {loss:.4f} | {gap(name, BASELINE)} "
            f"| {spread(name)} | {gap(name, PAPER) if name != BASELINE else ''} |"
        )
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    """Plots the training loss against the bytes sent so far, and the final gaps against all."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.2, 3.8), layout="constrained")
    curves, finals = figure.subplots(1, 2)
    for name, own in runs.items():
        losses = np.mean([run["training"] for run in own], axis=0)
        total = own[0]["step_bytes"] * own[0]["conditions"]["steps"] / 1e6
        (line,) = curves.plot(np.linspace(0, total, len(losses) + 1)[1:], losses, label=name)
        if BASELINE in runs:
            gaps = paired_gaps(runs, name, BASELINE)
            bar = half_width(gaps) if len(gaps) > 1 else None
            finals.errorbar(total, gaps.mean(), bar, fmt="o", capsize=4, color=line.get_color())
    curves.set_ylabel("Training loss, nats a byte")
    curves.legend(fontsize=8)
    finals.set_ylabel("Validation loss, % above unquantized\n(95% interval)")
    for axes in (curves, finals):
        axes.set(xlabel="MB that have entered a node", xlim=(0, None))
        axes.grid(alpha=0.3)
    save(figure, path)
