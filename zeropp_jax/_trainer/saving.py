"""Decides when a trainer saves, and what `run`, a checkpoint's JSON item, holds."""

import json
import os
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from zeropp_jax import _checks
from zeropp_jax._distributed.shared_folder import shared_folder
from zeropp_jax._pytree.nnx_graph import Graph
from zeropp_jax._pytree.tree import split_arrays
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._trainer import position, preemption
from zeropp_jax._trainer.state import TrainState

Folder = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


class Saver:
    """A trainer's checkpoint folders. Orbax is imported only once one is used."""

    def __init__(self, mesh_info: MeshInfo) -> None:
        self._mesh_info = mesh_info
        self._checked: set[str] = set()
        # For each folder, the arrays of the state that was last saved there or restored from there.
        self._held: dict[str, list[weakref.ref[jax.Array]]] = {}

    def save(
        self,
        folder: Folder,
        state: TrainState,
        data: Any,
        settings: Settings,
        every: Any,
        keep: Any,
    ) -> None:
        """Implements `Trainer.save`, which documents the arguments."""
        from zeropp_jax._trainer import checkpoints

        every = None if every is None else _checks.integer("every", every, 1)
        keep = None if keep is None else _checks.integer("keep", keep, 1)
        position.check_data(data)
        folder, settings = _resolved(folder), _as_json(settings)
        preempted = every is not None and preemption.listen()
        is_due = every is None or preempted or state.step % every == 0
        if folder not in self._checked:  # At the first call, and not hours later.
            shared_folder(folder)
            self._is_new(folder, state)
            self._checked.add(folder)
        if is_due and self._is_new(folder, state):
            run = {"settings": settings, "skipped_steps": int(state._skips.total)}
            checkpoints.write(folder, state, run | position.saved(self._mesh_info, data), keep)
            self.note(folder, state)
        if every is None or preempted:
            checkpoints.wait()
            if preemption.stop():
                raise preemption.Preempted(state.step)

    def find(self, folder: Folder, step: int | None, settings: Settings) -> tuple[Any, ...] | None:
        """Returns the step, the path and the `run` of the checkpoint to restore, if any."""
        from zeropp_jax._trainer import checkpoints

        folder, settings = _resolved(folder), _as_json(settings)
        steps = self._steps(folder)
        if step is not None and _checks.integer("step", step) not in steps:
            raise ValueError(f"{folder} has no checkpoint of step {step}, only {sorted(steps)}.")
        if not steps:
            return None
        step = max(steps) if step is None else int(step)
        run = checkpoints.read_run(steps[step])
        for name, value in settings.items():
            if (saved := run.get("settings", {}).get(name)) != value:
                raise ValueError(
                    f"The checkpoint's {name} is {saved!r}, but this run's is {value!r}: resume "
                    "with the same, or name another folder."
                )
        return step, steps[step], run

    def note(self, folder: Folder, state: TrainState) -> None:
        """Remembers that the folder has this very state, so that saving it again does nothing."""
        self._held[_resolved(folder)] = list(map(weakref.ref, _arrays(state)))

    def _is_new(self, folder: str, state: TrainState) -> bool:
        """Returns whether the folder lacks this state. Raises if it has another in its place."""
        latest = max(self._steps(folder), default=-1)
        if latest < state.step:
            return True
        held = [id(x()) for x in self._held.get(folder, ())]
        if latest == state.step and held == list(map(id, _arrays(state))):
            return False
        raise ValueError(
            f"{folder} has a checkpoint of step {latest}, and this state is at step {state.step}: "
            "go on from that one with restore, remove its folder, or save somewhere else."
        )

    def _steps(self, folder: str) -> dict[int, Any]:
        from zeropp_jax._trainer import checkpoints

        steps = checkpoints.whole_steps(folder)
        seen = set(multihost.from_each_process(self._mesh_info, max(steps, default=None)).values())
        if len(seen) > 1:
            raise ValueError(
                f"The hosts find different checkpoints in {folder}, of the steps {seen}: use a "
                "folder on a file system that all hosts mount, or a gs:// bucket."
            )
        return steps


def _arrays(state: TrainState) -> list[jax.Array]:
    return split_arrays(Graph((state.params, state.opt_state)).pure)[0]


def _resolved(folder: Folder) -> str:
    if not (isinstance(folder, str | os.PathLike) and (name := os.fspath(folder))):
        raise _checks.invalid("folder", folder, "a folder's path or a URL")
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


def _as_json(settings: Settings) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(settings or {})))
    except (TypeError, ValueError):
        raise _checks.invalid("settings", settings, "a dict that JSON can hold") from None
