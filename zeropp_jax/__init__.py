"""ZeRO and ZeRO++ for JAX: sharded training with quantized traffic, for an unchanged model."""

import importlib
from typing import TYPE_CHECKING

# Names are imported on first use, so that the `zeropp` command starts without JAX.
_MODULES = {
    "Codec": "_codec",
    "DeepSpeedConfig": "_deepspeed",
    "FallbackError": "_fallbacks",
    "FallbackWarning": "_fallbacks",
    "Int8Weight": "_int8",
    "LeafReport": "_report",
    "Report": "_report",
    "Rule": "_placement",
    "WeightCopy": "_copy",
    "Zero": "_zero",
    "collectives": "collectives",
    "dynamic_loss_scale": "_scaling",
    "initialize": "_cluster",
    "load_deepspeed_config": "_deepspeed",
    "loss_scale": "_scaling",
    "make_mesh": "_mesh",
    "shared_folder": "_folder",
    "upgrade_opt_state": "_masters",
}

if TYPE_CHECKING:
    from zeropp_jax import collectives as collectives
    from zeropp_jax._cluster import initialize as initialize
    from zeropp_jax._codec import Codec as Codec
    from zeropp_jax._copy import WeightCopy as WeightCopy
    from zeropp_jax._deepspeed import DeepSpeedConfig as DeepSpeedConfig
    from zeropp_jax._deepspeed import load_deepspeed_config as load_deepspeed_config
    from zeropp_jax._fallbacks import FallbackError as FallbackError
    from zeropp_jax._fallbacks import FallbackWarning as FallbackWarning
    from zeropp_jax._folder import shared_folder as shared_folder
    from zeropp_jax._int8 import Int8Weight as Int8Weight
    from zeropp_jax._masters import upgrade_opt_state as upgrade_opt_state
    from zeropp_jax._mesh import make_mesh as make_mesh
    from zeropp_jax._placement import Rule as Rule
    from zeropp_jax._report import LeafReport as LeafReport
    from zeropp_jax._report import Report as Report
    from zeropp_jax._scaling import dynamic_loss_scale as dynamic_loss_scale
    from zeropp_jax._scaling import loss_scale as loss_scale
    from zeropp_jax._zero import Zero as Zero
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        globals()[name] = module if _MODULES[name] == name else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
