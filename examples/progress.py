"""Shows a run's loss and speed, without making the devices wait."""

import time
from pathlib import Path
from typing import Any, Self

import jax
from tqdm import tqdm

import zeropp_jax as zpp

_EVERY = 10  # Steps between two readings.


class Progress:
    """A progress bar on the first process, as a context.

    Args:
      done: The steps that an earlier run has taken.
      steps: The number of the last.
      tokens: How many a step takes, to show their rate.
      tensorboard: A folder for each step's metrics.

    Attributes:
      losses: By step, once they have been read.
    """

    def __init__(
        self, done: int, steps: int, tokens: int | None = None, tensorboard: Path | None = None
    ) -> None:
        is_first, self._writer = jax.process_index() == 0, None
        self._bar = tqdm(
            initial=done, total=steps, unit="step", mininterval=1, disable=not is_first
        )
        if tensorboard and is_first:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(str(tensorboard), purge_step=done + 1, flush_secs=10)
        self._step, self._tokens, self.losses = done, tokens, dict[int, float]()
        self._unread: dict[int, dict[str, Any]] = {}
        self._last: tuple[int, float] | None = None  # The latest step that was read, and when.

    def add(self, metrics: dict[str, Any]) -> None:
        """Notes a step. Earlier ones are read while the devices work on this one."""
        self._step += 1
        self._bar.update()
        if len(self._unread) >= (_EVERY if self._last else 1):
            self._read()
        self._unread[self._step] = {name: x for name, x in metrics.items() if name != "aux"}

    def _read(self) -> None:
        found, self._unread = jax.device_get(self._unread), {}
        step, now = max(found), time.perf_counter()
        self.losses |= {i: float(x["loss"]) for i, x in found.items()}
        shown = f"loss {self.losses[step]:.3f}"
        if self._last and self._tokens:  # The first step has compiled, and does not count.
            rate = self._tokens * (step - self._last[0]) / (now - self._last[1])
            found[step]["tokens_per_second"] = rate
            shown += f", {rate:,.0f} tokens/s"
        if skipped := found[step]["skipped_steps"]:
            shown += f", {skipped} skipped"
        self._bar.set_postfix_str(shown, refresh=self._last is None)
        self._last = step, now
        if self._writer:
            for number, metrics in found.items():
                for name, value in metrics.items():
                    self._writer.add_scalar(name, float(value), number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._unread and kind in (None, zpp.Preempted):
            self._read()
        self._bar.close()
        if self._writer:
            self._writer.close()
