"""Write a checkpoint's model, whole, to a safetensors file. It needs no accelerator."""

import argparse
import importlib.util
import logging
import math
import os
import signal
import sys
from pathlib import Path
from typing import Any

from zeropp_jax._cli import files
from zeropp_jax._cli.arguments import Parser

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "float32": "float32", "bfloat16": "bfloat16"}


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("checkpoint", help="an Orbax checkpoint, or a folder of them for its latest whole one")
    add("output", type=Path, help="the file to write, such as model.safetensors")
    add("--dtype", choices=_DTYPES, default="fp32", help="of the weights (default: %(default)s)")
    tree = "a tree to write, as in state/params; may be repeated (default: the model)"
    add("--tree", metavar="PATH", action="append", help=tree)
    add("--force", action="store_true", help="replace the output file if it exists")


def run(args: argparse.Namespace) -> int:
    files.check_new(args.output, args.force)
    if not (importlib.util.find_spec("orbax") and importlib.util.find_spec("orbax.checkpoint")):
        raise ValueError("reading a checkpoint needs Orbax: pip install orbax-checkpoint")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Cleans up.
    try:
        _export(args)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _export(args: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # A job may be using this host's accelerators.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax.numpy as jnp

    from zeropp_jax._cli.checkpoints import selection
    from zeropp_jax._cli.checkpoints.orbax_reader import Checkpoint
    from zeropp_jax._safetensors import writer

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    checkpoint = Checkpoint(args.checkpoint)
    trees = list(dict.fromkeys(tree.strip("/") for tree in args.tree or ()))
    try:
        trees = trees or selection.model_trees(checkpoint.arrays)
    except selection.Unclear as reason:
        raise ValueError(
            f"cannot tell the model in {checkpoint.folder}, since {reason}: name its trees with "
            f"--tree, from {checkpoint.outline()}, or all of it with --tree /"
        ) from None
    arrays = checkpoint.under(trees)

    def dtype(name: str) -> Any:
        """Returns the dtype to write. Integers and the scales of int8 weights keep theirs."""
        stored, codes = arrays[name].dtype, arrays.get(f"{name.removesuffix('scales')}codes")
        is_exempt = not jnp.issubdtype(stored, jnp.floating) or (codes and codes.dtype == "int8")
        return stored if is_exempt else jnp.dtype(_DTYPES[args.dtype])

    # The widest types come first, so that each tensor starts at a multiple of its element's size.
    names = sorted(arrays, key=lambda name: -dtype(name).itemsize)
    tensors = {name: (arrays[name].shape, dtype(name)) for name in names}
    with files.new_file(args.output, args.force) as file:
        writer.write(file, tensors, checkpoint.read([arrays[name] for name in names]))
    count = sum(math.prod(x.shape) for x in arrays.values())
    print(
        f"Wrote {count:,} values in {len(arrays)} tensors from {checkpoint.folder} to {args.output}"
    )
    if others := checkpoint.outline(beside=trees):
        print(f"Left out: {others}")
