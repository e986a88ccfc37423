"""DeepSpeed's config files."""

from zeropp_jax._deepspeed.config import DeepSpeedConfig, load_deepspeed_config

__all__ = ["DeepSpeedConfig", "load_deepspeed_config"]
