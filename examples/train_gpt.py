"""Trains a small GPT on real text with ZeRO++, alone or under `zeropp launch`."""

import argparse
import functools
import itertools
import signal
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import corpus
import deepspeed_config
import zeropp_jax as zpp
from checkpoints import Checkpoints
from gpt import GPT
from job import find_mesh, own_rows, positive, run, say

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
    rng, done, checkpoints = np.random.default_rng(args.seed), 0, None
    if args.checkpoints is not None:
        checkpoints = Checkpoints(args.checkpoints, settings, rng)
        done = checkpoints.step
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
        chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
        tx: Any = zero.shard_optimizer(chain)
    else:
        config = deepspeed_config.load(args, mesh, schedule)
        zero, tx = config.zero, config.optimizer
    parts = args.microbatches or (config.microbatches if config else 1)
    rows = args.batch_size or (config and config.batch_size) or 32 + -32 % (mesh.size * parts)
    draw = functools.partial(corpus.batches, rows=rows, length=args.context + 1)
    held_out = [
        zero.shard_batch(own_rows(x)) for x in itertools.islice(draw(validation, seed=0), 16)
    ]
    params = zero.init(model.init, jax.random.key(args.seed), np.zeros((1, args.context), np.int32))
    opt_state = tx.init(params)
    if checkpoints and done:
        params, opt_state = zero.abstract(params), zero.abstract(opt_state)  # Frees their memory.
        params, opt_state = checkpoints.restore(params, opt_state)
        say(f"Resuming after step {done}, with {rows} rows a step.\n")
    # After the restore: the copy is in no checkpoint.
    copy = zero.init_weight_copy(params) if zero.weight_differences else None
    report = zero.report(model.loss, params, held_out[0], weight_copy=copy, microbatches=parts)
    say(f"{report}\n")
    value_and_grad = zero.value_and_grad(model.loss, microbatches=parts)

    @jax.jit(donate_argnums=(0, 1, 2), compiler_options=zero.compiler_options)
    def step(params: Any, opt_state: Any, copy: Any, batch: jax.Array) -> tuple[Any, ...]:
        scale = config and config.loss_scale(opt_state)
        loss, grads = value_and_grad(params, batch, weight_copy=copy, loss_scale=scale)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return params, opt_state, copy and zero.refresh_weight_copy(copy, params), loss

    say(f"{zero.audit(step, params, opt_state, copy, held_out[0])}\n")  # It compiles the step.
    losses = {}
    data = zip(range(done + 1, args.steps + 1), draw(training, seed=rng), strict=False)
    with tqdm(
        data,
        initial=done,
        total=args.steps,
        unit="step",
        mininterval=1,
        disable=jax.process_index() > 0,
    ) as progress:
        for i, batch in progress:
            sharded = zero.shard_batch(own_rows(batch))
            params, opt_state, copy, loss = step(params, opt_state, copy, sharded)
            if args.loss_file:
                losses[i] = loss
            if (i - done) % 10 == 1:  # Reading the loss waits for the devices.
                progress.set_postfix(loss=f"{float(loss):.3f}", refresh=i == done + 1)
            if checkpoints:
                preempted = checkpoints.preempted(i)
                if preempted or i % args.save_every == 0 or i == args.steps:
                    checkpoints.save(i, params, opt_state)
                if preempted:
                    checkpoints.close()
                    say(f"\nPreempted: saved step {i}. The same command resumes from there.")
                    sys.exit(128 + signal.SIGTERM)
    if checkpoints:
        checkpoints.close()
    if args.loss_file and jax.process_index() == 0:
        args.loss_file.write_text("".join(f"{i} {float(loss)}\n" for i, loss in losses.items()))

    evaluate = jax.jit(zero.wrap(model.loss), compiler_options=zero.compiler_options)
    loss = np.mean([float(evaluate(params, batch)) for batch in held_out])
    say(f"\nValidation loss: {loss:.4f} nats a byte (guessing gives {np.log(256):.4f})")
    say(f"\nSample:\n{sample(zero, model, params, validation[: args.context], args.sample)}")


if __name__ == "__main__":
    run(train, parse_arguments())
