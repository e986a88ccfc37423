"""Decides when a trainer saves, and what `run`, a checkpoint's JSON item, holds."""

import json
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zeropp_jax import _checks
from zeropp_jax._sharding import multihost
from zeropp_jax._sharding.mesh_info import MeshInfo
from zeropp_jax._trainer import position
from zeropp_jax._trainer.preemption import Preempted, Preemption
from zeropp_jax._trainer.state import TrainState

if TYPE_CHECKING:
    from zeropp_jax._trainer.checkpoints import Writer

Folder = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


class Saver:
    """A trainer's checkpoint folders. Orbax is imported only once one is used."""

    def __init__(self, mesh_info: MeshInfo) -> None:
        self._mesh_info, self._preemption = mesh_info, Preemption()
        self._writers: dict[str, Writer] = {}
        self._held: dict[str, weakref.ref[TrainState]] = {}  # The last saved or restored there.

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
        every = None if every is None else _checks.integer("every", every, 1)
        keep = None if keep is None else _checks.integer("keep", keep, 1)
        position.check_data(data)
        folder, settings = _resolved(folder), _as_json(settings)
        writer = self._writer(folder, keep)
        is_saved = folder in self._held and self._held[folder]() is state
        if not is_saved:
            writer.check_is_new(state)
        preempted = every is not None and self._preemption.reached(state.step)
        if not is_saved and (every is None or preempted or state.step % every == 0):
            run = {"settings": settings, "skipped_steps": int(state._skips.total)}
            writer.save(state, run | position.saved(self._mesh_info, data))
            self._held[folder] = weakref.ref(state)
        if every is None or preempted:
            for x in self._writers.values():
                x.wait()
            if self._preemption.stop() or preempted:
                raise Preempted(state.step)

    def find(self, folder: Folder, step: int | None, settings: Settings) -> tuple[Any, ...] | None:
        """Returns the step, the path and the `run` of the checkpoint to restore, if any."""
        from zeropp_jax._trainer import checkpoints

        folder, settings = _resolved(folder), _as_json(settings)
        if folder in self._writers:
            self._writers[folder].wait()
        steps = checkpoints.whole_steps(folder)
        if step is not None and _checks.integer("step", step) not in steps:
            raise ValueError(f"{folder} has no checkpoint of step {step}, only {sorted(steps)}.")
        step = max(steps, default=None) if step is None else int(step)
        if len(seen := set(multihost.from_each_process(self._mesh_info, step).values())) > 1:
            raise ValueError(
                f"The hosts find different checkpoints in {folder}, of the steps {seen}: use a "
                "folder on a file system that all hosts mount, or a gs:// bucket."
            )
        if step is None:
            return None
        run = checkpoints.read_run(steps[step])
        for name, value in settings.items():
            if (saved := run.get("settings", {}).get(name)) != value:
                raise ValueError(
                    f"The checkpoint's {name} is {saved!r}, but this run's is {value!r}: resume "
                    "with the same, or name another folder."
                )
        return step, steps[step], run

    def note_restored(self, folder: Folder, state: TrainState) -> None:
        self._held[_resolved(folder)] = weakref.ref(state)
        self._preemption.count_from(state.step)

    def _writer(self, folder: str, keep: int | None) -> "Writer":
        if folder in self._writers and self._writers[folder].keep != keep:
            self._writers.pop(folder).wait()
        if folder not in self._writers:
            from zeropp_jax._trainer.checkpoints import Writer

            self._writers[folder] = Writer(folder, keep)
        return self._writers[folder]


def _resolved(folder: Folder) -> str:
    if not (isinstance(folder, str | os.PathLike) and (name := os.fspath(folder))):
        raise _checks.invalid("folder", folder, "a folder's path or a URL")
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


def _as_json(settings: Settings) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(settings or {})))
    except (TypeError, ValueError):
        raise _checks.invalid("settings", settings, "a dict that JSON can hold") from None
