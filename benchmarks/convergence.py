"""Trains one GPT under each recipe, from the same seeds and data, and compares the final losses.

Each finished run is a file in the folder. The same command resumes after an interruption, a larger
--seeds adds runs, and processes with different --recipes can share one folder.
"""

import argparse
import dataclasses
import json
import math
import os
import sys
import sysconfig
import zlib
from pathlib import Path
from typing import Any

import jax

from lib.convergence_results import Runs, plot, table
from lib.convergence_worker import HEAD_SIZE, Settings, Trainer, corpus
from lib.plots import plot_file
from zeropp_jax import RECIPES
from zeropp_jax._cli.arguments import whole_number

FIGURES = "validation", "parameters", "step_bytes", "bits"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, positive = parser.add_argument, whole_number(1)
    add("--folder", type=Path, default=Path("build/convergence"), help="where runs are kept")
    add("--text", type=Path, help="a text file instead of the source of Python's standard library")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="which to compare")
    add("--seeds", type=positive, default=5, help="runs of each")
    add("--plot", type=plot_file, help="an SVG or PNG file to draw in")
    for field in dataclasses.fields(Settings):
        kind = float if field.type is float else positive
        add(f"--{field.name.replace('_', '-')}", type=kind, default=field.default, help=" ")
    args = parser.parse_args()
    if args.nodes < 2:
        parser.error("cross-node traffic needs 2 or more --nodes")
    if args.width % HEAD_SIZE:
        parser.error(f"--width {args.width} is not a multiple of {HEAD_SIZE}, the size of a head")
    return args


def standard_library() -> str:
    """Returns the standard library's source: four times the text that the default run reads."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "\n".join(module.read_text("utf-8") for module in modules)


def read(path: Path, conditions: dict[str, Any]) -> dict[str, Any]:
    """Reads a finished run, and raises unless it was made under these conditions."""
    try:
        run = json.loads(path.read_bytes())
        made_with = {name: run["conditions"][name] for name in conditions}
        figures = [*run["training"], *(run[name] for name in FIGURES)]
        finished = all(map(math.isfinite, figures))
    except (ValueError, KeyError, TypeError):
        finished = False
    if not finished:
        raise ValueError(f"{path} is not a finished run: delete it.")
    for name, value in conditions.items():
        if made_with[name] != value:
            raise ValueError(
                f"{path} has {name}={made_with[name]!r}, not {value!r}: name another --folder."
            )
    return run


def write(path: Path, run: dict[str, Any]) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(run), "utf-8")
    partial.replace(path)


def measure(args: argparse.Namespace) -> Runs:
    settings = Settings(**{x.name: getattr(args, x.name) for x in dataclasses.fields(Settings)})
    jax.config.update("jax_num_cpu_devices", settings.nodes * settings.local_size)
    text = (corpus.read_text(args.text) if args.text else standard_library()).encode()
    conditions = dataclasses.asdict(settings) | dict(
        text=zlib.crc32(text), device=jax.devices()[0].device_kind, jax=jax.__version__
    )
    args.folder.mkdir(parents=True, exist_ok=True)
    for path in args.folder.glob("*.seed*.json"):
        read(path, conditions)
    runs: Runs = {name: [] for name in RECIPES if name in args.recipes}
    trainers: dict[str, Trainer] = {}
    for seed in range(args.seeds):
        for name in runs:
            path = args.folder / f"{name}.seed{seed}.json"
            if not path.exists():
                print(f"Training {name}, seed {seed}", file=sys.stderr)
                if name not in trainers:
                    trainers[name] = Trainer(name, settings, text)
                write(path, trainers[name].run(seed) | {"conditions": conditions})
            runs[name].append(read(path, conditions))
    return runs


def main() -> None:
    args = parse_arguments()
    try:
        runs = measure(args)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    first = next(iter(runs.values()))[0]
    print(
        f"{first['parameters']:,} parameters, {args.steps} steps, {args.seeds} seeds, {args.nodes} "
        f"x {args.local_size} {first['conditions']['device']} devices, JAX {jax.__version__}\n"
    )
    print(table(runs))
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
