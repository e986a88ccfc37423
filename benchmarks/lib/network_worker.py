"""One node of `network.py`. It answers each request on standard input with a line of JSON."""

import argparse
import functools
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import zeropp_jax as zpp
from lib.plans import PLANS
from lib.steps import GPT, plain_loss

# What plain `jit` splits weights and optimizer state over: all devices, or those of a node.
PLAIN = {"jit FSDP": ("node", "local"), "jit HSDP": ("local",)}


class Trainer:
    """A whole training step, with AdamW, under one plan. All plans compute in bfloat16."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        mesh = zpp.make_mesh()
        zero = zpp.Zero(mesh, compute_dtype=jnp.bfloat16, strict=True, **PLANS.get(name, {}))
        model = GPT(width=args.width, layers=args.layers, heads=args.width // 64, remat=True)
        shape = args.microbatches * args.rows * jax.local_device_count(), model.context + 1
        tokens = np.random.default_rng(jax.process_index()).integers(256, size=shape)
        self.batch = zero.shard_batch(tokens)
        params = zero.init(model.init, jax.random.key(0), tokens[:1, 1:])
        tx = zero.shard_optimizer(optax.adamw(3e-4))
        copy = zero.init_weight_copy(params) if zero.weight_differences else None
        self.state = params, tx.init(params), copy
        self.parameters = optax.tree.size(params)
        self.predicted = None
        value_and_grad: Callable[..., Any]
        if name in PLAIN:
            tx = optax.adamw(3e-4)
            value_and_grad = jax.value_and_grad(
                functools.partial(plain_loss, model, self.batch.sharding)
            )
            shardings = jax.tree.map(lambda x: _only_over(PLAIN[name], x.sharding), self.state)
            self.state = jax.jit(lambda state: state, out_shardings=shardings)(self.state)
        else:
            value_and_grad = zero.value_and_grad(model.loss, microbatches=args.microbatches)
            options = dict(microbatches=args.microbatches, weight_copy=copy)
            self.predicted = zero.report(model.loss, params, self.batch, **options).cross_node_bytes

        def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
            params, opt_state, copy = state
            loss, grads = value_and_grad(params, batch, **({"weight_copy": copy} if copy else {}))
            updates, opt_state = tx.update(grads, opt_state, params)
            params = optax.apply_updates(params, updates)
            return (params, opt_state, copy and zero.refresh_weight_copy(copy, params)), loss

        self.step = jax.jit(
            step,
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda x: x.sharding, self.state), None),
            compiler_options=zero.compiler_options,
        )

    def run(self) -> dict[str, Any]:
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, self.batch))
        seconds = time.perf_counter() - start
        return dict(
            seconds=seconds, loss=float(loss), parameters=self.parameters, predicted=self.predicted
        )


def _only_over(axes: tuple[str, ...], sharding: jax.NamedSharding) -> jax.NamedSharding:
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec)
    spec = jax.P(*(tuple(axis for axis in axes if axis in entry) or None for entry in entries))
    return jax.NamedSharding(sharding.mesh, spec)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo prints there too.
    args = argparse.Namespace(**json.loads(sys.argv[1]))
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line.strip())
        os._exit(0)  # The benchmark has ended, perhaps while this process waits for a peer.

    threading.Thread(target=listen, daemon=True).start()
    zpp.initialize()
    trainers: dict[str, Trainer] = {}
    while name := requests.get():
        if name not in trainers:
            trainers[name] = Trainer(name, args)
        print(json.dumps(trainers[name].run()), file=answers, flush=True)


if __name__ == "__main__":
    main()
