"""Every key of a config by its dotted name: used, harmless, or if it is on, warned of or refused.

A name that ends in `*` stands for the other keys of its section, which then go unchecked.
"""

from collections.abc import Mapping
from typing import Any

from zeropp_jax._deepspeed.values import (
    ANYTHING,
    BETAS,
    DTYPE,
    OBJECT,
    TEXT,
    Key,
    flag,
    harmless,
    not_followed,
    number,
    one_of,
    refused,
    size,
    whole,
)

ZERO = "zero_optimization"
BATCH = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
PRECISIONS = "bf16.enabled", "fp16.enabled"

_FLAG, _SIZE, _DEVICE = flag(None, optional=True), size(), one_of("none cpu nvme", "none")
_MASTERS = refused(_FLAG, "16-bit master weights or optimizer state")


def _all(names: str, key: Key) -> dict[str, Key]:
    """Gives each of the space-separated names the same description."""
    return dict.fromkeys(names.split(), key)


def _under(section: str, keys: Mapping[str, Key]) -> dict[str, Key]:
    return {f"{section}.{name}": key for name, key in keys.items()}


def _switched(section: str, lacking: str) -> dict[str, Key]:
    """Describes an unsupported feature that is off unless its section says `"enabled": true`."""
    return _under(section, {"enabled": refused(_FLAG, lacking), "*": ANYTHING})


def _present(lacking: str) -> Key:
    """Describes an unsupported feature that is on whenever its section exists."""
    return refused(OBJECT, lacking, lambda _: True)


def _has_enabled(x: Any) -> bool:
    return isinstance(x, Mapping) and (x.get("enabled") or any(map(_has_enabled, x.values())))


def _is_on(section: Mapping[str, Any]) -> bool:
    """Tells whether a section has settings, and does not say that they are off."""
    return bool(section.get("enabled", any(section.values())))


def _has_stages(section: Mapping[str, Any]) -> bool:
    return section.get("stages", "auto") not in ("auto", 0, 1, None)


def _parallelism(kind: str) -> Key:
    return refused(whole(), f"DeepSpeed's {kind} parallelism", lambda n: n > 1)


_RATE = {"lr": number(1e-3), "weight_decay": number(0.0)}
_TORCH = _all("foreach fused capturable set_grad_none", _FLAG) | {
    "maximize": refused(_FLAG, "gradient ascent")
}
_MOMENTS = {
    "betas": BETAS,
    "eps": number(1e-8),
    "bias_correction": flag(True),
    "amsgrad": refused(_FLAG, "AMSGrad"),
}
_ADAM = (_RATE | _TORCH | _MOMENTS) | {
    "adam_w_mode": flag(True),
    "torch_adam": flag(),
    "fp32_optimizer_states": refused(_FLAG, "16-bit optimizer state", lambda on: not on),
}
_WARMUP = {
    "warmup_num_steps": whole(1000),
    "warmup_type": one_of("log linear", "log"),
    "last_batch_iteration": refused(
        whole(low=-1), "a head start: a checkpoint has the step", lambda n: n != -1
    ),
}
_RANGE = {"warmup_min_lr": number(0.0), "warmup_max_lr": number()}
_TOTAL = {"total_num_steps": whole(low=1)}

# For each of these two sections, the `params` of each `type`.
TYPES: dict[str, dict[str, dict[str, Key]]] = {
    "optimizer": {
        "Adam": _ADAM,
        "AdamW": _ADAM,
        "Lamb": (_RATE | _MOMENTS)
        | {"eps_inside_sqrt": flag(), "min_coeff": number(0.01), "max_coeff": number(10.0)},
        "Lion": _RATE | {"betas": BETAS, "set_grad_none": _FLAG},
        "Adagrad": (_RATE | _TORCH | _all("lr_decay initial_accumulator_value", number(0.0)))
        | {"lr": number(1e-2), "eps": number(1e-10)},
        "SGD": (_RATE | _TORCH | {"momentum": number(0.0), "nesterov": flag()})
        | {"dampening": refused(number(), "dampened momentum")},
    },
    "scheduler": {
        "WarmupLR": _WARMUP | _RANGE,
        "WarmupDecayLR": _WARMUP | _RANGE | _TOTAL | {"warmup_max_lr": number(1e-3)},
        "WarmupCosineLR": (_WARMUP | _TOTAL)
        | {"warmup_min_ratio": number(0.0, high=1), "cos_min_ratio": number(1e-4, high=1)},
    },
}

