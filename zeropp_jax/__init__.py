"""ZeRO and ZeRO++ for JAX: sharded training with quantized traffic, for an unchanged model."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names are imported on first use, so that the `zeropp` command starts without JAX.
_MODULES = {
    "Audit": "_report.audit",
    "Codec": "_comm.codec",
    "Collective": "_report.audit",
    "DeepSpeedConfig": "_deepspeed",
    "FallbackError": "_errors",
    "FallbackWarning": "_errors",
    "Int8Weight": "_pytree.int8",
    "LeafReport": "_report.report",
    "LossScaleState": "_optim.loss_scale",
    "Preempted": "_trainer.preemption",
    "QuantizationErrors": "_trainer.quantization_errors",
    "RECIPES": "_recipes",
    "Report": "_report.report",
    "Rule": "_sharding.rules",
    "TrainState": "_trainer.state",
    "Trainer": "_trainer.trainer",
    "WeightCopy": "_params.weight_copy",
    "Zero": "_zero",
    "collectives": "collectives",
    "dynamic_loss_scale": "_optim.loss_scale",
    "initialize": "_distributed.initialize",
    "load_deepspeed_config": "_deepspeed",
    "loss_scale": "_optim.loss_scale",
    "make_mesh": "_distributed.mesh",
    "shared_folder": "_distributed.shared_folder",
    "upgrade_opt_state": "_optim.masters",
}

if TYPE_CHECKING:
    from zeropp_jax import collectives as collectives
    from zeropp_jax._comm.codec import Codec as Codec
    from zeropp_jax._deepspeed import DeepSpeedConfig as DeepSpeedConfig
    from zeropp_jax._deepspeed import load_deepspeed_config as load_deepspeed_config
    from zeropp_jax._distributed.initialize import initialize as initialize
    from zeropp_jax._distributed.mesh import make_mesh as make_mesh
    from zeropp_jax._distributed.shared_folder import shared_folder as shared_folder
    from zeropp_jax._errors import FallbackError as FallbackError
    from zeropp_jax._errors import FallbackWarning as FallbackWarning
    from zeropp_jax._optim.loss_scale import LossScaleState as LossScaleState
    from zeropp_jax._optim.loss_scale import dynamic_loss_scale as dynamic_loss_scale
    from zeropp_jax._optim.loss_scale import loss_scale as loss_scale
    from zeropp_jax._optim.masters import upgrade_opt_state as upgrade_opt_state
    from zeropp_jax._params.weight_copy import WeightCopy as WeightCopy
    from zeropp_jax._pytree.int8 import Int8Weight as Int8Weight
    from zeropp_jax._recipes import RECIPES as RECIPES
    from zeropp_jax._report.audit import Audit as Audit
    from zeropp_jax._report.audit import Collective as Collective
    from zeropp_jax._report.report import LeafReport as LeafReport
    from zeropp_jax._report.report import Report as Report
    from zeropp_jax._sharding.rules import Rule as Rule
    from zeropp_jax._trainer.preemption import Preempted as Preempted
    from zeropp_jax._trainer.quantization_errors import QuantizationErrors as QuantizationErrors
    from zeropp_jax._trainer.state import TrainState as TrainState
    from zeropp_jax._trainer.trainer import Trainer as Trainer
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
