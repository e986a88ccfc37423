"""Takes a Llama from the hub through the example and back, and compares with `transformers`.

It needs the llama-example extra, and a Python with PyTorch and transformers, which may be another.
It exits with 1 if a comparison fails.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

import lib
import zeropp_jax as zpp

import documents
import finetune_llama
import hub
from llama import UNUSED_TENSORS, Llama

WORKER = Path(lib.__file__).with_name("transformers_worker.py")
CONTEXT = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--python", default=sys.executable, help="one with transformers (default: this one)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    add("--steps", default="10", help="under g3w1, in full and with LoRA (default: %(default)s)")
    return parser.parse_args()


def tensors_in(folder: Path) -> dict[str, Any]:
    files = folder.glob("*.safetensors")
    return {name: x for file in files for name, x in safetensors.deserialize(file.read_bytes())}


def compare(args: argparse.Namespace, scratch: Path) -> list[bool]:
    base = hub.folder_of(args.model)
    rows = documents.read(None, base, CONTEXT)[1]
    np.savez(scratch / "rows.npz", tokens=rows.tokens, mask=rows.mask)

    def by_transformers(folder: Path) -> dict[str, np.ndarray]:
        command = [args.python, "-I", WORKER, folder, scratch / "rows.npz", scratch / "result.npz"]
        subprocess.run(command, check=True)
        return dict(np.load(scratch / "result.npz"))

    def shown(holds: Any, text: str) -> bool:
        print(f"{'ok' if holds else 'FAILED'}: {text}", flush=True)
        return bool(holds)

    def untrained() -> list[bool]:
        model, zero = Llama.from_folder(base, CONTEXT), zpp.Zero(zpp.make_mesh(2), strict=True)
        like = model.shapes(np.float32)
        params = zero.load_safetensors(base, like, source=model.source, ignore=UNUSED_TENSORS)
        logits = jax.jit(zero.wrap(model.logits))(params, rows.tokens[:4, :-1])
        want = by_transformers(base)
        off, top = np.abs(logits - want["logits"]).max(), np.abs(want["logits"]).max()
        zero.save_safetensors(scratch / "same", params, base=base, source=model.source)
        print(f"Validation loss before training, by transformers: {want['loss']:.4f}")
        return [
            shown(off < 1e-4 * top, f"logits of up to {top:.0f} differ by {off:.1e} at most"),
            shown(tensors_in(scratch / "same") == tensors_in(base), "load and save keep each bit"),
        ]

    def trained(name: str, *options: str) -> bool:
        words = f"--recipe g3w1 --local-size 2 --context {CONTEXT} --batch-size 4".split()
        words += ["--steps", args.steps, "--model", str(base), "--output", str(scratch / name)]
        command = [sys.executable, finetune_llama.__file__, *words, *options]
        output = subprocess.check_output(command, text=True)
        ours = float(re.findall(r"Validation loss .*: ([\d.]+)", output)[-1])
        want = by_transformers(scratch / name)
        gap = ours / want["loss"] - 1
        text = f"{name}, our loss is {ours:.4f} and transformers' {want['loss']:.4f} ({gap:+.3%})"
        return shown(abs(gap) < 1e-3 and not want["faults"], f"{text}, {want['faults']} bad keys")

    return [*untrained(), trained("in full"), trained("with LoRA", "--lora", "8")]


if __name__ == "__main__":
    arguments = parse_arguments()
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # For the example too.
    jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all(compare(arguments, Path(folder))))
