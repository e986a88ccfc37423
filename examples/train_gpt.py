"""Trains a small GPT on real text with ZeRO++, alone or under `zeropp launch`."""

import argparse
import functools
import itertools
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import corpus
import deepspeed_config
import zeropp_jax as zpp
from gpt import GPT
from job import find_mesh, own_rows, positive, run, say
from progress import Progress

HEAD_SIZE = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's language reference)")
    plan = parser.add_mutually_exclusive_group().add_argument
    plan("--recipe", choices=zpp.RECIPES, help="which codecs to use")
    plan(
        "--deepspeed_config",
        "--deepspeed-config",
        metavar="FILE",
        help="take the plan, the optimizer and the batch from it; these options fill in its 'auto'",
    )
    add("--ignore", action="append", default=[], metavar="KEY", help="of that file; repeatable")
    add("--force-codecs", action="store_true", help="quantize even where nothing is sent")
    add("--implementation", help="of the codecs, such as xla (default: by the device)")
    add("--local-size", type=positive, help="devices in a node (default: those of a host)")
    add("--steps", type=positive, default=500, help="default: %(default)s")
    add("--batch-size", type=positive, help="rows in all (default: 32, or the next that fits)")
    add("--microbatches", type=positive, help="parts of a batch (default: 1)")
    add("--context", type=positive, default=32, help="bytes in a row (default: %(default)s)")
    add("--width", type=positive, default=128, help="a multiple of 32 (default: %(default)s)")
    add("--layers", type=positive, default=2, help="default: %(default)s")
    add("--learning-rate", type=float, default=5e-3, help="at its peak (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    add("--save-every", type=positive, default=100, help="steps (default: %(default)s)")
    add("--sample", type=positive, default=200, help="bytes to write at the end (default: 200)")
    add("--loss-file", type=Path, metavar="FILE", help="write each step's loss there, at the end")
    args = parser.parse_args()
    if args.width % HEAD_SIZE:
        parser.error(f"--width {args.width} is not a multiple of {HEAD_SIZE}, the size of a head")
    if args.ignore and args.deepspeed_config is None:
        parser.error("--ignore names a key of a config: add --deepspeed_config FILE")
    return args


def sample(
    zero: zpp.Zero, model: GPT, params: optax.Params, prompt: np.ndarray, length: int
) -> str:
    """Continues `prompt`, which fills the model's context, by `length` bytes."""

    everywhere = jax.NamedSharding(zero.mesh, jax.P())

    @jax.jit(out_shardings=everywhere, compiler_options=zero.compiler_options)
    def next_token(params: optax.Params, window: jax.Array, key: jax.Array) -> jax.Array:
        rows = jnp.tile(window, (zero.mesh.size, 1))  # Every device needs a row.
        logits = zero.wrap(model.apply)(params, rows)[0, -1]
        return jax.random.categorical(key, logits.astype(jnp.float32) / 0.7)

    tokens = prompt.tolist()
    for key in jax.random.split(jax.random.key(0), length):
        tokens.append(int(next_token(params, np.array(tokens[-model.context :]), key)))
    return bytes(tokens[len(prompt) :]).decode(errors="replace")


def train(args: argparse.Namespace) -> None:
    training, validation = corpus.split(corpus.read_text(args.text).encode(), args.context + 1)
    mesh = find_mesh(args.local_size)
    settings = {name: getattr(args, name) for name in ("width", "layers", "context")}
    settings["text_checksum"] = zlib.crc32(training.data)
    model = GPT(
        context=args.context, width=args.width, layers=args.layers, heads=args.width // HEAD_SIZE
    )
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, args.learning_rate, args.steps // 10, args.steps, args.learning_rate / 10
    )

    config = None
    if args.deepspeed_config is None:
        options = dict(force_codecs=args.force_codecs, implementation=args.implementation)
        zero = zpp.Zero.from_recipe(
            mesh, args.recipe or "default", compute_dtype=jnp.bfloat16, **options
        )
        tx: Any = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    else:
        config = deepspeed_config.load(args, mesh, schedule)
        zero, tx = config.zero, config.optimizer
    parts = args.microbatches or (config.microbatches if config else 1)
    rows = args.batch_size or (config and config.batch_size) or 32 + -32 % (mesh.size * parts)
    draw = functools.partial(corpus.batches, rows=rows, length=args.context + 1)
    held_out = [own_rows(x) for x in itertools.islice(draw(validation, seed=0), 16)]
    params = zero.init(model.init, jax.random.key(args.seed), np.zeros((1, args.context), np.int32))
    trainer = zero.trainer(model.loss, tx, microbatches=parts)
    folder, rng = args.checkpoints, np.random.default_rng(args.seed)
    start = functools.partial(trainer.restore, folder, data=rng, settings=settings)
    state = trainer.init(params) if folder is None else start(params)
    del params  # The state has its own.
    if state.step:
        say(f"Resuming after step {state.step}, with {rows} rows a step.\n")
    say(f"{trainer.report(state, held_out[0])}\n\n{trainer.audit(state, held_out[0])}\n")

    with Progress(state.step, args.steps, rows * args.context) as progress:
        for batch in itertools.islice(draw(training, seed=rng), max(args.steps - state.step, 0)):
            state, metrics = trainer.step(state, own_rows(batch))
            progress.add(metrics)
            if folder:
                every = args.save_every if state.step < args.steps else None
                trainer.save(folder, state, data=rng, settings=settings, every=every, keep=2)
    if args.loss_file and jax.process_index() == 0:
        args.loss_file.write_text("".join(f"{i} {x}\n" for i, x in progress.losses.items()))

    loss = np.mean([trainer.evaluate(state, batch) for batch in held_out])
    say(f"\nValidation loss: {loss:.4f} nats a byte (guessing gives {np.log(256):.4f})")
    text = sample(zero, model, state.params, validation[: args.context], args.sample)
    say(f"\nSample:\n{text}")


if __name__ == "__main__":
    run(train, parse_arguments())
