"""What a trainer's step takes and returns."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax

from zeropp_jax._params.weight_copy import WeightCopy


class Skips(NamedTuple):
    """Counts the steps that were not finite: all of them, and those since the last that was."""

    total: Any
    in_a_row: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """The state of a run. `Trainer.init` makes one, and each step uses one up for the next.

    Attributes:
      params: The masters, in the tree or the NNX module that `init` was given.
      opt_state: The optimizer's state, with any loss scale.
      step: How many steps have been taken, skipped ones included. It is a Python integer, so
        reading it waits for no device.
      weight_copy: Each node's copy of the weights, if the trainer keeps one.
    """

    params: Any
    opt_state: Any
    step: int
    weight_copy: WeightCopy | None
    _skips: Skips

    def replace(self, **changes: Any) -> Self:
        """Returns this state with other fields, such as `params` that you have pruned."""
        return dataclasses.replace(self, **changes)
