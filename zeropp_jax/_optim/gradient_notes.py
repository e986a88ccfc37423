"""Tells an optimizer what its gradients cannot: which leaves were frozen, and if a scale was used.

Gradients are plain arrays, and any code of the user's may lie between the loss and the optimizer,
even in different compiled programs. So a wrapped function leaves a note when it is traced, and an
optimizer reads the notes when it is traced in turn. There are two stores:

- `_NOTES` has the latest `value_and_grad` calls of the whole process. It cannot be a plan's, since
  `dynamic_loss_scale` has no plan.
- A plan's `Memory` has every leaf that a loss has frozen under that plan.

A query such as `Zero.report` traces under `recording(False)`, and so writes to neither.
"""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator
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


_NOTES = collections.deque[_Note](maxlen=16)
# It is part of `jit`'s cache key, so a function that a query has traced is traced again for a step.
recording = jax.make_user_context(True)
_OUTER_TRACE = contextvars.ContextVar[Any]("outer_trace", default=None)


@contextlib.contextmanager
def same_program() -> Iterator[None]:
    """Lets an update that is traced by itself find the notes of the program that it is part of."""
    token = _OUTER_TRACE.set(_OUTER_TRACE.get() or core.get_opaque_trace_state())
    try:
        yield
    finally:
        _OUTER_TRACE.reset(token)


def record(
    memory: Memory, trained: set[Name], frozen: set[Name], gradients: PyTree, *, scaled: bool
) -> None:
    """Leaves the notes of one call of a wrapped function.

    Args:
      memory: The plan's.
      trained: The leaves that the call trains.
      frozen: Those that it freezes.
      gradients: What it returns, or `None` if the user takes the gradients.
      scaled: Whether it was given a loss scale.
    """
    if not recording.value:
        return
    new = frozen - memory.frozen
    memory.frozen |= new
    if outdated := _among(memory.presumed_trained, new):
        memory.presumed_trained -= outdated
        jax.clear_caches()  # Nothing else makes `jit` trace that update again.
    if gradients is None:
        _forget_scaling(_NOTES)  # The next gradients may be the user's own, scaled or not.
    else:
        _NOTES.append(_Note(_trace_of(gradients), trained, frozen, scaled))


def maybe_frozen(memory: Memory, gradients: PyTree) -> set[Name]:
    """Returns the leaves that may have been frozen when these gradients were taken.

    It also remembers which leaves a traced update takes to be trained without a note that says so.
    """
    names = {(path, x.shape) for path, x in named_arrays(gradients)}
    notes = _in_same_trace(gradients, _NOTES)
    unknown = names - _among(names, (name for x in notes for name in x.trained))
    found = _among(names, (name for x in notes for name in x.frozen))
    found |= _among(unknown, memory.frozen)
    if _trace_of(gradients) is not None:
        memory.presumed_trained |= unknown - found
    return found


class ScalingCheck:
    """Refuses half of loss scaling: scaled gradients without `dynamic_loss_scale`, or the reverse.

    Args:
      scaled: Whether this optimizer needs scaled gradients. `None` if it takes both kinds.
    """

    def __init__(self, scaled: bool | None) -> None:
        self._wanted, self._first = scaled, True

    def start(self) -> None:
        """Begins a new run, which has nothing to do with the gradients so far."""
        self._first = True
        _forget_scaling(_NOTES)

    def __call__(self, gradients: PyTree) -> None:
        shapes = {x.shape for _, x in named_arrays(gradients)}
        notes = [x for x in _NOTES if any(shape in shapes for _, shape in x.trained)]
        # Later in a run, a note from another program is as likely to be about a diagnostic.
        sources = _in_same_trace(gradients, notes) or (notes if self._first else [])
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
        _forget_scaling(notes)


def _forget_scaling(notes: Iterable[_Note]) -> None:
    for x in notes:
        x.scaled = None


def _trace_of(tree: PyTree) -> Any:
    """Identifies the program that is being traced, or returns `None` if `tree` is concrete."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
    return (_OUTER_TRACE.get() or core.get_opaque_trace_state()) if traced else None


def _in_same_trace(tree: PyTree, notes: Iterable[_Note]) -> list[_Note]:
    trace = _trace_of(tree)
    return [x for x in notes if trace is not None and x.trace == trace]


def _among(names: set[Name], others: Iterable[Name]) -> set[Name]:
    """Returns the `names` that are in `others`. Either may be the paths within a subtree."""

    def suffixes(name: Name) -> set[Name]:
        keys = name[0].split("/")
        return {("/".join(keys[i:]), name[1]) for i in range(len(keys) + 1)}

    whole = set(others)
    partial = set[Name]().union(*map(suffixes, whole))
    return {x for x in names if x in partial or suffixes(x) & whole}
