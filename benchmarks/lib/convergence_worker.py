"""One run of `convergence.py`: a GPT trained from one seed under one recipe."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import zeropp_jax as zpp

import corpus
from gpt import GPT

HEAD_SIZE, LOGGED_EVERY, VALIDATION_ROWS = 32, 50, 256


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a run depends on, beside its text, its recipe and its seed."""

    nodes: int = 2
    local_size: int = 2
    width: int = 128
    layers: int = 5
    context: int = 32
    rows: int = 16
    steps: int = 1000
    learning_rate: float = 2e-3
    validation_batches: int = 8


class Trainer:
    """Compiles a recipe's step once, for all its seeds."""

    def __init__(self, recipe: str, settings: Settings, text: bytes) -> None:
        self._settings = s = settings
        self._training, validation = corpus.split(text, s.context + 1)
        self._model = GPT(256, s.context, s.width, s.layers, s.width // HEAD_SIZE, scan=False)
        mesh = zpp.make_mesh(s.local_size, jax.devices()[: s.nodes * s.local_size])
        self._zero = zero = zpp.Zero.from_recipe(
            mesh, recipe, compute_dtype=jnp.bfloat16, strict=True
        )
        schedule = optax.warmup_cosine_decay_schedule(0.0, s.learning_rate, s.steps // 10, s.steps)
        self._tx = zero.shard_optimizer(
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
        )
        self._step = jax.jit(self._update, donate_argnums=0, compiler_options=zero.compiler_options)

        # Every recipe's masters are judged by the same unquantized function, on the same windows.
        judge = zpp.Zero(mesh, stage=1, compute_dtype=jnp.bfloat16)
        self._evaluate = jax.jit(
            judge.wrap(self._model.loss), compiler_options=judge.compiler_options
        )
        rows = VALIDATION_ROWS + -VALIDATION_ROWS % mesh.size
        windows = corpus.batches(validation, rows, s.context + 1, seed=0)
        self._held_out = [zero.shard_batch(next(windows)) for _ in range(s.validation_batches)]

    def _update(self, state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state, copy = state
        loss, grads = self._zero.value_and_grad(self._model.loss)(params, batch, weight_copy=copy)
        updates, opt_state = self._tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, copy and self._zero.refresh_weight_copy(copy, params)), loss

    def run(self, seed: int) -> dict[str, Any]:
        zero, s = self._zero, self._settings
        params = zero.init(self._init, jax.random.key(seed))
        copy = zero.init_weight_copy(params) if zero.weight_differences else None
        batches = map(zero.shard_batch, corpus.batches(self._training, s.rows, s.context + 1, seed))
        batch = jax.ShapeDtypeStruct((s.rows, s.context + 1), jnp.int32)
        report = zero.report(self._model.loss, params, batch, weight_copy=copy)
        state, losses, errors = (params, self._tx.init(params), copy), [], [0.0]
        for _ in range(s.steps):
            state, loss = self._step(state, next(batches))
            losses.append(float(loss))
            if not np.isfinite(losses[-1]):
                raise ValueError(f"Seed {seed} has the loss {loss} at step {len(losses)}.")
            errors += [float(state[2].error)] if copy else []
        windows = np.array_split(losses, max(1, s.steps // LOGGED_EVERY))
        return dict(
            validation=float(np.mean([self._evaluate(state[0], x) for x in self._held_out])),
            training=[float(x.mean()) for x in windows],
            copy_error=max(errors),
            parameters=report.parameters,
            step_bytes=report.cross_node_bytes,
            bits=report.cross_node_bits_per_parameter,
        )

    @functools.cached_property
    def _init(self) -> Any:
        return lambda key: self._model.init(key, np.zeros((1, self._settings.context), np.int32))
