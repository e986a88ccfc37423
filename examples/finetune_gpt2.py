"""Fine-tunes a pretrained GPT-2 with ZeRO++, in full or with LoRA."""

import argparse
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from safetensors import safe_open
from tokenizers import Tokenizer

import corpus
import hub
import zeropp_jax as zpp
from gpt2 import GPT2, UNUSED_TENSORS, tensor_name
from job import find_mesh, own_rows, positive, run, say
from progress import Progress

PROMPT, SAMPLE_LENGTH = "The best way to learn a new language is", 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's language reference)")
    add("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    add("--lora", type=positive, metavar="RANK", help="train only adapters of this rank")
    add("--int8", action="store_true", help="with --lora: store the frozen weights as int8")
    add("--recipe", choices=zpp.RECIPES, default="default", help="which codecs to use")
    add("--local-size", type=positive, help="devices in a node (default: those of a host)")
    add("--steps", type=positive, default=50, help="default: %(default)s")
    add("--batch-size", type=positive, help="rows in all (default: 8, or the next that fits)")
    add("--context", type=positive, default=64, help="tokens in a row (default: %(default)s)")
    add("--learning-rate", type=float, help="at its peak (default: 2e-4, or 1e-3 with --lora)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.int8 and not args.lora:
        parser.error("--int8 needs --lora: without it no weight is frozen")
    return args


def load(zero: zpp.Zero, folder: Path, context: int) -> GPT2:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{folder} holds a {config.get('model_type')} model: name a GPT-2.")
    if context > config["n_positions"]:
        raise ValueError(f"--context {context} is above the model's {config['n_positions']}.")
    with safe_open(folder / "model.safetensors", "numpy") as file:
        prefix = "" if "wte.weight" in file.keys() else "transformer."  # noqa: SIM118
    return zero.load_safetensors(
        folder / "model.safetensors",
        nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))),
        source=lambda path: prefix + tensor_name(path),
        ignore=UNUSED_TENSORS,
    )


def finetune(args: argparse.Namespace) -> None:
    text, mesh = corpus.read_text(args.text), find_mesh(args.local_size)
    folder = hub.folder_of(args.model)
    zero = zpp.Zero.from_recipe(mesh, args.recipe, compute_dtype=jnp.bfloat16, strict=True)
    model, trainable = load(zero, folder, args.context), nnx.Param
    if args.lora:
        model.add_adapters(args.lora, nnx.Rngs(args.seed))
        model, trainable = zero.shard_params(model), nnx.LoRAParam
        if args.int8:
            model = zero.quantize_frozen(model, trainable)
    peak = args.learning_rate or (1e-3 if args.lora else 2e-4)
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, args.steps // 10, args.steps)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    trainer = zero.trainer(GPT2.loss, tx, trainable=trainable, copy_frozen=bool(args.lora))
    state = trainer.init(model)
    del model  # The state has its own.

    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    training, validation = corpus.split(tokenizer.encode(text).ids, args.context + 1)
    rows = args.batch_size or 8 + -8 % mesh.size
    draw = functools.partial(corpus.batches, rows=rows, length=args.context + 1)
    held_out = [own_rows(x) for x in itertools.islice(draw(validation, seed=0), 8)]
    report, audit = trainer.report(state, held_out[0]), trainer.audit(state, held_out[0])
    say(f"Cross-node traffic: {report.cross_node_bits_per_parameter:.2f} bits a parameter a step")
    say(f"Beside that, the compiled step sends {audit.unplanned_bytes:,} bytes")
    generate = jax.jit(
        zero.wrap(functools.partial(GPT2.generate, length=SAMPLE_LENGTH)),
        out_shardings=jax.NamedSharding(mesh, jax.P()),
        compiler_options=zero.compiler_options,
    )

    def show(when: str) -> None:
        loss = np.mean([trainer.evaluate(state, batch) for batch in held_out])
        prompts = np.tile(tokenizer.encode(PROMPT).ids, (mesh.size, 1))  # A row for each device.
        sample = np.asarray(generate(state.params, prompts, jax.random.key(0)))[0]
        say(f"\nValidation loss {when}: {loss:.4f}\nSample: {tokenizer.decode(sample.tolist())}")

    show("before")
    with Progress(0, args.steps, rows * args.context) as progress:
        for batch in itertools.islice(draw(training, seed=args.seed), args.steps):
            state, metrics = trainer.step(state, own_rows(batch))
            progress.add(metrics)
    show("after")


if __name__ == "__main__":
    run(finetune, parse_arguments())
