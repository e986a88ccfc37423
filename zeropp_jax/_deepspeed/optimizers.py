"""DeepSpeed's optimizers, with its formulas where Optax's differ.

The order of the transformations in each chain decides the names in users' checkpoints.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation as Transformation

from zeropp_jax._deepspeed.settings import Settings
from zeropp_jax._optim.loss_scale import dynamic_loss_scale

Params = dict[str, Any]


def optimizer(settings: Settings, rate: optax.Schedule) -> Transformation:
    """Builds the config's optimizer, without clipping or loss scaling."""
    kind, params = settings["optimizer.type"], settings.params("optimizer")
    if kind in ("Adam", "AdamW"):
        params["adam_w_mode"] |= kind == "AdamW"
        is_torchs = params["torch_adam"] and params["adam_w_mode"]
        if is_torchs and "optimizer.params.weight_decay" not in settings.given:
            params["weight_decay"] = 0.01  # The default of torch.optim.AdamW.
    decay = optax.add_decayed_weights(params["weight_decay"])
    chain = _CHAINS[kind](params, decay if params["weight_decay"] else optax.identity())
    return optax.chain(*chain, optax.scale_by_learning_rate(rate))


def clipped_and_scaled(settings: Settings, tx: Transformation, *, scales: bool) -> Transformation:
    """Puts the config's gradient clipping before `tx`, and its loss scaling round both.

    Args:
      settings: The config.
      tx: The config's optimizer, or the caller's.
      scales: Whether the loss is scaled, as it is in float16.
    """
    norm = settings["gradient_clipping"]
    tx = optax.chain(optax.clip_by_global_norm(norm) if norm else optax.identity(), tx)
    if not scales:
        skips = settings["bf16.enabled"] and settings["bf16.check_grad_overflow"]
        return dynamic_loss_scale(tx, initial_scale=1, factor=1) if skips else tx
    if fixed := settings["fp16.loss_scale"]:
        return dynamic_loss_scale(tx, initial_scale=fixed, min_scale=fixed, factor=1)
    first = 2.0 ** settings["fp16.initial_scale_power"]
    return dynamic_loss_scale(
        tx,
        initial_scale=first,
        min_scale=min(max(settings["fp16.min_loss_scale"], 2.0**-64), first),
        growth_interval=settings["fp16.loss_scale_window"],
        hysteresis=max(settings["fp16.hysteresis"], 1),
        consecutive_hysteresis=settings["fp16.consecutive_hysteresis"],
    )


def _adam(params: Params, decay: Transformation) -> list[Transformation]:
    if params["bias_correction"]:
        moments = optax.scale_by_adam(*params["betas"], params["eps"])
    else:
        moments = _scale_by_raw_moments(params["betas"], params["eps"])
    return [moments, decay] if params["adam_w_mode"] else [decay, moments]


def _lamb(params: Params, decay: Transformation) -> list[Transformation]:
    """Builds Lamb. Unlike Optax's, it clips the trust ratio and corrects the bias afterwards."""

    def trusted(update: jax.Array, weight: jax.Array) -> jax.Array:
        size, step = optax.tree.norm(weight), optax.tree.norm(update)
        ratio = jnp.clip(size / step, params["min_coeff"], params["max_coeff"])
        return jnp.where((size == 0) | (step == 0), 1, ratio) * update

    def correction(count: Any) -> Any:
        first, second = (1 - beta ** (count + 1) for beta in params["betas"])
        return jnp.sqrt(second) / first if params["bias_correction"] else 1.0

    return [
        _scale_by_raw_moments(params["betas"], params["eps"], params["eps_inside_sqrt"]),
        decay,
        optax.stateless_with_tree_map(trusted),
        optax.scale_by_schedule(correction),
    ]


def _lion(params: Params, decay: Transformation) -> list[Transformation]:
    return [optax.scale_by_lion(*params["betas"]), decay]


def _adagrad(params: Params, decay: Transformation) -> list[Transformation]:
    """Builds Adagrad. Unlike Optax's, it adds epsilon outside the square root."""

    def update(updates: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(lambda g, s: s + g * g, updates, state.sum_of_squares)
        scaled = jax.tree.map(lambda g, s: g / (jnp.sqrt(s) + params["eps"]), updates, sums)
        return scaled, state._replace(sum_of_squares=sums)

    return [
        decay,
        Transformation(optax.scale_by_rss(params["initial_accumulator_value"]).init, update),
        optax.scale_by_schedule(lambda count: 1 / (1 + count * params["lr_decay"])),
    ]


def _sgd(params: Params, decay: Transformation) -> list[Transformation]:
    momentum = params["momentum"]
    return [decay, optax.trace(momentum, params["nesterov"]) if momentum else optax.identity()]


def _scale_by_raw_moments(betas: Any, eps: float, in_root: bool = False) -> Transformation:
    """Scales updates as Adam does, without the bias correction."""
    adam = optax.scale_by_adam(*betas)

    def scaled(m: jax.Array, v: jax.Array) -> jax.Array:
        return m / (jnp.sqrt(v + eps) if in_root else jnp.sqrt(v) + eps)

    def update(updates: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        state = adam.update(updates, state)[1]
        return jax.tree.map(scaled, state.mu, state.nu), state

    return Transformation(adam.init, update)


_CHAINS = dict(Adam=_adam, AdamW=_adam, Lamb=_lamb, Lion=_lion, Adagrad=_adagrad, SGD=_sgd)
