"""Reads the plan's options, the groups of MiCS and the batch size from a config."""

from typing import Any

import jax.numpy as jnp

from zeropp_jax._deepspeed.keys import BATCH, PRECISIONS, ZERO
from zeropp_jax._deepspeed.settings import Settings


def plan_options(settings: Settings, local_size: int) -> dict[str, Any]:
    """Returns arguments for `Zero`, and remarks on where they differ from the config."""
    stage, group = settings[f"{ZERO}.stage"], settings[f"{ZERO}.zero_hpz_partition_size"]
    options = dict(
        stage=stage,
        compute_dtype=_compute_dtype(settings),
        reduce_dtype=settings["communication_data_type"],
        min_shard_size=settings[f"{ZERO}.stage3_param_persistence_threshold"],
        secondary_partition=group > 1 and stage == 3,
    )
    for name in ("quantized_weights", "quantized_gradients"):
        options[name] = settings[f"{ZERO}.zero_{name}"] and stage > 0
        if settings[f"{ZERO}.zero_{name}"] and stage == 0:
            settings.remark(
                f"{ZERO}.zero_{name} has no effect at stage 0, which quantizes nothing."
            )
    if group > 1 and stage < 3:
        settings.remark(
            f"{ZERO}.zero_hpz_partition_size={group} has no effect at stage {stage}, where every "
            "device holds the whole weights."
        )
    elif group > 1 and group != local_size:
        settings.remark(
            f"{ZERO}.zero_hpz_partition_size={group}, but the secondary partition is always a "
            f"node, here of {local_size} devices. That changes memory and traffic, not results."
        )
    device, old = f"{ZERO}.offload_param.device", f"{ZERO}.cpu_offload_param"
    if stage == 3 and (settings[device] != "none" or settings[old]):  # Else it does nothing.
        settings.remark(
            f"{old if settings[old] else f'{ZERO}.offload_param'} is on, but the parameters stay "
            "sharded on the devices. That takes more of their memory, and does not change results."
        )
    if settings[f"{ZERO}.zero_quantized_nontrainable_weights"]:
        settings.remark(
            f"{ZERO}.zero_quantized_nontrainable_weights needs one more line to take effect: "
            "params = config.zero.quantize_frozen(params, trainable)."
        )
    return options


def _compute_dtype(settings: Settings) -> Any:
    bf16, fp16 = (settings[name] for name in PRECISIONS)
    if bf16 and fp16:
        settings.fail("bf16.enabled and fp16.enabled are both true: choose one.")
    return jnp.bfloat16 if bf16 else jnp.float16 if fp16 else None


def offloads(settings: Settings) -> bool:
    """Returns whether the config offloads the optimizer's state, in the old or the new spelling."""
    old, new = f"{ZERO}.cpu_offload", f"{ZERO}.offload_optimizer.device"
    if {old, new} <= settings.given.keys() and settings[old] != (settings[new] != "none"):
        settings.fail(f"{old}={settings[old]} contradicts {new}={settings[new]!r}: keep one.")
    wanted, ratio = settings[old] or settings[new] != "none", f"{ZERO}.offload_optimizer.ratio"
    if settings[new] == "nvme":
        settings.remark(
            f"{new} asks for NVMe, but the optimizer's state goes to host memory. That does not "
            "change results."
        )
    if wanted and settings[ratio] < 1:
        settings.remark(
            f"{ratio}={settings[ratio]}, but all of the optimizer's state is offloaded."
        )
    return wanted


def mics_shape(settings: Settings, nodes: int, local_size: int) -> tuple[int, int, int]:
    """Returns the state's replicas, the nodes of each, and the devices of each on one node."""
    name, devices = f"{ZERO}.mics_shard_size", nodes * local_size
    size = settings[name] if settings[name] > 0 else devices
    if devices % size or (size % local_size and local_size % size):
        settings.remark(
            f"{name}={size} does not suit a mesh of {nodes} x {local_size} devices, so the state "
            "is sharded over all of them. That changes memory and traffic, not results."
        )
        del settings.given[name]
        size = devices
    return devices // size, max(size // local_size, 1), min(size, local_size)


def batch(settings: Settings, devices: int) -> tuple[int | None, int]:
    """Returns the global batch size, if the config gives it, and the number of micro-batches."""
    total, each, parts = (settings[name] for name in BATCH)
    if total is None:
        return each and each * (parts or 1) * devices, parts or 1
    count = parts or (total // (each * devices) if each else 1)
    if not count or total != (each or total // (count * devices)) * count * devices:
        factors = [f"{x}={settings[x]}" if settings[x] else x for x in BATCH[1:]]
        settings.fail(
            f"{BATCH[0]}={total} must be {' x '.join(factors)} x {devices} devices, in whole "
            "numbers: change one of them, or leave one out."
        )
    return total, count