_STAGE3_SIZES = (
    "prefetch_bucket_size model_persistence_threshold max_live_parameters max_reuse_distance "
    "module_granularity_threshold"
).split()
_STAGE3_FLAGS = (
    "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"
).split()
_OFFLOAD = {"nvme_path": harmless(TEXT), "buffer_count": _SIZE, "pin_memory": _FLAG}

_ZERO = {
    "stage": whole(0, high=3),
    "stage3_param_persistence_threshold": size(10**5),
    "zero_hpz_partition_size": size(1),
    "mics_shard_size": whole(-1, low=-1),
    **_all("zero_quantized_weights zero_quantized_gradients", flag()),
    "zero_quantized_nontrainable_weights": flag(),
    "cpu_offload": flag(),
    **_under("offload_optimizer", _OFFLOAD),
    **_under("offload_optimizer", _all("pipeline pipeline_read pipeline_write", _FLAG)),
    **_under("offload_optimizer", _all("fast_init super_offload", _FLAG)),
    "offload_optimizer.device": _DEVICE,
    "offload_optimizer.ratio": number(1.0, high=1),
    "offload_optimizer.cpuadam_cores_perc": harmless(number()),
    **_under("offload_param", _OFFLOAD | _all("buffer_size max_in_cpu", _SIZE)),
    "offload_param.device": harmless(_DEVICE),
    "cpu_offload_param": _FLAG,
    "zeropp_loco_param": _present("LoCo's error feedback"),
    "zenflow": _present("ZenFlow's delayed updates"),
    "reflow": _present("Reflow"),
    "leaf_module": harmless(OBJECT),
    **{f"stage3_{name}": _SIZE for name in _STAGE3_SIZES},
    **{f"stage3_{name}": _FLAG for name in _STAGE3_FLAGS},
    **_all("reduce_bucket_size allgather_bucket_size sub_group_size", _SIZE),
    "parameter_alignment": ANYTHING,
    **_all(
        "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions "
        "overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step elastic_checkpoint "
        "load_from_fp32_weights ignore_unused_parameters legacy_stage1 round_robin_gradients "
        "memory_efficient_linear pipeline_loading_checkpoint override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
        "mics_hierarchical_params_gather cpu_offload_use_pin_memory",
        _FLAG,
    ),
}

