"""DeepSpeed's warm-up schedules, as functions of the number of updates made so far."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zeropp_jax._deepspeed.settings import Settings

RATE = "optimizer.params.lr"


def needs_rate(settings: Settings) -> bool:
    """Returns whether the scheduler takes its peak from the optimizer's learning rate."""
    kind, peak = settings["scheduler.type"], "scheduler.params.warmup_max_lr"
    is_open = peak not in settings.given and peak not in settings.unfilled
    return kind == "WarmupCosineLR" or (kind == "WarmupLR" and is_open)


def learning_rate(settings: Settings) -> optax.Schedule | None:
    """Returns the config's schedule, or `None` if it sets no learning rate."""
    kind = settings["scheduler.type"]
    if kind is None:
        known = settings["optimizer.type"] or RATE in settings.given
        return optax.constant_schedule(settings[RATE]) if known else None
    params = settings.params("scheduler")
    if params.get("total_num_steps", 1) is None:
        settings.fail(f"{kind} needs scheduler.params.total_num_steps: add it.")
    peak = settings[RATE] if needs_rate(settings) else params["warmup_max_lr"]
    return functools.partial(_cosine if kind == "WarmupCosineLR" else _linear, params, peak)


def _warm_up(params: dict[str, Any], count: Any) -> tuple[jax.Array, int, jax.Array]:
    """Returns DeepSpeed's step, the warm-up's length, and its progress from 0 to 1.

    DeepSpeed steps its scheduler after each update, from -1, and so is one behind.
    """
    step, length = jnp.asarray(count) - 1, max(2, params["warmup_num_steps"])
    done = jnp.maximum(step, 0)
    logarithmic = params["warmup_type"] == "log"
    return step, length, jnp.log1p(done) / math.log(length) if logarithmic else done / length


def _linear(params: dict[str, Any], peak: float, count: Any) -> jax.Array:
    """Computes WarmupLR, or WarmupDecayLR if there is a `total_num_steps`."""
    step, length, rising = _warm_up(params, count)
    total, low = params.get("total_num_steps"), params["warmup_min_lr"]
    later = 1 if total is None else jnp.maximum(total - step, 0) / max(1, total - length)
    return low + (peak - low) * jnp.where(step < length, rising, later)


def _cosine(params: dict[str, Any], peak: float, count: Any) -> jax.Array:
    """Computes WarmupCosineLR."""
    step, length, rising = _warm_up(params, count)
    span = max(1, params["total_num_steps"] - length)
    left = jnp.maximum(span - (step - length + 1), 0) / span
    falling = jnp.sin(jnp.pi / 2 * left) ** 2  # (1 + cos) / 2 would cancel near the end.
    first, last = params["warmup_min_ratio"], params["cos_min_ratio"]
    ratio = jnp.where(step < length, first + (1 - first) * rising, last + (1 - last) * falling)
    return jnp.where(step < 0, 0, peak * ratio)
