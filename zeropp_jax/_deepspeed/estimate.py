"""Reads a config for `zeropp estimate`, which has no devices and no values for `"auto"`."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp

from zeropp_jax._deepspeed import plans
from zeropp_jax._deepspeed.keys import BATCH, PRECISIONS
from zeropp_jax._deepspeed.reading import Source
from zeropp_jax._deepspeed.settings import Settings
from zeropp_jax._plan import Plan
from zeropp_jax._report.estimate import Job, abstract_plan

_MOMENTS = {"Lion": 1, "Adagrad": 1}


def read_plan(
    source: Source,
    ignore: Iterable[str],
    nodes: int,
    local_size: int,
    job: Job,
    microbatches: int | None,
) -> tuple[Plan, Job]:
    """Returns the config's plan on an abstract mesh, and `job` with the config's settings.

    A warning lists what is assumed for `"auto"`. `microbatches`, if given, wins over the config.
    """
    settings = Settings(source, None, ignore)
    settings.check(complete=False)
    shape = plans.mics_shape(settings, nodes, local_size)
    if shape[2] != local_size:
        settings.fail("mics_shard_size is less than a node, for which there is no estimate.")
    options = plans.plan_options(settings, local_size)
    dtype, assumed = options.pop("compute_dtype"), []
    if dtype is None and settings.unfilled.keys() & PRECISIONS:
        dtype = jnp.bfloat16 if PRECISIONS[0] in settings.unfilled else jnp.float16
        assumed.append(jnp.dtype(dtype).name)
    if microbatches is None:
        microbatches = plans.batch(settings, nodes * local_size)[1]
        known = BATCH[2] in settings.given or settings.given.keys() >= set(BATCH[:2])
        if settings.unfilled.keys() & BATCH and not known:
            assumed.append("one micro-batch (see --microbatches)")
    offload, moments = plans.offloads(settings) or job.offload, _moments(settings)
    planned = ("zero_optimization.", "optimizer.type", "optimizer.params.momentum")
    assumed += [
        f"the default for {name}"
        for name, needed in settings.unfilled.items()
        if name.startswith(planned) and (needed or "hpz" in name)
    ]
    if assumed:
        settings.remark(f'Where the config says "auto", this assumes {", ".join(assumed)}.')
    settings.announce()
    plan = abstract_plan(*shape, compute_dtype=dtype, **options)
    return plan, dataclasses.replace(
        job, microbatches=microbatches, moments=moments, offload=offload
    )


def _moments(settings: Settings) -> int:
    """Returns how many values the optimizer keeps for each parameter. The default is Adam's two."""
    if settings["optimizer.type"] == "SGD":
        return int(settings["optimizer.params.momentum"] > 0)
    return _MOMENTS.get(settings["optimizer.type"], 2)
