"""Notices SIGTERM, so that a job can save before it ends."""

import signal
import threading
from typing import Any

import jax
from jax.experimental import multihost_utils


class Preempted(SystemExit):
    """Raised by `Trainer.save` once it has saved after a SIGTERM. Uncaught, it exits with 143.

    Attributes:
      step: The step that was saved.
    """

    def __init__(self, step: int) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.step = step


class Preemption:
    """Tells all processes, at one and the same step, that any of them has had SIGTERM."""

    def __init__(self) -> None:
        self._warned = False
        self._previous: Any = None

    def reached(self, step: int) -> bool:
        """Returns whether to save now and end. All processes must call it at every step."""
        if jax.distributed.is_initialized():  # JAX catches the signal then.
            is_caught = jax.config.jax_enable_preemption_service
            return is_caught and multihost_utils.reached_preemption_sync_point(step)
        if self._previous is None and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
        return self._warned

    def count_from(self, step: int) -> None:
        """Says that a run resumes at `step`. JAX would else agree on a step that has passed."""
        if jax.distributed.is_initialized():
            self.reached(step)

    def stop(self) -> bool:
        """Lets SIGTERM end a lone process again. Returns whether one has come."""
        warned, self._warned = self._warned, False
        if self._previous is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
            self._previous = None
        return warned

    def _note(self, *_: object) -> None:
        self._warned = True
