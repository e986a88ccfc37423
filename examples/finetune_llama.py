"""Fine-tunes a Llama from the Hugging Face hub or a folder, and saves it for `transformers`."""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import documents
import hub
import zeropp_jax as zpp
from job import find_mesh, new_folder, positive, run, say
from llama import UNUSED_TENSORS, Llama
from progress import Progress


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="?", type=Path, help="text or JSON Lines (default: Python's reference)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    add("--output", type=new_folder, default="finetuned", help="a new folder (default: finetuned)")
    add("--lora", type=positive, metavar="RANK", help="train only adapters, and merge them")
    add("--recipe", choices=zpp.RECIPES, default="default", help="which codecs to use")
    add("--local-size", type=positive, help="devices in a node (default: those of a host)")
    add("--steps", type=positive, help="default: one pass over the data")
    add("--batch-size", type=positive, help="rows in all (default: 8, or the next that fits)")
    add("--microbatches", type=positive, default=1, help="parts of a batch (default: 1)")
    add("--context", type=positive, default=128, help="tokens in a row (default: %(default)s)")
    add("--learning-rate", type=float, help="at its peak (default: 1e-4, or 1e-3 with --lora)")
    add("--offload", action="store_true", help="keep the optimizer's state in host memory")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    add("--save-every", type=positive, default=100, help="steps (default: %(default)s)")
    add("--tensorboard", type=Path, metavar="FOLDER", help="log each step's metrics there")
    return parser.parse_args()


def finetune(args: argparse.Namespace) -> None:
    mesh, base = find_mesh(args.local_size), hub.folder_of(args.model)
    model = Llama.from_folder(base, args.context)
    training, validation = documents.read(args.data, base, args.context)
    rows = args.batch_size or 8 + -8 % (mesh.size * args.microbatches)
    data, steps = training.batches(rows, args.seed), args.steps or max(len(training) // rows, 1)

    zero = zpp.Zero.from_recipe(mesh, args.recipe, compute_dtype=jnp.bfloat16, strict=True)
    like = model.shapes(model.dtype if args.lora else jnp.float32)
    params = zero.load_safetensors(base, like, source=model.source, ignore=UNUSED_TENSORS)
    options = dict(microbatches=args.microbatches, offload=args.offload)
    if args.lora:
        params["adapters"] = zero.init(model.adapters, jax.random.key(args.seed), args.lora)
        options |= dict(trainable={x: x == "adapters" for x in params}, copy_frozen=True)
    peak = args.learning_rate or (1e-3 if args.lora else 1e-4)
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    trainer = zero.trainer(model.loss, tx, **options)

    folder = args.checkpoints
    settings = dict(model=args.model, data=training.checksum, seed=args.seed)
    start = functools.partial(trainer.restore, folder, data=data, settings=settings)
    state = start(params) if folder else trainer.init(params)
    del params  # The state has its own.
    loss = validation.mean(functools.partial(trainer.evaluate, state), rows)
    say(f"Validation loss after step {state.step}: {loss:.4f}")
    with Progress(state.step, steps, rows * args.context, args.tensorboard) as progress:
        for batch in itertools.islice(data, max(steps - state.step, 0)):
            state, metrics = trainer.step(state, batch)
            progress.add(metrics)
            if folder:
                every = args.save_every if state.step < steps else None
                trainer.save(folder, state, data=data, settings=settings, every=every, keep=2)

    state = state.replace(params=model.merged(state.params)) if args.lora else state
    zero.save_safetensors(args.output, state.params, base=base, source=model.source)
    loss = validation.mean(functools.partial(zero.trainer(model.loss, tx).evaluate, state), rows)
    say(f"Validation loss after step {state.step}: {loss:.4f}\nSaved the model in {args.output}")


if __name__ == "__main__":
    run(finetune, parse_arguments())
