"""`load_deepspeed_config`, and what it returns."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from zeropp_jax._deepspeed import optimizers, plans, schedules
from zeropp_jax._deepspeed.keys import PRECISIONS, ZERO
from zeropp_jax._deepspeed.reading import Source
from zeropp_jax._deepspeed.settings import Settings
from zeropp_jax._optim import loss_scale as scaling
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._trainer.trainer import Trainer
from zeropp_jax._zero import AXES, Zero


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig:
    """What `load_deepspeed_config` returns.

    Attributes:
      zero: The plan. Under MiCS its mesh may have another axis, `"replica"`.
      optimizer: Sharded, with the config's clipping, schedule, loss scaling and offload. `None` if
        neither the config nor the caller gives one, and the config names none of those.
      learning_rate: From the number of updates made to the rate of the next. `None` if the config
        does not set it.
      microbatches: For `zero.value_and_grad`.
      batch_size: The global batch size, over all devices and micro-batches, if the config says.
    """

    zero: Zero
    optimizer: optax.GradientTransformationExtraArgs | None
    learning_rate: optax.Schedule | None
    microbatches: int
    batch_size: int | None
    _scales: bool = dataclasses.field(repr=False)

    def trainer(self, loss_fn: Callable[..., Any], **options: Any) -> Trainer:
        """Returns `zero.trainer` with the config's optimizer, micro-batches and precision.

        `options` are that method's, and win over the config. The trainer warns if a step's batch
        does not have `batch_size` rows.
        """
        if self.optimizer is None:
            raise ValueError(
                "The config has no optimizer: pass one to load_deepspeed_config, as in "
                "optimizer=optax.adamw(3e-4)."
            )
        options = {"microbatches": self.microbatches} | options
        trainer = self.zero.trainer(loss_fn, self.optimizer, **options)
        trainer._batch_size = self.batch_size
        return trainer

    def loss_scale(self, opt_state: optax.OptState) -> jax.Array | None:
        """Returns the value for `loss_scale=`, so that one step serves every config.

        It is the current scale under float16, and `None` in any other precision.
        """
        return scaling.loss_scale(opt_state) if self._scales else None


def load_deepspeed_config(
    path_or_dict: Source,
    mesh: Mesh,
    *,
    auto: Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | Callable[[optax.Schedule], Any] | None = None,
    ignore: Iterable[str] = (),
    trainable: Any = None,
    **options: Any,
) -> DeepSpeedConfig:
    """Reads a `ds_config.json`. It is refused only for what would change the results, by name.

    One warning lists what is done otherwise than it says, such as parameter offload.

    Args:
      path_or_dict: A JSON or Hjson file, or its content.
      mesh: The devices, usually from `make_mesh`.
      auto: The values for `"auto"`, by dotted keys such as `"optimizer.params.lr"`.
      optimizer: An Optax transformation, for a config that has none; or a function that makes one
        from the config's schedule, such as `optax.adamw`.
      ignore: Dotted keys, or whole sections, to pass over.
      trainable: A mask, as for `Zero.shard_optimizer`. Frozen leaves get no state and no decay.
      **options: Arguments of `Zero`, such as `rules`. They win over the config.

    Example:
      >>> import optax, zeropp_jax as zpp
      >>> content = {"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": "auto"}
      >>> auto = {"gradient_accumulation_steps": 4}
      >>> mesh, adamw = zpp.make_mesh(), optax.adamw(3e-4)
      >>> config = zpp.load_deepspeed_config(content, mesh, auto=auto, optimizer=adamw)
      >>> config.zero.stage, config.microbatches
      (3, 4)
    """
    settings = Settings(path_or_dict, auto, ignore)
    if not settings["optimizer.type"] and not _is_finished(optimizer):
        if schedules.needs_rate(settings):
            settings.ask_for(schedules.RATE, settings["scheduler.type"])
        elif callable(optimizer) and not settings["scheduler.type"]:
            settings.ask_for(schedules.RATE, "optimizer=, as a function of the schedule,")
    if "compute_dtype" not in options and not any(settings[name] for name in PRECISIONS):
        settings.unfilled |= {name: True for name in PRECISIONS if name in settings.unfilled}
    settings.check()
    zero = _plan(settings, mesh, options)
    batch_size, microbatches = plans.batch(settings, zero._plan.mesh_info.size)
    tx, rate = _optimizer(settings, optimizer)
    offload = plans.offloads(settings)
    scales = settings["fp16.enabled"] or np.dtype(zero.compute_dtype) == np.float16
    if tx is None:
        _check_nothing_is_lost(settings, scales=scales, offload=offload)
    else:
        tx = optimizers.clipped_and_scaled(settings, tx, scales=scales)
        tx = zero.shard_optimizer(tx, trainable=trainable, offload=offload)
    settings.announce()
    return DeepSpeedConfig(
        zero=zero,
        optimizer=tx,
        learning_rate=rate,
        microbatches=microbatches,
        batch_size=batch_size,
        _scales=scales,
    )


def _plan(settings: Settings, mesh: Mesh, options: dict[str, Any]) -> Zero:
    """Makes the config's `Zero`. The caller's `options` win over the config."""
    known = [field.name for field in dataclasses.fields(Zero) if field.name[0] != "_"]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"{unknown[0]}= is no argument of load_deepspeed_config, nor one of Zero's, which are "
            f"{', '.join(known)}."
        )
    axes = {name: options[name] for name in AXES if name in options}
    mesh_info = Zero(mesh, **axes)._plan.mesh_info
    shape = plans.mics_shape(settings, mesh_info.nodes, mesh_info.local_size)
    made = plans.plan_options(settings, shape[2])
    if mesh_info.replica is None and shape[0] > 1:
        if options.get("data_axis") is None:
            mesh, axes = _with_replicas(mesh_info, shape)
            options = options | axes
        else:
            settings.remark(
                f"{ZERO}.mics_shard_size needs a mesh axis for the copies, and data_axis has none, "
                "so the state is sharded over all devices. Name one as replica_axis to change that."
            )
    elif settings[f"{ZERO}.mics_shard_size"] > 0 and shape[0] != mesh_info.replicas:
        settings.fail(
            f"{ZERO}.mics_shard_size makes {shape[0]} copies of the state, but "
            f"replica_axis={mesh_info.replica!r} makes {mesh_info.replicas}: drop one of them."
        )
    return Zero(mesh, **(made | options), _always_skips=True)


def _check_nothing_is_lost(settings: Settings, *, scales: bool, offload: bool) -> None:
    """Raises if the config names what only an optimizer can apply."""
    named = {
        "gradient_clipping": settings.given.get("gradient_clipping"),
        "float16's loss scaling": scales,
        "offload": offload,
        "a scheduler": settings["scheduler.type"],
    }
    if lost := [name for name, value in named.items() if value]:
        example = ", a function of the schedule" if settings["scheduler.type"] else "(3e-4)"
        settings.fail(
            f"there is no optimizer to apply {' and '.join(lost)}: pass optimizer=, such as "
            f"optax.adamw{example}, and train with config.optimizer."
        )


def _with_replicas(mesh_info: MeshInfo, shape: tuple[int, int, int]) -> tuple[Mesh, dict[str, Any]]:
    """Rearranges the batch axes as (replica, node, local) of this shape, for MiCS.

    It returns the mesh, and the arguments that name its axes to `Zero`.
    """
    mesh = mesh_info.mesh
    if shape[1:] == (1, mesh_info.local_size):
        return mesh, dict(replica_axis=mesh_info.node)
    others = [axis for axis in mesh.axis_names if axis not in mesh_info.batch_axes]
    order = [mesh.axis_names.index(axis) for axis in (*mesh_info.batch_axes, *others)]
    devices = mesh.devices.transpose(order).reshape(*shape, *(mesh.shape[x] for x in others))
    names = "replica", mesh_info.node or "node", mesh_info.local or "local", *others
    types: dict[Any, Any] = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    axis_types = tuple(types.get(axis, types[mesh_info.batch_axes[0]]) for axis in names)
    made = Mesh(devices, names, axis_types=axis_types)
    return made, dict(replica_axis=names[0], node_axis=names[1], local_axis=names[2])


def _is_finished(own: Any) -> bool:
    """Returns whether the caller gave a transformation, whose rate no schedule can set."""
    return not (own is None or callable(own))


def _optimizer(settings: Settings, own: Any) -> tuple[Any, optax.Schedule | None]:
    """Returns the caller's optimizer or else the config's, and the config's schedule."""
    kind, scheduled = settings["optimizer.type"], bool(settings["scheduler.type"])
    finished = _is_finished(own)
    rate = None if finished else schedules.learning_rate(settings)
    if own is None:
        return kind and optimizers.optimizer(settings, rate), rate
    tx = own if finished else own(rate)
    scaling.check_transformation("optimizer", tx)
    if finished and scheduled:
        settings.fail(
            "scheduler cannot set the rate of a finished transformation: pass a function of the "
            'schedule, such as optimizer=optax.adamw, or list "scheduler" in ignore.'
        )
    if kind:
        settings.remark(f"optimizer= takes the place of the config's {kind}.")
    return tx, rate
