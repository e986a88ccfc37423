"""Notices SIGTERM, so that a job can save before it ends. A signal is the whole process's."""

import dataclasses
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


@dataclasses.dataclass
class _Notice:
    has_come: bool = False
    users_handler: Any = None  # While a lone process has ours.


_NOTICE = _Notice()


def count(step: int) -> None:
    """Is told every step. In a job JAX catches the signal, and all processes see it at one."""
    if jax.distributed.is_initialized() and jax.config.jax_enable_preemption_service:
        _NOTICE.has_come |= multihost_utils.reached_preemption_sync_point(step)


def listen() -> bool:
    """Returns whether SIGTERM has come. From now on it does not end a lone process by itself."""
    if not jax.distributed.is_initialized() and _NOTICE.users_handler is None and _is_main():
        _NOTICE.users_handler = signal.signal(signal.SIGTERM, _note) or signal.SIG_DFL
    return _NOTICE.has_come


def stop() -> bool:
    """Undoes `listen`. Returns whether SIGTERM has come, and forgets that."""
    if _NOTICE.users_handler is not None and _is_main():
        signal.signal(signal.SIGTERM, _NOTICE.users_handler)
        _NOTICE.users_handler = None
    has_come, _NOTICE.has_come = _NOTICE.has_come, False
    return has_come


def _note(*_: object) -> None:
    _NOTICE.has_come = True


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
