"""Saving and resuming with plain Orbax.

Each step's folder has three items: `params`, `opt_state`, and `run`, which is JSON.
"""

import signal
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import zeropp_jax as zpp


class Checkpoints:
    """The last two checkpoints of a run. Every process makes the same calls.

    Args:
      folder: Where they are. `step` becomes the latest whole one's, or 0.
      settings: What must be the same in a run that resumes.
      rng: What draws the batches. Its state is saved, and is put back here.
    """

    def __init__(self, folder: str, settings: dict[str, int], rng: np.random.Generator) -> None:
        self._settings, self._rng, self._warned = settings, rng, False
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            cleanup_tmp_directories=True,  # What a killed save has left.
        )
        self._manager = ocp.CheckpointManager(zpp.shared_folder(folder), options=options)
        self.step = self._manager.latest_step() or 0
        if self.step:
            self._resume_run()
        if jax.distributed.is_initialized():
            self.preempted(self.step)  # JAX catches SIGTERM, and must know where steps count from.
        else:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_warned", True))

    def _resume_run(self) -> None:
        if not (self._manager.directory / str(self.step) / "run").exists():
            raise ValueError(f"{self._manager.directory} holds another program's checkpoints.")
        items = ocp.args.Composite(run=ocp.args.JsonRestore())
        run = self._manager.restore(self.step, args=items).run
        for name, value in self._settings.items():
            if (saved := run["settings"][name]) != value:
                raise ValueError(
                    f"The checkpoint's {name} is {saved}, but this run's is {value}: resume with "
                    "the same model and text, or name another --checkpoints folder."
                )
        self._rng.bit_generator.state = run["data"]

    def restore(self, params: optax.Params, opt_state: optax.OptState) -> tuple[Any, Any]:
        """Reads the latest state, sharded as these abstract trees say, whichever mesh saved it."""
        targets = ocp.args.Composite(
            params=ocp.args.StandardRestore(params), opt_state=ocp.args.StandardRestore(opt_state)
        )
        try:
            restored = self._manager.restore(self.step, args=targets)
        except ValueError as error:
            if "structures do not match" not in str(error):
                raise
            raise ValueError(
                "The checkpoint has the state of another kind of optimizer: resume with the same "
                "optimizer and loss scaling, or name another --checkpoints folder."
            ) from error
        return restored.params, restored.opt_state

    def save(self, step: int, params: optax.Params, opt_state: optax.OptState) -> None:
        """Copies this process's shards to host memory, and writes them while training goes on."""
        run = {"settings": self._settings, "data": self._rng.bit_generator.state}
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(params),
            opt_state=ocp.args.StandardSave(opt_state),
            run=ocp.args.JsonSave(run),
        )
        self._manager.save(step, args=items, force=True)

    def preempted(self, step: int) -> bool:
        """Returns whether any process has had SIGTERM. All get true at the same step."""
        return self._warned or self._manager.reached_preemption(step)

    def close(self) -> None:
        """Waits until the last save is whole."""
        self._manager.close()
