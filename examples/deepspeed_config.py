"""Loads a DeepSpeed config as a trainer would, with its own settings for every `"auto"`."""

import argparse
import functools
import re
import shlex
from typing import Any

import jax
import optax

import zeropp_jax as zpp


def load(
    args: argparse.Namespace, mesh: jax.sharding.Mesh, schedule: optax.Schedule
) -> "zpp.DeepSpeedConfig":
    """Loads a config, with AdamW if it has no optimizer, and `schedule` if no scheduler either."""
    auto: dict[str, Any] = {
        "train_batch_size": args.batch_size,
        "train_micro_batch_size_per_gpu": None,
        "gradient_accumulation_steps": args.microbatches,
        "gradient_clipping": 1.0,
        "bf16.enabled": True,
        "fp16.enabled": False,
        "optimizer.params.lr": args.learning_rate,
        "optimizer.params.betas": (0.9, 0.999),
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": 1e-4,
        "scheduler.params.warmup_min_lr": 0.0,
        "scheduler.params.warmup_max_lr": args.learning_rate,
        "scheduler.params.warmup_num_steps": args.steps // 10,
        "scheduler.params.total_num_steps": args.steps,
    }
    read = functools.partial(
        zpp.load_deepspeed_config,
        args.deepspeed_config,
        mesh,
        auto=auto,
        ignore=args.ignore,
        force_codecs=args.force_codecs,
        implementation=args.implementation,
    )
    try:
        config = read()
    except ValueError as error:
        if "there is no optimizer" not in str(error):
            flag = lambda key: f"pass --ignore {shlex.quote(key[1])}"  # noqa: E731
            raise ValueError(re.sub(r'list "(.*?)" in ignore', flag, str(error))) from None
        scheduled = "a function of the schedule" in str(error)
        return read(optimizer=optax.adamw if scheduled else optax.adamw(schedule))
    return config if config.optimizer else read(optimizer=optax.adamw(schedule))
