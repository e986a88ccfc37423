"""What an optimizer needs to know of its gradients, and cannot read from them.

A wrapped function leaves a note when it is traced, and an optimizer reads it when it is traced in
turn. The two may be in different compiled programs, with any code of the user's between them.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import core

from zeropp_jax._plan import Memory, Name
from zeropp_jax._pytree.tree import PyTree, named_arrays


@dataclasses.dataclass
class _Note:
    """One call of a `value_and_grad` function. `scaled` is `None` once that has been checked."""

    trace: Any
    trained: set[Name]
    frozen: set[Name]
    scaled: bool | None


# These are not a plan's, since `dynamic_loss_scale` has none.
_NOTES = collections.deque[_Note](maxlen=16)


def note(trained: set[Name], frozen: set[Name], gradients: PyTree, *, scaled: bool) -> None:
    _NOTES.append(_Note(_trace_of(gradients), trained, frozen, scaled))


def _trace_of(tree: PyTree) -> Any:
    """What identifies the program that is being traced. `None` outside one."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
    return core.get_opaque_trace_state() if traced else None


def _beside(tree: PyTree, notes: Iterable[_Note]) -> list[_Note]:
    """The notes from the program that `tree` is in."""
    trace = _trace_of(tree)
    return [x for x in notes if trace is not None and x.trace == trace]


def forget_scaling() -> None:
    for x in _NOTES:
        x.scaled = None


class ScalingCheck:
    """Refuses gradients that are scaled if an optimizer does not adapt the scale, and vice versa.

    Args:
      scaled: Whether this optimizer wants them scaled. `None` if it takes both.
    """

    def __init__(self, scaled: bool | None) -> None:
        self._wanted, self._first = scaled, True

    def start(self) -> None:
        """A new run has nothing to do with the gradients so far."""
        self._first = True
        forget_scaling()

    def __call__(self, gradients: PyTree) -> None:
        shapes = {x.shape for _, x in named_arrays(gradients)}
        notes = [x for x in _NOTES if any(shape in shapes for _, shape in x.trained)]
        # Later in a run, a note from another program is as likely to be about a diagnostic.
        sources = _beside(gradients, notes) or (notes if self._first else [])
        found = {x.scaled for x in sources} - {None}
        if self._wanted is True and found == {False}:
            raise ValueError(
                "The optimizer has a loss scale, but the gradients were computed without it, so "
                "small ones vanish in float16. Call the function from value_and_grad with "
                "loss_scale=loss_scale(opt_state), or with config.loss_scale(opt_state)."
            )
        if self._wanted is False and found == {True}:
            raise ValueError(
                "The gradients were computed with loss_scale=, but the optimizer does not manage "
                "that scale, so one that overflows would end the training. Put dynamic_loss_scale "
                "round the whole optimizer, with factor=1 for a fixed scale."
            )
        self._first = False
        for x in notes:
            x.scaled = None


def note_frozen(memory: Memory, frozen: set[Name]) -> None:
    """Records that a loss has frozen these leaves."""
    new = frozen - memory.frozen
    memory.frozen |= new
    if outdated := _among(memory.presumed_trained, new):
        memory.presumed_trained -= outdated
        jax.clear_caches()  # Nothing else makes `jit` trace that update again.


def maybe_frozen(memory: Memory, gradients: PyTree) -> set[Name]:
    """Returns the leaves that may have been frozen when these gradients were taken."""
    names = {(path, x.shape) for path, x in named_arrays(gradients)}
    notes = _beside(gradients, _NOTES)
    unknown = names - _among(names, (name for x in notes for name in x.trained))
    found = _among(names, (name for x in notes for name in x.frozen))
    found |= _among(unknown, memory.frozen)
    if _trace_of(gradients) is not None:
        memory.presumed_trained |= unknown - found
    return found


def _among(names: set[Name], others: Iterable[Name]) -> set[Name]:
    """The `names` that are in `others`, where either may be those of a part of the tree."""

    def ends(name: Name) -> set[Name]:
        keys = name[0].split("/")
        return {("/".join(keys[i:]), name[1]) for i in range(len(keys) + 1)}

    whole = set(others)
    partial = set[Name]().union(*map(ends, whole))
    return {x for x in names if x in partial or ends(x) & whole}