KEYS: dict[str, Key] = {
    **dict.fromkeys(BATCH, whole(low=1)),
    "gradient_clipping": number(1.0),
    "communication_data_type": DTYPE,
    **dict.fromkeys(PRECISIONS, flag(optional=True)),
    "bf16.check_grad_overflow": flag(),
    "fp16.loss_scale": number(0.0, high=2.0**64),
    "fp16.initial_scale_power": whole(16, high=64),
    "fp16.loss_scale_window": whole(1000, low=1),
    "fp16.hysteresis": whole(2),
    "fp16.consecutive_hysteresis": flag(),
    "fp16.min_loss_scale": number(1.0),
    **_all("optimizer.type scheduler.type", TEXT),
    **_under(ZERO, _ZERO),
    # Harmless.
    **_all("fp16.auto_cast bf16.immediate_grad_update optimizer.legacy_fusion", _FLAG),
    **_all(
        "wall_clock_breakdown memory_breakdown dump_state disable_python_gc disable_allgather "
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer managed_gradient_accumulation "
        "prescale_gradients sparse_gradients dataloader_drop_last graph_harvesting "
        "use_data_before_expert_parallelism deterministic_mode",
        _FLAG,
    ),
    **_all("vocabulary_size allgather_size gradient_predivide_factor", _SIZE),
    **_all("data_types.grad_accum_dtype seq_parallel_communication_data_type", harmless(DTYPE)),
    **_all("log_level steps_per_print fp16.opt_level", ANYTHING),
    **_all(
        "activation_checkpointing checkpoint comms_logger tensorboard wandb csv_monitor comet "
        "flops_profiler timers aio nebula datastates",
        harmless(OBJECT),
    ),
    # These change only memory or speed.
    "autotuning": not_followed(
        OBJECT, "nothing is tuned, and zeropp estimate compares plans", lambda x: x.get("enabled")
    ),
    "compile": not_followed(
        OBJECT,
        "XLA compiles the step in its own way",
        lambda x: x.get("enabled") or x.get("deepcompile"),
    ),
    "hybrid_engine": not_followed(
        OBJECT, "there are no kernels for generation", lambda x: x.get("enabled")
    ),
    # Refused.
    **_all("fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads", _MASTERS),
    "bf16.bf16_optimizer_states": _MASTERS,
    **_under(
        "data_types",
        _all("param_dtype buffer_dtype keep_in_fp32_modules", refused(ANYTHING, "these dtypes")),
    ),
    "gradient_allreduce_op": refused(one_of("mean sum"), "summed gradients", lambda x: x == "sum"),
    **_switched("amp", "Apex's mixed precision"),
    **_switched("torch_autocast", "PyTorch's autocast"),
    **_switched("curriculum_learning", "curriculum learning"),
    "data_efficiency": refused(
        OBJECT,
        "curriculum learning and token dropping",
        lambda x: x.get("enabled") and any(map(_has_enabled, x.values())),
    ),
    **_switched("eigenvalue", "quantization-aware training"),
    **_switched("quantize_training", "quantization-aware training"),
    **_switched("elasticity", "elastic batch sizes"),
    **_switched("progressive_layer_drop", "layer dropping"),
    "compression_training": refused(OBJECT, "model compression", _has_enabled),
    **_all("weight_quantization quantization", refused(OBJECT, "quantized models", _is_on)),
    "sparse_attention": refused(OBJECT, "sparse attention", _is_on),
    "pipeline": refused(OBJECT, "pipeline parallelism", _has_stages),
    "sequence_parallel_size": _parallelism("sequence"),
    **_under("tensor_parallel", _all("autotp_size tp_size tp.tp_size", _parallelism("tensor"))),
    **_all("tensor_parallel.* tensor_parallel.tp.*", ANYTHING),
    **_switched("expert_parallel", "DeepSpeed's expert parallelism"),
    "expert_parallel.autoep_size": _parallelism("expert"),
}

# Other spellings of keys and of sections.
ALIASES = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    f"{ZERO}.cpu_offload_params": f"{ZERO}.cpu_offload_param",
    **{
        f"{ZERO}.{name}": f"{ZERO}.stage3_{name}"
        for name in (*_STAGE3_SIZES, *_STAGE3_FLAGS, "param_persistence_threshold")
    },
    **{
        f"{ZERO}.{prefix}gather_fp16_weights_on_model_save": f"{ZERO}.stage3_{_STAGE3_FLAGS[0]}"
        for prefix in ("", "stage3_")
    },
}


def params_of(section: str, name: str) -> dict[str, Key]:
    """Returns the keys under `section.params` for the optimizer or scheduler of this name."""
    return _under(f"{section}.params", TYPES[section][name])


def canonical(dotted: str) -> str:
    """Returns a dotted key in DeepSpeed's current spelling."""
    path = ""
    for part in dotted.split("."):
        path = f"{path}.{part}" if path else part
        path = ALIASES.get(path, path)
    return path
