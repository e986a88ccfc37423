"""Turns a DeepSpeed config file into a plan, an optimizer and a schedule."""

from zeropp_jax._deepspeed.config import DeepSpeedConfig, load_deepspeed_config

__all__ = ["DeepSpeedConfig", "load_deepspeed_config"]
